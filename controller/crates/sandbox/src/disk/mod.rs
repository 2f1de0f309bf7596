//! Keeps a sandbox within its `disk` limit ([`limit`]), and from filling the state's disk ([`low_disk`]).
//!
//! Both are watchdogs. They poll a disk's free space, which costs one system call, and walk a sandbox's files ([`Footprint`])
//! only if its processes have run ([`activity`]). Neither asks the daemon for anything. A sandbox that they stop
//! ([`stop`]) starts again on its next use. The [`reserve`] makes room for that, and for the history.
//!
//! Where the sandbox's top layer has a [`quota`], the kernel refuses the writes that would exceed the limit. The watchdog then
//! keeps that quota up to date, and stops the sandbox only for files outside it.

mod activity;
mod footprint;
mod limit;
mod low_disk;
mod pressure;
mod quota;
mod reserve;
mod stop;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_host::lock;
use sandboxd_proto::Result;

pub(crate) use self::low_disk::{LowDiskRequests, watch_state_disk};
use self::{activity::Activity, stop::Cause};
pub use self::{
    footprint::Footprint, quota::raise_quota_for_start, reserve::release_reserve_if_full,
};
use crate::{Sandbox, pool::POOL_TEAM};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The fastest writing that polling is meant to keep up with, in bytes per second.
const MAX_WRITE_RATE: u64 = 4 << 30;
/// How much a sandbox that starts over its limit may still grow, so that the commands that clean up can run.
const CLEANUP_ALLOWANCE: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct DiskState {
    /// Replaced each time a daemon connects.
    activity: Mutex<Arc<Activity>>,
    /// Why a watchdog has stopped the sandbox, until it starts again.
    stop_cause: Mutex<Option<Cause>>,
}

impl Sandbox {
    /// Begins to watch a daemon that has just connected, before it gets any call.
    pub(crate) async fn watch_disk(self: &Arc<Self>) -> Result<()> {
        let activity = Arc::new(Activity::default());
        *lock(&self.disk.activity) = activity.clone();
        self.leave_disk_notice();
        match self.spec.machine.disk {
            Some(limit) if self.team() != POOL_TEAM => limit::enforce(self, limit, activity).await,
            _ => Ok(()),
        }
    }

    fn activity(&self) -> Arc<Activity> {
        lock(&self.disk.activity).clone()
    }

    async fn footprint(&self) -> Result<Option<Footprint>> {
        self.backend().footprint(&self.context).await
    }
}

/// How long `headroom` lasts at `rate` per second, within the bounds of a poll's interval.
fn poll_interval(headroom: u64, rate: u64) -> Duration {
    let interval = Duration::from_millis(headroom.saturating_mul(1000) / rate);
    interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
}
