//! Measures a snapshot when its size is first asked for, so that taking one costs no walk of its files.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, sync::atomic::Ordering, time::Duration};

use sandboxctl_host::blocking;
use sandboxd_proto::Result;

use super::{Snapshot, Snapshots, no_such_snapshot};

const TIMEOUT: Duration = Duration::from_secs(30);
/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;

impl Snapshots {
    /// The disk space of a snapshot, without the image that its sandbox started from. `None` if it cannot be measured now.
    pub async fn size(&self, snapshot: &Snapshot) -> Option<u64> {
        let size = snapshot
            .size_bytes
            .get_or_try_init(|| self.measure(snapshot));
        match tokio::time::timeout(TIMEOUT, size).await.ok()? {
            Ok(bytes) => Some(*bytes),
            Err(failure) => {
                let id = &snapshot.facts.id;
                tracing::warn!("snapshot {id} was not measured: {}", failure.message);
                None
            }
        }
    }

    async fn measure(&self, snapshot: &Snapshot) -> Result<u64> {
        let id = &snapshot.facts.id;
        let _in_use = snapshot.in_use.read().await;
        if snapshot.is_removed.load(Ordering::Acquire) {
            return Err(no_such_snapshot(id));
        }
        let directory = snapshot.directory.path.clone();
        let inside = blocking(move || Ok(disk_usage(directory))).await?;
        let outside = snapshot.backend.snapshot_size(&self.host, id).await?;
        Ok(inside + outside)
    }
}

/// Follows no link, and skips what it cannot read.
fn disk_usage(top: PathBuf) -> u64 {
    let mut bytes = 0;
    let mut directories = vec![top];
    while let Some(directory) = directories.pop() {
        let Ok(entries) = fs::read_dir(directory) else {
            continue;
        };
        for entry in entries.flatten() {
            let Ok(metadata) = entry.metadata() else {
                continue;
            };
            bytes += metadata.blocks() * BLOCK_BYTES;
            if metadata.is_dir() {
                directories.push(entry.path());
            }
        }
    }
    bytes
}
