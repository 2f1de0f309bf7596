//! Snapshots that are taken before calls, so that a call can be undone. Each is named after its call.

use std::{
    fs,
    sync::{Arc, LazyLock},
};

use sandboxctl_host::{
    lock,
    store::{Scope, Store},
};
use sandboxd_proto::{Reason, Result};

use super::{BorrowedSnapshot, Snapshot, SnapshotLife, Snapshots};
use crate::{Sandbox, spec};

/// A part of the kernel's random ID for this boot.
static BOOT: LazyLock<u64> = LazyLock::new(|| {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u64::from_str_radix(id.trim().rsplit('-').next().unwrap_or_default(), 16).unwrap_or(0)
});

impl Sandbox {
    /// Saves the files before the call `call_id`, and drops the oldest checkpoint if there are too many.
    ///
    /// The caller holds an [`InUse`](crate::InUse), and no connection that it will use again.
    pub async fn take_checkpoint(self: &Arc<Self>, call_id: String) -> Result<()> {
        let _snapshotting = self.begin_snapshot();
        self.snapshots()?.take_checkpoint(self, call_id).await
    }

    /// Moves the files that have just been copied in to a layer of their own, while nothing runs yet. Checkpoints then
    /// share that layer, and neither copy nor read it. The caller holds an [`InUse`](crate::InUse).
    pub async fn prepare_for_checkpoints(self: &Arc<Self>) -> Result<()> {
        if self.spec.checkpoints == 0 || !self.backend().can_share_files(&self.context).await {
            return Ok(());
        }
        let _snapshotting = self.begin_snapshot();
        let snapshots = self.snapshots()?;
        let snapshot = snapshots.fill(snapshots.begin(self, None)?, self).await?;
        snapshots.discard(&snapshot).await;
        Ok(())
    }

    /// The IDs of the calls that have a checkpoint, oldest first.
    pub(crate) fn checkpoint_calls(&self) -> Vec<String> {
        let Ok(snapshots) = self.snapshots() else {
            return Vec::new();
        };
        let checkpoints = lock(&snapshots.checkpoints);
        let own = checkpoints.get(&self.id).into_iter().flatten();
        own.map(|checkpoint| checkpoint.facts.name.clone())
            .collect()
    }

    fn snapshots(&self) -> Result<Arc<Snapshots>> {
        let sandboxes = self
            .host
            .sandboxes
            .get()
            .and_then(|sandboxes| sandboxes.upgrade());
        let sandboxes =
            sandboxes.ok_or_else(|| Reason::Unavailable.because("the controller is stopping"))?;
        Ok(sandboxes.snapshots.clone())
    }
}

impl Snapshot {
    /// False if the machine has restarted before the snapshot's files were known to be on disk.
    pub(super) fn is_whole(&self) -> bool {
        self.life()
            .unsynced_in_boot
            .is_none_or(|boot| boot == *BOOT)
    }
}

impl Snapshots {
    pub(crate) async fn take_checkpoint(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        call_id: String,
    ) -> Result<()> {
        let checkpoint = Arc::new(
            self.fill(self.begin(sandbox, Some(call_id))?, sandbox)
                .await?,
        );
        *lock(&checkpoint.life) = SnapshotLife::of_checkpoint(Some(*BOOT));
        if let Err(failure) = checkpoint
            .row(true)
            .and_then(|row| self.host.store.put_snapshot(&row))
        {
            self.discard(&checkpoint).await;
            return Err(failure);
        }
        // A call does not wait for the disk.
        self.host.layers.drop_after_sync(MarkSynced {
            store: self.host.store.clone(),
            id: checkpoint.facts.id.clone(),
        });
        self.add_checkpoint(checkpoint);

        // A removal that has begun meanwhile may not have seen this checkpoint.
        let limit = if sandbox.is_being_removed() {
            0
        } else {
            sandbox.spec.checkpoints
        };
        let surplus = self.take_surplus(&sandbox.id, limit.into());
        let snapshots = self.clone();
        tokio::spawn(async move { snapshots.remove_all(surplus).await });
        Ok(())
    }

    pub(super) fn add_checkpoint(&self, checkpoint: Arc<Snapshot>) {
        let sandbox = checkpoint.facts.sandbox.clone();
        lock(&self.checkpoints)
            .entry(sandbox)
            .or_default()
            .push_back(checkpoint);
    }

    /// Deletes the checkpoints of a sandbox that has been removed.
    pub(crate) async fn remove_checkpoints(&self, sandbox_id: &str) {
        let checkpoints = lock(&self.checkpoints).remove(sandbox_id);
        self.remove_all(checkpoints.unwrap_or_default().into())
            .await;
    }

    fn take_surplus(&self, sandbox_id: &str, limit: usize) -> Vec<Arc<Snapshot>> {
        match lock(&self.checkpoints).get_mut(sandbox_id) {
            Some(own) => own.drain(..own.len().saturating_sub(limit)).collect(),
            None => Vec::new(),
        }
    }

    async fn remove_all(&self, checkpoints: Vec<Arc<Snapshot>>) {
        for checkpoint in checkpoints {
            if let Err(failure) = self.remove_listed(&checkpoint).await {
                tracing::error!(
                    "checkpoint {} was not removed: {}",
                    checkpoint.facts.id,
                    failure.message
                );
            }
        }
    }

    /// Finds the checkpoint from before the call whose ID starts with `call`.
    pub(crate) async fn borrow_checkpoint(
        &self,
        sandbox: &Sandbox,
        call: &str,
    ) -> Result<BorrowedSnapshot> {
        if sandbox.spec.checkpoints == 0 {
            return Err(Reason::NotFound
                .because(format!("the sandbox {} keeps no checkpoints", sandbox.name))
                .hint("set `checkpoints = 20` in the profile's `sandbox` table, and create a new sandbox"));
        }
        let call_id = self
            .host
            .store
            .find_call(&Scope::Sandbox(sandbox.id.clone()), call)?;
        let own = lock(&self.checkpoints)
            .get(&sandbox.id)
            .cloned()
            .unwrap_or_default();
        if let Some(checkpoint) = own
            .into_iter()
            .find(|checkpoint| checkpoint.facts.name == call_id)
            && let Some(borrowed) = checkpoint.borrow().await
        {
            return Ok(borrowed);
        }
        Err(Reason::NotFound
            .because(format!(
                "the call {call_id} has no checkpoint: only the last {} tool calls that could change files have one",
                sandbox.spec.checkpoints
            ))
            .hint(format!("`sandboxctl inspect {}` lists them", sandbox.name)))
    }
}

/// Records, when it is dropped, that a checkpoint's files are on disk.
struct MarkSynced {
    store: Arc<Store>,
    id: String,
}

impl Drop for MarkSynced {
    fn drop(&mut self) {
        // If this fails, the checkpoint lasts until the machine restarts.
        if let Ok(life) = spec::encode(&SnapshotLife::of_checkpoint(None)) {
            let _ = self.store.set_snapshot_life(&self.id, &life);
        }
    }
}
