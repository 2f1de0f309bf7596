//! Reports which files of a tree have changed since the last call.
//!
//! Changes are found by comparing listings of each directory. inotify only says which directories to list again, and it is
//! read only on a call, so nothing wakes in between. A directory is listed on every call if it cannot be watched, or if
//! another machine or a virtual machine's host can change it without inotify knowing.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::{OsStr, OsString},
    fs,
    mem::MaybeUninit,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use sandboxd_proto::{Reason, Result};

const MAX_ENTRIES: usize = 500_000;
pub(super) const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE_SELF);
/// The magic numbers of NFS, CIFS, SMB2, Ceph, Lustre, AFS, FUSE (with virtiofs and sshfs) and 9p (with gVisor's
/// mounts).
const SHARED_FILE_SYSTEMS: [u32; 8] = [
    0x6969,
    0xFF53_4D42,
    0xFE53_4D42,
    0x00C3_6400,
    0x0BD0_0BD0,
    0x6B41_4653,
    0x6573_5546,
    0x0102_1997,
];

/// The numbers are the protocol's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Created = 1,
    Changed = 2,
    Deleted = 3,
}

pub(super) type Changes = BTreeMap<PathBuf, Change>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Entry {
    Directory {
        inode: u64,
    },
    File {
        inode: u64,
        size: u64,
        changed: (i64, i64),
        is_link: bool,
    },
}

pub(super) struct Watch {
    inotify: Option<OwnedFd>,
    directories: BTreeMap<PathBuf, BTreeMap<OsString, Entry>>,
    entries: usize,
    watched: HashMap<i32, PathBuf>,
    unwatched: BTreeSet<PathBuf>,
}

/// Directories of version control, installed packages and build products.
pub(super) fn is_excluded(directory: &Path) -> bool {
    let names = [".git", ".hg", ".jj", ".svn", "__pycache__", "node_modules"];
    names.iter().any(|name| directory.ends_with(name))
        || ["CACHEDIR.TAG", "pyvenv.cfg"]
            .iter()
            .any(|marker| directory.join(marker).exists())
}

/// Whether the directory can change without this kernel taking part, so that inotify would not tell.
pub(super) fn is_shared(directory: &Path) -> bool {
    rustix::fs::statfs(directory)
        .is_ok_and(|metadata| SHARED_FILE_SYSTEMS.contains(&(metadata.f_type as u32)))
}

impl Watch {
    pub(super) fn new(top: &Path) -> Result<Self> {
        Self::with_inotify(
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            top,
        )
    }

    fn with_inotify(inotify: Option<OwnedFd>, top: &Path) -> Result<Self> {
        let directories = BTreeMap::from([(top.to_owned(), BTreeMap::new())]);
        let mut watch = Self {
            inotify,
            directories,
            entries: 0,
            watched: HashMap::new(),
            unwatched: [top.to_owned()].into(),
        };
        watch.changes()?;
        Ok(watch)
    }

    pub(super) fn follows(&self, file: &Path) -> bool {
        file.parent()
            .is_some_and(|directory| self.follows_dir(directory))
    }

    pub(super) fn follows_dir(&self, directory: &Path) -> bool {
        self.directories.contains_key(directory)
    }

    /// The targets of the tree's symlinks. A server may know a file there by the symlink's name.
    pub(super) fn link_targets(&self) -> Vec<PathBuf> {
        let mut targets = Vec::new();
        for (directory, entries) in &self.directories {
            for (name, entry) in entries {
                if matches!(entry, Entry::File { is_link: true, .. })
                    && let Ok(target) = directory.join(name).canonicalize()
                {
                    targets.push(target);
                }
            }
        }
        targets
    }

