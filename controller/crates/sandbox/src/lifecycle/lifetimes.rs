//! When a sandbox stops or is removed by itself: its TTL, its lease and its idle timeout.

use std::{ops::Deref, sync::Arc, time::Duration};

use sandboxctl_host::{
    lock,
    principal::Principal,
    time::{add_ms, now_ms},
};
use sandboxd_proto::{Reason, Result, controller::Lifetimes};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{self, Instant};

use super::Event;
use crate::{Daemon, Sandbox, Sandboxes, backend::StopMode, spec};

/// The longest wait between two looks at a deadline, because the clock may be set or the machine may sleep. A failed removal
/// is also retried after this long.
pub(crate) const RECHECK_INTERVAL: Duration = Duration::from_secs(60);
/// How long files outlast a lease.
const RETENTION_MS: u64 = 24 * 3_600_000;

/// A sandbox's deadlines and pause. It is stored as JSON, so a change here is a change of format. Points in time are in
/// milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Life {
    pub ttl_ends: Option<i64>,
    pub lease_ends: Option<i64>,
    pub lease_ms: Option<u64>,
    pub idle_ms: Option<u64>,
    pub paused: bool,
    /// If true, the daemon may hold an outdated deadline, and must be sent the current one at each connection.
    pub has_had_deadline: bool,
    /// The end of the lease has frozen the processes, and they are yet to be thawed.
    #[serde(default)]
    pub frozen_by_lease: bool,
}

impl Life {
    /// Applies each lifetime that is given, counted from now. Zero removes a lifetime.
    pub(super) fn with(mut self, lifetimes: Lifetimes) -> Self {
        let Lifetimes {
            ttl_ms,
            idle_ms,
            lease_ms,
        } = lifetimes;
        if let Some(ttl_ms) = ttl_ms {
            self.ttl_ends = as_limit(ttl_ms).map(|ms| add_ms(now_ms(), ms));
        }
        if let Some(idle_ms) = idle_ms {
            self.idle_ms = as_limit(idle_ms);
        }
        if let Some(lease_ms) = lease_ms {
            self.lease_ms = as_limit(lease_ms);
            self.lease_ends = self.lease_ms.map(|ms| add_ms(now_ms(), ms));
        }
        self.has_had_deadline |= self.deadline().is_some();
        self
    }

    /// When the TTL or the lease ends, whichever is first.
    pub(crate) fn deadline(&self) -> Option<i64> {
        earliest(self.ttl_ends, self.lease_ends)
    }

    /// When the sandbox is deleted, unless it is given more time.
    pub(crate) fn deletion_time(&self) -> Option<i64> {
        let retained_until = self.lease_ends.map(|end| add_ms(end, RETENTION_MS));
        earliest(self.ttl_ends, retained_until)
    }

    /// Whether the sandbox is due for deletion.
    pub(crate) fn is_expired(&self) -> bool {
        self.deletion_time().is_some_and(|time| time <= now_ms())
    }

    pub(super) fn lease_has_ended(&self) -> bool {
        self.lease_ends.is_some_and(|end| end <= now_ms())
    }

    /// Completes "was removed ...", if the sandbox had expired by `time_ms`.
    pub(crate) fn expiry_cause(&self, time_ms: i64) -> Option<&'static str> {
        let deletion_time = self.deletion_time()?;
        if deletion_time > time_ms {
            None
        } else if self.ttl_ends == Some(deletion_time) {
            Some("when its TTL ended")
        } else {
            Some("a day after its lease ended")
        }
    }
}

/// Caps a duration at what a timestamp can hold. Zero means no limit.
fn as_limit(ms: u64) -> Option<u64> {
    let capped = add_ms(0, ms) as u64;
    (capped > 0).then_some(capped)
}

fn earliest(first: Option<i64>, second: Option<i64>) -> Option<i64> {
    [first, second].into_iter().flatten().min()
}

pub(crate) fn time_until(time_ms: i64) -> Duration {
    Duration::from_millis((time_ms - now_ms()).max(0) as u64)
}

