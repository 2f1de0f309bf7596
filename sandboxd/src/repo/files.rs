//! Sends changes as whole files, from which the host can merge.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Cursor, ErrorKind, Read, Write},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
};

use git2::{Diff, DiffFile, FileMode, Repository};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{ChangedFile, FileVersion, SendResponse},
};

use super::{git_error, send::writer};
use crate::blocking::Replies;

struct Content {
    version: FileVersion,
    data: Box<dyn Read>,
}

pub(super) fn send(
    repository: &Repository,
    diff: &Diff,
    replies: &Replies<SendResponse>,
) -> Result<()> {
    let is_file = |file: &DiffFile| file.exists() && file.mode() != FileMode::Commit;
    for delta in diff.deltas() {
        let old = Some(delta.old_file()).filter(is_file);
        let new = Some(delta.new_file()).filter(is_file);
        let Some(path) = new.as_ref().or(old.as_ref()).and_then(DiffFile::path_bytes) else {
            continue;
        };
        let old = old.map(|file| stored(repository, &file)).transpose()?;
        let new = new
            .map(|file| in_work_tree(repository, &file))
            .transpose()?;
        send_file(path, old, new, replies)?;
    }
    Ok(())
}

/// Sends each of `paths` as it is now, whether or not git ignores it or it is in a nested repository.
pub(super) fn send_current(
    top: &Path,
    paths: &[impl AsRef<[u8]>],
    replies: &Replies<SendResponse>,
) -> Result<()> {
    for path in paths {
        let relative = Path::new(OsStr::from_bytes(path.as_ref()));
        let is_behind_link = relative
            .ancestors()
            .skip(1)
            .any(|parent| !parent.as_os_str().is_empty() && top.join(parent).is_symlink());
        let current = match read(&top.join(relative)) {
            _ if is_behind_link => None,
            Ok(content) => Some(content),
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::IsADirectory
                ) =>
            {
                None
            }
            Err(_) => continue,
        };
        send_file(path.as_ref(), None, current, replies)?;
    }
    Ok(())
}

fn send_file(
    path: &[u8],
    old: Option<Content>,
    new: Option<Content>,
    replies: &Replies<SendResponse>,
) -> Result<()> {
    let changed = ChangedFile {
        path: path.to_vec().into(),
        old: old.as_ref().map(|content| content.version),
        new: new.as_ref().map(|content| content.version),
    };
    replies.send(SendResponse {
        changed: Some(changed),
        ..Default::default()
    })?;
    for content in [old, new].into_iter().flatten() {
        send_content(content, replies).map_err(|error| {
            Failure::io(
                format_args!("send {}", String::from_utf8_lossy(path)),
                error,
            )
        })?;
    }
    Ok(())
}

fn send_content(content: Content, replies: &Replies<SendResponse>) -> io::Result<()> {
    let size = content.version.size;
    let mut output = writer(replies);
    if io::copy(&mut content.data.take(size), &mut output)? != size {
        return Err(io::Error::other("it changed while it was read"));
    }
    output.flush()
}

fn stored(repository: &Repository, file: &DiffFile) -> Result<Content> {
    let blob = repository.find_blob(file.id()).map_err(git_error)?;
    Ok(in_memory(file.mode(), blob.content().to_vec()))
}

/// The file itself, since what git stores may have other line endings, or be an LFS pointer.
fn in_work_tree(repository: &Repository, file: &DiffFile) -> Result<Content> {
    let (Some(top), Some(relative)) = (repository.workdir(), file.path()) else {
        return Err(Reason::Internal.because("a changed file has no path"));
    };
    let path = top.join(relative);
    match read(&path) {
        // A sparse checkout leaves the file out.
        Err(error) if error.kind() == ErrorKind::NotFound => stored(repository, file),
        read => read.map_err(|error| Failure::io(format_args!("read {}", path.display()), error)),
    }
}

/// Opens a regular file, or reads a link.
fn read(path: &Path) -> io::Result<Content> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_symlink() {
        return Ok(in_memory(
            FileMode::Link,
            fs::read_link(path)?.into_os_string().into_vec(),
        ));
    }
    if metadata.is_dir() {
        return Err(ErrorKind::IsADirectory.into());
    }
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)?;
    let mode = if metadata.mode() & 0o100 == 0 {
        FileMode::Blob
    } else {
        FileMode::BlobExecutable
    };
    Ok(Content {
        version: FileVersion {
            mode: mode.into(),
            size: file.metadata()?.len(),
        },
        data: Box::new(file),
    })
}

fn in_memory(mode: FileMode, data: Vec<u8>) -> Content {
    Content {
        version: FileVersion {
            mode: mode.into(),
            size: data.len() as u64,
        },
        data: Box::new(Cursor::new(data)),
    }
}
