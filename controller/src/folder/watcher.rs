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

#[derive(Default)]
pub(super) struct Changes {
    /// The empty path stands for the whole folder.
    pub paths: BTreeSet<PathBuf>,
    /// The mode of some folder may have changed.
    pub has_folder_mode: bool,
}

impl Changes {
    pub(super) fn whole_folder() -> Self {
        Self { paths: BTreeSet::from([PathBuf::new()]), has_folder_mode: false }
    }
}

impl Watcher {
    pub(super) fn new() -> io::Result<Self> {
        let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self { descriptor: Arc::new(descriptor), folders: HashMap::new() })
    }

    pub(super) fn watch(&mut self, folder: &File, path: &Path) -> io::Result<()> {
        let events =
            WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
        let id = inotify::add_watch(&self.descriptor, format!("/proc/self/fd/{}", folder.as_raw_fd()), events)?;
        self.folders.insert(id, path.to_owned());
        Ok(())
    }

    pub(super) fn has_changes(&self) -> bool {
        rustix::io::ioctl_fionread(&self.descriptor) != Ok(0)
    }

    /// Returns what has changed. If events were lost, that is the whole folder.
    pub(super) fn take_changes(&mut self) -> Changes {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = Reader::new(&self.descriptor, &mut buffer);
        let mut changes = Changes::default();
        let mut has_lost_events = false;
        while changes.paths.len() < MAX_CHANGES
            && let Ok(event) = reader.next()
        {
            let flags = event.events();
            has_lost_events |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            if flags.contains(ReadFlags::IGNORED) {
                self.folders.remove(&event.wd());
            } else if flags.contains(ReadFlags::ATTRIB) {
                changes.has_folder_mode |= flags.contains(ReadFlags::ISDIR);
            } else if let (Some(folder), Some(name)) = (self.folders.get(&event.wd()), event.file_name()) {
                changes.paths.insert(folder.join(OsStr::from_bytes(name.to_bytes())));
            }
        }
        if has_lost_events || changes.paths.len() >= MAX_CHANGES { Changes::whole_folder() } else { changes }
    }
}
