//! Describes a stack as an overlay, and tests whether this machine can mount one.

use std::{fs::File, io, os::unix::fs::fchown, sync::Arc};

use sandboxd_proto::{
    Reason, Result,
    daemon::{Ids, Overlay, layer_job::Work},
    layers::IMAGE_MOUNT_POINTS,
};

use crate::{
    Layers, Owners,
    store::{create_directory, write_error},
};

/// With a snapshot's layers on top, the paths of this many still fit in the one page that mount options can take.
pub const MAX_IMAGE_LAYERS: usize = 190;

/// The layer below every image. It has what a jail mounts on, so that starting a sandbox changes none of its files.
const BASE: &str = "base";

/// What a machine that can mount overlays supports besides.
#[derive(Clone, Copy)]
pub struct OverlaySupport {
    /// Whether the daemon can rename the directories of lower layers.
    pub renames_directories: bool,
}

impl Layers {
    /// The overlay whose upper layer is the top of `stack`.
    pub fn overlay(&self, owners: &Owners, stack: &[String]) -> Overlay {
        let mut lower = stack.to_vec();
        let upper = lower.pop().unwrap_or_default();
        if owners.mode.is_some() {
            lower.insert(0, BASE.into());
        }
        Overlay {
            store: self.directory.to_string_lossy().into_owned(),
            lower,
            upper,
            mapped_owner: None,
            volatile: false,
        }
    }

    /// Fails unless overlays work in the store, for layers of `owners`. With `id_mapped`, they must also work for a
    /// sandbox whose host user is another.
    pub async fn require_overlays(
        self: &Arc<Self>,
        owners: &Owners,
        id_mapped: bool,
    ) -> Result<OverlaySupport> {
        let probe = || self.probe(owners, id_mapped);
        let support = &self.working_overlays[usize::from(id_mapped)];
        support.get_or_try_init(probe).await.copied()
    }

    async fn probe(self: &Arc<Self>, owners: &Owners, id_mapped: bool) -> Result<OverlaySupport> {
        let mut stack = self.create(owners)?;
        let directory = self.files(stack.top()).join("directory");
        create_directory(&directory, Some(owners.host_root)).map_err(write_error)?;
        stack.push(self.create(owners)?);
        let overlay = Overlay {
            mapped_owner: id_mapped.then_some(owners.host_root),
            volatile: true,
            ..self.overlay(owners, &stack)
        };
        let report = self.run(owners, Work::Probe(overlay)).await.map_err(|failure| {
            Reason::Setup
                .because(format!(
                    "overlays do not work in {}, so local sandboxes run no images and their snapshots are copies: {}",
                    self.directory.display(),
                    failure.message
                ))
                .hint("set SANDBOXCTL_HOME to a directory on a local disk with ext4, XFS or Btrfs, and not on NFS or on another overlay")
        })?;
        Ok(OverlaySupport {
            renames_directories: report.can_intercept_calls,
        })
    }

    pub(crate) fn write_base(&self, owner: Ids) -> io::Result<()> {
        let files = self.files(BASE);
        create_directory(&self.path(BASE), Some(owner))?;
        create_directory(&files, Some(owner))?;
        for directory in IMAGE_MOUNT_POINTS.into_iter().chain(["/etc"]) {
            create_directory(&files.join(&directory[1..]), Some(owner))?;
        }
        for name in ["etc/hostname", "etc/hosts", "etc/resolv.conf"] {
            let file = File::options()
                .create(true)
                .append(true)
                .open(files.join(name))?;
            fchown(file, Some(owner.uid), Some(owner.gid))?;
        }
        Ok(())
    }
}
