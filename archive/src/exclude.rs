//! Takes entries out of an unpacked tree, so that the files at their destination stay as they are.

use std::{
    ffi::OsStr,
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::fs::{self, Mode};

use crate::{
    merge::{EntryRef, is_same_file},
    remove::{DIR_FLAGS, list_names},
};

pub(crate) struct Excluder<'a> {
    /// Takes a path relative to the item, and whether a directory arrives there.
    pub is_protected: &'a dyn Fn(&Path, bool) -> bool,
    /// The directory that takes the entries. It is deleted with the rest of the unpacked tree.
    pub discarded: &'a OwnedFd,
    pub discarded_count: u64,
    /// The entries that would have changed something.
    pub excluded: Vec<PathBuf>,
}

impl Excluder<'_> {
    /// `target` is the directory that `source` will be merged into, if there is one.
    pub(crate) fn walk(
        &mut self,
        source: &OwnedFd,
        target: Option<&OwnedFd>,
        path: &Path,
    ) -> io::Result<()> {
        for name in &list_names(source)? {
            let path = path.join(OsStr::from_bytes(name.as_bytes()));
            let open_dir = |parent| fs::openat(parent, name, DIR_FLAGS, Mode::empty()).ok();
            let source_dir = open_dir(source);
            let target_dir = target.and_then(open_dir);
            let is_protected = (self.is_protected)(&path, source_dir.is_some());
            // A protected directory is entered to name only the files that differ. In a repository that would be
            // thousands.
            let is_worth_entering =
                target_dir.is_some() && !name.as_bytes().eq_ignore_ascii_case(b".git");
            if let Some(directory) = &source_dir
                && (!is_protected || is_worth_entering)
            {
                self.walk(directory, target_dir.as_ref(), &path)?;
            } else if is_protected {
                let incoming = EntryRef {
                    directory: source,
                    name,
                };
                if !target
                    .is_some_and(|directory| is_same_file(incoming, EntryRef { directory, name }))
                {
                    self.excluded.push(path);
                }
                self.discarded_count += 1;
                fs::renameat(
                    source,
                    name,
                    self.discarded,
                    format!("spared-{}", self.discarded_count),
                )?;
            }
        }
        Ok(())
    }
}
