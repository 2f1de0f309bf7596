//! Reports which paths in a directory have changed, with inotify.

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

/// Past this many changed paths, a new scan of the whole directory is cheaper than reading on.
const MAX_CHANGES: usize = 65_536;

pub(super) struct Watcher {
    pub descriptor: Arc<OwnedFd>,
    /// The relative path of each watched directory.
    directories: HashMap<i32, PathBuf>,
}

#[derive(Default)]
pub(super) struct Changes {
    /// The empty path stands for the whole directory.
    pub paths: BTreeSet<PathBuf>,
    /// The mode of some directory may have changed.
    pub has_dir_mode: bool,
    /// Some path is or was a directory.
    pub has_dir: bool,
}

impl Changes {
    pub(super) fn whole_dir() -> Self {
        Self {
            paths: BTreeSet::from([PathBuf::new()]),
            has_dir_mode: false,
            has_dir: true,
        }
    }
}

impl Watcher {
    pub(super) fn new() -> io::Result<Self> {
        let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self {
            descriptor: Arc::new(descriptor),
            directories: HashMap::new(),
        })
    }

    pub(super) fn watch(&mut self, directory: &File, path: &Path) -> io::Result<()> {
        let events = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::ATTRIB;
        let id = inotify::add_watch(
            &self.descriptor,
            format!("/proc/self/fd/{}", directory.as_raw_fd()),
            events,
        )?;
        self.directories.insert(id, path.to_owned());
        Ok(())
    }

    /// The size of the events that wait to be read.
    pub(super) fn waiting_bytes(&self) -> u64 {
        rustix::io::ioctl_fionread(&self.descriptor).unwrap_or(u64::MAX)
    }

    /// Returns `changes` with what has changed since. If events were lost, that is the whole directory.
    pub(super) fn add_changes(&mut self, mut changes: Changes) -> Changes {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = Reader::new(&self.descriptor, &mut buffer);
        let mut has_lost_events = false;
        while changes.paths.len() < MAX_CHANGES
            && let Ok(event) = reader.next()
        {
            let flags = event.events();
            changes.has_dir |= flags.contains(ReadFlags::ISDIR);
            has_lost_events |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&event.wd());
            } else if flags.contains(ReadFlags::ATTRIB) {
                changes.has_dir_mode |= flags.contains(ReadFlags::ISDIR);
            } else if let (Some(directory), Some(name)) =
                (self.directories.get(&event.wd()), event.file_name())
            {
                changes
                    .paths
                    .insert(directory.join(OsStr::from_bytes(name.to_bytes())));
            }
        }
        if has_lost_events || changes.paths.len() >= MAX_CHANGES {
            Changes::whole_dir()
        } else {
            changes
        }
    }
}
