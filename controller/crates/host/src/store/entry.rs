//! One call as it stands, before it is stored.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sandboxctl_config::Activity;
use sandboxd_proto::{
    Reason, Result,
    controller::{HistoryEntry, ToolResult},
};
use sha2::{Digest, Sha256};

use crate::{
    principal::{Principal, TraceParent},
    secrets::{Redactor, Secrets},
    stamp::{new_id, now_ms},
};

const MAX_LINE: usize = 200;
const MAX_KEY: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Pending,
    Running,
    Ok,
    Error,
    Denied,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Ok => "ok",
            Self::Error => "error",
            Self::Denied => "denied",
        }
    }
}

/// An idempotency key, with a hash of the request that it stands for.
#[derive(Clone, Debug)]
pub struct Key {
    pub text: String,
    pub digest: String,
}

impl Key {
    pub fn new(text: String, request: &[u8]) -> Result<Self> {
        if !(1..=MAX_KEY).contains(&text.len()) {
            return Err(Reason::InvalidInput
                .because(format!("an idempotency key has 1 to {MAX_KEY} bytes"))
                .hint("use a UUID"));
        }
        Ok(Self {
            text,
            digest: hex::encode(Sha256::digest(request)),
        })
    }

    /// `digest` is that of the request that first had this key.
    pub fn check(&self, digest: &str) -> Result<()> {
        if self.digest == digest {
            return Ok(());
        }
        Err(Reason::InvalidInput
            .because("this idempotency key was used for another request")
            .hint("repeat that request exactly, or use a new key"))
    }
}

/// Opens the entries of one sandbox. All text that they are given is redacted.
#[derive(Clone)]
pub struct Recorder {
    pub sandbox: String,
    pub team: String,
    pub secrets: Arc<Secrets>,
}

impl Recorder {
    pub fn call(&self, principal: &Principal, tool: &str, arguments: &str) -> Result<Entry> {
        let redactor = self.secrets.redactor();
        Ok(Entry {
            id: new_id(8)?,
            sandbox: self.sandbox.clone(),
            team: self.team.clone(),
            actor: principal.actor(),
            trace: principal.trace,
            tool: one_line(&redactor.text(tool)),
            arguments: redactor.text(arguments).into_owned(),
            status: Status::Running,
            decision: None,
            decided_by: None,
            rule: None,
            key: None,
            shown: None,
            parent: None,
            activity: None,
            by_host: false,
            result: None,
            summary: String::new(),
            started_ms: now_ms(),
            began: Instant::now(),
            waited: Duration::ZERO,
            ended: None,
            redactor,
        })
    }

    /// Something that nobody is asked about.
    pub fn command(
        &self,
        principal: &Principal,
        command: &str,
        summary: &str,
        arguments: &serde_json::Value,
    ) -> Result<Entry> {
        let mut entry = Entry {
            decision: Some("allow"),
            decided_by: Some(
                principal
                    .title
                    .map_or_else(|| principal.role.to_string(), str::to_owned),
            ),
            ..self.call(principal, command, &arguments.to_string())?
        };
        entry.summarize(summary);
        Ok(entry)
    }

    /// A call that waited for approval when an earlier controller ended.
    pub fn reopen(&self, earlier: HistoryEntry, shown: String) -> Result<Entry> {
        let HistoryEntry {
            call_id: id,
            actor,
            summary,
            started_ms,
            tool,
            arguments_json,
            ..
        } = earlier;
        let fresh = self.call(&Principal::controller(), &tool, &arguments_json)?;
        Ok(Entry {
            id,
            actor,
            summary,
            started_ms,
            shown: Some(shown),
            ..fresh
        })
    }
}

/// [`Store::save`](super::Store::save) records it.
#[derive(Clone)]
pub struct Entry {
    pub id: String,
    pub sandbox: String,
    pub team: String,
    pub actor: String,
    pub trace: Option<TraceParent>,
    pub tool: String,
    pub status: Status,
    /// `allow`, `ask` or `deny`.
    pub decision: Option<&'static str>,
    /// `policy`, `timeout`, `client`, or an actor.
    pub decided_by: Option<String>,
    pub rule: Option<String>,
    pub key: Option<Key>,
    /// The hash of what its approval shows, if a later controller can ask again.
    pub shown: Option<String>,
    /// The call that made it.
    pub parent: Option<String>,
    /// Absent for what end users never see.
    pub activity: Option<Activity>,
    /// No model may see it.
    pub by_host: bool,
    /// With how many bytes of its text are the output. Output that was trimmed is in a file.
    pub result: Option<(ToolResult, Option<usize>)>,
    pub started_ms: i64,
    pub began: Instant,
    /// For approval.
    pub waited: Duration,
    pub(super) redactor: Arc<Redactor>,
    pub(super) arguments: String,
    pub(super) summary: String,
    pub(super) ended: Option<(i64, String)>,
}

impl Entry {
    pub fn summary(&self) -> &str {
        &self.summary
    }

    pub fn arguments(&self) -> &str {
        &self.arguments
    }

    pub fn summarize(&mut self, summary: &str) {
        self.summary = one_line(&self.redactor.text(summary));
    }

    /// `outcome` is a few words.
    pub fn end(&mut self, status: Status, outcome: &str) {
        (self.status, self.ended) = (
            status,
            Some((now_ms(), one_line(&self.redactor.text(outcome)))),
        );
    }
}

/// What is cut is always counted, since an operator may decide on this line alone.
fn one_line(text: &str) -> String {
    let text = text.trim();
    let first = text.lines().next().unwrap_or_default();
    let (shown, rest) = text.split_at(first.floor_char_boundary(MAX_LINE));
    if rest.is_empty() {
        shown.to_owned()
    } else {
        format!("{shown} … [{} more characters]", rest.chars().count())
    }
}
