//! The values of a profile's options for tools and models. A sandbox stores them as they are.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{SecretName, ServiceUrl};

/// A profile that an agent may give work to.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Peer {
    pub name: String,
    pub description: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemorySettings {
    /// Profiles with the same scope share their memory. By default it is the profile's name.
    pub scope: Option<String>,
    /// The agent may write to the memory.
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
pub struct Directories {
    /// Directories on the host. Loading makes them absolute.
    pub paths: Vec<PathBuf>,
}

impl Directories {
    /// The directories that lie within both sets. `None` if there are none.
    pub(crate) fn intersection(first: Option<&Self>, second: Option<&Self>) -> Option<Self> {
        let first = first?;
        let second = second?;
        let mut paths = Vec::new();
        for path in &second.paths {
            if first.covers(path) {
                paths.push(path.clone());
            }
        }
        for path in &first.paths {
            if second.covers(path) && !second.paths.contains(path) {
                paths.push(path.clone());
            }
        }
        if paths.is_empty() {
            return None;
        }
        Some(Self { paths })
    }

    fn covers(&self, path: &Path) -> bool {
        self.paths.iter().any(|root| path.starts_with(root))
    }
}

/// Who may call a tool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolExposure {
    /// A model calls the tool from a cell of `run_code`.
    CodeModeOnly,
    /// A model calls the tool by name, or from a cell.
    DirectAndCodeMode,
    /// A model calls the tool by name.
    #[default]
    DirectOnly,
    /// The host may call the tool, and a model may not.
    Hidden,
}

impl ToolExposure {
    #[doc(hidden)]
    pub fn is_direct(self) -> bool {
        matches!(self, Self::DirectOnly | Self::DirectAndCodeMode)
    }

    #[doc(hidden)]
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
    /// The tools that are always offered: names, which may hold `*`, or [`Self::BUILT_IN`].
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
    /// By the words that a tool shares with the message. This needs no model.
    Keyword,
    /// By embeddings.
    Vector,
    /// By keywords and embeddings together.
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
