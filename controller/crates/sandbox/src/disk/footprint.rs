//! Where a sandbox's files are, and how they are measured.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use sandboxctl_layers::{Owners, Quota};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Ids, LayerReport, MeasureSandbox, layer_job::Work},
};

use super::activity::ProcessTree;
use crate::{Clock, backend::Host, with_timeout};

const MEASURE_TIMEOUT: Duration = Duration::from_secs(60);

/// A machine's files and processes, as the host sees them. Its image and its mounted directory are no part of this.
pub struct Footprint {
    /// `None` if the machine is stopped. Every other process descends from this one.
    pub daemon_pid: Option<u32>,
    /// The directory that receives the changes to the machine's file system.
    pub top_layer: PathBuf,
    /// The layers of snapshots below that, from the bottom up.
    pub snapshot_layers: Vec<PathBuf>,
    /// The other files and directories that the machine can write to. They need not exist.
    pub other_paths: Vec<PathBuf>,
    /// The size of the files from a snapshot that are in none of these places.
    pub inherited_bytes: u64,
    /// The owners of the files. `None` if only root can read them.
    pub owners: Option<Owners>,
    /// The quota of the top layer, if the kernel enforces one.
    pub quota: Option<Quota>,
}

/// What counts toward a `disk` limit.
#[derive(Default)]
pub(super) struct Measurement {
    pub bytes: u64,
    /// The part of `bytes` that is in the files of snapshots.
    pub snapshot_bytes: u64,
}

impl Footprint {
    /// The bytes that count toward a `disk` limit.
    pub async fn size(&self, host: &Host) -> Result<u64> {
        Ok(self.measure(host).await?.bytes)
    }

    pub(super) async fn measure(&self, host: &Host) -> Result<Measurement> {
        let layers = self.snapshot_layers.iter().chain([&self.top_layer]);
        let request = MeasureSandbox {
            layers: layers.rev().map(|path| text(path)).collect(),
            paths: self.other_paths.iter().map(|path| text(path)).collect(),
            processes: self.processes().await,
            since_ms: 0,
        };
        let report = self.run(host, request).await?;
        let bytes = report.bytes + self.inherited_bytes;
        Ok(Measurement {
            bytes,
            // Since time zero, every file counts as changed unless it is in a lower layer.
            snapshot_bytes: bytes.saturating_sub(report.changed_bytes),
        })
    }

    /// Measures what the machine can change on the state's disk, which may include the directory that it mounts.
    pub(super) async fn measure_on_state_disk(
        &self,
        host: &Host,
        mount: Option<&Path>,
        since_ms: i64,
    ) -> Result<LayerReport> {
        let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
        let state_device = device(&host.home.state);
        let mut request = MeasureSandbox {
            since_ms,
            ..Default::default()
        };
        let own_paths = self.other_paths.iter().chain([&self.top_layer]);
        for path in own_paths.map(PathBuf::as_path).chain(mount) {
            if device(path) == state_device {
                request.paths.push(text(path));
            }
        }
        if request.paths.is_empty() {
            return Ok(LayerReport::default());
        }
        request.processes = self.processes().await;
        self.run(host, request).await
    }

    async fn processes(&self) -> Vec<i32> {
        match self.daemon_pid {
            Some(pid) => ProcessTree::list(pid).await.pids(),
            None => Vec::new(),
        }
    }

    async fn run(&self, host: &Host, request: MeasureSandbox) -> Result<LayerReport> {
        let root = Owners::single(Ids::default());
        let owners = self.owners.as_ref().unwrap_or(&root);
        let job = host.layers.run(owners, Work::MeasureSandbox(request));
        let timed_out = || Reason::TimedOut.because("measuring the files took over a minute");
        with_timeout(Clock::Real, MEASURE_TIMEOUT, job, timed_out).await
    }
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
