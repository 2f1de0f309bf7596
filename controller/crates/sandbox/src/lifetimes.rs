//! When a sandbox ends, stops or stands still: its TTL, its lease, its idle time and its pause.

use std::{ops::Deref, sync::Arc, time::Duration};

use sandboxctl_host::{
    lock,
    principal::Principal,
    stamp::{later, now_ms},
};
use sandboxd_proto::{Reason, Result, controller::Lifetimes, daemon::FreezeRequest};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{
    sync::RwLockReadGuard,
    time::{self, Instant},
};

use super::{Backend, Daemon, Sandbox, Sandboxes, kubernetes, spec};

/// The clock may be set, or the machine may sleep. It is also how soon a removal that failed is tried again.
const LOOK_AGAIN: Duration = Duration::from_secs(60);
const LONGEST_WRITE: Duration = Duration::from_secs(60);

/// It is stored as JSON, so a change here is a change of format. Times are in milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(super) struct Life {
    pub ttl_ends: Option<i64>,
    pub lease_ends: Option<i64>,
    pub lease_ms: Option<u64>,
    pub idle_ms: Option<u64>,
    pub paused: bool,
    /// So its daemon may know one that is out of date.
    pub has_had_deadline: bool,
    /// The end of its lease has frozen its processes, and they are yet to be thawed.
    #[serde(default)]
    pub frozen_by_lease: bool,
}

impl Life {
    pub(super) fn with(
        mut self,
        Lifetimes {
            ttl_ms,
            idle_ms,
            lease_ms,
        }: Lifetimes,
    ) -> Self {
        let limit = |ms: u64| Some(later(0, ms) as u64).filter(|ms| *ms > 0);
        self.ttl_ends = ttl_ms.map_or(self.ttl_ends, |ttl| {
            limit(ttl).map(|ttl| later(now_ms(), ttl))
        });
        self.idle_ms = idle_ms.map_or(self.idle_ms, limit);
        if let Some(lease) = lease_ms.map(limit) {
            (self.lease_ms, self.lease_ends) = (lease, lease.map(|lease| later(now_ms(), lease)));
        }
        Self {
            has_had_deadline: self.has_had_deadline || self.deadline().is_some(),
            ..self
        }
    }

    pub(super) fn deadline(&self) -> Option<i64> {
        self.ttl_ends.into_iter().chain(self.lease_ends).min()
    }

    /// Whether it is due for deletion.
    pub(super) fn is_over(&self) -> bool {
        self.deletion_time().is_some_and(|time| time <= now_ms())
    }
}

fn time_until(time_ms: i64) -> Duration {
    Duration::from_millis((time_ms - now_ms()).max(0) as u64)
}

#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub users: usize,
    last: Instant,
}

impl Default for Usage {
    fn default() -> Self {
        Self {
            users: 0,
            last: Instant::now(),
        }
    }
}

/// A sandbox that is not idle for as long as this lasts.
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
            *usage = Usage {
                users: usage.users - 1,
                last: Instant::now(),
            }
        });
    }
}

impl Sandbox {
    /// It goes when its maker does.
    pub fn is_held(&self) -> bool {
        self.spec.ephemeral || self.life.borrow().lease_ms.is_some()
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
        if idle_ms.is_some_and(|idle| idle > 0)
            && matches!(self.spec.backend, Backend::Attached { .. })
        {
            return Err(Reason::Setup
                .because("a daemon that someone else started cannot be stopped when idle")
                .hint("set a TTL"));
        }
        if let Backend::Kubernetes(pod) = &self.spec.backend {
            let wanted = self.life.borrow().with(lifetimes);
            kubernetes::check_life(self, pod, wanted).await?;
        }
        let words = |(name, ms): (&str, Option<u64>)| {
            Some(format!(
                "{name} {}",
                humantime::format_duration(Duration::from_millis(ms?))
            ))
        };
        let summary = Vec::from_iter(
            [("ttl", ttl_ms), ("idle", idle_ms), ("lease", lease_ms)]
                .into_iter()
                .filter_map(words),
        );
        let arguments = json!({"ttl_ms": ttl_ms, "idle_ms": idle_ms, "lease_ms": lease_ms});
        if self.removed.is_cancelled() {
            return Err(self.gone());
        }
        let entry = self
            .recorder
            .command(principal, "update", &summary.join(", "), &arguments)?;
        self.change_life(|life| life.with(lifetimes))?;
        self.host.store.conclude(entry, Ok("changed"));
        let tell = async {
            let Some(daemon) = self.running_daemon().await? else {
                return Ok(());
            };
            self.tell_deadline(&daemon).await
        };
        // A short one may have ended it already.
        match tell.await {
            Err(_) if self.removed.is_cancelled() || self.lease_has_ended() => Ok(()),
            told => told,
        }
    }

