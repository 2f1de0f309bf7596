//! Copies a stack of layers into one layer that has the same effect.
//!
//! This merges the layers of a long chain of snapshots. It also copies the upper layer of a sandbox that must keep
//! running. Given the [`Manifest`] of such a copy, the next one writes only what has changed, as a layer to put on top.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, HashMap},
    ffi::{CStr, CString, OsStr},
    fs::File,
    io::{self, ErrorKind},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Stat},
    io::Errno,
};
use sandboxd_archive::{MAX_DEPTH, copy_content, list_names};
use sandboxd_proto::daemon::{CopyLayers, LayerReport};

use super::{
    files::{self, open_directory},
    files_of,
    manifest::{self, ListedFile, Listing, Manifest, Stamp},
};

/// The bytes that each entry counts toward the limit, in addition to its content.
const ENTRY_COST: u64 = 4096;

pub(super) fn copy(request: &CopyLayers) -> io::Result<LayerReport> {
    manifest::ignore_broken_leases()?;
    rustix::process::umask(Mode::empty());
    let mut sources = Vec::new();
    for layer in request.sources.iter().rev() {
        sources.push(open_directory(CWD, files_of(layer))?);
    }
    let top = open_directory(CWD, files_of(&request.target))?;
    let previous = match &request.previous {
        Some(layer) => Manifest::read(layer)?,
        None => Manifest::default(),
    };
    let mut copier = Copier {
        top: &top,
        previous: &previous,
        manifest: request.live.then(Manifest::default),
        began_ns: Stamp::of(&fs::fstat(&top)?).changed_ns,
        remaining: request.max_bytes,
        entries: 0,
        hard_links: HashMap::new(),
    };
    let directory = Directory {
        sources,
        target: Target::Top(&top),
        path: PathBuf::new(),
        opaque: false,
        earlier: previous.directories.get(""),
        keeps_whiteouts: !request.bottom,
    };
    copier.copy_directory(&directory, 0)?;
    if let Some(manifest) = &copier.manifest {
        manifest.write(&request.target)?;
    }
    Ok(LayerReport {
        bytes: request.max_bytes - copier.remaining,
        entries: copier.entries,
        ..Default::default()
    })
}

struct Copier<'a> {
    top: &'a OwnedFd,
    previous: &'a Manifest,
    /// `None` if the sources will not change again.
    manifest: Option<Manifest>,
    /// The file system's time when the target was created. A file that is as new can change again within the same tick.
    began_ns: i64,
    remaining: u64,
    entries: u64,
    /// The first copy of each file that has several names, by inode.
    hard_links: HashMap<u64, PathBuf>,
}

/// One directory as the sources show it together.
struct Directory<'a> {
    /// Topmost first.
    sources: Vec<OwnedFd>,
    target: Target<'a>,
    path: PathBuf,
    /// The sources hide this directory of the layers below them.
    opaque: bool,
    /// What the previous copy found here, if the target is to hold only the differences.
    earlier: Option<&'a Listing>,
    /// The sources' whiteouts here may hide something.
    keeps_whiteouts: bool,
}

/// A directory of the copy. It is created on first use, so that a subtree without changes costs no write.
enum Target<'a> {
    Top(&'a OwnedFd),
    Below {
        parent: &'a Target<'a>,
        name: &'a CStr,
        created: OnceCell<OwnedFd>,
    },
}

impl Target<'_> {
    fn existing(&self) -> Option<&OwnedFd> {
        match self {
            Self::Top(top) => Some(top),
            Self::Below { created, .. } => created.get(),
        }
    }

    fn open(&self) -> Result<&OwnedFd, Errno> {
        match self {
            Self::Top(top) => Ok(top),
            Self::Below {
                parent,
                name,
                created,
            } => {
                if let Some(directory) = created.get() {
                    return Ok(directory);
                }
                let parent = parent.open()?;
                fs::mkdirat(parent, *name, Mode::RWXU)?;
                let directory = open_directory(parent, *name)?;
                Ok(created.get_or_init(|| directory))
            }
        }
    }
}

