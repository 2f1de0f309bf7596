//! Records the repositories that a new sandbox starts with, so that `diff` shows only later changes.

use std::{sync::Arc, time::Duration};

use sandboxd_proto::{Reason, Result, daemon::MarkAllRequest};

use super::{Backend, Sandbox};

/// The daemon reads every file of each repository once.
const TIMEOUT: Duration = Duration::from_secs(600);

impl Sandbox {
    /// With `keep_existing`, a repository that already has a record keeps it, as one from a snapshot does.
    pub(super) async fn mark_repositories(self: &Arc<Self>, keep_existing: bool) -> Result<()> {
        // A mounted repository is the user's own, and that of an attached daemon may be. Nothing is written there.
        if matches!(self.spec.backend, Backend::None | Backend::Attached { .. }) || self.spec.mount.is_some() {
            return Ok(());
        }
        let mut repos = self.daemon().await?.repos();
        match tokio::time::timeout(TIMEOUT, repos.mark_all(MarkAllRequest { keep_existing })).await {
            // A failure leaves repositories without a record, which `diff` reports.
            Ok(_) => Ok(()),
            Err(_) => Err(Reason::TimedOut
                .because("the sandbox did not finish reading the repositories in its workspace")
                .hint("have git ignore their large untracked folders, or choose another --workdir")),
        }
    }
}
