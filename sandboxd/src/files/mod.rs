//! Reads and changes files.
//!
//! Every change goes through [`replace`], on a path whose symlinks [`resolve`] has resolved. An [`edit`] computes the
//! new bytes with [`splice`], and uses [`excerpts`] to show the change or explain why there was none.

mod archive;
mod edit;
mod excerpts;
mod list;
mod replace;
pub(crate) mod resolve;
mod service;
mod splice;
mod text;

use std::{fs::File, io, path::Path, sync::Arc};

use rustix::fs::{Mode, OFlags};
use sandboxd_proto::{Failure, Reason, Result};

pub(crate) use self::{
    edit::{Text, load},
    replace::{Draft, PathLock, check_hash, copy_hashed, locate},
    text::is_malformed,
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
            .hint("list it, and name a file in it"));
    }
    if !metadata.is_file() {
        return Err(Reason::InvalidInput.because(format!(
            "{shown} is a device, a pipe or a socket, not a file"
        )));
    }
    Ok(())
}

/// Returns a function for `map_err` that reports "cannot VERB PATH".
pub(crate) fn io_failure<E: Into<io::Error>>(verb: &str, path: &Path) -> impl Fn(E) -> Failure {
    move |error| Failure::io(format_args!("{verb} {}", path.display()), error)
}
