//! Copies a tree that a sandbox built, and may still be changing, within the host.
//!
//! Each item is pinned by a descriptor before it is looked at, so no link and no rename can lead a read elsewhere.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read, Seek},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown, symlink},
        },
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, SeekFrom, Timespec, Timestamps},
    io::Errno,
};

use crate::{ENTRY_COST, MAX_DEPTH, at, remove::names};

const PIN: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Makes `to`, which nobody else may be able to reach, a copy of the folder `from`, whose path holds no link, with up to `limit` bytes.
///
/// It keeps modes, times, holes, hard links, symbolic links and pipes, and drops setuid bits, sockets and devices. With
/// `owner`, that user and group get it all.
pub fn copy_tree(from: &Path, to: &Path, owner: Option<(u32, u32)>, limit: u64) -> io::Result<()> {
    let top = File::from(rustix::fs::openat2(
        CWD,
        from,
        PIN | OFlags::DIRECTORY,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?);
    let mut copier = Copier {
        top: to,
        owner,
        room: limit,
        linked: HashMap::new(),
        locked: Vec::new(),
    };
    copier.item(&top, to, 0)?;
    copier
        .locked
        .into_iter()
        .try_for_each(|(folder, mode)| set_mode(&folder, mode))
}

struct Copier<'a> {
    top: &'a Path,
    owner: Option<(u32, u32)>,
    room: u64,
    /// The first copy of each file that has several names.
    linked: HashMap<(u64, u64), PathBuf>,
    /// Folders that their owner may not enter, innermost first. A later hard link may lead through one.
    locked: Vec<(PathBuf, u32)>,
}

impl Copier<'_> {
    fn item(&mut self, pinned: &File, to: &Path, depth: usize) -> io::Result<()> {
        let top = self.top;
        let blame = |error| at(to.strip_prefix(top).unwrap_or(to), error);
        let facts = pinned.metadata()?;
        self.spend(ENTRY_COST)?;
        if facts.is_dir() {
            if depth > MAX_DEPTH {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "its folders are nested too deeply",
                ));
            }
            let source = Readable::open(pinned, &facts, 0o500).map_err(blame)?;
            fs::create_dir(to).map_err(blame)?;
            for name in names(&source.file)? {
                match rustix::fs::openat(&source.file, &name, PIN, Mode::empty()) {
                    Err(Errno::NOENT) => {}
                    child => self.item(
                        &child?.into(),
                        &to.join(OsStr::from_bytes(name.as_bytes())),
                        depth + 1,
                    )?,
                }
            }
        } else if !self.leaf(pinned, &facts, to).map_err(blame)? {
            return Ok(());
        }
        self.describe(to, &facts).map_err(blame)
    }

    /// Returns whether it made something new.
    fn leaf(&mut self, pinned: &File, facts: &Metadata, to: &Path) -> io::Result<bool> {
        if facts.is_symlink() {
            symlink(
                OsStr::from_bytes(rustix::fs::readlinkat(pinned, c"", Vec::new())?.as_bytes()),
                to,
            )?;
        } else if facts.file_type().is_fifo() {
            rustix::fs::mknodat(CWD, to, FileType::Fifo, Mode::empty(), 0)?;
        } else if !facts.is_file() {
            return Ok(false);
        } else if let Some(first) = self.linked.get(&(facts.dev(), facts.ino())) {
            return fs::hard_link(first, to).map(|()| false);
        } else {
            self.content(
                &Readable::open(pinned, facts, 0o400)?.file,
                facts.len(),
                File::create_new(to)?,
            )?;
            self.linked
                .extend((facts.nlink() > 1).then(|| ((facts.dev(), facts.ino()), to.to_owned())));
        }
        Ok(true)
    }

    fn content(&mut self, mut from: &File, size: u64, mut to: File) -> io::Result<()> {
        let mut end = 0;
        while end < size {
            let start = match rustix::fs::seek(from, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => break,
                start => start?.min(size),
            };
            end = rustix::fs::seek(from, SeekFrom::Hole(start))
                .unwrap_or(size)
                .max(start + 1)
                .min(size);
            self.spend(end - start)?;
            from.seek(io::SeekFrom::Start(start))
                .and(to.seek(io::SeekFrom::Start(start)))?;
            io::copy(&mut from.take(end - start), &mut to)?;
        }
        to.set_len(size)
    }

    fn describe(&mut self, copy: &Path, facts: &Metadata) -> io::Result<()> {
        self.owner
            .into_iter()
            .try_for_each(|(user, group)| lchown(copy, Some(user), Some(group)))?;
        let time = Timespec {
            tv_sec: facts.mtime(),
            tv_nsec: facts.mtime_nsec() as _,
        };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        rustix::fs::utimensat(CWD, copy, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        let mode = facts.mode() & 0o1777;
        if facts.is_dir() && mode & 0o100 == 0 {
            self.locked.push((copy.to_owned(), mode));
        } else if !facts.is_symlink() {
            set_mode(copy, mode)?;
        }
        Ok(())
    }

    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        let too_large = || io::Error::new(ErrorKind::FileTooLarge, "it is larger than the limit");
        self.room
            .checked_sub(bytes)
            .map(|room| self.room = room)
            .ok_or_else(too_large)
    }
}

/// A pinned item, open for reading. A right that its owner had given up is lent for as long as this lasts.
struct Readable {
    file: File,
    own_mode: Option<u32>,
}

impl Readable {
    fn open(pinned: &File, facts: &Metadata, needed: u32) -> io::Result<Self> {
        let path = PathBuf::from(format!("/proc/self/fd/{}", pinned.as_raw_fd()));
        let lacks = facts.mode() & needed != needed && !rustix::process::geteuid().is_root();
        let own_mode = lacks.then_some(facts.mode() & 0o7777);
        own_mode
            .into_iter()
            .try_for_each(|mode| set_mode(&path, mode | needed))?;
        Ok(Self {
            file: File::open(path)?,
            own_mode,
        })
    }
}

impl Drop for Readable {
    fn drop(&mut self) {
        self.own_mode
            .into_iter()
            .for_each(|mode| drop(self.file.set_permissions(fs::Permissions::from_mode(mode))));
    }
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}
