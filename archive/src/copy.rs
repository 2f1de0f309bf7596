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

use crate::{ENTRY_COST, MAX_DEPTH, remove::list_names, with_path};

const PIN_FLAGS: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Copies the directory `from` to `to`, up to `limit` bytes. The path `from` must contain no symlink, and no other process
/// may have access to `to`.
///
/// The copy keeps modes, times, holes, hard links, symlinks and pipes, and drops setuid bits, sockets and devices. With
/// `owner`, everything belongs to that user and group.
pub fn copy_tree(from: &Path, to: &Path, owner: Option<(u32, u32)>, limit: u64) -> io::Result<()> {
    let top = File::from(rustix::fs::openat2(
        CWD,
        from,
        PIN_FLAGS | OFlags::DIRECTORY,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?);
    let mut copier = Copier {
        top: to,
        owner,
        remaining: limit,
        hard_links: HashMap::new(),
        deferred_modes: Vec::new(),
    };
    copier.copy_item(&top, to, 0)?;
    for (directory, mode) in copier.deferred_modes {
        set_mode(&directory, mode)?;
    }
    Ok(())
}

/// Copies the first `size` bytes of a file into an empty one, and keeps its holes. `charge` is told the length of each run
/// of data before that is written, and can refuse it.
pub fn copy_content(
    mut from: &File,
    size: u64,
    mut to: &File,
    mut charge: impl FnMut(u64) -> io::Result<()>,
) -> io::Result<()> {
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
        charge(end - start)?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
    to.set_len(size)
}

struct Copier<'a> {
    top: &'a Path,
    owner: Option<(u32, u32)>,
    remaining: u64,
    /// The first copy of each file that has several names.
    hard_links: HashMap<(u64, u64), PathBuf>,
    /// Directories that their owner may not enter, innermost first. Their modes are set last, because a later hard link may
    /// need a path through them.
    deferred_modes: Vec<(PathBuf, u32)>,
}

impl Copier<'_> {
    fn copy_item(&mut self, pinned: &File, to: &Path, depth: usize) -> io::Result<()> {
        let top = self.top;
        let add_path = |error| with_path(to.strip_prefix(top).unwrap_or(to), error);
        let metadata = pinned.metadata()?;
        self.charge(ENTRY_COST)?;
        if metadata.is_dir() {
            if depth > MAX_DEPTH {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "its directories are nested too deeply",
                ));
            }
            let source = Readable::open(pinned, &metadata, 0o500).map_err(add_path)?;
            fs::create_dir(to).map_err(add_path)?;
            for name in list_names(&source.file)? {
                match rustix::fs::openat(&source.file, &name, PIN_FLAGS, Mode::empty()) {
                    Err(Errno::NOENT) => {}
                    child => self.copy_item(
                        &child?.into(),
                        &to.join(OsStr::from_bytes(name.as_bytes())),
                        depth + 1,
                    )?,
                }
            }
        } else if !self.copy_leaf(pinned, &metadata, to).map_err(add_path)? {
            return Ok(());
        }
        self.copy_metadata(to, &metadata).map_err(add_path)
    }

    /// Copies anything but a directory. Returns whether it created a new inode, which then needs its metadata.
    fn copy_leaf(&mut self, pinned: &File, metadata: &Metadata, to: &Path) -> io::Result<bool> {
        if metadata.is_symlink() {
            symlink(
                OsStr::from_bytes(rustix::fs::readlinkat(pinned, c"", Vec::new())?.as_bytes()),
                to,
            )?;
        } else if metadata.file_type().is_fifo() {
            rustix::fs::mknodat(CWD, to, FileType::Fifo, Mode::empty(), 0)?;
        } else if !metadata.is_file() {
            return Ok(false);
        } else if let Some(first) = self.hard_links.get(&(metadata.dev(), metadata.ino())) {
            fs::hard_link(first, to)?;
            return Ok(false);
        } else {
            let source = Readable::open(pinned, metadata, 0o400)?;
            let copy = File::create_new(to)?;
            copy_content(&source.file, metadata.len(), &copy, |bytes| {
                self.charge(bytes)
            })?;
            if metadata.nlink() > 1 {
                self.hard_links
                    .insert((metadata.dev(), metadata.ino()), to.to_owned());
            }
        }
        Ok(true)
    }

    fn copy_metadata(&mut self, copy: &Path, metadata: &Metadata) -> io::Result<()> {
        if let Some((user, group)) = self.owner {
            lchown(copy, Some(user), Some(group))?;
        }
        let time = Timespec {
            tv_sec: metadata.mtime(),
            tv_nsec: metadata.mtime_nsec() as _,
        };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        rustix::fs::utimensat(CWD, copy, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        let mode = metadata.mode() & 0o1777;
        if metadata.is_dir() && mode & 0o100 == 0 {
            self.deferred_modes.push((copy.to_owned(), mode));
        } else if !metadata.is_symlink() {
            set_mode(copy, mode)?;
        }
        Ok(())
    }

    fn charge(&mut self, bytes: u64) -> io::Result<()> {
        if bytes > self.remaining {
            return Err(io::Error::new(
                ErrorKind::FileTooLarge,
                "it is larger than the limit",
            ));
        }
        self.remaining -= bytes;
        Ok(())
    }
}

/// A pinned item, open for reading. If its owner lacks the permission, that is granted until this is dropped.
struct Readable {
    file: File,
    original_mode: Option<u32>,
}

impl Readable {
    fn open(pinned: &File, metadata: &Metadata, needed: u32) -> io::Result<Self> {
        let path = PathBuf::from(format!("/proc/self/fd/{}", pinned.as_raw_fd()));
        let lacks = metadata.mode() & needed != needed && !rustix::process::geteuid().is_root();
        let mut original_mode = None;
        if lacks {
            let mode = metadata.mode() & 0o7777;
            set_mode(&path, mode | needed)?;
            original_mode = Some(mode);
        }
        Ok(Self {
            file: File::open(path)?,
            original_mode,
        })
    }
}

impl Drop for Readable {
    fn drop(&mut self) {
        if let Some(mode) = self.original_mode {
            let _ = self.file.set_permissions(fs::Permissions::from_mode(mode));
        }
    }
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}
