//! Sends changes as whole files, from which the host can merge.

use std::{
    fs::{self, File},
    io::{self, Cursor, ErrorKind, Read, Write},
    os::unix::{ffi::OsStringExt, fs::OpenOptionsExt},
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
    Ok(in_memory(file, blob.content().to_vec()))
}

/// The file itself, since what git stores may have other line endings, or be an LFS pointer.
fn in_work_tree(repository: &Repository, file: &DiffFile) -> Result<Content> {
    let (Some(top), Some(relative)) = (repository.workdir(), file.path()) else {
        return Err(Reason::Internal.because("a changed file has no path"));
    };
    let path = top.join(relative);
    let open = || {
        if file.mode() == FileMode::Link {
            return Ok(in_memory(
                file,
                fs::read_link(&path)?.into_os_string().into_vec(),
            ));
        }
        let opened = File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(&path)?;
        let version = FileVersion {
            mode: file.mode().into(),
            size: opened.metadata()?.len(),
        };
        io::Result::Ok(Content {
            version,
            data: Box::new(opened),
        })
    };
    match open() {
        // A sparse checkout leaves the file out.
        Err(error) if error.kind() == ErrorKind::NotFound => stored(repository, file),
        opened => {
            opened.map_err(|error| Failure::io(format_args!("read {}", path.display()), error))
        }
    }
}

fn in_memory(file: &DiffFile, data: Vec<u8>) -> Content {
    Content {
        version: FileVersion {
            mode: file.mode().into(),
            size: data.len() as u64,
        },
        data: Box::new(Cursor::new(data)),
    }
}
