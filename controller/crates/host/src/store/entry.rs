//! The in-memory history entry of one call, and the [`Recorder`] that creates it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sandboxctl_config::Activity;
use sandboxd_proto::{
    Reason, Result,
    controller::{HistoryEntry, ToolResult},
    usage::ResourceUsage,
};
use sha2::{Digest, Sha256};

use crate::{
    id::new_id,
    principal::{Principal, TraceParent},
    secrets::{Redactor, Secrets},
    time::now_ms,
};

const MAX_LINE_BYTES: usize = 200;
const MAX_KEY_BYTES: usize = 256;

/// The `sandbox` of an administrative entry, such as a change to a secret. Only operators see such an entry.
pub const NO_SANDBOX: &str = "";
/// The `team` of an administrative entry that concerns every team. Only an operator of every team sees such an entry.
pub const NO_TEAM: &str = "";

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

/// An idempotency key, with a hash of the request that it came with.
#[derive(Clone, Debug)]
pub struct Key {
    pub text: String,
    pub digest: String,
}

impl Key {
    pub fn new(text: String, request: &[u8]) -> Result<Self> {
        if !(1..=MAX_KEY_BYTES).contains(&text.len()) {
            return Err(Reason::InvalidInput
                .because(format!("an idempotency key has 1 to {MAX_KEY_BYTES} bytes"))
                .hint("use a UUID"));
        }
        Ok(Self {
            text,
            digest: hex::encode(Sha256::digest(request)),
        })
    }

    /// Fails unless this request equals the one that first used the key, whose hash is `digest`.
    pub fn check(&self, digest: &str) -> Result<()> {
        if self.digest == digest {
            return Ok(());
        }
        Err(Reason::InvalidInput
            .because("this idempotency key was used for another request")
            .hint("repeat that request exactly, or use a new key"))
    }
}

/// Creates the history entries of one sandbox, or of [`NO_SANDBOX`]. An entry redacts all text that it is given.
#[derive(Clone)]
pub struct Recorder {
    pub sandbox: String,
    pub team: String,
    pub secrets: Arc<Secrets>,
}

impl Recorder {
    /// Creates the entry of a tool call.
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
            approval_digest: None,
            parent: None,
            activity: None,
            by_host: false,
            result: None,
            usage: ResourceUsage::default(),
            summary: String::new(),
            started_ms: now_ms(),
            began: Instant::now(),
            waited: Duration::ZERO,
            ended: None,
            redactor,
        })
    }

    /// Creates the entry of an operation that needs no approval, such as `exec` or `snapshot`.
    pub fn command(
        &self,
        principal: &Principal,
        command: &str,
        summary: &str,
        arguments: &serde_json::Value,
    ) -> Result<Entry> {
        let mut entry = self.call(principal, command, &arguments.to_string())?;
        entry.decision = Some("allow");
        entry.decided_by = Some(match principal.title {
            Some(title) => title.to_owned(),
            None => principal.role.to_string(),
        });
        entry.summarize(summary);
        Ok(entry)
    }

    /// Recreates the entry of a call that was waiting for approval when an earlier controller stopped.
    pub fn reopen(&self, earlier: HistoryEntry, approval_digest: String) -> Result<Entry> {
        let mut entry = self.call(
            &Principal::controller(),
            &earlier.tool,
            &earlier.arguments_json,
        )?;
        entry.id = earlier.call_id;
        entry.actor = earlier.actor;
        entry.summary = earlier.summary;
        entry.started_ms = earlier.started_ms;
        entry.approval_digest = Some(approval_digest);
        Ok(entry)
    }
}

/// The current state of one call. [`Store::save`](super::Store::save) writes it to the history.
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
    /// The hash of what the request for approval shows. Set only if a later controller can repeat that request.
    pub approval_digest: Option<String>,
    /// The ID of the call that made this one.
    pub parent: Option<String>,
    /// How much of the call end users see. `None` if they never see it.
    pub activity: Option<Activity>,
    /// Hides the call from models.
    pub by_host: bool,
    /// The result, and how many bytes of its text are the tool's output. That count is `None` if the output was trimmed,
    /// and the whole of it is in a file.
    pub result: Option<(ToolResult, Option<usize>)>,
    /// What the call's command has used.
    pub usage: ResourceUsage,
    pub started_ms: i64,
    pub began: Instant,
    /// How long the call waited for approval.
    pub waited: Duration,
    pub(super) redactor: Arc<Redactor>,
    pub(super) arguments: String,
    pub(super) summary: String,
    pub(super) ended: Option<Ending>,
}

/// When and how a call ended.
#[derive(Clone)]
pub(super) struct Ending {
    pub time_ms: i64,
    pub outcome: String,
}

impl Entry {
    pub fn is_administrative(&self) -> bool {
        self.sandbox == NO_SANDBOX
    }

    pub fn summary(&self) -> &str {
        &self.summary
    }

    pub fn arguments(&self) -> &str {
        &self.arguments
    }

    pub fn summarize(&mut self, summary: &str) {
        self.summary = one_line(&self.redactor.text(summary));
    }

    /// Marks the call as ended. `outcome` is a few words, such as "exit code 0".
    pub fn end(&mut self, status: Status, outcome: &str) {
        self.status = status;
        self.ended = Some(Ending {
            time_ms: now_ms(),
            outcome: one_line(&self.redactor.text(outcome)),
        });
    }
}

/// Truncates text to one short line. The line always says how much was cut, because an operator may approve a call on
/// this line alone.
fn one_line(text: &str) -> String {
    let text = text.trim();
    let first = text.lines().next().unwrap_or_default();
    let (shown, rest) = text.split_at(first.floor_char_boundary(MAX_LINE_BYTES));
    if rest.is_empty() {
        shown.to_owned()
    } else {
        format!("{shown} … [{} more characters]", rest.chars().count())
    }
}
