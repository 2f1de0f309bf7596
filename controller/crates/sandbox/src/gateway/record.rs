//! The history entry of a request that passes through the gateway.

use std::sync::Arc;

use sandboxctl_host::{
    principal::Principal,
    store::{Entry, Status},
};
use sandboxd_proto::{Reason, Result};

use super::Gateway;
use crate::host::Host;

impl Gateway {
    /// Saves the entry before anything is sent, so that no traffic goes unrecorded. `rule` is the rule that allows the
    /// request, or `None` if it is denied.
    pub(super) fn record(
        &self,
        tool: &str,
        summary: &str,
        rule: Option<String>,
    ) -> Result<ConnectionRecord> {
        let principal = Principal {
            title: Some("sandbox"),
            ..Principal::default()
        };
        let mut entry = self.recorder.call(&principal, tool, "{}")?;
        entry.summarize(summary);
        entry.decision = Some(if rule.is_some() { "allow" } else { "deny" });
        entry.decided_by = Some("policy".into());
        entry.rule = rule;
        self.host.store.save(&entry)?;
        Ok(ConnectionRecord {
            entry,
            host: self.host.clone(),
        })
    }
}

/// A connection's entry in the history. Dropping this saves the entry's final state.
pub(super) struct ConnectionRecord {
    entry: Entry,
    host: Arc<Host>,
}

impl ConnectionRecord {
    /// Ends the entry if `outcome` is a failure. Returns `outcome` unchanged.
    pub(super) fn end_on_error<T>(&mut self, outcome: Result<T>) -> Result<T> {
        if let Err(failure) = &outcome {
            if matches!(failure.reason, Reason::Denied | Reason::BlockedAddress) {
                self.entry.decision = Some("deny");
                self.entry.end(Status::Denied, &failure.message);
            } else {
                self.entry.end(Status::Error, &failure.message);
            }
        }
        outcome
    }

    pub(super) fn end_ok(&mut self, outcome: &str) {
        self.entry.end(Status::Ok, outcome);
    }
}

impl Drop for ConnectionRecord {
    fn drop(&mut self) {
        if self.entry.status == Status::Running {
            self.entry.end(Status::Error, "cut off");
        }
        if let Err(failure) = self.host.store.save(&self.entry) {
            tracing::error!(
                "connection {} was not recorded: {}",
                self.entry.id,
                failure.message
            );
        }
    }
}
