//! Writes files, directories and links as a tar stream.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags};
use tar::{EntryType, Header};

use crate::with_path;

/// The name of `path` in an archive: its last component, or "." if it stands for the contents of a directory.
pub fn item_name(path: &str) -> &str {
    match path.trim_end_matches('/').rsplit('/').next() {
        None | Some("" | "." | "..") => ".",
        Some(name) => name,
    }
}

/// Writes a tar stream. Keeps permission bits and modification times, omits owners, and follows no symlink inside a
/// tree.
pub struct Packer<W: Write> {
    builder: tar::Builder<W>,
    skipped: u64,
    /// The content of the files that only stand in for others.
    placeholder: Option<&'static [u8]>,
}

impl<W: Write> Packer<W> {
    pub fn new(output: W) -> Self {
        Self {
            builder: tar::Builder::new(output),
            skipped: 0,
            placeholder: None,
        }
    }

    /// Has [`Self::tree`] leave out each file with exactly this content, and refuse one as its source.
    #[must_use]
    pub fn without_placeholders(self, content: &'static [u8]) -> Self {
        Self {
            placeholder: Some(content),
            ..self
        }
    }

    /// Adds `source`, which may be a link to follow, and everything below it.
    pub fn tree(&mut self, source: &Path, name: &Path) -> io::Result<()> {
        let source = fs::canonicalize(source).map_err(|error| with_path(source, error))?;
        if self.is_placeholder(&source) {
            let error = io::Error::new(
                io::ErrorKind::PermissionDenied,
                "it is withheld from the sandbox",
            );
            return Err(with_path(&source, error));
        }
        let mut pending: Vec<(PathBuf, PathBuf)> = vec![(source, name.to_owned())];
        while let Some((source, name)) = pending.pop() {
            if self.is_placeholder(&source) {
                self.skipped += 1;
            } else if self.entry(&source, &name)?.is_dir() {
                for child in fs::read_dir(&source).map_err(|error| with_path(&source, error))? {
                    let child = child?;
                    pending.push((child.path(), name.join(child.file_name())));
                }
            }
        }
        Ok(())
    }

    /// Adds one file, link or empty directory, and says what it was.
    pub fn entry(&mut self, source: &Path, name: &Path) -> io::Result<fs::FileType> {
        self.append(source, name)
            .map_err(|error| with_path(source, error))
    }

    /// Adds a file with other content than it has on disk.
    pub fn rewritten(&mut self, source: &Path, name: &Path, content: &[u8]) -> io::Result<()> {
        let mut header = header(
            &fs::metadata(source)?,
            EntryType::Regular,
            content.len() as u64,
        );
        self.builder.append_data(&mut header, name, content)
    }

    /// Adds an executable file that is not on disk.
    pub fn executable(&mut self, name: &Path, content: &[u8]) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        self.builder.append_data(&mut header, name, content)
    }

    /// Ends the stream. Returns how many sockets, pipes, devices and placeholders were left out.
    pub fn finish(self) -> io::Result<u64> {
        self.builder.into_inner()?.flush()?;
        Ok(self.skipped)
    }

    fn is_placeholder(&self, path: &Path) -> bool {
        let Some(content) = self.placeholder else {
            return false;
        };
        fs::symlink_metadata(path)
            .is_ok_and(|metadata| metadata.is_file() && metadata.len() == content.len() as u64)
            && fs::read(path).is_ok_and(|actual| actual == content)
    }

    fn append(&mut self, source: &Path, name: &Path) -> io::Result<fs::FileType> {
        let metadata = fs::symlink_metadata(source)?;
        if metadata.is_dir() {
            self.builder.append_data(
                &mut header(&metadata, EntryType::Directory, 0),
                name,
                io::empty(),
            )?;
        } else if metadata.is_symlink() {
            self.append_symlink(&metadata, name, &fs::read_link(source)?)?;
        } else if metadata.is_file() {
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(source, flags, Mode::empty())?);
            let metadata = file.metadata()?;
            let mut content = file.take(metadata.len());
            self.builder.append_data(
                &mut header(&metadata, EntryType::Regular, metadata.len()),
                name,
                &mut content,
            )?;
            if content.limit() > 0 {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "it shrank while it was being copied",
                ));
            }
        } else {
            self.skipped += 1;
        }
        Ok(metadata.file_type())
    }

    fn append_symlink(
        &mut self,
        metadata: &Metadata,
        name: &Path,
        target: &Path,
    ) -> io::Result<()> {
        let mut header = header(metadata, EntryType::Symlink, 0);
        // `append_link` tidies a short target, dropping "./" and "//". The literal form keeps it as it is.
        match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
            Ok(()) => self.builder.append_data(&mut header, name, io::empty()),
            Err(_) => self.builder.append_link(&mut header, name, target),
        }
    }
}

fn header(metadata: &Metadata, kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(metadata.mode() & 0o777);
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    header.set_uid(0);
    header.set_gid(0);
    header
}
