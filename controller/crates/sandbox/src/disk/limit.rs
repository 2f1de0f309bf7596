//! The watchdog of one sandbox's `disk` limit. It lasts as long as that sandbox's daemon.

use std::{path::PathBuf, sync::Arc, time::Duration};

use sandboxctl_host::time::now_ms;
use sandboxd_archive::DiskSpace;
use sandboxd_proto::{Reason, Result};
use tokio::time::{self, Instant};

use super::{
    CLEANUP_ALLOWANCE, Footprint, MAX_POLL_INTERVAL, MAX_WRITE_RATE, activity::Activity,
    footprint::Measurement, poll_interval, quota, stop::Cause,
};
use crate::Sandbox;

/// Unless the disk loses space, an active sandbox is measured for at most one part in this many of the time.
const ROUTINE_PARTS: u32 = 20;
/// A limit must not lapse, so this many failed measurements in a row stop the sandbox.
const MAX_FAILURES: u32 = 3;

/// Measures the sandbox, and then watches it in the background.
pub(super) async fn enforce(
    sandbox: &Arc<Sandbox>,
    limit: u64,
    activity: Arc<Activity>,
) -> Result<()> {
    let Some(footprint) = sandbox.footprint().await? else {
        return Err(Reason::Setup
            .because("`disk` cannot be enforced: the controller cannot see the sandbox's files")
            .hint("use --backend local, or remove the limit"));
    };
    let began = Instant::now();
    // A sandbox that cannot be measured still starts, so that it can delete whatever is in the way.
    let measured = Reading::take(sandbox, &footprint).await;
    let failures = u32::from(measured.is_err());
    let reading = measured.unwrap_or_default();
    let size = reading.size();
    let snapshot_bytes = reading.measurement.snapshot_bytes;
    let mut directory = footprint.top_layer;
    if let Some(quota) = &footprint.quota {
        quota.set_limits(quota::limits(limit, snapshot_bytes))?;
        // A directory with a quota reports what is left of that as its disk's free space.
        directory = sandbox.host.home.state.clone();
    }
    let mut watchdog = Watchdog {
        sandbox: sandbox.clone(),
        activity,
        directory,
        limit,
        allowed: allowed_at(size, limit),
        size,
        snapshot_bytes,
        measured_at: Instant::now(),
        measured_ms: now_ms(),
        walk_time: began.elapsed(),
        free: 0,
        lost: 0,
        is_idle: false,
        failures,
    };
    watchdog.poll_disk();
    let removed = sandbox.removed.clone();
    tokio::spawn(removed.run_until_cancelled_owned(watchdog.run()));
    Ok(())
}

fn allowed_at(size: u64, limit: u64) -> u64 {
    if size > limit {
        size + CLEANUP_ALLOWANCE
    } else {
        limit
    }
}

/// A measurement, as the watchdog judges it.
#[derive(Default)]
struct Reading {
    measurement: Measurement,
    /// The bytes that are not held against a sandbox with a quota. One that has only reached its quota must keep running.
    tolerance: u64,
}

impl Reading {
    async fn take(sandbox: &Sandbox, footprint: &Footprint) -> Result<Self> {
        let Some(quota) = &footprint.quota else {
            return Ok(Self {
                measurement: footprint.measure(&sandbox.host).await?,
                tolerance: 0,
            });
        };
        // Files come and go during the walk.
        let inodes_before = quota.usage()?.inodes;
        let measurement = footprint.measure(&sandbox.host).await?;
        let inodes = inodes_before.max(quota.usage()?.inodes);
        let own_bytes = measurement.bytes - measurement.snapshot_bytes;
        Ok(Self {
            measurement,
            tolerance: quota::tolerance(inodes).min(own_bytes),
        })
    }

    fn size(&self) -> u64 {
        self.measurement.bytes - self.tolerance
    }
}

struct Watchdog {
    sandbox: Arc<Sandbox>,
    activity: Arc<Activity>,
    /// A directory on the disk that the sandbox writes to.
    directory: PathBuf,
    limit: u64,
    /// The limit, or more for as long as a sandbox that started over it has not shrunk.
    allowed: u64,
    /// The result of the last measurement.
    size: u64,
    /// The size of the snapshots' files that the quota, if there is one, was last set for.
    snapshot_bytes: u64,
    measured_at: Instant,
    /// When the last measurement began.
    measured_ms: i64,
    walk_time: Duration,
    /// The disk's free space at the last poll.
    free: u64,
    /// How much the disk has lost since the last measurement, to anyone.
    lost: u64,
    is_idle: bool,
    failures: u32,
}

