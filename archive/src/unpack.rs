//! Reads a tar stream that may be hostile.
//!
//! Every step goes through a directory descriptor and refuses links, so neither the archive nor someone who changes the
//! destination meanwhile can lead a write elsewhere.

use std::{
    cell::Cell,
    ffi::{CString, OsStr, OsString},
    fs::File,
    io::{self, ErrorKind, Read},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags},
    io::Errno,
};
use tar::EntryType;

use crate::{
    ENTRY_COST, MAX_DEPTH,
    exclude::Excluder,
    merge::{EntryRef, SplitLinks, merge},
    remove::{DIR_FLAGS, remove_tree},
    with_path,
};

/// The unpacked item's name inside the hidden directory.
const ITEM: &str = "item";
/// The maximum size of one entry's headers. The tar reader holds them in memory.
const MAX_HEADER_BYTES: u64 = 64 * 1024;

/// An unpacked item that is not yet in place. Dropping it leaves the destination as it was.
pub struct Staged {
    staging_path: PathBuf,
    staging: OwnedFd,
    /// The directory that receives the item, and the item's name there. "." merges the item into the directory itself.
    directory: OwnedFd,
    name: OsString,
}

impl Staged {
    /// Unpacks entries that all start with `name`, up to `limit` bytes.
    ///
    /// If `destination` is an existing directory or ends in "/", the item goes inside it. Otherwise it becomes the item's
    /// path.
    pub fn unpack(
        input: impl Read,
        name: &str,
        destination: &Path,
        limit: u64,
    ) -> io::Result<Self> {
        if name.is_empty() || name == ".." || name.contains('/') {
            return Err(invalid(format!("{name:?} is not the name of a file")));
        }
        let staged =
            Self::prepare(name, destination).map_err(|error| with_path(destination, error))?;
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let mut archive = tar::Archive::new(LimitedReader {
            input,
            allowance: &allowance,
        });
        let mut writer = EntryWriter::default();
        let mut total = 0_u64;
        for entry in archive.entries()? {
            let mut entry = entry?;
            total = total
                .saturating_add(entry.size())
                .saturating_add(ENTRY_COST * (1 + std::mem::take(&mut writer.implied)));
            if total > limit {
                return Err(io::Error::new(
                    ErrorKind::FileTooLarge,
                    format!("it is larger than {limit} bytes"),
                ));
            }
            allowance.set(entry.size() + MAX_HEADER_BYTES);
            let path = entry.path()?.into_owned();
            let place = staged_path(&path, name).map_err(|error| with_path(&path, error))?;
            writer
                .create(&staged.staging, &place, &mut entry)
                .map_err(|error| with_path(&path, error))?;
            allowance.set(MAX_HEADER_BYTES);
        }
        // The stream must be read to its end, because a sender commits the transfer by ending it.
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        Ok(staged)
    }

    /// Returns the directory that receives the item, and the item's name there.
    pub fn destination(&self) -> (&Path, &OsStr) {
        (
            self.staging_path.parent().unwrap_or(&self.staging_path),
            &self.name,
        )
    }

    /// Drops each entry below the item that `is_protected`. Returns the dropped entries that would have changed
    /// something.
    ///
    /// `is_protected` takes a path relative to the item, and whether a directory arrives there.
    pub fn exclude(&self, is_protected: impl Fn(&Path, bool) -> bool) -> io::Result<Vec<PathBuf>> {
        let Ok(source) = fs::openat(&self.staging, ITEM, DIR_FLAGS, Mode::empty()) else {
            return Ok(Vec::new());
        };
        let target = fs::openat(&self.directory, &self.name, DIR_FLAGS, Mode::empty()).ok();
        let mut excluder = Excluder {
            is_protected: &is_protected,
            discarded: &self.staging,
            discarded_count: 0,
            excluded: Vec::new(),
        };
        excluder.walk(&source, target.as_ref(), Path::new(""))?;
        Ok(excluder.excluded)
    }

    /// Moves the item into place. Directories merge, and a file replaces a file and takes over its permissions.
    ///
    /// If a directory meets a file, or a read-only file would get other content, nothing changes.
    pub fn commit(self) -> io::Result<SplitLinks> {
        let source = EntryRef {
            directory: &self.staging,
            name: &CString::new(ITEM)?,
        };
        let target = EntryRef {
            directory: &self.directory,
            name: &CString::new(self.name.as_bytes())?,
        };
        merge(source, target, Path::new(&self.name))
    }

