//! A profile's `sandbox` table.

use std::{collections::BTreeMap, path::PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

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
    pub disk: Option<Size>,
    pub host_paths: Vec<PathBuf>,
    pub toolchains: Vec<Toolchain>,
    /// The images that an orchestrator may pick.
    pub images: Vec<ImagePattern>,
    pub ttl: Option<DurationSetting>,
    pub idle: Option<DurationSetting>,
    pub pool: u16,
    pub checkpoints: u16,
    pub kubernetes: Option<KubernetesSettings>,
    /// Not a key of the table. The controller sets it where no container engine is installed or configured.
    #[serde(skip)]
    pub lacks_engine: bool,
    /// Not a key of the table. The controller sets it for the sandbox of a build's `RUN`, whose `image` is an ID.
    #[serde(skip)]
    pub bare: bool,
}

impl SandboxSettings {
    /// The values that are fixed when a sandbox is created, by their keys in this table. Sandboxes store them, so neither a
    /// key nor a unit may change.
    pub fn fixed_values(&self) -> Vec<(&'static str, Value)> {
        // No `..`, so that a new setting must be given its place here.
        let Self {
            image,
            runtime,
            read_only_root,
            working_directory,
            user,
            shell,
            init,
            memory,
            cpus,
            pids,
            disk,
            checkpoints,
            kubernetes,
            // These are fixed too, but the caller must first resolve or normalise them.
            backend: _,
            ttl: _,
            idle: _,
            env: _,
            host_paths: _,
            toolchains: _,
            // These say nothing about an existing sandbox.
            images: _,
            pool: _,
            lacks_engine: _,
            bare: _,
        } = self;
        let mut values = vec![
            ("image", json!(image)),
            ("runtime", json!(runtime)),
            ("read_only_root", json!(read_only_root)),
            ("working_directory", json!(working_directory)),
            ("user", json!(user)),
            ("shell", json!(shell)),
            ("init", json!(init)),
            ("memory", json!(memory.map(|size| size.0))),
            ("cpus", json!(cpus)),
            ("pids", json!(pids)),
            ("disk", json!(disk.map(|size| size.0))),
            (
                "checkpoints",
                json!((*checkpoints > 0).then_some(checkpoints)),
            ),
        ];
        if let Some(kubernetes) = kubernetes {
            values.extend(kubernetes.fixed_values());
        }
        values
    }
}
