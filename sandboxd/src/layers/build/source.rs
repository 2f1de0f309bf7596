//! Finds and reads the files that a `COPY` takes from a context or an image.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::{fd::OwnedFd, unix::ffi::OsStringExt},
    path::{Path, PathBuf},
};

use globset::GlobBuilder;
use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat},
    io::Errno,
};
use sandboxd_archive::MAX_DEPTH;
use sandboxd_proto::{Reason, Result, daemon::SourceFiles};

use crate::{
    jail::{Step, overlay},
    layers::{files::open_directory, mounted},
};

/// Without `NONBLOCK`, opening a pipe would wait for a writer.
const READ: OFlags = OFlags::RDONLY
    .union(OFlags::NONBLOCK)
    .union(OFlags::CLOEXEC);

pub(super) struct Source {
    root: OwnedFd,
    /// The paths that the patterns stand for, relative to the root.
    pub paths: Vec<PathBuf>,
}

pub(super) struct Entry {
    pub stat: Stat,
    pub content: Content,
}

pub(super) enum Content {
    Directory(OwnedFd),
    File(File),
    Link(PathBuf),
    Pipe,
}

impl Source {
    /// The source stays readable after the process has changed its root.
    pub(super) fn mount(request: &SourceFiles) -> Result<Self> {
        let layers = request.overlay.clone().unwrap_or_default();
        mounted::mount_privately(&layers, None).step("mount the source")?;
        let mut source = Self {
            root: open_directory(CWD, overlay::MOUNT_POINT).step("mount the source")?,
            paths: Vec::new(),
        };
        for pattern in &request.patterns {
            let matches = source.find(pattern)?;
            source.paths.extend(matches);
        }
        Ok(source)
    }

    /// Opens one of [`Self::paths`], and follows any link to it.
    pub(super) fn open(&self, path: &Path) -> Result<Entry> {
        let opened = match self.open_in_root(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => {
                return Err(Reason::NotFound.because(format!("there is no {}", path.display())));
            }
            opened => opened,
        };
        opened
            .and_then(Entry::of)
            .step(format_args!("read {}", path.display()))
    }

    fn open_in_root(&self, path: &Path) -> Result<OwnedFd, Errno> {
        let path = Path::new(".").join(path);
        loop {
            // The kernel gives up on `..` if anything on the machine is renamed or mounted meanwhile.
            match fs::openat2(
                &self.root,
                &path,
                READ,
                Mode::empty(),
                ResolveFlags::IN_ROOT,
            ) {
                Err(Errno::AGAIN) => {}
                opened => return opened,
            }
        }
    }

    /// A pattern with wildcards may match nothing. Any other stands for itself, whether or not that exists.
    fn find(&self, pattern: &str) -> Result<Vec<PathBuf>> {
        let pattern = pattern.trim_start_matches('/');
        if !pattern.contains(['*', '?', '[']) {
            return Ok(vec![pattern.into()]);
        }
        let mut matches = vec![PathBuf::new()];
        for component in pattern.split('/') {
            // Braces are ordinary characters in a Dockerfile.
            let glob = GlobBuilder::new(&component.replace('{', "\\{").replace('}', "\\}"))
                .build()
                .map_err(|error| {
                    Reason::InvalidInput.because(format!(
                        "{pattern} is not a valid pattern: {}",
                        error.kind()
                    ))
                })?;
            let glob = glob.compile_matcher();
            for directory in std::mem::take(&mut matches) {
                let Ok(Entry {
                    content: Content::Directory(opened),
                    ..
                }) = self.open(&directory)
                else {
                    continue;
                };
                for name in
                    sorted_names(&opened).step(format_args!("list {}", directory.display()))?
                {
                    if glob.is_match(&name) {
                        matches.push(directory.join(name));
                    }
                }
            }
        }
        Ok(matches)
    }
}

impl Entry {
    fn of(opened: OwnedFd) -> Result<Self, Errno> {
        let stat = fs::fstat(&opened)?;
        let content = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Content::Directory(opened),
            FileType::RegularFile => Content::File(opened.into()),
            _ => Content::Pipe,
        };
        Ok(Self { stat, content })
    }

    /// Follows no link. Returns `None` for a socket or a device.
    fn at(directory: &OwnedFd, name: &OsStr) -> Result<Option<Self>, Errno> {
        let stat = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => {
                let destination = fs::readlinkat(directory, name, Vec::new())?;
                let content = Content::Link(OsString::from_vec(destination.into_bytes()).into());
                Ok(Some(Self { stat, content }))
            }
            FileType::Directory | FileType::RegularFile | FileType::Fifo => {
                let opened = fs::openat(directory, name, READ | OFlags::NOFOLLOW, Mode::empty())?;
                Self::of(opened).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Visits all that lies below this entry, whose own path is `path`. A directory comes before its content.
    pub(super) fn walk(
        &self,
        path: &Path,
        visit: &mut impl FnMut(&Path, &Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let Content::Directory(directory) = &self.content else {
            return Ok(());
        };
        if path.iter().count() > MAX_DEPTH {
            let problem = format!("its directories are nested more than {MAX_DEPTH} deep");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        for name in sorted_names(directory)? {
            if let Some(child) = Self::at(directory, &name)? {
                let path = path.join(name);
                visit(&path, &child)?;
                child.walk(&path, visit)?;
            }
        }
        Ok(())
    }
}

fn sorted_names(directory: &OwnedFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for name in sandboxd_archive::list_names(directory)? {
        names.push(OsString::from_vec(name.into_bytes()));
    }
    names.sort();
    Ok(names)
}
