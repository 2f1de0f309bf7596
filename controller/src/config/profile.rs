//! One `[profile.NAME]` table.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    Activity, Approver, BackendName, Endpoint, GitSettings, ImagePattern, KubernetesSettings, LspSettings, Mode,
    NetworkSettings, Options, Origins, Selection, Size, Span, ToolExposure, Toolchain, WebSettings, network, values,
};

pub(super) const MAX_SANDBOXES: usize = 1000;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Profile {
    /// Absent after `sandbox = false`.
    #[serde(default = "local", deserialize_with = "values::table_or_switch")]
    pub sandbox: Option<SandboxSettings>,
    #[serde(deserialize_with = "values::table_or_switch")]
    pub git: Option<GitSettings>,
    #[serde(deserialize_with = "values::table_or_switch")]
    pub web: Option<WebSettings>,
    #[serde(deserialize_with = "network::table_or_cluster")]
    pub network: Option<NetworkSettings>,
    #[serde(deserialize_with = "values::table_or_switch")]
    pub lsp: Option<LspSettings>,
    pub permissions: Permissions,
    /// Those that may use it. None for all.
    pub teams: Option<Vec<String>>,

    /// Once it is loaded, they hold no `*`.
    pub tools: Vec<String>,
    pub exposure: Option<ToolExposure>,
    pub activity: Activity,
    pub code_mode: Option<bool>,
    #[serde(deserialize_with = "values::table_or_switch")]
    pub selection: Option<Selection>,
    pub embeddings: Option<Endpoint>,

    /// The file's, for all profiles together.
    #[serde(skip)]
    pub max_sandboxes: usize,
    /// Every tool that the file declares.
    #[serde(skip)]
    pub declared: BTreeMap<String, Outline>,
    /// Those that the library has added.
    #[serde(skip)]
    pub added_tools: Vec<String>,
    /// The library has added a provider.
    #[serde(skip)]
    pub has_unknown_tools: bool,
    /// The library runs cells elsewhere.
    #[serde(skip)]
    pub has_cell_host: bool,
    #[serde(skip)]
    pub origins: Origins,
}

/// What a profile must know of a declared tool.
#[derive(Clone, Copy, Default)]
pub(crate) struct Outline {
    pub is_provider: bool,
    pub exposure: Option<ToolExposure>,
}

fn local() -> Option<SandboxSettings> {
    Some(SandboxSettings::default())
}

impl Profile {
    /// What an empty table gives.
    pub(crate) fn plain() -> Self {
        Self { sandbox: local(), max_sandboxes: MAX_SANDBOXES, ..Self::default() }
    }

    /// Whether it turns on any tool that takes its `exposure`.
    pub(crate) fn has_tools_of_its_own(&self) -> bool {
        self.sandbox.is_some() || self.web.is_some() || !self.tools.is_empty()
    }

    pub(crate) fn options(&self) -> Options {
        let implied = if self.code_mode == Some(true) { ToolExposure::DirectAndCodeMode } else { Default::default() };
        let exposure = self.exposure.unwrap_or(implied);
        let own = self.tools.iter().filter_map(|name| self.declared.get(name)?.exposure);
        Options {
            tools: self.tools.clone(),
            exposure,
            activity: self.activity,
            code_mode: self.code_mode == Some(true) || own.chain([exposure]).any(ToolExposure::is_in_code),
            no_workspace: self.sandbox.is_none(),
            selection: self.selection.clone(),
            embeddings: self.embeddings.clone(),
        }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SandboxSettings {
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
    /// What an orchestrator may pick.
    pub images: Vec<ImagePattern>,
    pub ttl: Option<Span>,
    pub idle: Option<Span>,
    pub pool: u16,
    pub kubernetes: Option<KubernetesSettings>,
}

impl SandboxSettings {
    pub(crate) fn backend_for_images(&self) -> &'static str {
        if self.backend == Some(BackendName::Kubernetes) { "kubernetes" } else { "docker" }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Permissions {
    pub mode: Mode,
    pub allow: Vec<String>,
    pub ask: Vec<String>,
    pub deny: Vec<String>,
    /// Who answers when an MCP client makes the call. By default that depends on who started the server.
    pub approver: Option<Approver>,
}
