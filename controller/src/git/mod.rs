//! Git, on the host. The credential is used here, and only packs and refs cross to a sandbox.
//!
//! A [`Forge`] says which repositories may be reached, and how. Each is kept in a [`mirror`], which gives a [`source`]
//! to [`deliver`] from. What comes out of a sandbox goes into a [`quarantine`], where it is checked, and from where it
//! is [`push`]ed. It never enters a mirror. Host git opens no repository that a sandbox can write.

pub(crate) mod command;
mod contents;
pub(crate) mod deliver;
mod forge;
mod lfs;
mod mirror;
mod names;
pub(crate) mod origin;
mod pack;
pub(crate) mod pulls;
pub(crate) mod push;
mod quarantine;
mod source;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use sandboxd_proto::{Failure, Result};

pub(crate) use self::{
    command::check_installed,
    forge::Forge,
    names::{ObjectId, RefName, RepoName},
    origin::without_credentials,
    quarantine::{Pieces, Quarantine, object_ids},
};
use crate::{
    net::{Guard, Net},
    secrets::Secrets,
};

/// What the git operations of all sandboxes share.
pub(crate) struct GitStore {
    mirrors: mirror::Mirrors,
    /// Holds the quarantines.
    scratch: PathBuf,
}

/// The host, as the git operations of one sandbox see it.
pub(crate) struct GitHost {
    pub shared: Arc<GitStore>,
    pub net: Arc<Net>,
    /// For the addresses that a forge names for its LFS files.
    pub storage: Guard,
    pub secrets: Arc<Secrets>,
}

impl GitStore {
    pub(crate) fn open(state: &Path) -> Result<Self> {
        let (mirrors, scratch) = (state.join("git/mirrors"), state.join("git/scratch"));
        let prepare = || {
            sandboxd_archive::remove_tree(&scratch)?;
            [&mirrors, &scratch].into_iter().try_for_each(std::fs::create_dir_all)
        };
        prepare().map_err(cannot)?;
        Ok(Self { mirrors: mirror::Mirrors::new(mirrors, scratch.clone()), scratch })
    }

    /// Deletes the mirrors that have long been unused.
    pub(crate) fn prune(&self) {
        self.mirrors.prune();
    }
}

fn cannot(error: std::io::Error) -> Failure {
    Failure::io("keep git's files on the host", error)
}
