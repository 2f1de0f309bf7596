//! The `[tool.NAME]` and `[connection.NAME]` tables, as they are written.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::Deserialize;
use serde_json::Value;

use super::{
    Activity, DurationSetting, HeaderSetting, HostPattern, SecretName, ServiceUrl, ToolExposure,
};

/// Separates a provider's name from the name of each of its tools.
pub const PROVIDER_SEPARATOR: &str = "__";

/// One `[tool.NAME]` table. The keys of all types are in one struct, so that a mistake is reported with its own line.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeclaredTool {
    #[serde(rename = "type")]
    pub kind: Option<ToolType>,
    pub description: Option<String>,
    pub input: Option<Value>,
    pub output: Option<Value>,

    pub safety: Option<ToolSafety>,
    pub read_only: Option<bool>,
    pub requires_approval: bool,
    pub timeout: Option<DurationSetting>,
    pub retry: u8,
    pub rate_limit: Option<Rate>,
    pub activity: Option<Activity>,
    pub exposure: Option<ToolExposure>,
    pub enabled: Option<bool>,
    /// The team that owns the tool. The tool uses that team's secrets.
    pub team: Option<String>,
    pub shared_with: Vec<String>,

    pub method: Option<String>,
    pub url: Option<String>,
    pub headers: BTreeMap<String, HeaderSetting>,
    pub query: BTreeMap<String, Value>,
    pub body: Option<Value>,
    pub body_type: Option<BodyType>,
    pub allowed_domains: Vec<HostPattern>,
    pub auth: Option<Auth>,
    pub signing_key: Option<SecretName>,

    pub command: Option<Program>,
    pub env: BTreeMap<String, String>,
    /// Which of a provider's tools to offer.
    pub include: Option<Vec<String>>,
    pub read_only_tools: Vec<String>,

    pub path: Option<String>,
    pub content: Option<String>,

    pub paths: Vec<PathBuf>,
    pub top_k: Option<usize>,

    pub profile: Option<String>,
    pub task: Option<String>,
    pub fork: bool,
}

impl DeclaredTool {
    pub fn outline(&self) -> ToolSummary {
        let mut teams = None;
        if let Some(owner) = &self.team {
            let mut all = self.shared_with.clone();
            all.push(owner.clone());
            teams = Some(all);
        }
        ToolSummary {
            kind: self.kind,
            exposure: self.exposure,
            teams,
            is_named: false,
        }
    }
}

/// The part of a declared tool that a profile needs to know.
#[derive(Clone, Default)]
pub struct ToolSummary {
    /// The teams that have the tool. `None` means all.
    pub teams: Option<Vec<String>>,
    /// The profile lists the tool by its exact name, and not only through a `*`.
    pub is_named: bool,
    pub kind: Option<ToolType>,
    pub exposure: Option<ToolExposure>,
}

impl ToolSummary {
    pub(crate) fn is_available_to(&self, team: &str) -> bool {
        match &self.teams {
            Some(teams) => teams.iter().any(|name| name == team || name == "*"),
            None => true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolType {
    Http,
    Webhook,
    Function,
    File,
    Mcp,
    Retriever,
    Browser,
    Agent,
}

/// The most that a call of one of your tools can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolSafety {
    /// The tool changes nothing, so it runs without asking and may be repeated.
    Read,
    /// The tool changes something.
    #[default]
    Write,
    /// What the tool changes cannot be undone, so an approval never covers later calls.
    Destructive,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BodyType {
    #[default]
    Json,
    Form,
    Text,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "a command is a script, or a list of a program and its arguments"
)]
pub enum Program {
    Script(String),
    Words(Vec<String>),
}

#[derive(Clone, Debug, Deserialize)]
#[serde(
    tag = "type",
    rename_all = "snake_case",
    deny_unknown_fields,
    expecting = r#"a table such as { type = "bearer", token = { secret = "NAME" } }"#
)]
pub enum Auth {
    None {},
    /// Sent in `X-API-Key`, unless a header or a query parameter is named.
    ApiKey {
        key: SecretName,
        header: Option<String>,
        query: Option<String>,
    },
    Bearer {
        token: SecretName,
    },
    Basic {
        username: String,
        password: SecretName,
    },
    Header {
        name: String,
        value: SecretName,
        #[serde(default)]
        prefix: String,
    },
    Oauth2(OAuth),
    Connection {
        name: String,
    },
    /// The end user's token, sent as a bearer token, unless a header is named.
    UserToken {
        header: Option<String>,
    },
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OAuth {
    pub token_url: ServiceUrl,
    pub client_id: String,
    pub client_secret: Option<SecretName>,
    /// Without a refresh token, the grant is `client_credentials`.
    pub refresh_token: Option<SecretName>,
    #[serde(default)]
    pub scopes: Vec<String>,
    /// Sends the client's secret as HTTP Basic, and not in the body.
    #[serde(default)]
    pub basic: bool,
}

/// A rate limit, such as `10/min` or `100/5m`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Rate {
    pub calls: usize,
    pub per: Duration,
}

impl TryFrom<String> for Rate {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        Self::parse(&text).ok_or(r#"a rate is written as "10/min" or "100/5m""#)
    }
}

impl Rate {
    const MAX_CALLS: usize = 1_000_000;

    fn parse(text: &str) -> Option<Self> {
        let (calls, per) = text.split_once('/')?;
        let calls = calls.trim().parse().ok()?;
        let per = per.trim();
        // A bare unit stands for one of it.
        let per = humantime::parse_duration(per)
            .or_else(|_| humantime::parse_duration(&format!("1{per}")))
            .ok()?;
        if !(1..=Self::MAX_CALLS).contains(&calls) || per.is_zero() {
            return None;
        }
        Some(Self { calls, per })
    }
}
