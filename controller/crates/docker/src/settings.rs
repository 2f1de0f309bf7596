//! The backend's part of a stored spec. A change here is a change of format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct ContainerSettings {
    pub engine: EngineAddress,
    /// The image as it was named. For a snapshot, the image of the original sandbox.
    pub image: String,
    pub image_id: String,
    /// The USER of `image`.
    pub image_user: Option<String>,
    pub snapshot: Option<SnapshotSettings>,
    pub runtime: Option<String>,
    pub read_only_root: bool,
    /// HOME, if the image or the profile sets it.
    pub home: Option<String>,
    /// Whether the user is, or in a snapshot was, the owner of a mounted directory, whom the image may not know.
    #[serde(default)]
    pub adds_account: bool,
    /// The end of the container's name, if a rollback created it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name_suffix: Option<String>,
}

impl ContainerSettings {
    /// The volumes to restore from a snapshot, in the order of their archives.
    pub(crate) fn snapshot_volumes(&self) -> &[PathBuf] {
        match &self.snapshot {
            Some(saved) => &saved.volumes,
            None => &[],
        }
    }

    /// The variables that a flattened image has lost, as `NAME=VALUE`.
    pub(crate) fn snapshot_env(&self) -> &[String] {
        match &self.snapshot {
            Some(saved) => &saved.env,
            None => &[],
        }
    }
}

/// What a snapshot holds of a container besides its image.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct SnapshotSettings {
    pub id: String,
    /// The directories that were no part of the image. The snapshot has an archive of each.
    pub volumes: Vec<PathBuf>,
    /// How much of the snapshot's image is shared with the image that the first sandbox started from.
    #[serde(default)]
    pub base_bytes: u64,
    /// The container's variables, if the image was flattened and so has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct EngineAddress {
    pub host: String,
    /// The directory of `ca.pem`, `cert.pem` and `key.pem`, for TLS.
    pub certificates: Option<PathBuf>,
}
