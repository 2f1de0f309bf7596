//! Removing a sandbox. A failed create is rolled back by the same code.

use std::sync::Arc;

use sandboxctl_host::{lock, principal::Principal, store, time::now_ms};
use sandboxd_proto::{Detail, Failure, Reason, Result};
use serde_json::json;

use super::{Event, state::Phase};
use crate::{Sandbox, Sandboxes, host::blocking_io, pool::POOL_TEAM};

impl Sandboxes {
    /// If this fails, the sandbox is still listed and can be removed again.
    pub async fn remove(&self, principal: &Principal, sandbox: &Sandbox) -> Result<()> {
        self.remove_if(principal, sandbox, || true).await
    }

    /// Removes the sandbox if `is_due` holds once no snapshot or other removal is under way.
    pub(super) async fn remove_if(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        is_due: impl Fn() -> bool,
    ) -> Result<()> {
        if sandbox.team() == POOL_TEAM {
            // A pooled sandbox leaves no history.
            sandbox.destroy().await?;
            return self.store.delete_sandbox(&sandbox.id);
        }
        let removing = sandbox.locks.removal.lock().await;
        if sandbox.state().phase == Phase::Removed || !is_due() {
            return Ok(());
        }
        // On a full disk nothing can be recorded until the files are gone, and that must not keep them there.
        let _ = self.store.set_phase(&sandbox.id, store::Phase::Removing);
        let outcome = if sandbox.life().is_expired() {
            "expired"
        } else {
            "removed"
        };
        let entry = sandbox
            .recorder
            .command(principal, "rm", &sandbox.name, &json!({}))?;
        let mut removed = Box::pin(sandbox.destroy()).await;
        if removed.is_ok() {
            removed = self.store.set_phase(&sandbox.id, store::Phase::Removed);
        }
        self.store
            .conclude(entry, removed.as_ref().map(|()| outcome));
        if removed.is_ok() {
            lock(&self.all).remove(&sandbox.id);
            sandbox.transition(Event::Removed);
            // A rollback that waits for this lock holds its checkpoint.
            drop(removing);
            self.snapshots.remove_checkpoints(&sandbox.id).await;
        } else {
            sandbox.transition(Event::RemovalFailed);
        }
        removed
    }

    /// Removes a sandbox when there is no caller to report a failure to.
    pub async fn discard(&self, sandbox: &Sandbox) {
        if let Err(failure) = self.remove(&Principal::controller(), sandbox).await {
            tracing::error!(
                "sandbox {} was not removed: {}",
                sandbox.id,
                failure.message
            );
        }
    }

    pub(crate) async fn discard_all(&self, sandboxes: &[Arc<Sandbox>]) {
        futures_util::future::join_all(sandboxes.iter().map(|sandbox| self.discard(sandbox))).await;
    }

    /// Removes the sandboxes that have expired, whose removal failed, or whose machine is lost. Returns their IDs.
    pub async fn prune(&self, principal: &Principal) -> Result<Vec<String>> {
        let mut pruned = Vec::new();
        let mut first_failure = None;
        for sandbox in self.list(principal) {
            let is_expired = sandbox.is_committed() && sandbox.life().is_expired();
            if is_expired || sandbox.is_being_removed() || sandbox.observe().await.lost {
                // A sandbox that cannot be removed does not keep the others.
                if let Err(failure) = self.remove(principal, &sandbox).await {
                    first_failure.get_or_insert(failure);
                }
                pruned.push(sandbox.id.clone());
            }
        }
        match first_failure {
            Some(failure) => Err(failure),
            None => Ok(pruned),
        }
    }
}

impl Sandbox {
    /// The failure for work that the sandbox's removal has cut off.
    pub fn removed_error(&self) -> Failure {
        let mut message = format!("the sandbox {} was removed", self.name);
        if let Some(cause) = self.life().expiry_cause(now_ms()) {
            message += &format!(" {cause}");
        }
        Reason::Cancelled.because(message).detail(Detail::NoSandbox)
    }

    /// Makes the sandbox's removal succeed even if its engine or its cluster fails.
    pub fn force_removal(&self) {
        self.transition(Event::RemovalForced);
    }

    /// Ends the sandbox's processes and deletes its files. A mounted directory was never among those.
    async fn destroy(&self) -> Result<()> {
        self.transition(Event::RemovalStarted);
        self.gateway.closed.cancel();
        let _stopping = self.locks.daemon.lock().await;
        if let Err(failure) = self.remove_machines().await {
            if !self.capabilities().forcible_removal {
                return Err(failure);
            }
            if !self.state().force_removal {
                return Err(self.suggest_forced_removal(failure));
            }
        }
        self.connection.clear();
        let directory = self.context.directory.clone();
        let applied = self.host.home.applied(&self.id);
        let remove = move || {
            sandboxd_archive::remove_tree(&applied)
                .and_then(|()| sandboxd_archive::remove_tree(&directory))
        };
        blocking_io(remove).await.map_err(|error| {
            Failure::io(
                format_args!("delete {}", self.context.directory.display()),
                error,
            )
        })
    }

    async fn remove_machines(&self) -> Result<()> {
        if let Some(spare) = self.spare_machine()? {
            spare.remove(&self.context).await?;
        }
        self.backend().remove(&self.context).await
    }

    fn suggest_forced_removal(&self, failure: Failure) -> Failure {
        let retry = format!(
            "remove it again; `sandboxctl rm --force {}` forgets it",
            self.name
        );
        let hint = match &failure.hint {
            Some(first_step) => format!("{first_step}, and {retry}"),
            None => retry,
        };
        failure.hint(hint)
    }
}
