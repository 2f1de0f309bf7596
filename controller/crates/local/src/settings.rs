//! The backend's part of a stored spec. A change here is a change of format.

use std::path::PathBuf;

use sandboxctl_sandbox::backend::Owner;
use serde::{Deserialize, Serialize};

use crate::toolchains::Toolchains;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Local {
    /// The host user that the sandbox's one user maps to.
    pub host_user: Owner,
    pub shares: Vec<Share>,
    /// The part of `shares` and of the variables that toolchains brought. An earlier release did not record it.
    #[serde(default)]
    pub toolchains: Option<Toolchains>,
}

/// A path of the host that the sandbox sees read-only.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Share {
    pub source: PathBuf,
    pub path: PathBuf,
}
