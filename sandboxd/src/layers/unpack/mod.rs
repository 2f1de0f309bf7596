//! Unpacks the tar archive of an image's layer.
//!
//! Each path is opened one name at a time, and no link is followed. The process is also chrooted into the layer, so that a
//! mistake here or in the tar reader could still reach nothing else.

mod attributes;
mod content;
mod cursor;
mod headers;

use std::{
    env,
    ffi::OsStr,
    fs::File,
    io::{self, BufReader, Read},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, OFlags},
    io::Errno,
};
use sandboxd_archive::{MAX_DEPTH, has_disk_space};
use sandboxd_proto::{Failure, Reason, Result, daemon::UnpackLayer};
use tar::{Archive, Entry, EntryType};

use self::{
    attributes::Attributes,
    content::Content,
    cursor::Cursor,
    headers::{HeaderRecorder, Record},
};
use super::{
    files::{
        OPAQUE_MARKER, WHITEOUT_PREFIX, add_whiteout, is_whiteout, make_opaque, open_directory,
    },
    files_of,
};
use crate::jail::Step;

/// The most that one entry's headers may take, with its long names and its extended attributes.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// What each file and directory counts toward the layer's limit, in addition to its content.
const ENTRY_BYTES: u64 = 4096;
const BLOCK_BYTES: usize = 512;
const BUFFER_BYTES: usize = 256 << 10;

/// `other_users` is the number of users and groups that this namespace has besides root.
pub(super) fn unpack(request: &UnpackLayer, other_users: u32, input: File) -> Result<()> {
    rustix::process::chroot(files_of(&request.layer)).step("enter the layer")?;
    env::set_current_dir("/").step("enter the layer")?;
    let mut unpacker = Unpacker {
        cursor: Cursor::new(open_directory(CWD, "/").step("open the layer")?),
        other_users,
        remaining_bytes: request.max_bytes,
        buffer: vec![0; BUFFER_BYTES],
    };

    let headers = HeaderRecorder::new();
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    for entry in Archive::new(headers.watch(&mut input))
        .entries()
        .map_err(damaged)?
    {
        let mut entry = entry.map_err(damaged)?;
        let added = headers
            .begin_content()
            .and_then(|records| unpacker.add(&mut entry, records));
        added.map_err(|error| {
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            Failure::io(format_args!("unpack {:?}", format!("{path:.200}")), error)
        })?;
        // The content of an entry that was skipped must not count as the next one's headers.
        let unread = io::copy(&mut entry.take(unpacker.remaining_bytes), &mut io::sink());
        unpacker.remaining_bytes -= unread.map_err(damaged)?;
        headers.end_content();
    }
    unpacker.cursor.enter(&[]).step("set the times")?;
    // The layer's digest also covers the padding after the archive's end.
    io::copy(&mut input, &mut io::sink()).map_err(damaged)?;
    Ok(())
}

/// The error for an entry that no layer may have.
fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}

fn parse_number(text: &[u8]) -> io::Result<u64> {
    let number = String::from_utf8_lossy(text).parse();
    number.map_err(|_| invalid("a number in its headers is damaged"))
}

fn damaged(error: io::Error) -> Failure {
    Reason::InvalidInput.because(format!(
        "it is not a valid tar archive: {:.200}",
        error.to_string()
    ))
}

struct Unpacker {
    cursor: Cursor,
    other_users: u32,
    remaining_bytes: u64,
    buffer: Vec<u8>,
}

