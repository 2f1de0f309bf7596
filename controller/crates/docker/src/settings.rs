//! The backend's part of a stored spec. A change here is a change of format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Container {
    pub engine: EngineAddress,
    /// The image as it was named. For a snapshot, the image that the first sandbox of its line was created from.
    pub image: String,
    pub image_id: String,
    /// That image's own user.
    pub image_user: Option<String>,
    pub snapshot: Option<Saved>,
    pub runtime: Option<String>,
    pub read_only_root: bool,
    /// HOME, if the image or the profile sets it.
    pub home: Option<String>,
}

/// What a snapshot holds of a container besides its image.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Saved {
    pub id: String,
    /// The directories that were no part of the image. The snapshot has an archive of each.
    pub volumes: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct EngineAddress {
    pub host: String,
    /// The directory of `ca.pem`, `cert.pem` and `key.pem`, for TLS.
    pub certificates: Option<PathBuf>,
}
