//! The end of a lease. The sandbox stops and frees its slot under `max_sandboxes`, but keeps its files for a day.
//! A renewal within that day revives it.

use std::sync::Arc;

use sandboxctl_config as config;
use sandboxctl_host::{lock, principal::Principal};
use sandboxd_proto::{Failure, Reason, Result, controller::Lifetimes};
use serde_json::json;

use super::Event;
use crate::{Daemon, Sandbox, Sandboxes, backend::StopMode, sandboxes::SandboxMap};

impl Sandbox {
    /// A lease does not end before the sandbox is committed, because its creator cannot renew it yet.
    pub fn lease_has_ended(&self) -> bool {
        self.is_committed() && self.life().lease_has_ended()
    }

    pub fn refuse_if_lease_ended(&self) -> Result<()> {
        if self.lease_has_ended() {
            return Err(self.lease_failure(Reason::LeaseEnded));
        }
        Ok(())
    }

    /// Names the lease in the failure of work that its end has cut off.
    pub(super) fn blame_lease(&self, failure: Failure) -> Failure {
        match failure.reason {
            Reason::Unavailable => self.lease_failure(Reason::OutcomeUnknown),
            Reason::Cancelled if !self.is_being_removed() => self.lease_failure(Reason::Cancelled),
            _ => failure,
        }
    }

    fn lease_failure(&self, reason: Reason) -> Failure {
        let name = &self.name;
        let mut message = format!("the lease of the sandbox {name} has ended, so it was stopped");
        if reason != Reason::LeaseEnded {
            message += "; the call may have run in part";
        }
        reason.because(message).hint(format!(
            "its files are kept for a day from then; `sandboxctl renew {name}` revives it"
        ))
    }

    /// Resolves once the sandbox is stopped for its lease.
    pub async fn until_suspended(&self) {
        let mut state = self.state.subscribe();
        // The sender lives as long as `self`, so the wait cannot fail.
        let _ = state.wait_for(|state| state.suspended).await;
    }

    /// Whether the sandbox is stopped for its lease although its backend still counts it as running.
    pub(crate) fn is_suspended_in_place(&self) -> bool {
        self.state().suspended && self.capabilities().stop_mode != StopMode::Kill
    }

    /// Restarts the lease. This does not wait for the daemon, so that a hung one holds up no other sandbox's renewal.
    pub(super) fn renew(self: &Arc<Self>) {
        if self.life().lease_ms.is_none() {
            return;
        }
        {
            // Memory is changed before the store, so that a full disk does not cost a sandbox that is being renewed.
            let _updating = lock(&self.locks.update);
            self.life.send_modify(|life| {
                *life = life.with(Lifetimes {
                    lease_ms: life.lease_ms,
                    ..Default::default()
                });
            });
            self.transition(Event::LeaseRenewed);
        }
        if let Err(failure) = self.update_life(|_| {}) {
            tracing::error!("a lease was not recorded: {}", failure.message);
        }
        let sandbox = self.clone();
        tokio::spawn(async move { sandbox.send_deadline_if_running().await });
    }

    /// Ends the sandbox's calls, connections and processes, unless its lease has been renewed meanwhile. Safe to repeat.
    pub(super) async fn stop_for_lease(self: &Arc<Self>) -> Result<()> {
        // A snapshot or a pause that is under way ends first.
        let _no_calls = self.locks.pause.write().await;
        {
            let _updating = lock(&self.locks.update);
            if !self.lease_has_ended() {
                return Ok(());
            }
            self.transition(Event::LeaseEnded);
        }
        let was_running = self.observe().await.running != Some(false);
        let capabilities = self.capabilities();
        let stopped = match capabilities.stop_mode {
            StopMode::Unmanaged => return Ok(()),
            StopMode::Kill if capabilities.stop_requires_running && !was_running => return Ok(()),
            StopMode::Kill => self.kill_for_lease().await,
            StopMode::Freeze => self.freeze_for_lease().await,
        };
        if was_running {
            let entry = self.recorder.command(
                &Principal::controller(),
                "stop",
                "its lease ended",
                &json!({}),
            )?;
            self.host
                .store
                .conclude(entry, stopped.as_ref().map(|()| "stopped"));
        }
        stopped
    }

    async fn kill_for_lease(&self) -> Result<()> {
        let _stopping = self.locks.daemon.lock().await;
        if !self.lease_has_ended() {
            return Ok(());
        }
        self.stop_daemon().await
    }

    async fn freeze_for_lease(self: &Arc<Self>) -> Result<()> {
        if self.observe().await.lost {
            return Ok(());
        }
        let daemon = self.connect().await?;
        let _stopping = self.locks.daemon.lock().await;
        if !self.lease_has_ended() {
            return Ok(());
        }
        // The mark comes first, so that no crash leaves frozen processes that nothing would thaw.
        self.update_life(|life| life.frozen_by_lease = true)?;
        daemon.set_frozen(true).await
    }

    /// Thaws the processes that the end of a lease has frozen, once that lease is renewed.
    pub(super) async fn thaw_after_renewal(&self, daemon: &Daemon) -> Result<()> {
        if !self.life().frozen_by_lease {
            return Ok(());
        }
        let _starting = self.locks.daemon.lock().await;
        self.refuse_if_lease_ended()?;
        daemon.set_frozen(self.life().paused).await?;
        self.update_life(|life| life.frozen_by_lease = false)
    }
}

impl Sandboxes {
    /// Restarts the lease. If it has ended, the sandbox needs a slot under `max_sandboxes` again.
    pub fn renew(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        if !sandbox.lease_has_ended() {
            sandbox.renew();
            return Ok(());
        }
        let max = self.max_sandboxes()?;
        let all = lock(&self.all);
        if sandbox.lease_has_ended() && count_active(&all) >= max {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "the lease of the sandbox {} has ended, and to revive it would pass the limit of {max} sandboxes",
                    sandbox.name
                ))
                .hint("remove another, or raise `max_sandboxes` in the configuration"));
        }
        sandbox.renew();
        Ok(())
    }

    pub(super) fn max_sandboxes(&self) -> Result<usize> {
        Ok(config::load(&self.host.home.config, config::BUILT_IN)?.max_sandboxes)
    }
}

/// How many sandboxes count toward `max_sandboxes`.
pub(super) fn count_active(all: &SandboxMap) -> usize {
    all.values()
        .filter(|sandbox| !sandbox.lease_has_ended())
        .count()
}