impl Unpacker {
    fn add(&mut self, entry: &mut Entry<'_, impl Read>, records: Vec<Record>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        self.charge(ENTRY_BYTES)?;
        // The controller checks the space for the content, and cannot tell how many directories and inodes that needs.
        if !has_disk_space(self.cursor.directory(), 0) {
            let problem = "the disk of the controller's state is full";
            return Err(io::Error::new(io::ErrorKind::StorageFull, problem));
        }
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let attributes = Attributes::read(entry.header(), records, self.other_users)?;
        let path = match attributes.sparse.name.as_ref().or(attributes.path.as_ref()) {
            Some(name) => name.clone(),
            None => entry.path()?.into_owned(),
        };
        let names = split(&path)?;
        // The root's own attributes never show in an overlay.
        let Some((name, parents)) = names.split_last() else {
            return Ok(());
        };
        let is_in_dev = parents.first().is_some_and(|first| *first == "dev");
        if kind.is_character_special() || kind.is_block_special() {
            // A jail covers /dev with its own.
            if is_in_dev {
                return Ok(());
            }
            return Err(invalid("it is a device outside /dev"));
        }
        // AUFS left its own bookkeeping in old images, in directories with such names.
        if parents.iter().any(|parent| hidden_by(parent).is_some()) {
            return Ok(());
        }

        let created = self.cursor.enter(parents)?;
        self.charge(created * ENTRY_BYTES)?;
        if *name == OPAQUE_MARKER {
            return Ok(make_opaque(self.cursor.directory())?);
        }
        if let Some(hidden) = hidden_by(name) {
            return hide(self.cursor.directory(), hidden);
        }
        if kind.is_dir() {
            return self.add_directory(name, &attributes);
        }
        // A later entry replaces an earlier one.
        remove(self.cursor.directory(), name, &names)?;
        match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.add_file(name, entry, &attributes)
            }
            EntryType::Symlink => {
                fs::symlinkat(
                    link_target(entry, &attributes)?,
                    self.cursor.directory(),
                    *name,
                )?;
                attributes.apply_at(self.cursor.directory(), name)
            }
            EntryType::Link => match self.add_hard_link(name, &link_target(entry, &attributes)?) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && is_in_dev => Ok(()),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Err(invalid(
                    "it is a hard link to a file that is not in its layer",
                )),
                outcome => outcome,
            },
            EntryType::Fifo => {
                let directory = self.cursor.directory();
                fs::mknodat(directory, *name, FileType::Fifo, Mode::RUSR, 0)?;
                let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW;
                attributes.apply_owner_and_mode(fs::openat(
                    directory,
                    *name,
                    flags,
                    Mode::empty(),
                )?)?;
                attributes.apply_time_at(directory, name)
            }
            _ => Err(invalid("it has an unknown type")),
        }
    }

    fn charge(&mut self, bytes: u64) -> io::Result<()> {
        let Some(remaining) = self.remaining_bytes.checked_sub(bytes) else {
            let problem = "the layer is larger than images.max_layer_size";
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
        };
        self.remaining_bytes = remaining;
        Ok(())
    }

    fn add_directory(&mut self, name: &OsStr, attributes: &Attributes) -> io::Result<()> {
        let parent = self.cursor.directory();
        let mut hides_lower = false;
        if let Ok(stat) = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)
            && !FileType::from_raw_mode(stat.st_mode).is_dir()
        {
            fs::unlinkat(parent, name, AtFlags::empty())?;
            hides_lower = true;
        }
        match fs::mkdirat(parent, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        let directory = open_directory(parent, name)?;
        if hides_lower {
            make_opaque(&directory)?;
        }
        attributes.apply(&directory)
    }

    fn add_file(
        &mut self,
        name: &OsStr,
        entry: &mut Entry<'_, impl Read>,
        attributes: &Attributes,
    ) -> io::Result<()> {
        let content = Content::of(entry, &attributes.sparse)?;
        self.charge(content.size)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let file = File::from(fs::openat(
            self.cursor.directory(),
            name,
            flags,
            Mode::RUSR,
        )?);
        content.write(entry, &file, &mut self.buffer)?;
        attributes.apply(&file)
    }

    fn add_hard_link(&self, name: &OsStr, target: &Path) -> io::Result<()> {
        let names = split(target)?;
        let Some((target_name, parents)) = names.split_last() else {
            return Err(invalid("it is a hard link to a directory"));
        };
        let source = self.cursor.open(parents)?;
        let stat = fs::statat(&source, *target_name, AtFlags::SYMLINK_NOFOLLOW)?;
        if is_whiteout(&stat) || FileType::from_raw_mode(stat.st_mode).is_dir() {
            return Err(Errno::NOENT.into());
        }
        let directory = self.cursor.directory();
        Ok(fs::linkat(
            &source,
            *target_name,
            directory,
            name,
            AtFlags::empty(),
        )?)
    }
}

/// The names in a path. An absolute path starts at the layer's root.
fn split(path: &Path) -> io::Result<Vec<&OsStr>> {
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => names.push(name),
            Component::ParentDir => return Err(invalid("it names a path with `..` in it")),
            _ => {}
        }
    }
    if names.len() > MAX_DEPTH {
        return Err(invalid(format!("it is nested more than {MAX_DEPTH} deep")));
    }
    Ok(names)
}

fn link_target(entry: &Entry<'_, impl Read>, attributes: &Attributes) -> io::Result<PathBuf> {
    if let Some(target) = &attributes.link_target {
        return Ok(target.clone());
    }
    match entry.link_name()? {
        Some(target) => Ok(target.into_owned()),
        None => Err(invalid("it is a link to nothing")),
    }
}

/// The name that `name` hides, if it is a whiteout.
fn hidden_by(name: &OsStr) -> Option<&OsStr> {
    let hidden = name.as_bytes().strip_prefix(WHITEOUT_PREFIX.as_bytes())?;
    Some(OsStr::from_bytes(hidden))
}

/// Hides `name` of the lower layers. What this layer has under that name stays.
fn hide(directory: &OwnedFd, name: &OsStr) -> io::Result<()> {
    if ["", ".", ".."].iter().any(|special| name == *special) {
        return Err(invalid("it is a whiteout that names no file"));
    }
    if hidden_by(name).is_some() {
        return Ok(());
    }
    match add_whiteout(directory, name) {
        Err(Errno::EXIST) => match open_directory(directory, name) {
            Ok(existing) => Ok(make_opaque(&existing)?),
            Err(Errno::NOTDIR | Errno::LOOP) => Ok(()),
            Err(error) => Err(error.into()),
        },
        outcome => Ok(outcome?),
    }
}

/// Removes whatever `directory` has under `name`. `names` is the whole path, whose directories have been opened as such.
fn remove(directory: &OwnedFd, name: &OsStr, names: &[&OsStr]) -> io::Result<()> {
    match fs::unlinkat(directory, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => sandboxd_archive::remove_tree(&PathBuf::from_iter(names)),
        Err(error) => Err(error.into()),
    }
}
