//! Git operations on the host. The forge's token is used only here: a sandbox exchanges nothing but packs and refs.
//!
//! - A [`Forge`] says which repositories may be reached, at which URL and with which token.
//! - Into a sandbox: each repository is cached in a bare mirror, from which [`deliver`] clones and fetches.
//! - Out of a sandbox: objects are validated in a [`Quarantine`], and [`push`] sends them from there to the forge. They
//!   never enter a mirror.
//!
//! Git on the host never opens a repository that a sandbox can write to.

mod contents;
pub mod deliver;
mod forge;
mod forge_error;
mod lfs;
mod mirror;
mod names;
pub mod origin;
mod pack;
pub mod pulls;
pub mod push;
mod pushed;
mod quarantine;
mod source;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use sandboxctl_host::{
    net::{Guard, Net},
    secrets::Secrets,
};
use sandboxd_proto::{Failure, Result};

pub use self::{
    forge::Forge,
    names::{ObjectId, RefName, RepoName},
    quarantine::{ByteStream, Quarantine, object_ids},
};

/// The mirrors and temporary files on the host, shared by all sandboxes.
pub struct GitStore {
    mirrors: mirror::Mirrors,
    /// Holds quarantines and unfinished mirrors. Emptied at startup.
    scratch: PathBuf,
}

/// The host resources that one sandbox's git operations use.
pub struct GitHost {
    pub shared: Arc<GitStore>,
    pub net: Arc<Net>,
    /// Restricts LFS requests that the forge directs to other servers, such as object storage.
    pub storage: Guard,
    pub secrets: Arc<Secrets>,
}

impl GitStore {
    pub fn open(state: &Path) -> Result<Self> {
        let mirrors = state.join("git/mirrors");
        let scratch = state.join("git/scratch");
        sandboxd_archive::remove_tree(&scratch).map_err(storage_error)?;
        std::fs::create_dir_all(&mirrors).map_err(storage_error)?;
        std::fs::create_dir_all(&scratch).map_err(storage_error)?;
        Ok(Self {
            mirrors: mirror::Mirrors::new(mirrors, scratch.clone()),
            scratch,
        })
    }

    /// Deletes the mirrors that have not been used for 30 days.
    pub fn prune(&self) {
        self.mirrors.prune();
    }
}

fn storage_error(error: std::io::Error) -> Failure {
    Failure::io("keep git's files on the host", error)
}
