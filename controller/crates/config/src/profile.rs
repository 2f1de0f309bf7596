//! The keys of a `[profile.NAME]` table, and the [`Options`] that a sandbox gets from them.
//!
//! To add an option for a tool, add a `shared` field below. The compiler then asks what a sub-agent gets of it, in
//! [`Options::for_subagent`].

use std::collections::BTreeMap;

use super::{
    Activity, Directories, Endpoint, GitSettings, LspSettings, MemorySettings, Mode,
    NetworkSettings, Origins, Peer, Permissions, SandboxSettings, Selection, SelectionMode,
    ToolExposure, ToolSummary, ToolType, UserPatterns, WebSettings, macros::declare_options,
    network, values,
};

/// The start of the name that the controller gives to an orchestrator's build. No registry can have this
/// host name, so such a name never stands for anything else.
pub const BUILT_IMAGE_PREFIX: &str = "sandboxctl.invalid/built:";
pub(super) const DEFAULT_MAX_SANDBOXES: usize = 1000;

declare_options!(fields {
    /// `None` for `sandbox = false`.
    #[serde(default = "default_sandbox", deserialize_with = "values::table_or_bool")]
    profile sandbox: Option<SandboxSettings>,
    #[serde(deserialize_with = "values::table_or_bool")]
    profile git: Option<GitSettings>,
    #[serde(deserialize_with = "values::table_or_bool")]
    profile web: Option<WebSettings>,
    #[serde(deserialize_with = "network::table_or_cluster")]
    profile network: Option<NetworkSettings>,
    #[serde(deserialize_with = "values::table_or_bool")]
    profile lsp: Option<LspSettings>,
    profile permissions: Permissions,
    /// The teams that may use the profile. `None` means all.
    profile teams: Option<Vec<String>>,
    /// An orchestrator may put the profile's sandboxes in a group.
    profile groups: bool,
    /// The users that an orchestrator may name, for a sandbox, a command or a file call.
    profile users: UserPatterns,
    /// An orchestrator may build images, and start the profile's sandboxes from them.
    profile builds: bool,

    /// The declared tools to enable. Loading expands each `*`.
    profile tools: Vec<String>,
    /// The names of the declared tools that are enabled.
    derived tools: Vec<String>,
    profile exposure: Option<ToolExposure>,
    derived exposure: ToolExposure,
    shared activity: Activity,
    profile code_mode: Option<bool>,
    derived code_mode: bool,
    /// The profile has `sandbox = false`, so a sandbox serves only to run cells.
    derived no_workspace: bool,
    #[serde(deserialize_with = "values::table_or_bool")]
    shared selection: Option<Selection>,
    shared embeddings: Option<Endpoint>,

    shared utilities: bool,
    #[serde(deserialize_with = "values::table_or_bool")]
    shared memory: Option<MemorySettings>,
    /// Partitions the memory of one profile, for example by end user.
    derived memory_scope: Option<String>,
    shared knowledge: Option<Directories>,
    shared skills: Option<Directories>,
    shared documents: bool,
    shared artifacts: bool,
    shared ask_user: bool,
    shared computer: bool,
    /// A declared tool needs Chromium.
    derived browser: bool,
    shared image_generation: Option<Endpoint>,
    shared video_generation: Option<Endpoint>,

    /// Shown to the agents that may give work to this profile.
    profile description: Option<String>,
    shared model: Option<Endpoint>,
    shared instructions: Option<String>,
    shared max_iterations: Option<u32>,
    profile subagents: Vec<String>,
    derived subagents: Vec<Peer>,
    profile handoffs: Vec<String>,
    derived handoffs: Vec<Peer>,
    /// The profile's own mode. If the sandbox's mode differs, an operator has set it.
    derived mode: Mode,
    /// Enables the tools for messages and shared tasks.
    derived team: bool,
    derived is_subagent: bool,

    // The remaining fields are not keys. `load` or the library fills them in.

    /// The description of each profile in the file.
    #[serde(skip)]
    profile descriptions: BTreeMap<String, Option<String>>,
    /// The file's limit, for all profiles together.
    #[serde(skip)]
    profile max_sandboxes: usize,
    /// Every tool that the file declares.
    #[serde(skip)]
    profile declared: BTreeMap<String, ToolSummary>,
    /// The names of the tools that a library user has added.
    #[serde(skip)]
    profile added_tools: Vec<String>,
    /// A library user has added a provider, whose tools are not known in advance.
    #[serde(skip)]
    profile has_unknown_tools: bool,
    /// A tool that a library user has added needs Code Mode.
    #[serde(skip)]
    profile needs_cells: bool,
    /// A library user runs cells outside the sandbox.
    #[serde(skip)]
    profile has_cell_host: bool,
    #[serde(skip)]
    profile origins: Origins,
});

fn default_sandbox() -> Option<SandboxSettings> {
    Some(SandboxSettings::default())
}

impl Profile {
    /// The profile that an empty table gives.
    pub fn plain() -> Self {
        Self {
            sandbox: default_sandbox(),
            max_sandboxes: DEFAULT_MAX_SANDBOXES,
            ..Self::default()
        }
    }