    fn prepare(name: &str, destination: &Path) -> io::Result<Self> {
        if destination.as_os_str().as_bytes().ends_with(b"/") {
            std::fs::create_dir_all(destination)?;
        }
        let (directory, name) = match (destination.parent(), destination.file_name()) {
            (Some(parent), Some(own)) if !destination.is_dir() => {
                (Path::new(".").join(parent), own)
            }
            _ => (destination.to_owned(), OsStr::new(name)),
        };
        let opened = fs::open(
            &directory,
            DIR_FLAGS.difference(OFlags::NOFOLLOW),
            Mode::empty(),
        )
        .map_err(|error| match error {
            Errno::NOENT => io::Error::new(
                ErrorKind::NotFound,
                "its directory is missing; a path that ends in / is made",
            ),
            other => other.into(),
        })?;
        let existing = fs::statat(&opened, name, AtFlags::SYMLINK_NOFOLLOW)
            .map(|stat| FileType::from_raw_mode(stat.st_mode));
        if existing.is_ok_and(|kind| !kind.is_file() && !kind.is_dir()) {
            return Err(invalid(
                "a link, a pipe or a device is there; name a file or a directory",
            ));
        }
        let staging_path = tempfile::Builder::new()
            .prefix(".sandboxd-")
            .tempdir_in(&directory)?
            .keep();
        let staging = fs::open(&staging_path, DIR_FLAGS, Mode::empty())?;
        Ok(Self {
            staging_path,
            staging,
            directory: opened,
            name: name.to_owned(),
        })
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // Cleanup errors are ignored, so that the transfer's own outcome is reported.
        let _ = remove_tree(&self.staging_path);
    }
}

/// Returns an entry's path inside the hidden directory.
fn staged_path(path: &Path, name: &str) -> io::Result<PathBuf> {
    let mut parts = path.components().filter(|part| *part != Component::CurDir);
    if name != "." && parts.next() != Some(Component::Normal(name.as_ref())) {
        return Err(invalid(format!("it is not part of {name}")));
    }
    let mut place = PathBuf::from(ITEM);
    for (depth, part) in parts.enumerate() {
        match part {
            Component::Normal(_) if depth >= MAX_DEPTH => {
                return Err(invalid("it is nested too deeply"));
            }
            Component::Normal(part) => place.push(part),
            _ => return Err(invalid("it leads out of the destination")),
        }
    }
    Ok(place)
}

/// Creates entries. Keeps the last entry's directory open, since the next one is likely to share it.
#[derive(Default)]
struct EntryWriter {
    last: Option<(PathBuf, OwnedFd)>,
    /// The number of parent directories that were created without an entry of their own.
    implied: u64,
}

impl EntryWriter {
    fn create(
        &mut self,
        top: &OwnedFd,
        place: &Path,
        entry: &mut tar::Entry<'_, impl Read>,
    ) -> io::Result<()> {
        let directory = self.open(top, place.parent().unwrap_or(place))?;
        let name = place.file_name().unwrap_or_default();
        let mode = Mode::from_raw_mode(entry.header().mode()? & 0o777);
        match entry.header().entry_type() {
            EntryType::Directory => Ok(fs::fchmod(
                open_or_create_dir(directory, name)?,
                mode | Mode::RWXU,
            )?),
            // The sender follows a link that it is given, so the item is never a link. A link in its place would redirect
            // the next copy.
            EntryType::Symlink if place != Path::new(ITEM) => Ok(fs::symlinkat(
                entry.link_name()?.unwrap_or_default().as_ref(),
                directory,
                name,
            )?),
            EntryType::Regular => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file =
                    File::from(fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?);
                let size = entry.size();
                let mut content = io::BufReader::with_capacity(buffer_size(size), &mut *entry);
                if io::copy(&mut content, &mut file)? != size {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "the archive ends inside it",
                    ));
                }
                fs::fchmod(&file, mode)?;
                let modified = SystemTime::UNIX_EPOCH
                    .checked_add(Duration::from_secs(entry.header().mtime()?));
                if let Some(time) = modified {
                    file.set_modified(time)?;
                }
                Ok(())
            }
            _ => Err(invalid("it is not a file, a directory or a symbolic link")),
        }
    }

    fn open(&mut self, top: &OwnedFd, path: &Path) -> io::Result<&OwnedFd> {
        let opened = match self.last.take() {
            Some((last_path, directory)) if last_path == path => (last_path, directory),
            _ => (path.to_owned(), self.open_from_top(top, path)?),
        };
        let (_, directory) = self.last.insert(opened);
        Ok(directory)
    }

    /// Opens `path` one component at a time, creating the directories that are missing.
    fn open_from_top(&mut self, top: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
        let mut directory = top.try_clone()?;
        for name in path {
            if fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW).is_err() {
                self.implied += 1;
            }
            directory = open_or_create_dir(&directory, name)?;
        }
        Ok(directory)
    }
}

