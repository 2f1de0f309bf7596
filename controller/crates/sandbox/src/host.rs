//! What all the sandboxes of one controller share.

use std::{
    fs, io,
    path::PathBuf,
    sync::{Arc, OnceLock, Weak},
};

use sandboxctl_host::{home::Home, secrets::Vault, store::Store};
use sandboxctl_images::{ImageHost, Images};
use sandboxctl_layers::Layers;
use sandboxd_proto::{Failure, Result};

use crate::{
    Backends, ConnectionApprover, Sandboxes, ToolValidator, binary::Binary, disk::LowDiskRequests,
    lifecycle::ImageMarks,
};

/// The controller's side of every sandbox. A backend sees only the public part.
pub struct Host {
    pub home: Home,
    /// The paths that no sandbox may see, each with a description for error messages.
    pub private: Vec<(PathBuf, &'static str)>,
    /// The daemon's executable.
    pub binary: Binary,
    pub layers: Arc<Layers>,
    pub images: Arc<Images>,
    pub backends: Backends,
    pub(crate) tool_validator: Arc<dyn ToolValidator>,
    pub(crate) connection_approver: Arc<dyn ConnectionApprover>,
    /// Where a gateway finds the other members of its group.
    pub(crate) sandboxes: OnceLock<Weak<Sandboxes>>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) store: Arc<Store>,
    /// A directory that is emptied each time the controller starts.
    pub(crate) scratch: PathBuf,
    pub(crate) image_marks: ImageMarks,
    pub(crate) low_disk: Arc<LowDiskRequests>,
}

impl Host {
    pub(crate) fn open(
        home: Home,
        store: Arc<Store>,
        vault: Arc<Vault>,
        backends: Backends,
        tool_validator: Arc<dyn ToolValidator>,
        connection_approver: Arc<dyn ConnectionApprover>,
    ) -> Result<Self> {
        let binary = Binary::install(backends.daemon(), &home.state)?;
        let scratch = home.scratch();
        sandboxd_archive::remove_tree(&scratch).map_err(state_write_error)?;
        fs::create_dir(&scratch).map_err(state_write_error)?;
        let layers = Layers::open(store.clone(), &home.state, binary.path.clone())?;
        let image_host = ImageHost {
            home: home.clone(),
            vault: vault.clone(),
            architecture: binary.architecture,
        };
        Ok(Self {
            images: Arc::new(Images::open(store.clone(), layers.clone(), image_host)?),
            layers,
            private: home.private_paths(),
            home,
            binary,
            backends,
            tool_validator,
            connection_approver,
            sandboxes: OnceLock::new(),
            vault,
            store,
            scratch,
            image_marks: ImageMarks::default(),
            low_disk: Arc::default(),
        })
    }

    /// Whether the store still has the snapshot with this ID.
    pub fn has_snapshot(&self, id: &str) -> Result<bool> {
        self.store.has_snapshot(id)
    }
}

/// The failure for a write to a sandbox's directory in the controller's state.
pub fn state_write_error(error: io::Error) -> Failure {
    Failure::io("write the sandbox's state", error)
}

/// Runs blocking file I/O on a thread that may block.
pub async fn blocking_io(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(io::Error::other)?
}