    /// Whether an orchestrator may start a sandbox or a build from this image.
    pub fn lists_image(&self, image: &str) -> bool {
        if self.builds && image.starts_with(BUILT_IMAGE_PREFIX) {
            return true;
        }
        self.sandbox.as_ref().is_some_and(|settings| {
            settings.image.as_deref() == Some(image)
                || settings
                    .images
                    .iter()
                    .any(|pattern| pattern.0.is_match(image))
        })
    }

    /// Drops the tools of other teams that only a `*` pattern had enabled.
    pub fn restrict_to_team(&mut self, team: &str) {
        self.tools.retain(|name| match self.declared.get(name) {
            Some(tool) => tool.is_named || tool.is_available_to(team),
            None => true,
        });
    }

    /// Whether the profile turns on any tool to which its `exposure` applies.
    pub fn has_tools_of_its_own(&self) -> bool {
        self.sandbox.is_some()
            || self.web.is_some()
            || self.image_generation.is_some()
            || !self.tools.is_empty()
    }

    pub fn options(&self) -> Options {
        let asks_for_code_mode = self.code_mode == Some(true);
        let exposure = match self.exposure {
            Some(exposure) => exposure,
            None if asks_for_code_mode => ToolExposure::DirectAndCodeMode,
            None => ToolExposure::default(),
        };
        let declared_tool_needs_cells = self
            .enabled_tools()
            .any(|tool| tool.exposure.is_some_and(ToolExposure::is_in_code));
        Options {
            tools: self.tools.clone(),
            exposure,
            code_mode: asks_for_code_mode
                || self.needs_cells
                || declared_tool_needs_cells
                || exposure.is_in_code(),
            no_workspace: self.sandbox.is_none(),
            browser: self
                .enabled_tools()
                .any(|tool| tool.kind == Some(ToolType::Browser)),
            subagents: self.peers(&self.subagents),
            handoffs: self.peers(&self.handoffs),
            mode: self.permissions.mode,
            team: !self.subagents.is_empty(),
            ..self.shared_options()
        }
    }

    fn enabled_tools(&self) -> impl Iterator<Item = &ToolSummary> {
        self.tools.iter().filter_map(|name| self.declared.get(name))
    }

    fn peers(&self, names: &[String]) -> Vec<Peer> {
        let peer = |name: &String| Peer {
            name: name.clone(),
            description: self.descriptions.get(name).cloned().flatten(),
        };
        names.iter().map(peer).collect()
    }
}

impl Options {
    /// Each configured model, with its key in the profile.
    pub fn endpoints(&self) -> impl Iterator<Item = (&'static str, &Endpoint)> {
        [
            ("model", &self.model),
            ("embeddings", &self.embeddings),
            ("image_generation", &self.image_generation),
            ("video_generation", &self.video_generation),
        ]
        .into_iter()
        .filter_map(|(key, endpoint)| Some((key, endpoint.as_ref()?)))
    }

    /// The options of a sub-agent whose profile has `child`. It gets only the tools that both have, set up as the parent's
    /// are, so it brings no credential or directory of its own. `profile` is the name of the parent's profile.
    pub fn for_subagent(&self, profile: &str, child: Self) -> Self {
        let code_mode = self.code_mode && child.code_mode;
        let exposure = if self.exposure == ToolExposure::Hidden {
            ToolExposure::Hidden
        } else if child.exposure.is_in_code() && !code_mode {
            ToolExposure::DirectOnly
        } else {
            child.exposure
        };
        let mut tools = child.tools;
        tools.retain(|name| self.tools.contains(name));
        let mut selection = self.selection.as_ref().and(child.selection);
        if let Some(selection) = &mut selection
            && matches!(
                selection.mode,
                SelectionMode::Vector | SelectionMode::Hybrid
            )
            && self.embeddings.is_none()
        {
            selection.mode = SelectionMode::Keyword;
        }
        let memory = match (&self.memory, child.memory) {
            (Some(parent), Some(child)) => Some(MemorySettings {
                scope: Some(parent.scope.as_deref().unwrap_or(profile).to_owned()),
                auto_extract: parent.auto_extract && child.auto_extract,
            }),
            _ => None,
        };
        // There is no `..` here, so that each new option must be given a rule.
        Self {
            tools,
            exposure,
            activity: self.activity,
            code_mode,
            no_workspace: self.no_workspace || child.no_workspace,
            selection,
            embeddings: self.embeddings.clone(),
            utilities: self.utilities && child.utilities,
            memory,
            memory_scope: self.memory_scope.clone(),
            knowledge: Directories::intersection(self.knowledge.as_ref(), child.knowledge.as_ref()),
            skills: Directories::intersection(self.skills.as_ref(), child.skills.as_ref()),
            documents: self.documents && child.documents,
            artifacts: self.artifacts && child.artifacts,
            ask_user: self.ask_user && child.ask_user,
            computer: self.computer && child.computer,
            browser: self.browser && child.browser,
            image_generation: child.image_generation.and(self.image_generation.clone()),
            video_generation: child.video_generation.and(self.video_generation.clone()),
            model: child.model.or_else(|| self.model.clone()),
            instructions: child.instructions,
            max_iterations: child.max_iterations,
            subagents: if self.subagents.is_empty() {
                Vec::new()
            } else {
                child.subagents
            },
            handoffs: Vec::new(),
            mode: self.mode,
            team: self.team,
            is_subagent: true,
        }
    }
}
