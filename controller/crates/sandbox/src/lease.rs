//! The end of a lease. The sandbox stops and gives up its place under `max_sandboxes`, but keeps its files for a day.
//! A renewal within that day revives it.

use std::{collections::BTreeMap, sync::Arc};

use sandboxctl_config as config;
use sandboxctl_host::{
    lock,
    principal::{Principal, Role},
    stamp::{later, now_ms},
};
use sandboxd_proto::{Failure, Reason, Result, daemon::FreezeRequest};
use serde_json::json;

use super::{Backend, Daemon, Sandbox, Sandboxes, lifetimes::Life, spec, unknown};

/// How long files outlast a lease.
const RETENTION_MS: u64 = 24 * 3_600_000;

impl Life {
    pub(super) fn lease_has_ended(&self) -> bool {
        self.lease_ends.is_some_and(|end| end <= now_ms())
    }

    /// When the sandbox is deleted, unless it is given more time.
    pub(super) fn deletion_time(&self) -> Option<i64> {
        let retained_until = self.lease_ends.map(|end| later(end, RETENTION_MS));
        self.ttl_ends.into_iter().chain(retained_until).min()
    }

    /// Completes "was removed ...", if a lifetime had run out by `time_ms`.
    pub(super) fn expiry_cause(&self, time_ms: i64) -> Option<&'static str> {
        let deleted = self.deletion_time().filter(|deleted| *deleted <= time_ms)?;
        Some(if self.ttl_ends == Some(deleted) {
            "when its TTL ended"
        } else {
            "a day after its lease ended"
        })
    }
}

impl Sandbox {
    /// A lease does not end while the sandbox is still being made, because its maker cannot renew it yet.
    pub fn lease_has_ended(&self) -> bool {
        self.kept.is_cancelled() && self.life.borrow().lease_has_ended()
    }

    pub fn refuse_if_lease_ended(&self) -> Result<()> {
        if self.lease_has_ended() {
            Err(self.lease_failure(Reason::LeaseEnded))
        } else {
            Ok(())
        }
    }

    /// Names the lease in the failure of work that its end has cut off.
    pub(super) fn blame_lease(&self, failure: Failure) -> Failure {
        match failure.reason {
            Reason::Unavailable => self.lease_failure(Reason::OutcomeUnknown),
            Reason::Cancelled if !self.removed.is_cancelled() => {
                self.lease_failure(Reason::Cancelled)
            }
            _ => failure,
        }
    }

    fn lease_failure(&self, reason: Reason) -> Failure {
        let name = &self.name;
        let effect = if reason == Reason::LeaseEnded {
            ""
        } else {
            "; the call may have run in part"
        };
        reason
            .because(format!(
                "the lease of the sandbox {name} has ended, so it was stopped{effect}"
            ))
            .hint(format!(
                "its files are kept for a day from then; `sandboxctl renew {name}` revives it"
            ))
    }

    /// Resolves once the sandbox is stopped for its lease.
    pub async fn until_suspended(&self) {
        // The sender lives as long as `self`, so the wait cannot fail.
        let _ = self
            .suspended
            .subscribe()
            .wait_for(|suspended| *suspended)
            .await;
    }

    /// A pod with no claim holds the only copy of its files, so its processes are frozen and the pod stays.
    pub(super) fn files_end_with_pod(&self) -> bool {
        matches!(&self.spec.backend, Backend::Kubernetes(pod) if pod.claim.is_none())
    }

    /// Whether it is stopped for its lease although its backend still counts it as running.
    pub(super) fn is_suspended_in_place(&self) -> bool {
        let is_never_killed = self.files_end_with_pod()
            || matches!(self.spec.backend, Backend::None | Backend::Attached { .. });
        is_never_killed && *self.suspended.borrow()
    }

    /// Ends its calls, connections and processes, unless its lease has been renewed meanwhile. It is safe to repeat.
    pub(super) async fn stop_for_lease(self: &Arc<Self>) -> Result<()> {
        // A snapshot or a pause that is under way ends first.
        let _still = self.still.write().await;
        {
            let _updating = lock(&self.updating);
            if !self.lease_has_ended() {
                return Ok(());
            }
            self.suspended.send_replace(true);
        }
        let was_running = self.observe().await.running != Some(false);
        let stopped = match &self.spec.backend {
            // The processes of an attached daemon are its owner's.
            Backend::None | Backend::Attached { .. } => return Ok(()),
            Backend::Docker(_) if !was_running => return Ok(()),
            Backend::Kubernetes(_) if self.files_end_with_pod() => self.freeze_for_lease().await,
            _ => self.kill_for_lease().await,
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
        let _changing = self.changing.lock().await;
        if self.lease_has_ended() {
            self.stop_daemon().await
        } else {
            Ok(())
        }
    }

    async fn freeze_for_lease(self: &Arc<Self>) -> Result<()> {
        if self.observe().await.lost {
            return Ok(());
        }
        let daemon = self.connect().await?;
        let _changing = self.changing.lock().await;
        if !self.lease_has_ended() {
            return Ok(());
        }
        // The mark comes first, so that no crash leaves frozen processes that nothing would thaw.
        self.change_life(|life| Life {
            frozen_by_lease: true,
            ..life
        })?;
        daemon
            .freeze(FreezeRequest {
                frozen: true,
                brief: false,
            })
            .await
    }

    /// Lets processes go on that the end of a lease has frozen, once that lease is renewed.
    pub(super) async fn thaw_after_renewal(&self, daemon: &Daemon) -> Result<()> {
        if !self.life.borrow().frozen_by_lease {
            return Ok(());
        }
        let _changing = self.changing.lock().await;
        self.refuse_if_lease_ended()?;
        let frozen = self.life.borrow().paused;
        daemon
            .freeze(FreezeRequest {
                frozen,
                brief: false,
            })
            .await?;
        self.change_life(|life| Life {
            frozen_by_lease: false,
            ..life
        })
    }
}

impl Sandboxes {
    /// Starts the lease afresh. If it has ended, the sandbox needs a place under `max_sandboxes` again.
    pub fn renew(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        if !sandbox.lease_has_ended() {
            sandbox.renew();
            return Ok(());
        }
        let max = config::load(&self.host.home.config, config::BUILT_IN)?.max_sandboxes;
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

    /// The failure for a name that finds no sandbox. It says so if the last one of that name has expired.
    pub(super) fn not_found(&self, principal: &Principal, wanted: &str) -> Failure {
        let mut failure = unknown(wanted);
        if principal.role > Role::Caller
            && let Ok(Some(id)) =
                self.store
                    .removed_sandbox(wanted, principal.own_team(), principal.team.is_none())
            && let Ok((life, Some(removed_ms))) = self.store.life_and_removal_time(&id)
            && let Some(cause) = spec::decode::<Life>(&life)
                .ok()
                .and_then(|life| life.expiry_cause(removed_ms))
        {
            failure.message += &format!(": it was removed {cause}");
        }
        failure
    }
}

/// How many sandboxes count toward `max_sandboxes`.
pub(super) fn count_active(all: &BTreeMap<String, Arc<Sandbox>>) -> usize {
    all.values()
        .filter(|sandbox| !sandbox.lease_has_ended())
        .count()
}
