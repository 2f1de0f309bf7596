//! Freezing a sandbox's processes: until it is resumed, or briefly for a snapshot.

use std::{sync::Arc, time::Duration};

use sandboxctl_host::principal::Principal;
use sandboxd_proto::{Reason, Result};
use serde_json::json;
use tokio::sync::RwLockReadGuard;

use crate::{Clock, Sandbox, with_timeout};

/// How long a snapshot waits for a copy or a clone into the sandbox.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

/// What a frozen sandbox has going on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    /// The daemon does not run.
    Stopped,
    /// The daemon runs, and a restart would lose nothing.
    Idle,
    Busy,
}

impl Sandbox {
    pub async fn set_paused(self: &Arc<Self>, principal: &Principal, paused: bool) -> Result<()> {
        let _pausing = self.locks.pause.write().await;
        let command = if paused { "pause" } else { "resume" };
        let entry = self
            .recorder
            .command(principal, command, &self.name, &json!({}))?;
        let changed = self.apply_pause(paused).await;
        self.clock.set_stopped(self.life().paused);
        self.host
            .store
            .conclude(entry, changed.as_ref().map(|()| "done"));
        changed
    }

    /// The mark is set before freezing and cleared after thawing. So whichever step fails, no process is frozen in a sandbox
    /// that is not marked as paused.
    async fn apply_pause(self: &Arc<Self>, paused: bool) -> Result<()> {
        self.update_life(|life| life.paused |= paused)?;
        if let Some(daemon) = self.running_daemon().await? {
            daemon.set_frozen(paused).await?;
        }
        self.update_life(|life| life.paused = paused)
    }

    pub fn refuse_if_paused(&self) -> Result<()> {
        if !self.life().paused {
            return Ok(());
        }
        Err(Reason::Paused
            .because(format!("the sandbox {} is paused", self.name))
            .hint(format!("`sandboxctl resume {}` lets it go on", self.name)))
    }

    /// Resolves once the sandbox is not paused, or its removal has started.
    pub async fn until_resumed(&self) {
        let mut life = self.life.subscribe();
        let resumed = async {
            let _ = life.wait_for(|life| !life.paused).await;
        };
        self.removed.run_until_cancelled(resumed).await;
    }

    /// Hold this guard during a change that the daemon itself makes to files, so that a snapshot waits for the change.
    pub async fn writing(&self) -> RwLockReadGuard<'_, ()> {
        self.locks.writes.read().await
    }

    /// Runs `work` while the sandbox's processes are frozen, and while calls and removals wait.
    pub(crate) async fn while_frozen<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        work: impl FnOnce(Activity) -> F,
    ) -> Result<T> {
        let still_writing = || {
            Reason::TimedOut
                .because("a copy or a clone into the sandbox is still under way")
                .hint("try again when it has ended")
        };
        let lock_writes = async { Ok(self.locks.writes.write().await) };
        let _no_writes =
            with_timeout(Clock::Real, WRITE_TIMEOUT, lock_writes, still_writing).await?;
        let _no_calls = self.locks.pause.write().await;
        let _no_removal = self.locks.removal.lock().await;
        if self.is_being_removed() {
            return Err(self.removed_error());
        }
        let _stopped_clock = self.clock.stop_briefly();
        let Some(daemon) = self.running_daemon().await? else {
            return work(Activity::Stopped).await;
        };
        let is_brief = !self.life().paused;
        let outcome = match daemon.freeze(is_brief).await {
            Ok(frozen) if frozen.idle => work(Activity::Idle).await,
            Ok(_) => work(Activity::Busy).await,
            Err(failure) => Err(failure),
        };
        if is_brief {
            // If this fails the connection is gone, which also ends a brief freeze.
            let _ = daemon.set_frozen(false).await;
        }
        outcome
    }
}
