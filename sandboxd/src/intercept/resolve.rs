//! Walks a path as the kernel would for the caller.
//!
//! The kernel cannot do this for the broker. It would take `/proc/self` for the daemon, and would let the caller at the
//! daemon's own memory and descriptors. So the broker follows each symbolic link itself.

use std::{
    ffi::{OsStr, OsString},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::PathBuf,
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Stat},
    io::Errno,
};

use super::{caller::Caller, request::PathAt};

/// The kernel's own limit.
const MAX_LINKS: u32 = 40;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const DIRECTORY: OFlags = HANDLE.union(OFlags::DIRECTORY);

/// A name in a directory. A file may or may not be there.
pub(crate) struct Entry {
    pub directory: OwnedFd,
    /// The name keeps the trailing slash of the path, so that the kernel gives the errors that go with one.
    pub name: OsString,
}

impl Entry {
    pub(crate) fn stat(&self) -> Result<Stat, Errno> {
        fs::statat(&self.directory, self.bare_name(), AtFlags::SYMLINK_NOFOLLOW)
    }

    pub(crate) fn open_path(&self) -> Result<OwnedFd, Errno> {
        fs::openat(
            &self.directory,
            self.bare_name(),
            HANDLE | OFlags::NOFOLLOW,
            Mode::empty(),
        )
    }

    pub(crate) fn path(&self) -> Result<PathBuf, Errno> {
        Ok(real_path(&self.directory)?.join(self.bare_name()))
    }

    pub(crate) fn bare_name(&self) -> &OsStr {
        OsStr::from_bytes(
            self.name
                .as_bytes()
                .strip_suffix(b"/")
                .unwrap_or(self.name.as_bytes()),
        )
    }
}

/// Where a path leads.
pub(crate) enum Resolved {
    Existing(OwnedFd),
    Missing(Entry),
}

pub(crate) struct Resolver {
    caller: Caller,
    links_followed: u32,
}

impl Resolver {
    pub(crate) fn new(caller: Caller) -> Self {
        Self {
            caller,
            links_followed: 0,
        }
    }

    /// Resolves all but the last name of a path.
    pub(crate) fn entry(&mut self, at: &PathAt) -> Result<Entry, Errno> {
        let is_absolute = at.path.as_bytes().starts_with(b"/");
        let start = if is_absolute {
            root()?
        } else {
            self.caller.descriptor(at.directory)?
        };
        self.walk(start, at.path.as_bytes())
    }

    /// Resolves the last name too. With `follow`, a symbolic link there is followed.
    pub(crate) fn finish(&mut self, entry: Entry, follow: bool) -> Result<Resolved, Errno> {
        let must_be_dir = entry.name.as_bytes().ends_with(b"/");
        let file = match entry.open_path() {
            Err(Errno::NOENT) => return Ok(Resolved::Missing(entry)),
            opened => opened?,
        };
        let resolved = if (follow || must_be_dir) && file_type(&file)?.is_symlink() {
            self.follow(entry)?
        } else {
            Resolved::Existing(file)
        };
        match resolved {
            Resolved::Existing(file) if must_be_dir && !file_type(&file)?.is_dir() => {
                Err(Errno::NOTDIR)
            }
            Resolved::Missing(_) if must_be_dir => Err(Errno::NOENT),
            resolved => Ok(resolved),
        }
    }

    /// Refuses a file in the daemon's own part of `/proc`, unless the daemon itself asks.
    pub(crate) fn refuse_daemon_internals(&self, file: &OwnedFd) -> Result<(), Errno> {
        if !is_on_proc(file)? {
            return Ok(());
        }
        let path = real_path(file)?;
        let owner = path
            .iter()
            .nth(2)
            .and_then(|name| name.to_str()?.parse().ok());
        match owner {
            Some(thread_id) if (Caller { thread_id }).is_daemon() && !self.caller.is_daemon() => {
                Err(Errno::ACCESS)
            }
            _ => Ok(()),
        }
    }

    fn walk(&mut self, mut directory: OwnedFd, path: &[u8]) -> Result<Entry, Errno> {
        if path.is_empty() {
            return Err(Errno::NOENT);
        }
        let mut names = path
            .split(|byte| *byte == b'/')
            .filter(|name| !name.is_empty());
        let mut last_name = names.next_back().unwrap_or(b".").to_vec();
        for name in names {
            directory = self.enter(directory, OsStr::from_bytes(name))?;
        }
        if path.ends_with(b"/") {
            last_name.push(b'/');
        }
        Ok(Entry {
            directory,
            name: OsString::from_vec(last_name),
        })
    }

    fn enter(&mut self, directory: OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
        match fs::openat(
            &directory,
            name,
            DIRECTORY | OFlags::NOFOLLOW,
            Mode::empty(),
        ) {
            // A symbolic link gives this error too.
            Err(Errno::NOTDIR) => {}
            opened => return opened,
        }
        let mut name = name.to_owned();
        name.push("/");
        match self.finish(Entry { directory, name }, true)? {
            Resolved::Existing(inner) => Ok(inner),
            Resolved::Missing(_) => Err(Errno::NOENT),
        }
    }

    fn follow(&mut self, link: Entry) -> Result<Resolved, Errno> {
        self.links_followed += 1;
        if self.links_followed > MAX_LINKS {
            return Err(Errno::LOOP);
        }
        if is_on_proc(&link.directory)? {
            return self.follow_on_proc(&link).map(Resolved::Existing);
        }
        let target = fs::readlinkat(&link.directory, link.bare_name(), Vec::new())?;
        let start = if target.as_bytes().starts_with(b"/") {
            root()?
        } else {
            link.directory
        };
        let entry = self.walk(start, target.as_bytes())?;
        self.finish(entry, true)
    }

    /// A link such as `/proc/PID/fd/1` leads to an open file, which may have no path. Only the kernel can follow it.
    fn follow_on_proc(&self, link: &Entry) -> Result<OwnedFd, Errno> {
        self.refuse_daemon_internals(&link.directory)?;
        if matches!(link.bare_name().as_bytes(), b"self" | b"thread-self") {
            return fs::openat(
                &link.directory,
                self.caller.thread_id.to_string(),
                DIRECTORY,
                Mode::empty(),
            );
        }
        fs::openat(&link.directory, link.bare_name(), HANDLE, Mode::empty())
    }
}

/// A path that leads to exactly this open file.
pub(crate) fn proc_fd_path(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

pub(crate) fn real_path(file: &OwnedFd) -> Result<PathBuf, Errno> {
    Ok(OsString::from_vec(fs::readlink(proc_fd_path(file), Vec::new())?.into_bytes()).into())
}

pub(crate) fn file_type(file: impl AsFd) -> Result<FileType, Errno> {
    Ok(FileType::from_raw_mode(fs::fstat(file)?.st_mode))
}

fn is_on_proc(file: &OwnedFd) -> Result<bool, Errno> {
    Ok(fs::fstatfs(file)?.f_type == fs::PROC_SUPER_MAGIC)
}

/// Every process of the sandbox has the same root, since none may call `chroot`.
fn root() -> Result<OwnedFd, Errno> {
    fs::open("/", DIRECTORY, Mode::empty())
}
