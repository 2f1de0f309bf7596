//! Describes what is at a path, and lists directories.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use sandboxd_proto::{
    Reason, Result,
    daemon::{Entry, EntryKind, ListResponse, StatResponse},
    transport::CHUNK,
};

use super::{io_failure, resolve::resolve};
use crate::blocking::Replies;

pub(super) fn stat(path: &Path) -> Result<StatResponse> {
    let resolved = resolve(path).map_err(io_failure("find", path))?;
    let entry = match describe(&resolved) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        entry => Some(entry.map_err(io_failure("find", path))?),
    };
    let resolved_path = resolved.into_os_string().into_string().map_err(|_| {
        Reason::InvalidInput
            .because(format!(
                "{} leads to a name that is not UTF-8",
                path.display()
            ))
            .hint("rename that file")
    })?;
    Ok(StatResponse {
        resolved_path,
        entry,
    })
}

pub(super) fn list(directory: &Path, replies: &Replies<ListResponse>) -> Result<()> {
    let mut names = Vec::new();
    for entry in fs::read_dir(directory).map_err(io_failure("list", directory))? {
        names.push(entry.map_err(io_failure("list", directory))?.file_name());
    }
    names.sort_unstable();
    let mut entries = Vec::new();
    let mut bytes = 0;
    for name in names {
        let entry = match describe(&directory.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            entry => entry.map_err(io_failure("list", directory))?,
        };
        bytes += entry.name.len() + entry.link_target.len() + 16;
        entries.push(entry);
        if bytes >= CHUNK {
            replies.send(ListResponse {
                entries: std::mem::take(&mut entries),
            })?;
            bytes = 0;
        }
    }
    replies.send(ListResponse { entries })
}

fn describe(path: &Path) -> io::Result<Entry> {
    let metadata = fs::symlink_metadata(path)?;
    let (kind, link_target) = match metadata.file_type() {
        kind if kind.is_symlink() => (EntryKind::Link, fs::read_link(path).unwrap_or_default()),
        kind if kind.is_dir() => (EntryKind::Folder, Default::default()),
        kind if kind.is_file() => (EntryKind::File, Default::default()),
        _ => (EntryKind::Unspecified, Default::default()),
    };
    Ok(Entry {
        name: path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        kind: kind.into(),
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        link_target: link_target.to_string_lossy().into_owned(),
    })
}
