//! Stops a sandbox for its use of the disk, and says why: to the interrupted calls, in the history, and to the next call.

use std::sync::Arc;

use sandboxctl_config::Size;
use sandboxctl_host::{lock, principal::Principal};
use sandboxd_proto::{Detail, Failure, Reason, Result, daemon::LayerReport};
use serde_json::json;

use super::{activity::Activity, pressure::Resource, release_reserve_if_full};
use crate::Sandbox;

const ADVICE: &str = "delete files before you write more, or it is stopped again";

/// Completes "the sandbox was stopped because ...".
#[derive(Clone)]
pub(super) struct Cause {
    text: String,
    /// The sandbox has exceeded its own limit, so the host is not at fault.
    is_over_limit: bool,
}

impl Cause {
    pub(super) fn over_limit(size: u64, limit: u64) -> Self {
        Self {
            text: format!(
                "its files took {}, which is over its disk limit of {}",
                Size(size),
                Size(limit)
            ),
            is_over_limit: true,
        }
    }

    fn of_host(text: String) -> Self {
        Self {
            text,
            is_over_limit: false,
        }
    }

    pub(super) fn not_measured(failure: &Failure) -> Self {
        Self::of_host(format!(
            "it has a disk limit, and its files could not be measured: {}",
            failure.message
        ))
    }

    pub(super) fn filling_disk(
        resource: Resource,
        free: u64,
        report: &Result<LayerReport>,
    ) -> Self {
        let left = match resource {
            Resource::Bytes => format!("{} left", Size(free)),
            Resource::Inodes => format!("room for {free} more files"),
        };
        Self::of_host(match report {
            Ok(_) => format!("it was filling the host's disk, which had {left}"),
            Err(failure) => format!(
                "the host's disk had {left}, and the sandbox's files could not be measured: {}",
                failure.message
            ),
        })
    }
}

impl Sandbox {
    /// Stops the daemon that `activity` follows. Returns false if that daemon may still run.
    pub(super) async fn stop_for_disk(&self, activity: &Arc<Activity>, cause: Cause) -> bool {
        let _stopping = self.locks.daemon.lock().await;
        let is_replaced = !Arc::ptr_eq(activity, &self.activity());
        // What a sandbox wrote just before its stop shows in the next round.
        let is_stopped = lock(&self.disk.stop_cause).is_some();
        if is_replaced || is_stopped || self.is_being_removed() {
            return true;
        }
        *lock(&self.disk.stop_cause) = Some(cause.clone());
        self.connection.clear();
        let stopped = self.backend().ensure_stopped(&self.context).await;
        if stopped.is_err() {
            *lock(&self.disk.stop_cause) = None;
        }
        release_reserve_if_full(&self.host.home.state);

        tracing::warn!("stopping sandbox {}, because {}", self.id, cause.text);
        let principal = Principal::controller();
        match self
            .recorder
            .command(&principal, "stop", &cause.text, &json!({}))
        {
            Ok(entry) => {
                let outcome = stopped.as_ref().map(|()| "stopped");
                self.host.store.conclude(entry, outcome);
            }
            Err(failure) => tracing::error!("a stop was not recorded: {}", failure.message),
        }
        stopped.is_ok()
    }

    /// The failure of a call that a stop for the disk has cut off.
    pub(crate) async fn disk_stop_failure(&self) -> Option<Failure> {
        let Cause {
            text: cause,
            is_over_limit,
        } = lock(&self.disk.stop_cause).clone()?;
        // There may be no room for the call's result until the stop is complete.
        drop(self.locks.daemon.lock().await);
        let name = &self.name;
        let message = format!(
            "the sandbox {name} was stopped because {cause}; the call may have run in part"
        );
        let hint = format!("it starts again with its files on the next call; {ADVICE}");
        let mut failure = Reason::OutcomeUnknown.because(message).hint(hint);
        failure.detail = is_over_limit.then_some(Detail::DiskLimit);
        Some(failure)
    }

    /// A rollback replaces the files that the stop was about.
    pub(crate) fn forget_disk_stop(&self) {
        *lock(&self.disk.stop_cause) = None;
    }

    /// The notice is left at the restart, because an interrupted call would take an earlier one.
    pub(super) fn leave_disk_notice(&self) {
        if let Some(Cause { text: cause, .. }) = lock(&self.disk.stop_cause).take() {
            self.context.set_notice(format!(
                "the sandbox was stopped because {cause}. Its processes have ended and its files are kept: {ADVICE}"
            ));
        }
    }
}
