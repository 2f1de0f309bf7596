//! The directory that an archive's entries are being written to.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::fd::OwnedFd,
};

use rustix::{
    fs::{self, AtFlags, Mode, Timestamps},
    io::Errno,
    process::{Gid, Uid},
};

use super::invalid;
use crate::layers::files::{is_whiteout, make_opaque, open_directory, times};

/// Keeps the directories of one path open, because an archive's next entry is usually nearby.
pub(super) struct Cursor {
    root: OwnedFd,
    levels: Vec<Level>,
}

struct Level {
    name: OsString,
    directory: OwnedFd,
    /// Adding an entry changes the directory's times, so they are put back when the cursor leaves it.
    times: Timestamps,
}

impl Cursor {
    pub(super) fn new(root: OwnedFd) -> Self {
        Self {
            root,
            levels: Vec::new(),
        }
    }

    pub(super) fn directory(&self) -> &OwnedFd {
        self.levels
            .last()
            .map_or(&self.root, |level| &level.directory)
    }

    /// Moves to the directory with this path. Returns the number of directories that had to be created.
    pub(super) fn enter(&mut self, names: &[&OsStr]) -> io::Result<u64> {
        let pairs = self.levels.iter().zip(names);
        let shared = pairs
            .take_while(|(level, name)| level.name == **name)
            .count();
        for level in self.levels.drain(shared..) {
            fs::futimens(&level.directory, &level.times)?;
        }
        let mut created = 0;
        for name in &names[shared..] {
            let directory = match open_directory(self.directory(), *name) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
                    created += 1;
                    create_parent(self.directory(), name)?
                }
                opened => opened?,
            };
            self.levels.push(Level {
                name: name.into(),
                times: times(&fs::fstat(&directory)?),
                directory,
            });
        }
        Ok(created)
    }

    /// Opens the directory with this path, and does not move.
    pub(super) fn open(&self, names: &[&OsStr]) -> io::Result<OwnedFd> {
        let mut directory = self.root.try_clone()?;
        for name in names {
            directory = match open_directory(&directory, *name) {
                Err(Errno::NOTDIR | Errno::LOOP) => return Err(not_a_directory()),
                opened => opened?,
            };
        }
        Ok(directory)
    }
}

/// Creates a directory that the archive has no entry for. It may take the place of a whiteout, and of nothing else.
fn create_parent(parent: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    let existing = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).ok();
    if let Some(stat) = &existing {
        if !is_whiteout(stat) {
            return Err(not_a_directory());
        }
        fs::unlinkat(parent, name, AtFlags::empty())?;
    }
    fs::mkdirat(parent, name, Mode::RWXU)?;
    let directory = open_directory(parent, name)?;
    fs::fchown(&directory, Some(Uid::ROOT), Some(Gid::ROOT))?;
    fs::fchmod(&directory, Mode::from_raw_mode(0o755))?;
    if existing.is_some() {
        make_opaque(&directory)?;
    }
    Ok(directory)
}

fn not_a_directory() -> io::Error {
    invalid("it names a path that leads through a link or a file")
}