#[derive(Clone, Copy)]
pub(crate) struct Usage {
    /// How many [`InUse`] guards exist.
    pub users: usize,
    /// How many of those users are taking a snapshot, or waiting to.
    pub snapshots: usize,
    last_used: Instant,
}

impl Default for Usage {
    fn default() -> Self {
        Self {
            users: 0,
            snapshots: 0,
            last_used: Instant::now(),
        }
    }
}

/// A guard that keeps a sandbox from counting as idle.
pub struct InUse(Arc<Sandbox>);

impl InUse {
    pub fn new(sandbox: Arc<Sandbox>) -> Self {
        sandbox.usage.send_modify(|usage| usage.users += 1);
        Self(sandbox)
    }
}

impl Deref for InUse {
    type Target = Arc<Sandbox>;

    fn deref(&self) -> &Arc<Sandbox> {
        &self.0
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.usage.send_modify(|usage| {
            usage.users -= 1;
            usage.last_used = Instant::now();
        });
    }
}

impl Sandbox {
    pub(crate) fn life(&self) -> Life {
        *self.life.borrow()
    }

    /// Whether the sandbox ends when its creator goes away.
    pub fn is_held(&self) -> bool {
        self.spec.machine.ephemeral || self.life().lease_ms.is_some()
    }

    pub async fn set_lifetimes(
        self: &Arc<Self>,
        principal: &Principal,
        lifetimes: Lifetimes,
    ) -> Result<()> {
        let Lifetimes {
            ttl_ms,
            idle_ms,
            lease_ms,
        } = lifetimes;
        if idle_ms.is_some_and(|idle| idle > 0) && self.capabilities().external_daemon {
            return Err(Reason::Setup
                .because("a daemon that someone else started cannot be stopped when idle")
                .hint("set a TTL"));
        }
        let proposed = self.life().with(lifetimes);
        self.backend()
            .validate_lifetimes(&self.context, proposed.idle_ms, proposed.ttl_ends)
            .await?;
        if self.is_being_removed() {
            return Err(self.removed_error());
        }
        let arguments = json!({"ttl_ms": ttl_ms, "idle_ms": idle_ms, "lease_ms": lease_ms});
        let entry =
            self.recorder
                .command(principal, "update", &summarize(lifetimes), &arguments)?;
        self.update_life(|life| *life = life.with(lifetimes))?;
        self.host.store.conclude(entry, Ok("changed"));
        match self.send_deadline_if_running().await {
            // A short lifetime may have ended the sandbox already.
            Err(_) if self.is_being_removed() || self.lease_has_ended() => Ok(()),
            sent => sent,
        }
    }

    /// Changes the stored [`Life`], and then the one in memory.
    pub(super) fn update_life(&self, change: impl FnOnce(&mut Life)) -> Result<()> {
        let _updating = lock(&self.locks.update);
        let mut life = self.life();
        change(&mut life);
        self.host.store.set_life(&self.id, &spec::encode(&life)?)?;
        self.life.send_replace(life);
        if !life.lease_has_ended() {
            self.transition(Event::LeaseRenewed);
        }
        Ok(())
    }

    pub(super) async fn send_deadline_if_running(self: &Arc<Self>) -> Result<()> {
        match self.running_daemon().await? {
            Some(daemon) => self.send_deadline(&daemon).await,
            None => Ok(()),
        }
    }

    /// Tells the daemon when to exit if it then has no controller.
    pub(super) async fn send_deadline(&self, daemon: &Daemon) -> Result<()> {
        if self.spec.machine.ephemeral {
            return daemon.set_deadline(Some(0)).await;
        }
        let life = self.life();
        let deadline = match self.capabilities().stop_mode {
            // The daemon's exit would cost files that are still to be kept.
            StopMode::Freeze => life.deletion_time(),
            StopMode::Kill | StopMode::Unmanaged => life.deadline(),
        };
        let remaining_ms = deadline.map(|time| time_until(time).as_millis() as u64);
        daemon.set_deadline(remaining_ms).await
    }