impl Watchdog {
    async fn run(mut self) {
        let mut usage = self.sandbox.usage.subscribe();
        loop {
            let is_in_use = usage.borrow_and_update().users > 0;
            let interval = if self.is_idle && !is_in_use {
                // All idle sandboxes are polled on the full second, so that the controller wakes once for them.
                Duration::from_millis(1000 - now_ms().unsigned_abs() % 1000)
            } else {
                poll_interval(self.headroom().saturating_sub(self.lost), MAX_WRITE_RATE)
            };
            let _ = time::timeout(interval, usage.changed()).await;
            if !Arc::ptr_eq(&self.activity, &self.sandbox.activity()) {
                return;
            }
            self.poll_disk();
            if !self.is_due() {
                continue;
            }
            self.lost = 0;
            let has_run = self.activity.has_run_since(&self.sandbox, self.measured_ms);
            self.is_idle = !has_run.await && self.failures == 0;
            if !self.is_idle && !self.check().await {
                return;
            }
        }
    }

    fn headroom(&self) -> u64 {
        self.allowed.saturating_sub(self.size)
    }

    fn poll_disk(&mut self) {
        if let Ok(space) = DiskSpace::at(&self.directory) {
            self.lost += self.free.saturating_sub(space.bytes.free);
            self.free = space.bytes.free;
        }
    }

    /// Others can free space as fast as the sandbox takes it, so time alone also makes a measurement due.
    fn is_due(&self) -> bool {
        let pause = if self.failures > 0 {
            MAX_POLL_INTERVAL
        } else if self.lost > self.headroom() {
            self.walk_time
        } else {
            MAX_POLL_INTERVAL.max(self.walk_time * ROUTINE_PARTS)
        };
        self.measured_at.elapsed() >= pause
    }

    /// Measures the sandbox, and stops it if need be. Returns whether it still runs.
    async fn check(&mut self) -> bool {
        let cause = match self.measure().await {
            Ok(None) => return false,
            Ok(Some(reading)) if reading.size() <= self.allowed => {
                self.failures = 0;
                self.size = reading.size();
                self.allowed = self.allowed.min(allowed_at(self.size, self.limit));
                return true;
            }
            Ok(Some(reading)) => Cause::over_limit(reading.measurement.bytes, self.limit),
            Err(failure) => {
                self.failures += 1;
                if self.failures < MAX_FAILURES {
                    return true;
                }
                Cause::not_measured(&failure)
            }
        };
        !self.sandbox.stop_for_disk(&self.activity, cause).await
    }

    /// Returns `None` if the sandbox has stopped.
    async fn measure(&mut self) -> Result<Option<Reading>> {
        let began = Instant::now();
        self.measured_ms = now_ms();
        let reading = async {
            match self.sandbox.footprint().await? {
                Some(footprint) if footprint.daemon_pid.is_none() => Ok(None),
                Some(footprint) => {
                    let mut reading = Reading::take(&self.sandbox, &footprint).await?;
                    // A walk can count a file twice if it moves. With a quota, there is time to make sure.
                    if footprint.quota.is_some() && reading.size() > self.allowed {
                        reading = Reading::take(&self.sandbox, &footprint).await?;
                    }
                    self.update_quota(&footprint, reading.measurement.snapshot_bytes)?;
                    Ok(Some(reading))
                }
                None => Err(Reason::Unavailable.because("the controller no longer sees them")),
            }
        };
        let reading = reading.await;
        self.walk_time = began.elapsed();
        self.measured_at = Instant::now();
        reading
    }

    fn update_quota(&mut self, footprint: &Footprint, snapshot_bytes: u64) -> Result<()> {
        if let Some(quota) = &footprint.quota
            && snapshot_bytes != self.snapshot_bytes
        {
            quota.set_limits(quota::limits(self.limit, snapshot_bytes))?;
            self.snapshot_bytes = snapshot_bytes;
        }
        Ok(())
    }
}
