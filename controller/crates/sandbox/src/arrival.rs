//! Records the repositories that a new sandbox starts with, so that `diff` shows only later changes.

use std::{sync::Arc, time::Duration};

use sandboxd_proto::{
    Reason, Result,
    daemon::{MarkAllRequest, Patch},
};

use super::{Backend, Sandbox, snapshots::Snapshot};

/// The daemon reads every file of each repository once.
const TIMEOUT: Duration = Duration::from_secs(600);

impl Sandbox {
    /// A sandbox that is made from a snapshot starts its patches where the original did.
    pub(super) async fn mark_repositories(
        self: &Arc<Self>,
        snapshot: Option<&Snapshot>,
    ) -> Result<()> {
        // A mounted repository is the user's own, and that of an attached daemon may be. Nothing is written there.
        if matches!(self.spec.backend, Backend::None | Backend::Attached { .. })
            || self.spec.mount.is_some()
        {
            return Ok(());
        }
        let original = snapshot.map(|snapshot| Patch {
            from_head: snapshot.spec.original.was_mounted,
            sandbox_created_ms: snapshot
                .spec
                .original
                .created_ms
                .unwrap_or(snapshot.facts.created_ms),
            ancestors: snapshot.spec.original.ancestors.clone(),
            base: None,
        });
        let mut repos = self.daemon().await?.repos();
        match tokio::time::timeout(TIMEOUT, repos.mark_all(MarkAllRequest { original })).await {
            // A failure leaves repositories without a record, which `diff` reports.
            Ok(_) => Ok(()),
            Err(_) => Err(Reason::TimedOut
                .because("the sandbox did not finish reading the repositories in its workspace")
                .hint(
                    "have git ignore their large untracked folders, or choose another --workdir",
                )),
        }
    }
}
