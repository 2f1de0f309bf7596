//! Extracts a tar archive over existing files, as `ADD` does. Unlike in a layer's archive, no name has a special meaning.

use std::{
    fs::File,
    io::{self, BufReader, ErrorKind, Read, Seek},
    path::{Component, Path, PathBuf},
};

use flate2::bufread::MultiGzDecoder;
use rustix::fs::Timespec;
use sandboxd_proto::daemon::Ids;
use tar::{Archive, EntryType, Header};

use super::target::{Attributes, Target};

const GZIP: &[u8] = b"\x1f\x8b\x08";
const UNSUPPORTED_COMPRESSIONS: [(&str, &[u8]); 3] = [
    ("bzip2", b"BZh"),
    ("xz", b"\xfd7zXZ\0"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
];

/// Returns the uncompressed content of a file that is a tar archive. That depends on the content, and not on the name.
pub(super) fn open_archive(mut file: &File) -> io::Result<Option<Box<dyn Read + '_>>> {
    let mut start = Vec::new();
    file.take(8).read_to_end(&mut start)?;
    for (name, magic) in UNSUPPORTED_COMPRESSIONS {
        if start.starts_with(magic) {
            let problem =
                format!("ADD does not support {name}; use COPY, and extract the file with RUN");
            return Err(io::Error::new(ErrorKind::InvalidInput, problem));
        }
    }
    file.rewind()?;
    let mut content: Box<dyn Read> = if start.starts_with(GZIP) {
        Box::new(MultiGzDecoder::new(BufReader::new(file)))
    } else {
        Box::new(BufReader::new(file))
    };
    let mut block = [0; 512];
    if content.read_exact(&mut block).is_err() || !is_header(&block) {
        return Ok(None);
    }
    Ok(Some(Box::new(io::Cursor::new(block).chain(content))))
}

fn is_header(block: &[u8; 512]) -> bool {
    let mut header = Header::from_byte_slice(block).clone();
    let stated = header.cksum().ok();
    header.set_cksum();
    stated == header.cksum().ok()
}

/// Devices are left out, since a sandbox could not use them.
pub(super) fn extract(archive: impl Read, directory: &Path, target: &mut Target) -> io::Result<()> {
    for entry in Archive::new(archive).entries()? {
        let mut entry = entry?;
        let kind = entry.header().entry_type();
        let path = below(directory, &entry.path()?)?;
        if path == directory || kind == EntryType::XGlobalHeader {
            continue;
        }
        let attributes = attributes(entry.header())?;
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        target.create_directories(path.parent().unwrap_or(directory))?;
        match kind {
            EntryType::Directory => target.directory(&path, attributes)?,
            EntryType::Symlink => target.symlink(&path, &link, attributes)?,
            EntryType::Link => target.hard_link(&path, &below(directory, &link)?)?,
            EntryType::Fifo => target.pipe(&path, attributes)?,
            EntryType::Char | EntryType::Block => {}
            _ => {
                let size = entry.size();
                target.file(&path, size, attributes, |mut file| {
                    if io::copy(&mut entry, &mut file)? < size {
                        return Err(invalid("the archive ends in the middle of a file"));
                    }
                    Ok(())
                })?;
            }
        }
    }
    Ok(())
}

fn below(directory: &Path, name: &Path) -> io::Result<PathBuf> {
    let mut path = directory.to_owned();
    for component in name.components() {
        match component {
            Component::Normal(part) => path.push(part),
            Component::ParentDir => return Err(invalid("a name in the archive has `..`")),
            _ => {}
        }
    }
    Ok(path)
}

/// Some writers leave the owner and the time blank.
fn attributes(header: &Header) -> io::Result<Attributes> {
    let id = |id: io::Result<u64>| {
        u32::try_from(id.unwrap_or(0))
            .map_err(|_| invalid("an owner in the archive is out of range"))
    };
    Ok(Attributes {
        owner: Ids {
            uid: id(header.uid())?,
            gid: id(header.gid())?,
        },
        mode: header.mode()?,
        modified: Some(Timespec {
            tv_sec: header.mtime().unwrap_or(0).try_into().unwrap_or(0),
            tv_nsec: 0,
        }),
    })
}

fn invalid(problem: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem)
}
