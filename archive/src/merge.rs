//! Moves an unpacked tree onto what is already at its destination.
//!
//! A first pass finds every reason to refuse, and changes nothing at the destination. Only then does a second one move.

use std::{
    collections::HashSet,
    ffi::{CStr, OsStr},
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read},
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::fchown},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, Access, AtFlags, FileType, Mode, OFlags, Stat},
    io::Errno,
};

use crate::{
    remove::{DIR_FLAGS, list_names},
    with_path,
};

/// The maximum number of files that [`SplitLinks`] names.
const MAX_NAMED: usize = 20;

/// The replaced files that had other hard links. Those links keep the old content.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SplitLinks {
    pub count: u64,
    /// The first few paths, relative to the directory that received the item.
    pub paths: Vec<String>,
}

/// A name in an open directory. No operation on it follows a link.
#[derive(Clone, Copy)]
pub(crate) struct EntryRef<'a> {
    pub directory: &'a OwnedFd,
    pub name: &'a CStr,
}

impl EntryRef<'_> {
    fn stat(self) -> io::Result<Option<Stat>> {
        match fs::statat(self.directory, self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => Ok(Some(stat)),
            Err(Errno::NOENT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    fn open_file(self) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(fs::openat(self.directory, self.name, flags, Mode::empty())?.into())
    }

    fn check_writable(self) -> io::Result<()> {
        // Without `EACCESS` the kernel judges by the real user, which the daemon's file calls do not run as.
        match fs::accessat(
            self.directory,
            self.name,
            Access::WRITE_OK,
            AtFlags::EACCESS,
        ) {
            Err(error @ (Errno::ACCESS | Errno::ROFS)) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Moves `source` onto `target`. Directories merge and files replace. `display_path` is the target's name in errors.
pub(crate) fn merge(
    source: EntryRef<'_>,
    target: EntryRef<'_>,
    display_path: &Path,
) -> io::Result<SplitLinks> {
    let mut split_links = SplitLinks::default();
    let mut up_to_date = HashSet::<PathBuf>::new();
    for_each_move(
        source,
        target,
        display_path,
        &mut |source, target, display_path| {
            match prepare(source, target, display_path)? {
                Move::Plain => {}
                Move::Unnecessary => {
                    up_to_date.insert(display_path.to_owned());
                }
                Move::SplitsLinks => {
                    split_links.count += 1;
                    if split_links.paths.len() < MAX_NAMED {
                        let relative = display_path.strip_prefix(".").unwrap_or(display_path);
                        split_links
                            .paths
                            .push(relative.to_string_lossy().into_owned());
                    }
                }
            }
            Ok(())
        },
    )?;
    for_each_move(
        source,
        target,
        display_path,
        &mut |source, target, display_path| {
            if !up_to_date.contains(display_path) {
                fs::renameat(source.directory, source.name, target.directory, target.name)?;
            }
            Ok(())
        },
    )?;
    Ok(split_links)
}

/// Calls `visit` for each entry that moves as a whole: every one but a directory that meets a directory.
fn for_each_move(
    source: EntryRef<'_>,
    target: EntryRef<'_>,
    display_path: &Path,
    visit: &mut impl FnMut(EntryRef<'_>, EntryRef<'_>, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let is_dir = |entry: EntryRef<'_>| match entry.stat() {
        Ok(stat) => Ok(stat.is_some_and(|stat| file_type(&stat).is_dir())),
        Err(error) => Err(with_path(display_path, error)),
    };
    if !(is_dir(source)? && is_dir(target)?) {
        return visit(source, target, display_path).map_err(|error| with_path(display_path, error));
    }
    let open = |entry: EntryRef<'_>| {
        fs::openat(entry.directory, entry.name, DIR_FLAGS, Mode::empty())
            .map_err(|error| with_path(display_path, error))
    };
    let source_dir = open(source)?;
    let target_dir = open(target)?;
    for name in &list_names(&source_dir)? {
        let source = EntryRef {
            directory: &source_dir,
            name,
        };
        let target = EntryRef {
            directory: &target_dir,
            name,
        };
        for_each_move(
            source,
            target,
            &display_path.join(OsStr::from_bytes(name.to_bytes())),
            visit,
        )?;
    }
    Ok(())
}

/// The effect of moving one entry.
enum Move {
    Plain,
    /// The target is read-only and already has the content, as the objects of a repository do on a second copy.
    Unnecessary,
    SplitsLinks,
}

/// Checks that `source` may take the place of `target`, and gives it the permissions of a file that it replaces.
fn prepare(source: EntryRef<'_>, target: EntryRef<'_>, display_path: &Path) -> io::Result<Move> {
    let new = source
        .stat()?
        .ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "the archive is empty"))?;
    let parent = EntryRef {
        directory: target.directory,
        name: c".",
    };
    let Some(old) = target.stat()? else {
        parent.check_writable()?;
        return Ok(Move::Plain);
    };
    if file_type(&old).is_dir() {
        return Err(io::Error::new(
            ErrorKind::AlreadyExists,
            "a directory is in the way",
        ));
    }
    if file_type(&new).is_dir() {
        return Err(io::Error::new(
            ErrorKind::AlreadyExists,
            "a file or link is in the way of a directory",
        ));
    }
    let are_files = file_type(&old).is_file() && file_type(&new).is_file();
    // A rename ignores the permissions of the file that it replaces, so they are checked here.
    if file_type(&old).is_file()
        && let Err(refusal) = check_replaceable(target, &old)
    {
        match GitFile::classify(display_path) {
            Some(GitFile::Index) => {}
            Some(GitFile::Object) => return Ok(Move::Unnecessary),
            None if is_same_file(source, target) => return Ok(Move::Unnecessary),
            None => return Err(refusal),
        }
    }
    parent.check_writable()?;
    if are_files {
        inherit_permissions(&source.open_file()?, &new, &old)?;
    }
    Ok(if file_type(&old).is_file() && old.st_nlink > 1 {
        Move::SplitsLinks
    } else {
        Move::Plain
    })
}

/// A file in git's object store, all of which git makes read-only.
enum GitFile {
    /// A loose object or a pack. Its name stands for its content, so the copy that is there can stay.
    Object,
    /// An index over the objects, which git itself replaces by renaming.
    Index,
}

impl GitFile {
    fn classify(path: &Path) -> Option<Self> {
        let objects = path
            .ancestors()
            .find(|directory| directory.ends_with(".git/objects"))?;
        let is_index = path.starts_with(objects.join("info"))
            || path
                .file_name()?
                .as_bytes()
                .starts_with(b"multi-pack-index");
        Some(if is_index { Self::Index } else { Self::Object })
    }
}

/// The kernel lets root write any file. Most containers run as root, so a file with no write bit is refused for root
/// too.
fn check_replaceable(file: EntryRef<'_>, stat: &Stat) -> io::Result<()> {
    if stat.st_mode & 0o222 == 0 {
        let problem = "it is read-only, so nothing was copied; make it writable with `chmod u+w`, or remove it";
        return Err(io::Error::new(ErrorKind::PermissionDenied, problem));
    }
    file.check_writable()
}

/// Whether two regular files have the same content, or two symbolic links the same target.
pub(crate) fn is_same_file(one: EntryRef<'_>, other: EntryRef<'_>) -> bool {
    let (Ok(Some(first)), Ok(Some(second))) = (one.stat(), other.stat()) else {
        return false;
    };
    let link_target = |entry: EntryRef<'_>| fs::readlinkat(entry.directory, entry.name, Vec::new());
    match (file_type(&first), file_type(&second)) {
        (FileType::RegularFile, FileType::RegularFile) => {
            first.st_size == second.st_size && have_same_content(one, other).unwrap_or(false)
        }
        (FileType::Symlink, FileType::Symlink) => link_target(one) == link_target(other),
        _ => false,
    }
}

/// The two files must have the same size.
fn have_same_content(one: EntryRef<'_>, other: EntryRef<'_>) -> io::Result<bool> {
    let mut one = BufReader::with_capacity(64 * 1024, one.open_file()?);
    let mut other = other.open_file()?;
    let mut other_chunk = Vec::new();
    loop {
        let chunk = one.fill_buf()?;
        if chunk.is_empty() {
            return Ok(true);
        }
        other_chunk.resize(chunk.len(), 0);
        other.read_exact(&mut other_chunk)?;
        if chunk != other_chunk {
            return Ok(false);
        }
        one.consume(other_chunk.len());
    }
}

/// Gives a new file the owner and mode of the one that it replaces. An executable stays so for all who may read it.
fn inherit_permissions(file: &File, new: &Stat, old: &Stat) -> io::Result<()> {
    let mut mode = old.st_mode & 0o777;
    if new.st_mode & 0o100 != 0 {
        mode |= (mode & 0o444) >> 2;
    }
    fs::fchmod(file, Mode::from_raw_mode(mode))?;
    // Only root may give a file away. Any other user keeps the group if they are in it, and else owns the copy.
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid)
        && fchown(file, Some(old.st_uid), Some(old.st_gid)).is_err()
    {
        let _ = fchown(file, None, Some(old.st_gid));
    }
    Ok(())
}

fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}
