//! Takes a snapshot without a copy, by restarting a sandbox that would lose nothing by it.

use std::sync::Arc;

use sandboxd_proto::Result;

use super::Activity;
use crate::{Sandbox, backend::SnapshotDirectory};

/// Marks one use of a sandbox as a snapshot, which holds no connection that a restart could cut.
pub(crate) struct Snapshotting<'a>(&'a Sandbox);

impl Drop for Snapshotting<'_> {
    fn drop(&mut self) {
        self.0.usage.send_modify(|usage| usage.snapshots -= 1);
    }
}

impl Sandbox {
    /// The caller must hold an [`InUse`](super::InUse) of its own, which is the use that this marks.
    pub(crate) fn begin_snapshot(&self) -> Snapshotting<'_> {
        self.usage.send_modify(|usage| usage.snapshots += 1);
        Snapshotting(self)
    }

    /// Returns false, and does nothing, if the files must be copied instead. Call it within [`Self::while_frozen`].
    pub(crate) async fn share_files(
        self: &Arc<Self>,
        snapshot: &SnapshotDirectory,
        activity: Activity,
    ) -> Result<bool> {
        if activity == Activity::Busy || !self.backend().can_share_files(&self.context).await {
            return Ok(false);
        }
        let shared = {
            let _stopping = self.locks.daemon.lock().await;
            if !self.disconnect_if_unused() {
                return Ok(false);
            }
            self.stop_daemon().await?;
            self.backend().share_files(&self.context, snapshot).await
        };
        // The snapshot is whole even if this fails, and the sandbox's next use tries again.
        if activity == Activity::Idle
            && let Err(failure) = self.connect().await
        {
            tracing::warn!("sandbox {} was not restarted: {}", self.id, failure.message);
        }
        shared.map(|()| true)
    }

    /// Forgets the connection, unless a call may be using it. A use that begins later waits to start another daemon.
    fn disconnect_if_unused(&self) -> bool {
        let usage = self.usage.borrow();
        if usage.users > usage.snapshots && self.connected().is_some() {
            return false;
        }
        self.connection.clear();
        true
    }
}