impl Copier<'_> {
    fn copy_directory(&mut self, directory: &Directory<'_>, depth: usize) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                format!("directories are nested more than {MAX_DEPTH} deep"),
            ));
        }
        let mut listing = Listing {
            opaque: directory.opaque,
            entries: Vec::new(),
        };
        for (name, source_index) in topmost_sources(&directory.sources)? {
            let source = &directory.sources[source_index];
            let stat = match fs::statat(source, &name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                stat => stat?,
            };
            let stamp = self.copy_entry(directory, source_index, &name, &stat, depth)?;
            listing.entries.push(ListedFile {
                name: name.into_bytes(),
                stamp: stamp.filter(|stamp| stamp.changed_ns < self.began_ns),
            });
        }
        if let Some(earlier) = directory.earlier {
            for file in &earlier.entries {
                if listing.find(&file.name).is_none() {
                    files::add_whiteout(directory.target.open()?, &file.name[..])?;
                }
            }
        }
        if let Some(target) = directory.target.existing() {
            let source = &directory.sources[0];
            files::copy_attributes(source, &fs::fstat(source)?, target)?;
        }
        if let Some(manifest) = &mut self.manifest {
            manifest.directories.insert(key(&directory.path), listing);
        }
        Ok(())
    }

    /// Returns the entry's stamp, if a later change is sure to alter it.
    fn copy_entry(
        &mut self,
        directory: &Directory<'_>,
        source_index: usize,
        name: &CStr,
        stat: &Stat,
        depth: usize,
    ) -> io::Result<Option<Stamp>> {
        let stamp = Stamp::of(stat);
        let earlier = directory
            .earlier
            .and_then(|listing| listing.find(name.to_bytes()));
        let has_changed = earlier.is_none_or(|earlier| earlier.stamp != Some(stamp));
        if has_changed {
            self.entries += 1;
            self.charge(ENTRY_COST)?;
        }
        if FileType::from_raw_mode(stat.st_mode).is_dir() {
            let previous = self.previous;
            let mut child = subdirectory(directory, source_index, name)?;
            if earlier.is_some() {
                let listing = previous.directories.get(&key(&child.path));
                child.earlier = listing.filter(|listing| listing.opaque == child.opaque);
            }
            // A directory that is copied whole must also hide what the previous copy has under its name.
            if child.earlier.is_none() && (child.opaque || earlier.is_some()) {
                files::make_opaque(child.target.open()?)?;
                child.keeps_whiteouts = false;
            }
            if has_changed {
                child.target.open()?;
            }
            self.copy_directory(&child, depth + 1)?;
        } else if has_changed {
            let path = directory.path.join(OsStr::from_bytes(name.to_bytes()));
            let source = &directory.sources[source_index];
            let is_settled = self
                .copy_leaf(source, name, stat, directory, &path)
                .map_err(|error| {
                    io::Error::new(error.kind(), format!("/{}: {error}", path.display()))
                })?;
            return Ok(is_settled.then_some(stamp));
        }
        Ok(Some(stamp))
    }

    /// Copies anything but a directory. Returns false if the file can change without a new stamp.
    fn copy_leaf(
        &mut self,
        source: &OwnedFd,
        name: &CStr,
        stat: &Stat,
        directory: &Directory<'_>,
        path: &Path,
    ) -> io::Result<bool> {
        if files::is_whiteout(stat) {
            if directory.keeps_whiteouts || directory.earlier.is_some() {
                files::add_whiteout(directory.target.open()?, name)?;
            }
            return Ok(true);
        }
        let target = directory.target.open()?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        if kind.is_file() {
            return self.copy_file(source, name, target, path);
        }
        if kind.is_symlink() {
            fs::symlinkat(fs::readlinkat(source, name, Vec::new())?, target, name)?;
        } else {
            fs::mknodat(target, name, kind, Mode::from_raw_mode(stat.st_mode), 0)?;
        }
        files::copy_attributes_at(target, name, stat)?;
        Ok(true)
    }

    fn copy_file(
        &mut self,
        source: &OwnedFd,
        name: &CStr,
        target: &OwnedFd,
        path: &Path,
    ) -> io::Result<bool> {
        // A hostile sandbox may have put a pipe in the file's place, which must not block.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let original = File::from(fs::openat(source, name, flags, Mode::empty())?);
        let stat = fs::fstat(&original)?;
        let is_settled = self.manifest.is_none() || !manifest::may_be_mapped(&original, &stat);
        if let Some(first) = self.hard_links.get(&stat.st_ino) {
            fs::linkat(self.top, first, target, name, AtFlags::empty())?;
            return Ok(is_settled);
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let copy = File::from(fs::openat(target, name, flags, Mode::RUSR | Mode::WUSR)?);
        copy_content(&original, stat.st_size as u64, &copy, |bytes| {
            self.charge(bytes)
        })?;
        files::copy_attributes(&original, &stat, &copy)?;
        if stat.st_nlink > 1 {
            self.hard_links.insert(stat.st_ino, path.to_owned());
        }
        Ok(is_settled)
    }

    fn charge(&mut self, bytes: u64) -> io::Result<()> {
        self.remaining = self.remaining.checked_sub(bytes).ok_or_else(|| {
            io::Error::new(
                ErrorKind::FileTooLarge,
                "they are larger than the most that a snapshot may copy",
            )
        })?;
        Ok(())
    }
}

/// Lists the names in any of the sources, each with the index of the topmost source that has it.
fn topmost_sources(sources: &[OwnedFd]) -> io::Result<BTreeMap<CString, usize>> {
    let mut names = BTreeMap::new();
    for (index, source) in sources.iter().enumerate() {
        for name in list_names(source)? {
            names.entry(name).or_insert(index);
        }
    }
    Ok(names)
}

/// Looks a subdirectory up as overlayfs does: in each source from `first` down, until one hides the rest.
fn subdirectory<'a>(
    parent: &'a Directory<'a>,
    first: usize,
    name: &'a CStr,
) -> io::Result<Directory<'a>> {
    let mut sources = vec![open_directory(&parent.sources[first], name)?];
    let mut opaque = files::is_opaque(&sources[0]);
    for source in &parent.sources[first + 1..] {
        if opaque {
            break;
        }
        match open_directory(source, name) {
            Ok(directory) => {
                opaque = files::is_opaque(&directory);
                sources.push(directory);
            }
            Err(Errno::NOENT) => {}
            Err(Errno::NOTDIR | Errno::LOOP) => opaque = true,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(Directory {
        sources,
        target: Target::Below {
            parent: &parent.target,
            name,
            created: OnceCell::new(),
        },
        path: parent.path.join(OsStr::from_bytes(name.to_bytes())),
        opaque,
        earlier: None,
        keeps_whiteouts: parent.keeps_whiteouts,
    })
}

/// The key of a directory in a [`Manifest`].
fn key(path: &Path) -> String {
    hex::encode(path.as_os_str().as_bytes())
}
