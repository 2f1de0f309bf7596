//! Git, on the host. The credential is used here, and only packs and refs cross to a sandbox.
//!
//! A [`Forge`] says which repositories may be reached, and how. Each is kept in a [`mirror`], which gives a [`source`]
//! to [`deliver`] from. What comes out of a sandbox goes into a [`quarantine`], where it is checked, and from where it
//! is [`push`]ed. It never enters a mirror. Host git opens no repository that a sandbox can write.

mod contents;
pub mod deliver;
mod forge;
mod lfs;
mod mirror;
mod names;
pub mod origin;
mod pack;
pub mod pulls;
pub mod push;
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
    quarantine::{Pieces, Quarantine, object_ids},
};

/// What the git operations of all sandboxes share.
pub struct GitStore {
    mirrors: mirror::Mirrors,
    /// Holds the quarantines.
    scratch: PathBuf,
}

/// The host, as the git operations of one sandbox see it.
pub struct GitHost {
    pub shared: Arc<GitStore>,
    pub net: Arc<Net>,
    /// For the addresses that a forge names for its LFS files.
    pub storage: Guard,
    pub secrets: Arc<Secrets>,
}

impl GitStore {
    pub fn open(state: &Path) -> Result<Self> {
        let (mirrors, scratch) = (state.join("git/mirrors"), state.join("git/scratch"));
        let prepare = || {
            sandboxd_archive::remove_tree(&scratch)?;
            [&mirrors, &scratch]
                .into_iter()
                .try_for_each(std::fs::create_dir_all)
        };
        prepare().map_err(cannot)?;
        Ok(Self {
            mirrors: mirror::Mirrors::new(mirrors, scratch.clone()),
            scratch,
        })
    }

    /// Deletes the mirrors that have long been unused.
    pub fn prune(&self) {
        self.mirrors.prune();
    }
}

fn cannot(error: std::io::Error) -> Failure {
    Failure::io("keep git's files on the host", error)
}
