//! A profile's `sandbox` table.

use std::{collections::BTreeMap, path::PathBuf};

use serde::Deserialize;

use super::{BackendName, DurationSetting, ImagePattern, KubernetesSettings, Size, Toolchain};

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSettings {
    pub backend: Option<BackendName>,
    pub image: Option<String>,
    pub runtime: Option<String>,
    pub read_only_root: bool,
    pub working_directory: Option<String>,
    pub user: Option<String>,
    pub shell: Option<String>,
    pub init: Option<String>,
    pub env: BTreeMap<String, String>,
    pub memory: Option<Size>,
    pub cpus: Option<f64>,
    pub pids: Option<u64>,
    pub host_paths: Vec<PathBuf>,
    pub toolchains: Vec<Toolchain>,
    /// The images that an orchestrator may pick.
    pub images: Vec<ImagePattern>,
    pub ttl: Option<DurationSetting>,
    pub idle: Option<DurationSetting>,
    pub pool: u16,
    pub kubernetes: Option<KubernetesSettings>,
}
