//! Who makes a request, and what they can see.

use std::fmt;

use sandboxd_proto::{Reason, Result};
use serde::{Deserialize, Serialize};

/// Whose things are, where no team is named.
pub const DEFAULT_TEAM: &str = "default";

/// Each may do all that the one before may.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Has one sandbox's tools and results.
    #[default]
    Caller,
    /// Creates and drives its team's sandboxes, from profiles.
    Orchestrator,
    Operator,
}

impl fmt::Display for Role {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

/// The default is a caller with no sandbox, who can do nothing.
#[derive(Clone, Debug, Default)]
pub struct Principal {
    pub role: Role,
    /// Absent for an operator of every team.
    pub team: Option<String>,
    /// The ID of a caller's sandbox.
    pub sandbox: Option<String>,
    /// May reach the host's files and the controller itself, which are no one team's.
    pub owns_host: bool,
    /// The ID of their token.
    pub token: Option<String>,
    /// It is this controller's own MCP server, which passes on what a client's user has answered.
    pub relays_answers: bool,
    /// What the history calls them, if not by their role.
    pub title: Option<&'static str>,
    pub trace: Option<TraceParent>,
}

impl Principal {
    /// A process of the controller's own user.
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

    /// Whose are the things that they make.
    pub fn own_team(&self) -> &str {
        self.team.as_deref().unwrap_or(DEFAULT_TEAM)
    }

    pub fn sees_team(&self, team: &str) -> bool {
        self.role > Role::Caller && self.team.as_ref().is_none_or(|own| own == team)
    }

    pub fn sees(&self, team: &str, sandbox: &str) -> bool {
        self.sees_team(team) || self.sandbox.as_deref() == Some(sandbox)
    }

    /// An operator of every team may act for one.
    pub fn for_team(self, team: &str) -> Result<Self> {
        check_name("team", team)?;
        match &self.team {
            Some(own) if own != team => Err(Reason::PermissionDenied
                .because(format!("this token is of the team {own}"))
                .hint("leave the team out")),
            _ => Ok(Self {
                team: Some(team.into()),
                ..self
            }),
        }
    }

    /// `action` completes "cannot ...".
    pub fn must_be(&self, least: Role, action: &str) -> Result<()> {
        if self.role >= least {
            return Ok(());
        }
        Err(Reason::PermissionDenied
            .because(format!("the role {} cannot {action}", self.role))
            .hint(format!("that takes an {least}")))
    }

    pub fn must_own_host(&self, action: &str) -> Result<()> {
        self.must_be(Role::Operator, action)?;
        if self.owns_host {
            return Ok(());
        }
        Err(Reason::PermissionDenied
            .because(format!("the operator of one team cannot {action}"))
            .hint("that takes an operator of every team"))
    }

    /// For the history.
    pub fn actor(&self) -> String {
        match (self.title, &self.token) {
            (Some(title), _) => title.into(),
            (None, Some(token)) => format!("{} {token}", self.role),
            (None, None) => self.role.to_string(),
        }
    }
}

/// For sandboxes, snapshots, tokens and teams.
pub fn check_name(kind: &str, name: &str) -> Result<()> {
    let well_formed = name.len() <= 63
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character));
    if well_formed {
        return Ok(());
    }
    Err(Reason::InvalidInput
        .because(format!("{name:?} cannot be the name of a {kind}"))
        .hint("use up to 63 ASCII letters, digits, `_`, `.` and `-`, and start with a letter or digit"))
}

/// The caller's own span, from a W3C `traceparent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    pub trace: [u8; 16],
    pub span: [u8; 8],
    pub is_sampled: bool,
}

impl TraceParent {
    pub fn parse(header: &str) -> Option<Self> {
        fn bytes<const N: usize>(field: Option<&str>) -> Option<[u8; N]> {
            hex::decode(field?).ok()?.try_into().ok()
        }
        let mut fields = header.trim().split('-');
        let ([version], trace, span, [flags]) = (
            bytes(fields.next())?,
            bytes(fields.next())?,
            bytes(fields.next())?,
            bytes(fields.next())?,
        );
        (version != 0xff && trace != [0; 16] && span != [0; 8]).then_some(Self {
            trace,
            span,
            is_sampled: flags & 1 == 1,
        })
    }
}
