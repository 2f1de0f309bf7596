//! The backend's part of a stored spec. A change here is a change of format.

use std::path::PathBuf;

use sandboxctl_sandbox::backend::Owner;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct PodSettings {
    pub cluster: ClusterAddress,
    pub image: String,
    pub pull: bool,
    pub daemon_image: Option<String>,
    pub runtime: Option<String>,
    pub read_only_root: bool,
    pub template: serde_json::Value,
    pub claim: Option<Claim>,
    /// The pod has the cluster's network.
    pub has_network: bool,
    /// How long the pod may wait for a node.
    pub scheduling_ms: u64,
    pub run_as: Owner,
    /// Absent where the daemon picks a home.
    pub home: Option<String>,
    /// The image's own /tmp cannot be written.
    pub needs_tmp: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Claim {
    pub class: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct ClusterAddress {
    /// Empty for the cluster that the controller runs in.
    pub kubeconfig: Vec<PathBuf>,
    pub context: Option<String>,
    pub server: String,
    pub namespace: String,
}
