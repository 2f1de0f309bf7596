//! Renames a directory that an overlay refuses to rename.
//!
//! The directory is rebuilt under a temporary name from hard links, which copies each file into the upper layer. That tree
//! is renamed into place, and only then is the original emptied. So the new name appears whole, open files stay valid,
//! and neither a failure nor a kill loses a file.

use std::{
    collections::{HashMap, HashSet},
    ffi::{OsStr, OsString},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Stat},
    io::Errno,
};
use sandboxd_archive::{MAX_DEPTH, list_names};

use crate::{
    intercept::resolve::{Entry, proc_fd_path, real_path},
    layers::files::{copy_attributes, open_directory},
};

/// How often the original is emptied again, if another process keeps adding files to it.
const MAX_PASSES: usize = 16;

/// The files that have been linked into the new directory.
#[derive(Default)]
struct Linked {
    inodes: HashSet<u64>,
    /// For each lower file that has several names, by its inode: the path and the inode of its copy.
    copies: HashMap<u64, (PathBuf, u64)>,
}

/// A name in an open directory.
#[derive(Clone, Copy)]
struct Place<'a> {
    parent: &'a OwnedFd,
    name: &'a OsStr,
}

impl<'a> Place<'a> {
    fn of(entry: &'a Entry) -> Self {
        Self {
            parent: &entry.directory,
            name: entry.bare_name(),
        }
    }

    fn stat(self) -> Result<Stat, Errno> {
        fs::statat(self.parent, self.name, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn open(self) -> Result<OwnedFd, Errno> {
        open_directory(self.parent, self.name)
    }

    fn rename_to(self, to: Place<'_>, flags: RenameFlags) -> Result<(), Errno> {
        fs::renameat_with(self.parent, self.name, to.parent, to.name, flags)
    }
}

pub(super) fn rename(from: &Entry, to: &Entry, flags: RenameFlags) -> Result<(), Errno> {
    let from = Place::of(from);
    let to = Place::of(to);
    if !flags.contains(RenameFlags::EXCHANGE) {
        return move_directory(from, to, flags);
    }
    for place in [from, to] {
        if is_directory(&place.stat()?) {
            rebuild_in_place(place)?;
        }
    }
    from.rename_to(to, flags)
}

/// Leaves a directory where it is, but wholly in the upper layer.
fn rebuild_in_place(place: Place<'_>) -> Result<(), Errno> {
    let name = temporary_name()?;
    let aside = Place {
        name: &name,
        ..place
    };
    move_directory(place, aside, RenameFlags::NOREPLACE)?;
    aside.rename_to(place, RenameFlags::NOREPLACE)
}

fn move_directory(from: Place<'_>, to: Place<'_>, flags: RenameFlags) -> Result<(), Errno> {
    // The last step would find this too, but only after all the copying.
    if let Ok(existing) = to.open()
        && !names(existing.as_fd())?.is_empty()
    {
        return Err(Errno::NOTEMPTY);
    }
    let name = temporary_name()?;
    let draft = Place { name: &name, ..to };
    let mut linked = Linked::default();
    let placed = link_tree(from, draft, &mut linked, 0).and_then(|()| draft.rename_to(to, flags));
    if placed.is_err() {
        let _ = sandboxd_archive::remove_tree(&Path::new(&proc_fd_path(to.parent)).join(&name));
        return placed;
    }
    drain(from, to, &linked)
}

/// Creates a directory like `from`, with a hard link to each file below it.
fn link_tree(
    from: Place<'_>,
    to: Place<'_>,
    linked: &mut Linked,
    depth: usize,
) -> Result<(), Errno> {
    if depth > MAX_DEPTH {
        return Err(Errno::XDEV);
    }
    let source = from.open()?;
    let attributes = fs::fstat(&source)?;
    fs::mkdirat(to.parent, to.name, Mode::RWXU)?;
    let target = to.open()?;
    for name in names(source.as_fd())? {
        let child = Place {
            parent: &source,
            name: &name,
        };
        let link = Place {
            parent: &target,
            name: &name,
        };
        let outcome = match child.stat() {
            Ok(stat) if is_directory(&stat) => link_tree(child, link, linked, depth + 1),
            Ok(stat) => link_file(child, &stat, link, linked),
            Err(error) => Err(error),
        };
        // Another process may have deleted the child.
        if outcome != Err(Errno::NOENT) {
            outcome?;
        }
    }
    copy_attributes(&source, &attributes, &target)
}

fn link_file(
    from: Place<'_>,
    stat: &Stat,
    to: Place<'_>,
    linked: &mut Linked,
) -> Result<(), Errno> {
    linked.inodes.insert(stat.st_ino);
    // An overlay would copy a file once for each of its names, and so separate them.
    if let Some((path, inode)) = linked.copies.get(&stat.st_ino) {
        let copy = fs::open(
            path,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        );
        if let Ok(copy) = copy
            && fs::fstat(&copy)?.st_ino == *inode
        {
            return fs::linkat(
                CWD,
                proc_fd_path(&copy),
                to.parent,
                to.name,
                AtFlags::SYMLINK_FOLLOW,
            );
        }
    }
    fs::linkat(from.parent, from.name, to.parent, to.name, AtFlags::empty())?;
    // An overlay shows the lower file's number until it forgets that it has copied the file, and then the upper one's.
    let new_inode = to.stat()?.st_ino;
    linked.inodes.extend([from.stat()?.st_ino, new_inode]);
    if stat.st_nlink > 1
        && new_inode != stat.st_ino
        && let Ok(directory) = real_path(to.parent)
    {
        linked
            .copies
            .insert(stat.st_ino, (directory.join(to.name), new_inode));
    }
    Ok(())
}

/// Deletes `from`, whose files are linked in `to`. A file that was created or replaced since then is moved there.
fn drain(from: Place<'_>, to: Place<'_>, linked: &Linked) -> Result<(), Errno> {
    let source = from.open()?;
    let target = to.open()?;
    for _ in 0..MAX_PASSES {
        for name in names(source.as_fd())? {
            let child = Place {
                parent: &source,
                name: &name,
            };
            let twin = Place {
                parent: &target,
                name: &name,
            };
            match drain_child(child, twin, linked) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error),
            }
        }
        match fs::unlinkat(from.parent, from.name, AtFlags::REMOVEDIR) {
            Err(Errno::NOTEMPTY) => {}
            removed => return removed,
        }
    }
    Err(Errno::BUSY)
}

fn drain_child(child: Place<'_>, twin: Place<'_>, linked: &Linked) -> Result<(), Errno> {
    let stat = child.stat()?;
    match twin.stat() {
        Ok(other) if is_directory(&stat) && is_directory(&other) => drain(child, twin, linked),
        Ok(_) if linked.inodes.contains(&stat.st_ino) => {
            fs::unlinkat(child.parent, child.name, AtFlags::empty())
        }
        _ => child.rename_to(twin, RenameFlags::empty()),
    }
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_dir()
}

fn names(directory: BorrowedFd<'_>) -> Result<Vec<OsString>, Errno> {
    let names =
        list_names(directory).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    let to_os_string = |name: &std::ffi::CString| OsStr::from_bytes(name.as_bytes()).to_owned();
    Ok(names.iter().map(to_os_string).collect())
}

fn temporary_name() -> Result<OsString, Errno> {
    let mut random = [0; 6];
    getrandom::fill(&mut random).map_err(|_| Errno::IO)?;
    Ok(format!(".sandboxd-rename-{}", hex::encode(random)).into())
}
