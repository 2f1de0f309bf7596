//! The `[tool.NAME]` and `[connection.NAME]` tables, as they are written.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::Deserialize;
use serde_json::Value;

use super::{
    Activity, HeaderSetting, HostPattern, Outline, SecretName, ServiceUrl, Span, ToolExposure,
};

/// What stands between a provider's name and that of each of its tools.
pub const JOINT: &str = "__";

/// The keys of every type are in one table, so that a mistake is reported with its own line.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Declared {
    #[serde(rename = "type")]
    pub kind: Option<ToolType>,
    pub description: Option<String>,
    pub input: Option<Value>,
    pub output: Option<Value>,

    pub safety: Option<ToolSafety>,
    pub read_only: Option<bool>,
    pub requires_approval: bool,
    pub timeout: Option<Span>,
    pub retry: u8,
    pub rate_limit: Option<Rate>,
    pub activity: Option<Activity>,
    pub exposure: Option<ToolExposure>,
    pub enabled: Option<bool>,
    /// The team that owns it, and whose secrets it uses.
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
    /// Of a provider's tools.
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

impl Declared {
    pub fn outline(&self) -> Outline {
        let teams = self
            .team
            .as_ref()
            .map(|owner| self.shared_with.iter().chain([owner]).cloned().collect());
        Outline {
            kind: self.kind,
            exposure: self.exposure,
            teams,
            is_named: false,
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
    /// It changes nothing, so it runs without asking and may be repeated.
    Read,
    /// It changes something.
    #[default]
    Write,
    /// What it changes cannot be undone, so an approval never covers later calls.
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
    /// In `X-API-Key`, unless a header or a query parameter is named.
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
    /// As a bearer token, unless a header is named.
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
    /// Without one, the grant is `client_credentials`.
    pub refresh_token: Option<SecretName>,
    #[serde(default)]
    pub scopes: Vec<String>,
    /// Sends the client's secret as HTTP Basic, and not in the body.
    #[serde(default)]
    pub basic: bool,
}

/// Such as `10/min` or `100/5m`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Rate {
    pub calls: usize,
    pub per: Duration,
}

impl TryFrom<String> for Rate {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let read = || {
            let (calls, per) = text
                .split_once('/')
                .map(|(calls, per)| (calls.trim(), per.trim()))?;
            let per = humantime::parse_duration(per)
                .or_else(|_| humantime::parse_duration(&format!("1{per}")))
                .ok()?;
            Some(Self {
                calls: calls
                    .parse()
                    .ok()
                    .filter(|calls| (1..=1_000_000).contains(calls))?,
                per,
            })
        };
        read()
            .filter(|rate| !rate.per.is_zero())
            .ok_or(r#"a rate is written as "10/min" or "100/5m""#)
    }
}
