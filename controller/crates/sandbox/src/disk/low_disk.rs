//! The watchdog of the state's disk. There is one for all the sandboxes of a controller.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use sandboxctl_host::{lock, time::now_ms};
use sandboxd_archive::{DiskSpace, Supply};
use sandboxd_proto::{Result, daemon::LayerReport};
use tokio::{
    sync::{Notify, oneshot},
    time::{self, Instant},
};

use super::{
    MAX_POLL_INTERVAL,
    activity::Activity,
    poll_interval,
    pressure::{Pressure, Resource},
    reserve::{self, Reserve},
    stop::Cause,
};
use crate::{Sandbox, Sandboxes, backend::blocking_io};

/// How often to note which sandboxes have run, so that a round can leave out the idle ones. Those that have run
/// also have their limits checked and their usage saved.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_LOOKS: usize = 8;
/// How long a round waits for a backend to say where a sandbox is.
const LOOK_TIMEOUT: Duration = Duration::from_secs(5);
/// The times of files come from a clock that can lag by this much.
const FILE_CLOCK_LAG_MS: i64 = 10;
/// How long a call that has ended on a full disk waits for the watchdog.
const ROOM_TIMEOUT: Duration = Duration::from_secs(10);

/// The calls that wait for the watchdog's next poll.
#[derive(Default)]
pub(crate) struct LowDiskRequests {
    wake: Notify,
    /// The watchdog answers by dropping these.
    waiting: Mutex<Vec<oneshot::Sender<()>>>,
}

impl Sandbox {
    /// If the state's disk is full, lets the watchdog act first. A command can fill it between two polls, and its result must
    /// still reach the history.
    pub async fn wait_for_room(&self) {
        if !DiskSpace::at(&self.host.home.state).is_ok_and(reserve::is_needed) {
            return;
        }
        let (sender, polled) = oneshot::channel();
        lock(&self.host.low_disk.waiting).push(sender);
        self.host.low_disk.wake.notify_one();
        if time::timeout(ROOM_TIMEOUT, polled).await.is_err() {
            reserve::release_reserve_if_full(&self.host.home.state);
        }
    }
}

/// Runs until the sandboxes are dropped.
pub(crate) async fn watch_state_disk(sandboxes: Weak<Sandboxes>) {
    let Some(requests) = sandboxes.upgrade().map(|all| all.host.low_disk.clone()) else {
        return;
    };
    let mut watchdog = Watchdog {
        pressures: [Resource::Bytes, Resource::Inodes].map(Pressure::new),
        sampled_at: Instant::now(),
    };
    while let Some(sandboxes) = sandboxes.upgrade() {
        let waiting = std::mem::take(&mut *lock(&requests.waiting));
        let interval = watchdog.poll(&sandboxes).await;
        drop(waiting);
        drop(sandboxes);
        let _ = time::timeout(interval, requests.wake.notified()).await;
    }
}

struct Watchdog {
    pressures: [Pressure; 2],
    sampled_at: Instant,
}

impl Watchdog {
    /// Returns the time until the next poll.
    async fn poll(&mut self, sandboxes: &Sandboxes) -> Duration {
        let mut interval = MAX_POLL_INTERVAL;
        for pressure in &mut self.pressures {
            let resource = pressure.resource;
            while let Some(supply) = supply(sandboxes, resource) {
                let began_ms = now_ms();
                if pressure.observe(supply, began_ms) {
                    run_round(sandboxes, pressure, supply, began_ms).await;
                    continue;
                }
                if supply.floor > 0 {
                    let headroom = supply.free.saturating_sub(supply.floor);
                    interval = interval.min(poll_interval(headroom, resource.max_rate()));
                }
                break;
            }
        }
        let reserve = Reserve::of(&sandboxes.host.home.state);
        if reserve.should_fill()
            && let Err(error) = blocking_io(move || reserve.fill()).await
        {
            tracing::debug!("no disk space was set aside for the history: {error}");
        }
        if self.sampled_at.elapsed() >= SAMPLE_INTERVAL {
            self.sampled_at = Instant::now();
            // An engine that does not answer must not hold up the polls.
            let sample = sample_activity(all(sandboxes));
            tokio::spawn(time::timeout(SAMPLE_INTERVAL, sample));
        }
        interval
    }
}

