//! The history entry of a request that passes through the gateway.

use std::sync::{Arc, atomic::Ordering};

use sandboxctl_host::{
    principal::Principal,
    store::{Entry, Status},
};
use sandboxd_proto::{Failure, Reason, Result};

use super::Gateway;
use crate::host::Host;

impl Gateway {
    /// Saves the entry of a request that `rule` allows, before anything is sent. So no traffic goes unrecorded.
    /// The caller has waited for `limits.allowed`.
    pub(super) fn record(
        &self,
        tool: &str,
        summary: &str,
        rule: String,
    ) -> Result<ConnectionRecord> {
        let mut entry = self.new_entry(tool, summary, "allow")?;
        entry.rule = Some(rule);
        self.save(entry)
    }

    /// Saves the entry of a request for approval.
    pub(super) fn record_pending(&self, summary: &str) -> Result<ConnectionRecord> {
        let mut entry = self.new_entry("connect", summary, "ask")?;
        entry.status = Status::Pending;
        entry.decided_by = None;
        self.save(entry)
    }

    /// In a flood, most refusals are only counted, and the next entry has their number.
    pub(super) fn record_refusal(
        &self,
        tool: &str,
        summary: &str,
        failure: &Failure,
    ) -> Result<()> {
        let unrecorded = &self.limits.unrecorded_refusals;
        if !self.limits.refused.try_take() {
            unrecorded.fetch_add(1, Ordering::Relaxed);
            return Ok(());
        }
        let outcome = match unrecorded.swap(0, Ordering::Relaxed) {
            0 => failure.message.clone(),
            count => format!(
                "{} ({count} earlier refusals were not recorded)",
                failure.message
            ),
        };
        let mut entry = self.new_entry(tool, summary, "deny")?;
        entry.end(Status::Denied, &outcome);
        self.host.store.save(&entry)
    }

    fn new_entry(&self, tool: &str, summary: &str, decision: &'static str) -> Result<Entry> {
        let principal = Principal {
            title: Some("sandbox"),
            ..Principal::default()
        };
        let mut entry = self.recorder.call(&principal, tool, "{}")?;
        entry.summarize(summary);
        entry.decision = Some(decision);
        entry.decided_by = Some("policy".into());
        Ok(entry)
    }

    fn save(&self, entry: Entry) -> Result<ConnectionRecord> {
        self.host.store.save(&entry)?;
        Ok(ConnectionRecord {
            entry,
            host: self.host.clone(),
        })
    }
}

/// A connection's entry in the history. Dropping this saves the entry's final state.
pub(super) struct ConnectionRecord {
    pub entry: Entry,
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
        if matches!(self.entry.status, Status::Running | Status::Pending) {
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
