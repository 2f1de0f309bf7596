//! Writes a layer as the tar archive that an image has for it. The same layer always gives the same bytes.

use std::{
    collections::HashMap,
    ffi::CStr,
    fs::File,
    io::{self, BufWriter, Read, Write},
    os::fd::{AsFd, OwnedFd},
};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Stat};
use sandboxd_archive::{MAX_DEPTH, list_names};
use tar::{Builder, EntryType, Header};

use super::{
    files::{
        OPAQUE_MARKER, PAX_XATTR_PREFIX, WHITEOUT_PREFIX, extended_attributes, is_opaque,
        is_portable_attribute, is_whiteout, open_directory,
    },
    files_of,
};

const BUFFER_BYTES: usize = 256 << 10;

/// Writes the archive to standard output. Sockets are left out.
pub(super) fn pack(layer: &str) -> io::Result<()> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut packer = Packer {
        archive: Builder::new(BufWriter::with_capacity(BUFFER_BYTES, output)),
        first_paths: HashMap::new(),
    };
    packer.add_children(&open_directory(CWD, files_of(layer))?, b"", 1)?;
    packer.archive.into_inner()?.flush()
}

struct Packer {
    archive: Builder<BufWriter<File>>,
    /// For each inode that has several names, the one that is already in the archive.
    first_paths: HashMap<u64, Vec<u8>>,
}

/// An entry's header, with the PAX records for what does not fit in it.
struct Entry {
    header: Header,
    records: Vec<(String, Vec<u8>)>,
}

impl Packer {
    /// `prefix` is the directory's path, with a slash at its end.
    fn add_children(&mut self, directory: &OwnedFd, prefix: &[u8], depth: usize) -> io::Result<()> {
        let mut names = list_names(directory)?;
        names.sort();
        for name in names {
            if depth > MAX_DEPTH {
                return Err(unfit(prefix, "is nested too deeply"));
            }
            self.add(directory, prefix, &name, depth)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        parent: &OwnedFd,
        prefix: &[u8],
        name: &CStr,
        depth: usize,
    ) -> io::Result<()> {
        let stat = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let mut path = [prefix, name.to_bytes()].concat();
        if is_whiteout(&stat) {
            return self
                .add_marker(&[prefix, WHITEOUT_PREFIX.as_bytes(), name.to_bytes()].concat());
        }
        if name.to_bytes().starts_with(WHITEOUT_PREFIX.as_bytes()) {
            return Err(unfit(
                &path,
                "has a name that an image reserves for deleted files",
            ));
        }
        let kind = FileType::from_raw_mode(stat.st_mode);
        if !kind.is_dir() && !kind.is_socket() && stat.st_nlink > 1 {
            if let Some(first) = self.first_paths.get(&stat.st_ino) {
                let entry = Entry::of(EntryType::Link, &path, &stat).linked_to(first);
                return self.append(entry, io::empty());
            }
            self.first_paths.insert(stat.st_ino, path.clone());
        }
        match kind {
            FileType::Directory => {
                path.push(b'/');
                let directory = open_directory(parent, name)?;
                let entry =
                    Entry::of(EntryType::Directory, &path, &stat).with_attributes_of(&directory)?;
                self.append(entry, io::empty())?;
                if is_opaque(&directory) {
                    self.add_marker(&[&path, OPAQUE_MARKER.as_bytes()].concat())?;
                }
                self.add_children(&directory, &path, depth + 1)
            }
            FileType::RegularFile => {
                let file = fs::openat(
                    parent,
                    name,
                    OFlags::RDONLY | OFlags::NOFOLLOW,
                    Mode::empty(),
                )?;
                let mut entry =
                    Entry::of(EntryType::Regular, &path, &stat).with_attributes_of(&file)?;
                entry.header.set_size(stat.st_size as u64);
                self.append(entry, File::from(file))
            }
            FileType::Symlink => {
                let target = fs::readlinkat(parent, name, Vec::new())?;
                let entry =
                    Entry::of(EntryType::Symlink, &path, &stat).linked_to(target.as_bytes());
                self.append(entry, io::empty())
            }
            FileType::Fifo => self.append(Entry::of(EntryType::Fifo, &path, &stat), io::empty()),
            _ => Ok(()),
        }
    }

    fn add_marker(&mut self, path: &[u8]) -> io::Result<()> {
        self.append(Entry::new(EntryType::Regular, path), io::empty())
    }

    fn append(&mut self, mut entry: Entry, content: impl Read) -> io::Result<()> {
        if !entry.records.is_empty() {
            let records = entry.records.iter();
            self.archive
                .append_pax_extensions(records.map(|(key, value)| (key.as_str(), &value[..])))?;
        }
        entry.header.set_cksum();
        self.archive.append(&entry.header, content)
    }
}

impl Entry {
    fn new(kind: EntryType, path: &[u8]) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_size(0);
        header.set_mode(0);
        header.set_uid(0);
        header.set_gid(0);
        let mut records = Vec::new();
        if !fill(&mut header.as_old_mut().name, path) {
            records.push(("path".into(), path.into()));
        }
        Self { header, records }
    }

    fn of(kind: EntryType, path: &[u8], stat: &Stat) -> Self {
        let mut entry = Self::new(kind, path);
        entry.header.set_mode(stat.st_mode & 0o7777);
        entry.header.set_uid(stat.st_uid.into());
        entry.header.set_gid(stat.st_gid.into());
        entry.header.set_mtime(stat.st_mtime.max(0) as u64);
        if stat.st_mtime_nsec != 0 {
            let time = format!("{}.{:09}", stat.st_mtime, stat.st_mtime_nsec);
            entry.records.push(("mtime".into(), time.into()));
        }
        entry
    }

    fn linked_to(mut self, target: &[u8]) -> Self {
        if !fill(&mut self.header.as_old_mut().linkname, target) {
            self.records.push(("linkpath".into(), target.into()));
        }
        self
    }

    fn with_attributes_of(mut self, file: &OwnedFd) -> io::Result<Self> {
        for (name, value) in extended_attributes(file, is_portable_attribute)? {
            let name = String::from_utf8_lossy(&name);
            self.records
                .push((format!("{PAX_XATTR_PREFIX}{name}"), value));
        }
        Ok(self)
    }
}

/// Copies as much of `text` as fits into a header's field. Returns whether that was all of it.
fn fill(field: &mut [u8], text: &[u8]) -> bool {
    let length = text.len().min(field.len());
    field[..length].copy_from_slice(&text[..length]);
    length == text.len()
}

fn unfit(path: &[u8], problem: &str) -> io::Error {
    let path = format!("/{:.200}", String::from_utf8_lossy(path));
    io::Error::new(io::ErrorKind::InvalidData, format!("{path:?} {problem}"))
}
