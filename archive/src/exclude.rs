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
    remove::{FOLDER_FLAGS, list_names},
};

pub(crate) struct Excluder<'a> {
    /// Takes a path relative to the item, and whether a folder arrives there.
    pub is_protected: &'a dyn Fn(&Path, bool) -> bool,
    /// The folder that takes the entries. It is deleted with the rest of the unpacked tree.
    pub discarded: &'a OwnedFd,
    pub discarded_count: u64,
    /// The entries that would have changed something.
    pub excluded: Vec<PathBuf>,
}

impl Excluder<'_> {
    /// `target` is the folder that `source` will be merged into, if there is one.
    pub(crate) fn walk(
        &mut self,
        source: &OwnedFd,
        target: Option<&OwnedFd>,
        path: &Path,
    ) -> io::Result<()> {
        for name in &list_names(source)? {
            let path = path.join(OsStr::from_bytes(name.as_bytes()));
            let open_folder = |parent| fs::openat(parent, name, FOLDER_FLAGS, Mode::empty()).ok();
            let source_folder = open_folder(source);
            let target_folder = target.and_then(open_folder);
            let is_protected = (self.is_protected)(&path, source_folder.is_some());
            // A protected folder is entered to name only the files that differ. In a repository that would be
            // thousands.
            let is_worth_entering =
                target_folder.is_some() && !name.as_bytes().eq_ignore_ascii_case(b".git");
            if let Some(folder) = &source_folder
                && (!is_protected || is_worth_entering)
            {
                self.walk(folder, target_folder.as_ref(), &path)?;
            } else if is_protected {
                let incoming = EntryRef {
                    folder: source,
                    name,
                };
                if !target.is_some_and(|folder| is_same_file(incoming, EntryRef { folder, name })) {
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
