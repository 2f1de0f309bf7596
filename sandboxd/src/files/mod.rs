//! Reads and changes files.
//!
//! Every change goes through [`replace`], on a path whose symlinks [`resolve`] has resolved. An [`edit`] computes the
//! new bytes with [`splice`], and uses [`excerpts`] to show the change or explain why there was none.
//! [`regions`] merges several changes into one diff, and [`closest`] finds what a text without a match may have meant.

mod acting_user;
mod archive;
mod closest;
mod content;
mod edit;
mod excerpts;
mod list;
mod many;
mod regions;
mod replace;
pub(crate) mod resolve;
mod service;
mod splice;
mod text;

use std::{fmt, fs::File, io, path::Path, sync::Arc};

use rustix::fs::{Mode, OFlags};
use sandboxd_proto::{Detail, Failure, Reason, Result};

pub(crate) use self::{
    content::{Text, load},
    replace::{Draft, PathLock, check_hash, copy_hashed, locate},
    text::{has_cr_endings, is_malformed, utf32_name},
};
use crate::setup::DaemonContext;

/// The largest file that can be edited. A read hashes no larger one, since only edits need the hash.
const MAX_EDIT_BYTES: u64 = 256 << 20;

/// Implements the file, archive and notebook services.
#[derive(Clone)]
pub(crate) struct Files {
    pub context: Arc<DaemonContext>,
}

/// Opens a regular file. A pipe or a device could block for ever, or never end.
pub(crate) fn open(path: &Path) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file =
        File::from(rustix::fs::open(path, flags, Mode::empty()).map_err(io_failure("read", path))?);
    require_regular(path, &file.metadata().map_err(io_failure("read", path))?)?;
    Ok(file)
}

fn require_regular(path: &Path, metadata: &std::fs::Metadata) -> Result<()> {
    let shown = path.display();
    if metadata.is_dir() {
        return Err(Reason::InvalidInput
            .because(format!("{shown} is a directory"))
            .hint("list it, and name a file in it")
            .detail(Detail::File(libc::EISDIR)));
    }
    if !metadata.is_file() {
        return Err(Reason::InvalidInput
            .because(format!(
                "{shown} is a device, a pipe or a socket, not a file"
            ))
            .detail(Detail::File(libc::EINVAL)));
    }
    Ok(())
}

/// Returns a function for `map_err` that reports "cannot VERB PATH".
pub(crate) fn io_failure<E: Into<io::Error>>(verb: &str, path: &Path) -> impl Fn(E) -> Failure {
    move |error| file_failure(format_args!("{verb} {}", path.display()), error.into())
}

/// Like `Failure::io`, and also carries the errno, which tells clients that the cause is among the sandbox's own files.
fn file_failure(action: impl fmt::Display, error: io::Error) -> Failure {
    use io::ErrorKind as Kind;
    // An error that has been given a path keeps only its kind.
    let errno = error.raw_os_error().or(match error.kind() {
        Kind::NotFound => Some(libc::ENOENT),
        Kind::PermissionDenied => Some(libc::EACCES),
        Kind::ReadOnlyFilesystem => Some(libc::EROFS),
        Kind::AlreadyExists => Some(libc::EEXIST),
        Kind::IsADirectory => Some(libc::EISDIR),
        Kind::NotADirectory => Some(libc::ENOTDIR),
        Kind::StorageFull => Some(libc::ENOSPC),
        Kind::QuotaExceeded => Some(libc::EDQUOT),
        Kind::InvalidFilename => Some(libc::ENAMETOOLONG),
        Kind::InvalidInput => Some(libc::EINVAL),
        _ => None,
    });
    Failure {
        detail: errno.map(Detail::File),
        ..Failure::io(action, error)
    }
}