    /// It does not wait for the daemon, so that one that hangs holds up no other's lease.
    pub(super) fn renew(self: &Arc<Self>) {
        if self.life.borrow().lease_ms.is_none() {
            return;
        }
        {
            // A full disk must not cost a sandbox that is being renewed.
            let _sole = lock(&self.updating);
            self.life.send_modify(|life| {
                *life = life.with(Lifetimes {
                    lease_ms: life.lease_ms,
                    ..Default::default()
                })
            });
            self.suspended.send_replace(false);
        }
        self.change_life(|life| life).unwrap_or_else(|failure| {
            tracing::error!("a lease was not recorded: {}", failure.message)
        });
        let sandbox = self.clone();
        tokio::spawn(async move {
            sandbox
                .tell_deadline(&sandbox.running_daemon().await.ok()??)
                .await
                .ok()
        });
    }

    pub async fn until_resumed(&self) {
        let mut life = self.life.subscribe();
        self.removed
            .run_until_cancelled(async { drop(life.wait_for(|life| !life.paused).await) })
            .await;
    }

    /// For a change that the daemon itself makes to files, which freezing does not stop. A snapshot waits for it.
    pub async fn writing(&self) -> RwLockReadGuard<'_, ()> {
        self.writes.read().await
    }

    pub async fn set_paused(self: &Arc<Self>, principal: &Principal, paused: bool) -> Result<()> {
        let _sole = self.still.write().await;
        let entry = self.recorder.command(
            principal,
            if paused { "pause" } else { "resume" },
            &self.name,
            &json!({}),
        )?;
        let change = async {
            // Whichever step fails, no process stands still in a sandbox that is not marked as paused.
            self.change_life(|life| Life {
                paused: life.paused || paused,
                ..life
            })?;
            if let Some(daemon) = self.running_daemon().await? {
                daemon
                    .freeze(FreezeRequest {
                        frozen: paused,
                        brief: false,
                    })
                    .await?;
            }
            self.change_life(|life| Life { paused, ..life })
        };
        let changed = change.await;
        self.clock.set_stopped(self.life.borrow().paused);
        self.host
            .store
            .conclude(entry, changed.as_ref().map(|()| "done"));
        changed
    }

    pub fn refuse_if_paused(&self) -> Result<()> {
        if !self.life.borrow().paused {
            return Ok(());
        }
        Err(Reason::Paused
            .because(format!("the sandbox {} is paused", self.name))
            .hint(format!("`sandboxctl resume {}` lets it go on", self.name)))
    }

    /// Does `work` while its processes stand still, and while calls wait.
    pub(super) async fn holding_still<T>(
        self: &Arc<Self>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let _quiet = time::timeout(LONGEST_WRITE, self.writes.write())
            .await
            .map_err(|_| {
                Reason::TimedOut
                    .because("a copy or a clone into the sandbox is still under way")
                    .hint("try again when it has ended")
            })?;
        let (_sole, _whole) = (self.still.write().await, self.removal.lock().await);
        if self.removed.is_cancelled() {
            return Err(self.gone());
        }
        let _stopped_clock = self.clock.stop_briefly();
        let is_paused = self.life.borrow().paused;
        let Some(daemon) = self.running_daemon().await?.filter(|_| !is_paused) else {
            return work.await;
        };
        let done = async {
            daemon
                .freeze(FreezeRequest {
                    frozen: true,
                    brief: true,
                })
                .await?;
            work.await
        };
        let done = done.await;
        // If this fails, the connection is gone, which does the same.
        let _ = daemon.freeze(FreezeRequest::default()).await;
        done
    }

    pub(super) async fn tell_deadline(&self, daemon: &Daemon) -> Result<()> {
        let life = *self.life.borrow();
        // A daemon with no controller exits at its deadline, and that must not cost files that are still to be kept.
        let deadline = if self.files_end_with_pod() {
            life.deletion_time()
        } else {
            life.deadline()
        };
        let left = deadline.map(|time| time_until(time).as_millis() as u64);
        daemon
            .set_deadline(if self.spec.ephemeral { Some(0) } else { left })
            .await
    }

    pub(super) fn change_life(&self, change: impl FnOnce(Life) -> Life) -> Result<()> {
        let _sole = lock(&self.updating);
        let life = change(*self.life.borrow());
        self.host.store.set_life(&self.id, &spec::encode(&life)?)?;
        self.life.send_replace(life);
        if !life.lease_has_ended() {
            self.suspended.send_replace(false);
        }
        Ok(())
    }

    /// Stops it, unless it has been used after `since`.
    async fn rest(&self, since: Instant) -> Result<()> {
        let _sole = self.changing.lock().await;
        if !self.spec.has_files() || self.observe().await.running != Some(true) {
            return Ok(());
        }
        {
            // A use that begins after this finds no daemon, and waits to start another.
            let usage = self.usage.borrow();
            if usage.users > 0 || usage.last != since {
                return Ok(());
            }
            lock(&self.daemon).take();
        }
        let entry = self
            .recorder
            .command(&Principal::controller(), "stop", "idle", &json!({}))?;
        self.kill_daemon().await;
        self.host.store.conclude(entry, Ok("stopped"));
        Ok(())
    }
}