    pub(super) fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.directories
            .iter()
            .flat_map(|(directory, entries)| entries.keys().map(|name| directory.join(name)))
    }

    pub(super) fn changes(&mut self) -> Result<Changes> {
        let mut stale = std::mem::take(&mut self.unwatched);
        let written = self.read_events(&mut stale);
        let mut changes = Changes::new();
        while let Some(directory) = stale.pop_first() {
            let Some(before) = self.directories.remove(&directory) else {
                continue;
            };
            let now = self.list(&directory);
            for (name, old) in &before {
                if now.get(name) != Some(old) {
                    self.remove_entry(directory.join(name), *old, &mut changes);
                }
            }
            for (name, entry) in &now {
                let path = directory.join(name);
                let is_same = before.get(name) == Some(entry);
                match entry {
                    Entry::Directory { .. } if is_same => {}
                    Entry::Directory { .. } => {
                        self.directories.insert(path.clone(), BTreeMap::new());
                        stale.insert(path);
                    }
                    Entry::File { .. } if is_same && !written.contains(&path) => {}
                    Entry::File { .. } => {
                        let change = if is_same || changes.contains_key(&path) {
                            Change::Changed
                        } else {
                            Change::Created
                        };
                        changes.insert(path, change);
                    }
                }
            }
            self.entries = self.entries + now.len() - before.len();
            self.directories.insert(directory, now);
            if self.entries > MAX_ENTRIES {
                let message = "there are more than 500,000 files around the project, which is too many to follow";
                let hint = "use the compiler, or put a file named CACHEDIR.TAG in each large directory that holds no source";
                return Err(Reason::LimitExceeded.because(message).hint(hint));
            }
        }
        Ok(changes)
    }

    /// Drains inotify, and adds the directories that had events to `stale`. Returns the paths that the events named, since
    /// a listing cannot reveal a second write within one tick of the clock.
    fn read_events(&mut self, stale: &mut BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
        let mut written = BTreeSet::new();
        let Some(inotify) = &self.inotify else {
            return written;
        };
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                stale.extend(self.directories.keys().cloned());
            }
            let Some(directory) = self.watched.get(&event.wd()) else {
                continue;
            };
            if let Some(name) = event.file_name() {
                written.insert(directory.join(OsStr::from_bytes(name.to_bytes())));
            }
            stale.insert(directory.clone());
            if event.events().contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            }
        }
        written
    }

    /// Watches `directory` and then lists it. In that order, no change is missed in between.
    fn list(&mut self, directory: &Path) -> BTreeMap<OsString, Entry> {
        let descriptor = self
            .inotify
            .as_ref()
            .and_then(|inotify| inotify::add_watch(inotify, directory, EVENTS).ok());
        if let Some(descriptor) = descriptor {
            self.watched.insert(descriptor, directory.to_owned());
        }
        if descriptor.is_none() || is_shared(directory) {
            self.unwatched.insert(directory.to_owned());
        }
        let mut listing = BTreeMap::new();
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else {
                continue;
            };
            let inode = metadata.ino();
            if !metadata.is_dir() {
                let file = Entry::File {
                    inode,
                    size: metadata.len(),
                    changed: (metadata.ctime(), metadata.ctime_nsec()),
                    is_link: metadata.is_symlink(),
                };
                listing.insert(entry.file_name(), file);
            } else if !is_excluded(&entry.path()) {
                listing.insert(entry.file_name(), Entry::Directory { inode });
            }
        }
        listing
    }

    fn remove_entry(&mut self, path: PathBuf, entry: Entry, changes: &mut Changes) {
        let mut removed = vec![(path, entry)];
        while let Some((path, entry)) = removed.pop() {
            match entry {
                Entry::File { .. } => {
                    changes.insert(path, Change::Deleted);
                }
                Entry::Directory { .. } => {
                    let inside = self.directories.remove(&path).unwrap_or_default();
                    self.entries -= inside.len();
                    removed.extend(
                        inside
                            .into_iter()
                            .map(|(name, entry)| (path.join(name), entry)),
                    );
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn contents(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = fs::read_dir(directory)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        paths
            .flat_map(|path| {
                if path.is_dir() {
                    contents(&path)
                } else {
                    [(path.clone(), fs::read(path).unwrap())].into()
                }
            })
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn applying_the_changes_gives_the_tree_as_it_is(
            steps in prop::collection::vec((0..7, "[ab](/[ab]){0,2}", "[ab](/[ab]){0,1}"), 1..30), notified: bool,
        ) {
            let top = tempfile::tempdir().unwrap();
            let mut watch = if notified { Watch::new(top.path()) } else { Watch::with_inotify(None, top.path()) }.unwrap();
            let mut known = BTreeMap::new();
            for (index, (step, path, other)) in steps.into_iter().chain([(6, String::new(), String::new())]).enumerate() {
                let (path, other) = (top.path().join(path), top.path().join(other));
                let _ = match step {
                    0..3 => fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, "a".repeat(index))),
                    3 => fs::rename(path, other),
                    4 => fs::remove_dir_all(&path).or_else(|_| fs::remove_file(path)),
                    _ => {
                        for (path, change) in watch.changes().unwrap() {
                            let before = if change == Change::Deleted { known.remove(&path) } else { known.insert(path.clone(), fs::read(path).unwrap()) };
                            prop_assert_eq!(before.is_none(), change == Change::Created);
                        }
                        prop_assert_eq!(&known, &contents(top.path()));
                        Ok(())
                    }
                };
            }
        }
    }
}
