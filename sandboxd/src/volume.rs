//! `sandboxd pack-volume`: writes a directory to standard output as a tar archive that keeps owners, modes and hard links.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io::{self, BufWriter, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use sandboxd_proto::{Failure, Result, transport::CHUNK};
use tar::{Builder, EntryType, Header, HeaderMode};

/// Archives `directory` under the name `top`, which may be `.`.
pub(crate) fn pack(directory: &Path, top: &Path) -> Result<()> {
    let write_error = |error| Failure::io("write the archive", error);
    // `Stdout` would flush at every line feed.
    let stdout = rustix::io::dup(io::stdout()).map_err(|error| write_error(error.into()))?;
    let mut writer = Writer {
        builder: Builder::new(BufWriter::with_capacity(CHUNK, File::from(stdout))),
        first_names: HashMap::new(),
    };
    // The dot makes the kernel follow `directory` if it is a link.
    let mut pending = vec![(directory.join("."), top.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let children = writer
            .append(&path, &name)
            .map_err(|error| Failure::io(format_args!("archive {}", path.display()), error))?;
        for child in children {
            pending.push((path.join(&child), name.join(&child)));
        }
    }
    let mut output = writer.builder.into_inner().map_err(write_error)?;
    output.flush().map_err(write_error)
}

struct Writer {
    builder: Builder<BufWriter<File>>,
    /// The name under which each file with several links was archived, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl Writer {
    /// Appends one entry, and returns the names in it if it is a directory. Sockets and devices are left out.
    fn append(&mut self, path: &Path, name: &Path) -> io::Result<Vec<PathBuf>> {
        let metadata = fs::symlink_metadata(path)?;
        let kind = metadata.file_type();
        if kind.is_socket() || kind.is_char_device() || kind.is_block_device() {
            return Ok(Vec::new());
        }
        let mut header = Header::new_gnu();
        header.set_metadata_in_mode(&metadata, HeaderMode::Complete);
        header.as_old_mut().name = self.name_field(name, EntryType::GNULongName)?;
        if kind.is_symlink() {
            let target = fs::read_link(path)?;
            header.as_old_mut().linkname = self.name_field(&target, EntryType::GNULongLink)?;
        } else if let Some(first) = self.earlier_name(&metadata, name) {
            header.set_entry_type(EntryType::Link);
            header.set_size(0);
            header.as_old_mut().linkname = self.name_field(&first, EntryType::GNULongLink)?;
        }
        header.set_cksum();
        if header.entry_type().is_file() {
            // The host can change a mounted file meanwhile, and the entry must still have the size in its header.
            let content = File::open(path)?.chain(io::repeat(0)).take(metadata.len());
            self.builder.append(&header, content)?;
        } else {
            self.builder.append(&header, io::empty())?;
        }
        if !kind.is_dir() {
            return Ok(Vec::new());
        }
        fs::read_dir(path)?
            .map(|entry| Ok(entry?.file_name().into()))
            .collect()
    }

    /// Returns the name of an earlier link to the same file. The first link is remembered.
    fn earlier_name(&mut self, metadata: &Metadata, name: &Path) -> Option<PathBuf> {
        if !metadata.is_file() || metadata.nlink() == 1 {
            return None;
        }
        let inode = (metadata.dev(), metadata.ino());
        let first = self.first_names.entry(inode).or_insert_with(|| name.into());
        (first != name).then(|| first.clone())
    }

    /// Returns a header's field for `name`, after appending an extension of type `long` if it does not fit.
    /// The `tar` crate's own setters drop a leading `./`, by which the controller finds withheld files.
    fn name_field(&mut self, name: &Path, long: EntryType) -> io::Result<[u8; 100]> {
        let bytes = name.as_os_str().as_bytes();
        let mut field = [0; 100];
        let length = bytes.len().min(field.len());
        field[..length].copy_from_slice(&bytes[..length]);
        if bytes.len() > length {
            let mut header = Header::new_gnu();
            header.set_entry_type(long);
            header.set_size(bytes.len() as u64);
            self.builder.append_data(&mut header, "@LongLink", bytes)?;
        }
        Ok(field)
    }
}