impl Sandboxes {
    /// Stops a sandbox whenever it is idle or its lease ends, and removes it when it is due for deletion.
    pub(super) async fn tend(self: Arc<Self>, sandbox: Arc<Sandbox>) {
        let (mut lives, mut usages, mut rested) =
            (sandbox.life.subscribe(), sandbox.usage.subscribe(), None);
        // The end of the lease for which the sandbox was last stopped.
        let mut stopped_for = None;
        loop {
            let (life, usage) = (*lives.borrow_and_update(), *usages.borrow_and_update());
            if life.is_over() {
                // It may have been given more time while a snapshot held its removal up.
                match self
                    .remove_if(&Principal::controller(), &sandbox, || {
                        sandbox.life.borrow().is_over()
                    })
                    .await
                {
                    Ok(()) if sandbox.removed.is_cancelled() => return,
                    Ok(()) => {}
                    Err(failure) => {
                        tracing::error!(
                            "sandbox {} has expired, and was not removed: {}",
                            sandbox.id,
                            failure.message
                        );
                        time::sleep(LOOK_AGAIN).await;
                    }
                }
                continue;
            }
            let lease_has_ended = life.lease_has_ended();
            if lease_has_ended && stopped_for != life.lease_ends {
                match sandbox.stop_for_lease().await {
                    Ok(()) => stopped_for = life.lease_ends,
                    Err(failure) => {
                        tracing::error!(
                            "sandbox {} was not stopped for its lease: {}",
                            sandbox.id,
                            failure.message
                        );
                    }
                }
            }
            let next_deadline = if lease_has_ended {
                life.deletion_time()
            } else {
                life.deadline()
            };
            let may_rest =
                usage.users == 0 && !life.paused && !lease_has_ended && rested != Some(usage.last);
            let idle = life.idle_ms.filter(|_| may_rest).map(Duration::from_millis);
            tokio::select! {
                () = sandbox.removed.cancelled() => return,
                _ = lives.changed() => {}
                _ = usages.changed(), if life.idle_ms.is_some() => {}
                () = time::sleep(time_until(next_deadline.unwrap_or_default()).min(LOOK_AGAIN)), if next_deadline.is_some() => {}
                () = time::sleep_until(usage.last + idle.unwrap_or_default()), if idle.is_some() => {
                    rested = Some(usage.last);
                    let _ = sandbox.rest(usage.last).await.inspect_err(|failure| tracing::error!("{}", failure.message));
                }
            }
        }
    }
}
