//! One `[profile.NAME]` table.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    Activity, Approver, BackendName, Endpoint, Folders, GitSettings, ImagePattern,
    KubernetesSettings, LspSettings, MemorySettings, Mode, NetworkSettings, Options, Origins, Peer,
    Selection, Size, Span, ToolExposure, ToolType, Toolchain, WebSettings, network, values,
};

pub(super) const MAX_SANDBOXES: usize = 1000;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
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
    pub utilities: bool,
    #[serde(deserialize_with = "values::table_or_switch")]
    pub memory: Option<MemorySettings>,
    pub knowledge: Option<Folders>,
    pub skills: Option<Folders>,
    pub documents: bool,
    pub artifacts: bool,
    pub ask_user: bool,
    pub computer: bool,
    pub image_generation: Option<Endpoint>,
    pub video_generation: Option<Endpoint>,

    /// For the agents that may give it work.
    pub description: Option<String>,
    pub model: Option<Endpoint>,
    pub instructions: Option<String>,
    pub max_iterations: Option<u32>,
    pub subagents: Vec<String>,
    pub handoffs: Vec<String>,

    /// The description of each profile of the file.
    #[serde(skip)]
    pub descriptions: BTreeMap<String, Option<String>>,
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
    /// A tool that the library has added needs cells.
    #[serde(skip)]
    pub needs_cells: bool,
    /// The library runs cells elsewhere.
    #[serde(skip)]
    pub has_cell_host: bool,
    #[serde(skip)]
    pub origins: Origins,
}

/// What a profile must know of a declared tool.
#[derive(Clone, Default)]
pub struct Outline {
    /// Those that have it. None for all.
    pub teams: Option<Vec<String>>,
    /// The profile names it without `*`.
    pub is_named: bool,
    pub kind: Option<ToolType>,
    pub exposure: Option<ToolExposure>,
}

fn local() -> Option<SandboxSettings> {
    Some(SandboxSettings::default())
}

impl Profile {
    /// What an empty table gives.
    pub fn plain() -> Self {
        Self {
            sandbox: local(),
            max_sandboxes: MAX_SANDBOXES,
            ..Self::default()
        }
    }

    /// A pattern does not stand for the tools of other teams.
    pub fn narrow_to(&mut self, team: &str) {
        let is_theirs = |tool: &Outline| {
            tool.teams
                .as_ref()
                .is_none_or(|teams| teams.iter().any(|own| own == team || own == "*"))
        };
        self.tools.retain(|name| {
            self.declared
                .get(name)
                .is_none_or(|tool| tool.is_named || is_theirs(tool))
        });
    }

    /// Whether it turns on any tool that takes its `exposure`.
    pub fn has_tools_of_its_own(&self) -> bool {
        self.sandbox.is_some()
            || self.web.is_some()
            || self.image_generation.is_some()
            || !self.tools.is_empty()
    }

    pub fn options(&self) -> Options {
        let implied = if self.code_mode == Some(true) {
            ToolExposure::DirectAndCodeMode
        } else {
            Default::default()
        };
        let exposure = self.exposure.unwrap_or(implied);
        let own = self
            .tools
            .iter()
            .filter_map(|name| self.declared.get(name)?.exposure);
        let peers = |names: &[String]| {
            let peer = |name: &String| Peer {
                name: name.clone(),
                description: self.descriptions.get(name).cloned().flatten(),
            };
            names.iter().map(peer).collect()
        };
        Options {
            tools: self.tools.clone(),
            exposure,
            activity: self.activity,
            code_mode: self.code_mode == Some(true)
                || self.needs_cells
                || own.chain([exposure]).any(ToolExposure::is_in_code),
            no_workspace: self.sandbox.is_none(),
            selection: self.selection.clone(),
            embeddings: self.embeddings.clone(),
            utilities: self.utilities,
            memory: self.memory.clone(),
            memory_scope: None,
            knowledge: self.knowledge.clone(),
            skills: self.skills.clone(),
            documents: self.documents,
            artifacts: self.artifacts,
            ask_user: self.ask_user,
            computer: self.computer,
            browser: self.tools.iter().any(|name| {
                self.declared
                    .get(name)
                    .is_some_and(|tool| tool.kind == Some(ToolType::Browser))
            }),
            image_generation: self.image_generation.clone(),
            video_generation: self.video_generation.clone(),
            model: self.model.clone(),
            instructions: self.instructions.clone(),
            max_iterations: self.max_iterations,
            subagents: peers(&self.subagents),
            handoffs: peers(&self.handoffs),
            mode: self.permissions.mode,
            team: !self.subagents.is_empty(),
            is_subagent: false,
        }
    }
}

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
    /// What an orchestrator may pick.
    pub images: Vec<ImagePattern>,
    pub ttl: Option<Span>,
    pub idle: Option<Span>,
    pub pool: u16,
    pub kubernetes: Option<KubernetesSettings>,
}

impl SandboxSettings {
    pub fn backend_for_images(&self) -> &'static str {
        if self.backend == Some(BackendName::Kubernetes) {
            "kubernetes"
        } else {
            "docker"
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Permissions {
    pub mode: Mode,
    pub allow: Vec<String>,
    pub ask: Vec<String>,
    pub deny: Vec<String>,
    /// Who answers when an MCP client makes the call. By default that depends on who started the server.
    pub approver: Option<Approver>,
}
