//! Opens files below a directory that a sandbox may be changing at the same time.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

pub struct Root {
    /// Absolute, with no symbolic link in it.
    pub path: PathBuf,
    directory: File,
}

impl Root {
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory =
            rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        Ok(Self {
            path: path.to_owned(),
            directory: directory.into(),
        })
    }

    /// Opens a relative path, and follows no symbolic link. The empty path is the directory itself.
    pub fn open_file(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let mode = if flags.contains(OFlags::CREATE) {
            Mode::from_raw_mode(0o666)
        } else {
            Mode::empty()
        };
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let strictly_below = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(rustix::fs::openat2(
            &self.directory,
            Path::new(".").join(path),
            flags,
            mode,
            strictly_below,
        )?
        .into())
    }

    pub fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.open_file(path, OFlags::PATH)?.metadata()
    }

    /// Reads the first `limit` bytes of a regular file.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let file = self.open_file(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it is not a regular file",
            ));
        }
        let mut content = Vec::new();
        file.take(limit).read_to_end(&mut content)?;
        Ok(content)
    }

    /// The relative form of an absolute path, if it lies in this directory.
    pub fn relative(&self, path: &Path) -> Option<PathBuf> {
        path.strip_prefix(&self.path).ok().map(Path::to_owned)
    }
}

/// The way from a path to the file that it stands for.
pub(super) struct ResolvedPath {
    /// Each symbolic link on the way.
    pub links: Vec<PathBuf>,
    /// Where the way ends. No file need be there.
    pub end: PathBuf,
}

impl ResolvedPath {
    pub(super) fn of(absolute: &Path) -> Self {
        let mut resolved = Self {
            links: Vec::new(),
            end: PathBuf::new(),
        };
        resolved.follow(absolute);
        resolved
    }

    fn follow(&mut self, path: &Path) {
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => {
                    self.end.pop();
                }
                _ => {
                    self.end.push(part);
                    if self.links.len() < MAX_LINKS
                        && let Ok(target) = fs::read_link(&self.end)
                    {
                        self.links.push(self.end.clone());
                        self.end.pop();
                        self.follow(&target);
                    }
                }
            }
        }
    }
}
