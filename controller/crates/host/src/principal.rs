//! Who makes a request, and what they may see and do.

use std::fmt;

use sandboxd_proto::{Reason, Result};
use serde::{Deserialize, Serialize};

/// The team that owns a resource if no team is named.
pub const DEFAULT_TEAM: &str = "default";

/// Ordered by privilege: each role may do everything that the previous one may.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Calls the tools of one sandbox, and reads their results.
    #[default]
    Caller,
    /// Creates and drives its team's sandboxes, from profiles.
    Orchestrator,
    /// May do everything, including approving calls.
    Operator,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The identity behind a request. The default is a caller with no sandbox, who can do nothing.
#[derive(Clone, Debug, Default)]
pub struct Principal {
    pub role: Role,
    /// `None` for an operator of every team.
    pub team: Option<String>,
    /// The ID of a caller's sandbox.
    pub sandbox: Option<String>,
    /// May access the host's files and administer the controller, neither of which belongs to a team.
    pub owns_host: bool,
    /// The ID of the token that the request came with.
    pub token: Option<String>,
    /// Set for this controller's own MCP server, which relays the answers of a client's user.
    pub relays_answers: bool,
    /// The name in the history, in place of the role.
    pub title: Option<&'static str>,
    pub trace: Option<TraceParent>,
}

impl Principal {
    /// A process that runs as the controller's own user.
    pub fn owner() -> Self {
        Self {
            role: Role::Operator,
            owns_host: true,
            ..Self::default()
        }
    }

    /// The controller, acting by itself.
    pub fn controller() -> Self {
        Self {
            title: Some("controller"),
            ..Self::owner()
        }
    }

    /// The team that owns what this principal creates.
    pub fn own_team(&self) -> &str {
        self.team.as_deref().unwrap_or(DEFAULT_TEAM)
    }

    /// Whether this principal may see all of a team's resources.
    pub fn sees_team(&self, team: &str) -> bool {
        self.role > Role::Caller && self.team.as_ref().is_none_or(|own| own == team)
    }

    /// Whether this principal may see a sandbox, given its team and its ID.
    pub fn sees(&self, team: &str, sandbox: &str) -> bool {
        self.sees_team(team) || self.sandbox.as_deref() == Some(sandbox)
    }

    /// Narrows this principal to `team`. Fails if the principal belongs to another team.
    pub fn for_team(self, team: &str) -> Result<Self> {
        validate_name("team", team)?;
        match &self.team {
            Some(own) if own != team => Err(Reason::PermissionDenied
                .because(format!("this token belongs to the team {own}"))
                .hint("leave the team out")),
            _ => Ok(Self {
                team: Some(team.into()),
                ..self
            }),
        }
    }

    /// Fails unless the role is at least `required`. `action` completes "cannot ...".
    pub fn require_role(&self, required: Role, action: &str) -> Result<()> {
        if self.role >= required {
            return Ok(());
        }
        Err(Reason::PermissionDenied
            .because(format!("the role {} cannot {action}", self.role))
            .hint(format!("this needs the role {required}")))
    }

    /// Fails unless this principal is an operator of every team. `action` completes "cannot ...".
    pub fn require_host_owner(&self, action: &str) -> Result<()> {
        self.require_role(Role::Operator, action)?;
        if self.owns_host {
            return Ok(());
        }
        Err(Reason::PermissionDenied
            .because(format!("the operator of one team cannot {action}"))
            .hint("this needs an operator of every team"))
    }

    /// The name under which the history records this principal.
    pub fn actor(&self) -> String {
        match (self.title, &self.token) {
            (Some(title), _) => title.into(),
            (None, Some(token)) => format!("{} {token}", self.role),
            (None, None) => self.role.to_string(),
        }
    }
}

/// Validates the name of a sandbox, snapshot, token or team. `kind` says which, for the error.
pub fn validate_name(kind: &str, name: &str) -> Result<()> {
    let is_valid = name.len() <= 63
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character));
    if is_valid {
        return Ok(());
    }
    Err(Reason::InvalidInput
        .because(format!("{name:?} cannot be the name of a {kind}"))
        .hint("use up to 63 ASCII letters, digits, `_`, `.` and `-`, and start with a letter or digit"))
}

/// The caller's tracing span, from a W3C `traceparent` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    pub trace: [u8; 16],
    pub span: [u8; 8],
    pub is_sampled: bool,
}

impl TraceParent {
    pub fn parse(header: &str) -> Option<Self> {
        let mut fields = header.trim().split('-');
        let [version] = decode_hex(fields.next()?)?;
        let trace = decode_hex(fields.next()?)?;
        let span = decode_hex(fields.next()?)?;
        let [flags] = decode_hex(fields.next()?)?;
        // The standard reserves these values as invalid.
        if version == 0xff || trace == [0; 16] || span == [0; 8] {
            return None;
        }
        Some(Self {
            trace,
            span,
            is_sampled: flags & 1 == 1,
        })
    }
}

fn decode_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    hex::decode(text).ok()?.try_into().ok()
}
