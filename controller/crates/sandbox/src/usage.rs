//! Measures the CPU time, peak memory and disk space that a sandbox has used.
//!
//! The backend is asked first, and then the daemon if it is connected. Measuring never starts a sandbox, and is no use of
//! it. A value that does not arrive in time is unknown.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_host::lock;
use sandboxd_proto::usage::ResourceUsage;
use tokio::time::{self, Instant};

use crate::{Sandbox, Sandboxes};

const DAEMON_TIMEOUT: Duration = Duration::from_secs(2);
const DISK_TIMEOUT: Duration = Duration::from_secs(20);
/// [`Sandboxes::refresh_disk_usage`] leaves a younger measurement alone.
const DISK_MAX_AGE: Duration = Duration::from_secs(300);
/// After each measurement, a refresh rests this many times as long as that took.
const REST_FACTOR: u32 = 9;

/// The latest measurement of a sandbox's disk space.
#[derive(Default)]
pub(crate) struct DiskMeasurement {
    latest: Mutex<Option<DiskSample>>,
    /// Held while the files are walked, so that one walk runs at a time.
    measuring: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy)]
struct DiskSample {
    started: Instant,
    bytes: Option<u64>,
}

impl Sandbox {
    /// The CPU time and peak memory so far. This reads a few counters.
    pub async fn resource_usage(&self) -> ResourceUsage {
        let counted = self.backend().resource_usage(&self.context).await;
        let counted = counted.unwrap_or_default();
        if counted.is_complete() {
            return counted;
        }
        let Some(daemon) = self.connected() else {
            return counted;
        };
        match time::timeout(DAEMON_TIMEOUT, daemon.resource_usage()).await {
            Ok(Ok(reported)) => counted.or(reported),
            // A daemon that an earlier release started lacks the call.
            Ok(Err(_)) | Err(_) => counted,
        }
    }

    /// The disk space in bytes. This may walk all the sandbox's files.
    pub async fn measure_disk_usage(&self) -> Option<u64> {
        let asked = Instant::now();
        let _measuring = self.disk_measurement.measuring.lock().await;
        // The callers that have waited for one walk share the next.
        if let Some(sample) = self.disk_sample()
            && sample.started > asked
        {
            return sample.bytes;
        }
        let started = Instant::now();
        let measured = time::timeout(DISK_TIMEOUT, self.ask_for_disk_usage()).await;
        let bytes = measured.ok().flatten();
        *lock(&self.disk_measurement.latest) = Some(DiskSample { started, bytes });
        bytes
    }

    /// The result of the latest [`Self::measure_disk_usage`].
    pub fn last_disk_usage(&self) -> Option<u64> {
        self.disk_sample()?.bytes
    }

    fn disk_sample(&self) -> Option<DiskSample> {
        *lock(&self.disk_measurement.latest)
    }

    async fn ask_for_disk_usage(&self) -> Option<u64> {
        let backend = self.backend();
        if let Some(bytes) = backend.disk_usage(&self.context).await {
            return Some(bytes);
        }
        let directories = backend.directories_to_measure(&self.context);
        if directories.is_empty() {
            return None;
        }
        self.connected()?.disk_usage(directories).await.ok()
    }
}

impl Sandboxes {
    /// Measures the disk space of `sandboxes` in the background, unless an earlier refresh still runs.
    ///
    /// A refresh takes one sandbox at a time and rests in between, so its load does not grow with their number.
    pub fn refresh_disk_usage(&self, sandboxes: &[Arc<Sandbox>]) {
        let Ok(refreshing) = self.disk_refresh.clone().try_lock_owned() else {
            return;
        };
        let sandboxes: Vec<_> = sandboxes.iter().map(Arc::downgrade).collect();
        tokio::spawn(async move {
            let _refreshing = refreshing;
            for sandbox in sandboxes {
                let Some(sandbox) = sandbox.upgrade() else {
                    continue;
                };
                let latest = sandbox.disk_sample();
                if latest.is_some_and(|sample| sample.started.elapsed() < DISK_MAX_AGE) {
                    continue;
                }
                let started = Instant::now();
                let measure = sandbox.measure_disk_usage();
                sandbox.removed.run_until_cancelled(measure).await;
                drop(sandbox);
                time::sleep(started.elapsed() * REST_FACTOR).await;
            }
        });
    }
}
