//! The options of a profile that shape its catalog. A sandbox stores them as they are.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{Mode, SecretName, ServiceUrl};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Options {
    /// The names of the declared tools that are switched on.
    pub tools: Vec<String>,
    pub exposure: ToolExposure,
    pub activity: Activity,
    pub code_mode: bool,
    /// Its sandbox is there only to run cells.
    pub no_workspace: bool,
    pub selection: Option<Selection>,
    pub embeddings: Option<Endpoint>,
    pub utilities: bool,
    pub memory: Option<MemorySettings>,
    /// Divides the memory of one profile, as among end users.
    pub memory_scope: Option<String>,
    pub knowledge: Option<Folders>,
    pub skills: Option<Folders>,
    pub documents: bool,
    pub artifacts: bool,
    pub ask_user: bool,
    pub computer: bool,
    /// A declared tool needs Chromium.
    pub browser: bool,
    pub image_generation: Option<Endpoint>,
    pub video_generation: Option<Endpoint>,
    pub model: Option<Endpoint>,
    pub instructions: Option<String>,
    pub max_iterations: Option<u32>,
    pub subagents: Vec<Peer>,
    pub handoffs: Vec<Peer>,
    /// The profile's own, by which to tell one that an operator has given.
    pub mode: Mode,
    /// It has the tools for messages and tasks.
    pub team: bool,
    pub is_subagent: bool,
}

/// A profile that an agent may give work to.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Peer {
    pub name: String,
    pub description: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemorySettings {
    /// Profiles that name the same one share their memory. By default it is the profile's name.
    pub scope: Option<String>,
    /// The agent may write to it.
    pub auto_extract: bool,
}

impl Default for MemorySettings {
    fn default() -> Self {
        Self {
            scope: None,
            auto_extract: true,
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"a table such as { paths = ["/srv/handbook"] }"#
)]
pub struct Folders {
    /// On the host. Once they are loaded, they are absolute.
    pub paths: Vec<PathBuf>,
}

impl Options {
    /// Each with its key in the profile.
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
}

/// Who may call a tool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolExposure {
    /// A model calls it from a cell of `run_code`.
    CodeModeOnly,
    /// A model calls it either way.
    DirectAndCodeMode,
    /// A model calls it by name.
    #[default]
    DirectOnly,
    /// The host may call it, and a model may not.
    Hidden,
}

impl ToolExposure {
    pub fn is_direct(self) -> bool {
        matches!(self, Self::DirectOnly | Self::DirectAndCodeMode)
    }

    pub fn is_in_code(self) -> bool {
        matches!(self, Self::CodeModeOnly | Self::DirectAndCodeMode)
    }
}

impl fmt::Display for ToolExposure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

/// What end users see of a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Hidden,
    #[default]
    Status,
    Full,
}

impl fmt::Display for Activity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    pub mode: SelectionMode,
    /// How many tools a message selects.
    pub max: usize,
    /// Names, perhaps with `*`, or [`Self::BUILT_IN`].
    pub pinned: Vec<String>,
}

impl Selection {
    /// Stands for the built-in tools that the profile turns on.
    pub const BUILT_IN: &str = "@built_in";
}

impl Default for Selection {
    fn default() -> Self {
        Self {
            mode: SelectionMode::Keyword,
            max: 5,
            pinned: vec![Self::BUILT_IN.into()],
        }
    }
}

/// How tools are chosen for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SelectionMode {
    /// Every tool is offered.
    All,
    /// By the words that they share with it. This needs no model.
    Keyword,
    /// By embeddings.
    Vector,
    /// By both.
    Hybrid,
}

/// A model behind an OpenAI-compatible API.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"a table such as { base_url = "https://example.com/v1", name = "MODEL" }"#
)]
pub struct Endpoint {
    pub base_url: ServiceUrl,
    #[serde(alias = "model")]
    pub name: String,
    pub key: Option<SecretName>,
    /// More fields for each request, such as `temperature` or `dimensions`.
    #[serde(default)]
    pub parameters: serde_json::Map<String, serde_json::Value>,
}