    /// Stops the sandbox, unless it has been used since `last_used`.
    async fn stop_if_idle(&self, last_used: Instant) -> Result<()> {
        let _stopping = self.locks.daemon.lock().await;
        if !self.spec.has_files() || self.observe().await.running != Some(true) {
            return Ok(());
        }
        {
            // A use that begins after this block finds no daemon, and waits to start another.
            let usage = self.usage.borrow();
            if usage.users > 0 || usage.last_used != last_used {
                return Ok(());
            }
            self.connection.clear();
        }
        let entry = self
            .recorder
            .command(&Principal::controller(), "stop", "idle", &json!({}))?;
        self.stop_daemon_or_warn().await;
        self.host.store.conclude(entry, Ok("stopped"));
        Ok(())
    }
}

fn summarize(lifetimes: Lifetimes) -> String {
    let Lifetimes {
        ttl_ms,
        idle_ms,
        lease_ms,
    } = lifetimes;
    let mut parts = Vec::new();
    for (name, ms) in [("ttl", ttl_ms), ("idle", idle_ms), ("lease", lease_ms)] {
        if let Some(ms) = ms {
            parts.push(format!(
                "{name} {}",
                humantime::format_duration(Duration::from_millis(ms))
            ));
        }
    }
    parts.join(", ")
}

impl Sandboxes {
    /// Stops a committed sandbox whenever it is idle or its lease ends, and removes it when it expires.
    pub(crate) async fn enforce_lifetimes(self: Arc<Self>, sandbox: Arc<Sandbox>) {
        let mut life_updates = sandbox.life.subscribe();
        let mut usage_updates = sandbox.usage.subscribe();
        // These two keep the sandbox from being stopped twice for the same cause.
        let mut handled_lease_end = None;
        let mut handled_last_use = None;
        loop {
            let life = *life_updates.borrow_and_update();
            let usage = *usage_updates.borrow_and_update();
            if life.is_expired() {
                if self.remove_expired(&sandbox).await {
                    return;
                }
                continue;
            }
            let lease_has_ended = life.lease_has_ended();
            if lease_has_ended && handled_lease_end != life.lease_ends {
                match sandbox.stop_for_lease().await {
                    Ok(()) => handled_lease_end = life.lease_ends,
                    Err(failure) => tracing::error!(
                        "sandbox {} was not stopped for its lease: {}",
                        sandbox.id,
                        failure.message
                    ),
                }
            }

            let next_deadline = if lease_has_ended {
                life.deletion_time()
            } else {
                life.deadline()
            };
            let recheck_at =
                next_deadline.map(|time| Instant::now() + time_until(time).min(RECHECK_INTERVAL));
            let may_become_idle = usage.users == 0
                && !life.paused
                && !lease_has_ended
                && handled_last_use != Some(usage.last_used);
            let idle_at = match life.idle_ms {
                Some(idle_ms) if may_become_idle => {
                    Some(usage.last_used + Duration::from_millis(idle_ms))
                }
                _ => None,
            };
            tokio::select! {
                () = sandbox.removed.cancelled() => return,
                _ = life_updates.changed() => {}
                _ = usage_updates.changed(), if life.idle_ms.is_some() => {}
                () = sleep_until_or_forever(recheck_at) => {}
                () = sleep_until_or_forever(idle_at) => {
                    handled_last_use = Some(usage.last_used);
                    if let Err(failure) = sandbox.stop_if_idle(usage.last_used).await {
                        tracing::error!("{}", failure.message);
                    }
                }
            }
        }
    }

    /// Returns whether the sandbox is gone. After a failure it first waits, so that the caller can retry at once.
    async fn remove_expired(&self, sandbox: &Sandbox) -> bool {
        // The sandbox may be given more time while a snapshot holds its removal up.
        let is_still_expired = || sandbox.life().is_expired();
        match self
            .remove_if(&Principal::controller(), sandbox, is_still_expired)
            .await
        {
            Ok(()) => sandbox.is_being_removed(),
            Err(failure) => {
                tracing::error!(
                    "sandbox {} has expired, and was not removed: {}",
                    sandbox.id,
                    failure.message
                );
                time::sleep(RECHECK_INTERVAL).await;
                false
            }
        }
    }
}

async fn sleep_until_or_forever(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
