//! Reports which paths in a folder have changed, with inotify.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::OsStr,
    fs::File,
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};

/// Past this many changed paths, a new scan of the whole folder is cheaper than reading on.
const MAX_CHANGES: usize = 65_536;

pub(super) struct Watcher {
    pub descriptor: Arc<OwnedFd>,
    /// The relative path of each watched folder.
    folders: HashMap<i32, PathBuf>,
}

impl Watcher {
    pub(super) fn new() -> io::Result<Self> {
        let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self { descriptor: Arc::new(descriptor), folders: HashMap::new() })
    }

    pub(super) fn watch(&mut self, folder: &File, path: &Path) -> io::Result<()> {
        let events = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::CLOSE_WRITE;
        let id = inotify::add_watch(&self.descriptor, format!("/proc/self/fd/{}", folder.as_raw_fd()), events)?;
        self.folders.insert(id, path.to_owned());
        Ok(())
    }

    pub(super) fn has_changes(&self) -> bool {
        rustix::io::ioctl_fionread(&self.descriptor) != Ok(0)
    }

    /// Returns the paths that have changed. If events were lost, that is the empty path, which is the whole folder.
    pub(super) fn take_changes(&mut self) -> BTreeSet<PathBuf> {
        let mut buffer = vec![MaybeUninit::uninit(); 64 * 1024];
        let mut reader = Reader::new(&self.descriptor, &mut buffer);
        let mut changed = BTreeSet::new();
        let mut has_lost_events = false;
        while let Ok(event) = reader.next() {
            has_lost_events |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if event.events().contains(ReadFlags::IGNORED) {
                self.folders.remove(&event.wd());
            }
            if let (Some(folder), Some(name)) = (self.folders.get(&event.wd()), event.file_name()) {
                changed.insert(folder.join(OsStr::from_bytes(name.to_bytes())));
            }
            if changed.len() > MAX_CHANGES {
                has_lost_events = true;
                break;
            }
        }
        if has_lost_events { BTreeSet::from([PathBuf::new()]) } else { changed }
    }
}
