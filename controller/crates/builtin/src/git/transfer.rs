//! The input, plan and report that `git_clone` and `git_fetch` share.

use sandboxctl_policy::Intent;
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    git::{
        Forge, RefName, RepoName,
        deliver::{DeliveryReport, DeliveryRequest},
    },
    tool::Output,
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::resolve_repo;

/// The maximum length of `not_fetched` in a result.
const MAX_LISTED: usize = 50;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The repository, as OWNER/NAME.
    repo: String,
    /// A branch, tag, commit or other ref, such as refs/pull/7/head. Defaults to all branches.
    #[serde(rename = "ref")]
    reference: Option<String>,
    /// The clone's directory. Defaults to the repository's name.
    pub(super) path: Option<String>,
    /// Limit history to this many commits.
    #[schemars(range(min = 1))]
    depth: Option<u32>,
}

pub(crate) struct Plan {
    pub(super) forge: Forge,
    pub(super) name: RepoName,
    pub(super) order: DeliveryRequest,
}

impl Input {
    pub(super) fn plan(&self, spec: &Spec) -> Result<Plan> {
        let (forge, name) = resolve_repo(&self.repo, spec)?;
        if let Some(depth) = self.depth
            && !(1..=i32::MAX as u32).contains(&depth)
        {
            return Err(Reason::InvalidInput
                .because("depth is out of range")
                .hint("give 1 or more, or leave it out for all history"));
        }
        let reference = self.reference.as_deref().map(RefName::new).transpose()?;
        let path = self.path.clone().unwrap_or_else(|| name.short().into());
        let order = DeliveryRequest {
            path,
            reference,
            depth: self.depth,
        };
        Ok(Plan { forge, name, order })
    }
}

impl Plan {
    pub(super) fn summary(&self) -> String {
        let mut summary = self.name.to_string();
        if let Some(reference) = &self.order.reference {
            summary += &format!(" at {reference}");
        }
        summary += &format!(" into {}", self.order.path);
        if let Some(depth) = self.order.depth {
            summary += &format!(", depth {depth}");
        }
        summary
    }

    pub(super) fn intent(&self) -> Intent {
        super::intent(&self.name, None, self.summary())
    }
}

/// Writes what was not fetched to `output`, and returns the result fields that both tools have.
pub(super) fn report(delivered: &DeliveryReport, path: &str, output: &mut Output) -> Value {
    if delivered.shallow {
        output.push("Its history is shallow. git_fetch with a larger depth brings more.\n");
    }
    let mut not_fetched = Vec::new();
    for (item, reason) in &delivered.missing {
        output.push(&format!("Not fetched: {item}: {reason}\n"));
        if not_fetched.len() < MAX_LISTED {
            not_fetched.push(json!({"item": item, "reason": reason}));
        }
    }
    json!({
        "path": path,
        "branch": delivered.branch.as_ref().map(RefName::as_str),
        "commit": delivered.commit.as_ref().map(ToString::to_string),
        "shallow": delivered.shallow,
        "complete": delivered.missing.is_empty(),
        "not_fetched": not_fetched,
        "bytes": delivered.bytes,
    })
}
