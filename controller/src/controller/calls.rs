//! The calls that are open: making each once, cancelling one, and taking over those of an earlier controller.

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxd_proto::{
    Reason, Result,
    controller::{Approval, CallRequest, HistoryEntry, ToolResult},
};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::Controller;
use crate::{
    catalog::{self, Call, Caller, MAX_ARGUMENTS},
    lock,
    progress::Reporter,
    sandbox::InUse,
    store::{Entry, Key, Scope},
    who::Who,
};

/// How long a question about approvals waits for the calls of an earlier controller to ask again.
const TAKING_OVER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct OpenCalls {
    cancels: Mutex<HashMap<String, CancellationToken>>,
    /// Has a token for each call of an earlier controller that is yet to ask again.
    silent: TaskTracker,
}

/// Stands in for the caller of a call that an earlier controller took.
struct Absent(Mutex<Option<TaskTrackerToken>>);

impl Caller for Absent {
    fn asking(&self, _: Approval) {
        lock(&self.0).take();
    }
}

impl Controller {
    /// `gone` cancels it, unless it has a key: its caller may be about to come back.
    pub(crate) async fn call(
        &self,
        (who, sandbox): (&Who, InUse),
        request: &CallRequest,
        (caller, progress): (&dyn Caller, Reporter),
        gone: impl Future<Output = ()>,
    ) -> Result<ToolResult> {
        let CallRequest { tool, arguments_json: arguments, idempotency_key, .. } = request;
        let mut entry = sandbox.ledger.call(who, tool, if arguments.len() > MAX_ARGUMENTS { "" } else { arguments })?;
        let Some(key) = idempotency_key else {
            return Ok(self.attend(sandbox, (entry, arguments), (caller, progress), gone).await);
        };
        entry.key = Some(Key::new(key.clone(), format!("{tool:?}{arguments}").as_bytes())?);
        let Some(earlier) = self.store.claim(&entry)? else {
            return Ok(self.attend(sandbox, (entry, arguments), (caller, progress), pending()).await);
        };
        drop(sandbox);
        caller.started(&earlier);
        let tell_of_question = async {
            let mut added = self.approvals.watch();
            loop {
                match self.approvals.get(who, &earlier) {
                    Ok((approval, _)) => break caller.asking(approval),
                    Err(_) => drop(added.changed().await),
                }
            }
            pending().await
        };
        tokio::select! {
            biased;
            result = self.store.await_result(&earlier) => result,
            () = gone => Err(Reason::Cancelled.because("the caller has gone")),
            never = tell_of_question => never,
        }
    }

    pub(crate) fn cancel(&self, who: &Who, call_id: &str) -> Result<()> {
        let id = self.store.find_call(&Scope::of(who), call_id)?;
        lock(&self.calls.cancels).get(&id).into_iter().for_each(CancellationToken::cancel);
        Ok(())
    }

    /// A call that waited for approval asks again, if what was `shown` of it still holds. No other is ever run again.
    pub(super) fn take_over(self: &Arc<Self>, earlier: HistoryEntry, shown: Option<String>) {
        let reopen = || {
            let (shown, sandbox) = (shown?, self.sandboxes.find(&Who::controller(), &earlier.sandbox).ok()?);
            Some((sandbox.ledger.reopen(earlier.clone(), shown).ok()?, sandbox))
        };
        let Some((entry, sandbox)) = reopen() else {
            // On a full disk this fails, and the controller must still start so that `rm` can make room.
            return self
                .store
                .cut_off(&catalog::cut_off(&earlier))
                .unwrap_or_else(|failure| tracing::error!("{}", failure.message));
        };
        let (controller, silent) =
            (self.clone(), sandbox.refuse_if_paused().is_ok().then(|| self.calls.silent.token()));
        tokio::spawn(async move {
            sandbox.until_resumed().await;
            let absent = (&Absent(Mutex::new(silent)) as &dyn Caller, Reporter::new(|_| {}));
            controller.attend(InUse::new(sandbox), (entry, &earlier.arguments_json), absent, pending()).await
        });
    }

    /// After this, the list of approvals is whole.
    pub(crate) async fn calls_are_taken_over(&self) {
        self.calls.silent.close();
        let _ = tokio::time::timeout(TAKING_OVER, self.calls.silent.wait()).await;
    }

    async fn attend(
        &self,
        sandbox: InUse,
        (entry, arguments): (Entry, &str),
        (caller, progress): (&dyn Caller, Reporter),
        gone: impl Future<Output = ()>,
    ) -> ToolResult {
        let (id, cancel) = (entry.id.clone(), CancellationToken::new());
        lock(&self.calls.cancels).insert(id.clone(), cancel.clone());
        if entry.key.is_some() {
            caller.started(&id);
        }
        // When the controller closes its connections, what still waits for approval is left for the next one.
        let gone = async {
            gone.await;
            if self.stopping.is_cancelled() && self.approvals.get(&Who::controller(), &id).is_ok() {
                pending().await
            }
        };
        let cancelled = async { cancel.run_until_cancelled(gone).await.unwrap_or_default() };
        let result =
            Call::make(self.context(sandbox.clone(), progress), &self.approvals, (entry, arguments), caller, cancelled)
                .await;
        lock(&self.calls.cancels).remove(&id);
        result
    }
}
