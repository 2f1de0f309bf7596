//! The history's administrative entries: the changes that belong to no sandbox, such as a new token.

use sandboxctl_host::{
    principal::{DEFAULT_TEAM, Principal},
    store::{Entry, NO_SANDBOX, NO_TEAM, Recorder},
};
use sandboxd_proto::{Result, controller::Snapshot};
use serde_json::{Value, json};

use super::Controller;

/// An administrative change that has been made. It holds names and IDs, and never the value of a secret or a token.
pub(crate) struct Change<'a> {
    pub command: &'static str,
    /// `None` for a change that concerns every team.
    pub team: Option<&'a str>,
    pub summary: &'a str,
    pub arguments: Value,
}

impl Controller {
    /// Records a change after it has been made, so that a full disk cannot keep an operator from revoking a token.
    ///
    /// A request that failed is not recorded, because it may hold a secret that the user gave in place of a name.
    pub(crate) fn record_change(&self, principal: &Principal, change: Change<'_>) {
        match self.entry_for_change(principal, &change) {
            Ok(entry) => self.store.conclude(entry, Ok("done")),
            Err(failure) => {
                tracing::error!("{} was not recorded: {}", change.command, failure.message);
            }
        }
    }

    pub(crate) fn record_snapshot_removal(&self, principal: &Principal, snapshot: &Snapshot) {
        let change = Change {
            command: "snapshot_rm",
            team: Some(&snapshot.team),
            summary: &snapshot.name,
            arguments: json!({"id": snapshot.id, "name": snapshot.name}),
        };
        self.record_change(principal, change);
    }

    fn entry_for_change(&self, principal: &Principal, change: &Change<'_>) -> Result<Entry> {
        let recorder = Recorder {
            sandbox: NO_SANDBOX.into(),
            team: change.team.unwrap_or(NO_TEAM).into(),
            secrets: self.vault.for_team(change.team.unwrap_or(DEFAULT_TEAM))?,
        };
        let mut entry =
            recorder.command(principal, change.command, change.summary, &change.arguments)?;
        entry.by_host = true;
        Ok(entry)
    }
}