fn buffer_size(file_size: u64) -> usize {
    file_size.clamp(1, 256 * 1024) as usize
}

/// Opens a directory, making it if need be.
fn open_or_create_dir(parent: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    match fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
        Ok(()) | Err(Errno::EXIST) => Ok(fs::openat(parent, name, DIR_FLAGS, Mode::empty())?),
        Err(error) => Err(error.into()),
    }
}

/// A reader that fails once more has been read than the current entry can account for.
struct LimitedReader<'a, R> {
    input: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance
            .set(left.ok_or_else(|| invalid("the archive has an oversized header or trailer"))?);
        Ok(length)
    }
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Builds an archive. Each line is an entry: its kind, its name, and its content or target. Absolute paths start at
    /// `top`.
    fn archive(lines: &[u8], top: &Path) -> Option<Vec<u8>> {
        let within = |path: &[u8]| {
            if path.starts_with(b"/") {
                [top.as_os_str().as_bytes(), path].concat()
            } else {
                path.to_vec()
            }
        };
        let mut builder = tar::Builder::new(Vec::new());
        for line in lines.split(|byte| *byte == b'\n') {
            let mut words = line.split(|byte| *byte == b' ');
            let mut header = tar::Header::new_gnu();
            let kind = EntryType::new(*words.next()?.first()?);
            let name = within(words.next()?);
            let rest = within(words.next()?);
            let fields = header.as_old_mut();
            fields.name.get_mut(..name.len())?.copy_from_slice(&name);
            fields
                .linkname
                .get_mut(..rest.len())?
                .copy_from_slice(&rest);
            let content = if kind.is_symlink() || kind.is_hard_link() || kind.is_dir() {
                &[]
            } else {
                &rest[..]
            };
            header.set_entry_type(kind);
            header.set_mode(0o755);
            header.set_size(content.len() as u64);
            header.set_cksum();
            builder.append(&header, content).ok()?;
        }
        builder.into_inner().ok()
    }

    #[test]
    fn fuzzed_archives_change_nothing_outside_their_item_and_nothing_at_all_if_refused() {
        let samples = [
            "5 item/d -\n0 item/d/a text\n2 item/l ../../away\n0 item/m x",
            "2 item/l /away\n5 item/k/l -\n0 item/./b ..\nL - item/long\n0 item/c x",
            "0 item/old new\n1 item/h /away\n0 item/planted/x y",
        ];
        let top = tempfile::tempdir().unwrap();
        // The destination is nested deeply, so that even a broken unpacker stays inside `top`.
        let away = top.path().join("away");
        let middle = top.path().join("a/a/a/a/a");
        let item = middle.join("item");
        std::fs::create_dir_all(&away).unwrap();
        std::fs::create_dir_all(&middle).unwrap();
        let count = |directory: &Path| std::fs::read_dir(directory).unwrap().count();
        sandboxd_fuzz::run(&samples, |lines| {
            let climbs = lines.windows(2).filter(|pair| pair == b"..").count();
            if climbs >= 5 {
                return false;
            }
            let Some(archive) = archive(lines, &middle) else {
                return false;
            };
            remove_tree(&item).unwrap();
            std::fs::create_dir(&item).unwrap();
            symlink(&away, item.join("planted")).unwrap();
            std::fs::write(item.join("old"), "old").unwrap();
            let landed =
                Staged::unpack(&archive[..], "item", &middle, 1 << 20).and_then(Staged::commit);
            for directory in middle.ancestors().take(5) {
                assert_eq!(count(directory), 1);
            }
            assert_eq!(count(top.path()) + count(&away), 2);
            if landed.is_err() {
                assert_eq!(count(&item), 2);
                assert_eq!(std::fs::read(item.join("old")).unwrap(), b"old");
            }
            landed.is_ok()
        });
    }
}
