//! Recovers the calls that an earlier controller left open.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_host::{lock, principal::Principal, store::Entry};
use sandboxctl_sandbox::InUse;
use sandboxd_proto::controller::{Approval, HistoryEntry};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{CallOrigin, Controller};
use crate::catalog::{self, Caller};

/// How long an operation on approvals waits for the recovered calls to ask again.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// Stands in for the caller of a recovered call, and holds the call's token in `recovering_calls` until it asks again.
struct RecoveredCaller(Mutex<Option<TaskTrackerToken>>);

impl Caller for RecoveredCaller {
    fn asking(&self, _: Approval) {
        *lock(&self.0) = None;
    }
}

impl Controller {
    /// A call that waited for approval asks again, if its preview still has this hash. No other call is ever run again.
    pub(super) fn recover_call(
        self: &Arc<Self>,
        earlier: HistoryEntry,
        preview_hash: Option<String>,
    ) {
        let Some((entry, mut origin)) = self.reopen_call(&earlier, preview_hash) else {
            // On a full disk this fails, and the controller must still start so that `rm` can make room.
            if let Err(failure) = self
                .store
                .end_interrupted_call(&catalog::interrupted(&earlier))
            {
                tracing::error!("{}", failure.message);
            }
            return;
        };
        // A call in a paused sandbox cannot ask until that is resumed, so nothing waits for it.
        let can_ask_now = origin.sandbox.refuse_if_paused().is_ok();
        let token = can_ask_now.then(|| self.recovering_calls.token());
        origin.caller = Arc::new(RecoveredCaller(Mutex::new(token)));
        let controller = self.clone();
        tokio::spawn(async move {
            origin.sandbox.until_resumed().await;
            let _in_use = InUse::new(origin.sandbox.clone());
            controller
                .run_call(origin, entry, &earlier.arguments_json, pending())
                .await
        });
    }

    /// Waits until the recovered calls have asked again, so that the list of approvals is complete.
    pub(crate) async fn wait_for_recovery(&self) {
        self.recovering_calls.close();
        let _ = tokio::time::timeout(RECOVERY_TIMEOUT, self.recovering_calls.wait()).await;
    }

    fn reopen_call(
        self: &Arc<Self>,
        earlier: &HistoryEntry,
        preview_hash: Option<String>,
    ) -> Option<(Entry, CallOrigin)> {
        let preview_hash = preview_hash?;
        let principal = Principal::controller();
        let sandbox = self.sandboxes.find(&principal, &earlier.sandbox).ok()?;
        let entry = sandbox
            .recorder
            .reopen(earlier.clone(), preview_hash)
            .ok()?;
        let origin = self.call_origin(&principal, &sandbox).ok()?;
        Some((entry, origin))
    }
}