fn supply(sandboxes: &Sandboxes, resource: Resource) -> Option<Supply> {
    let space = DiskSpace::at(&sandboxes.host.home.state).ok()?;
    Some(resource.supply(space))
}

fn all(sandboxes: &Sandboxes) -> Vec<Arc<Sandbox>> {
    lock(&sandboxes.all).values().cloned().collect()
}

async fn sample_activity(sandboxes: Vec<Arc<Sandbox>>) {
    // This overlaps the previous sample, so that nothing between the two is missed.
    let since_ms = now_ms() - 2 * SAMPLE_INTERVAL.as_millis() as i64;
    let sample = |sandbox: Arc<Sandbox>| async move {
        if sandbox.activity().has_run_since(&sandbox, since_ms).await {
            sandbox.stop_if_limits_lapsed().await;
            // Reading the usage also saves it, in case the machine reboots.
            sandbox.backend().resource_usage(&sandbox.context).await;
        }
    };
    stream::iter(sandboxes)
        .for_each_concurrent(MAX_CONCURRENT_LOOKS, sample)
        .await;
}

/// A sandbox that has run while the disk lost space.
struct Suspect {
    sandbox: Arc<Sandbox>,
    activity: Arc<Activity>,
    report: Result<LayerReport>,
}

/// Measures the sandboxes that have run, and stops those that are filling a disk that is low.
async fn run_round(sandboxes: &Sandboxes, pressure: &mut Pressure, before: Supply, began_ms: i64) {
    let since_ms = pressure.since_ms - FILE_CLOCK_LAG_MS;
    let suspects: Vec<_> = stream::iter(all(sandboxes))
        .map(|sandbox| examine(sandbox, since_ms))
        .buffer_unordered(MAX_CONCURRENT_LOOKS)
        .filter_map(std::future::ready)
        .collect()
        .await;
    let resource = pressure.resource;
    let is_low = |supply: Supply| supply.free < supply.floor;
    let after = supply(sandboxes, resource).unwrap_or(before);
    // The sizes may include what was written during the round. The next period must not count that as lost, or no growth
    // would explain it.
    let end = match (is_low(before), is_low(after)) {
        (true, _) => before,
        (false, false) => after,
        // The period goes on, and its next round follows at once.
        (false, true) => return,
    };
    let mut reports = Vec::new();
    for suspect in &suspects {
        reports.push((suspect.sandbox.id.as_str(), suspect.report.clone().ok()));
    }
    let culprits = pressure.conclude(end, after.free, began_ms, &reports);
    let mut stops = Vec::new();
    for suspect in &suspects {
        if culprits.contains(&suspect.sandbox.id.as_str()) {
            let cause = Cause::filling_disk(resource, before.free, &suspect.report);
            stops.push(suspect.sandbox.stop_for_disk(&suspect.activity, cause));
        }
    }
    join_all(stops).await;
    // The history needs room, whoever has filled the disk. And a full disk loses no more space, so without this there would be
    // no further round to decide in.
    if culprits.is_empty() {
        let released = reserve::release_reserve_if_full(&sandboxes.host.home.state);
        pressure.add_released(match resource {
            Resource::Bytes => released.bytes,
            Resource::Inodes => released.inodes,
        });
    }
}

async fn examine(sandbox: Arc<Sandbox>, since_ms: i64) -> Option<Suspect> {
    let activity = sandbox.activity();
    let look = async {
        if !activity.has_run_since(&sandbox, since_ms).await {
            return None;
        }
        sandbox.footprint().await.ok()?
    };
    let footprint = time::timeout(LOOK_TIMEOUT, look).await.ok()??;
    let mount = sandbox.spec.machine.mount.as_ref();
    let mount = mount.map(|mount| mount.path.as_path());
    let report = footprint
        .measure_on_state_disk(&sandbox.host, mount, since_ms)
        .await;
    if sandbox.is_being_removed() {
        return None;
    }
    Some(Suspect {
        sandbox,
        activity,
        report,
    })
}
