//! The calls that are open: making each once, cancelling one, and taking over those of an earlier controller.

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_host::{
    lock,
    principal::Principal,
    store::{Entry, Key, Scope},
};
use sandboxctl_sandbox::InUse;
use sandboxctl_tools::tool::Via;
use sandboxd_proto::{
    Reason, Result,
    controller::{Approval, HistoryEntry, ToolResult},
};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::{CallOrigin, Controller};
use crate::{
    catalog,
    catalog::{Call, Caller, MAX_ARGUMENTS},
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
    pub async fn call(
        self: &Arc<Self>,
        call_origin: CallOrigin,
        (tool, arguments, key): (&str, &str, Option<&str>),
        gone: impl Future<Output = ()>,
    ) -> Result<ToolResult> {
        call_origin.check_still_valid()?;
        let (using, opened) = (
            InUse::new(call_origin.sandbox.clone()),
            call_origin.tool_session.open(tool, arguments),
        );
        let (tool, arguments) = opened
            .as_ref()
            .map_or((tool, arguments), |(tool, arguments)| (tool, arguments));
        let kept = if arguments.len() > MAX_ARGUMENTS {
            ""
        } else {
            arguments
        };
        if call_origin
            .user_token
            .as_ref()
            .is_some_and(|token| token.redactor.finds(kept.as_bytes()))
        {
            return Err(Reason::SecretFound
                .because("the arguments hold the end user's token")
                .hint("give it only as user_token"));
        }
        let mut entry = call_origin
            .sandbox
            .recorder
            .call(&call_origin.principal, tool, kept)?;
        (entry.parent, entry.by_host) = (
            call_origin.lineage.last().cloned(),
            call_origin.is_for_host || call_origin.via == Via::Host,
        );
        if let Some(agent) = &call_origin.agent {
            entry.actor = format!(
                "{} through {} ({})",
                entry.actor, agent.name, call_origin.tool_session.catalog.spec.profile
            );
        }
        let Some(key) = key else {
            return Ok(self.attend(call_origin, (entry, arguments), gone).await);
        };
        entry.key = Some(Key::new(
            key.into(),
            format!("{tool:?}{arguments}").as_bytes(),
        )?);
        let Some(earlier) = self.store.claim(&entry)? else {
            return Ok(self
                .attend(call_origin, (entry, arguments), pending())
                .await);
        };
        drop(using);
        self.store
            .find_call(&Scope::of(&call_origin.principal), &earlier)?;
        call_origin.caller.started(&earlier);
        let tell_of_questions = async {
            let (mut added, mut told) = (self.approvals.watch(), Vec::new());
            loop {
                for approval in self.approvals.of_call(&earlier, &told) {
                    told.push(approval.call_id.clone());
                    call_origin.caller.asking(approval);
                }
                let _ = added.changed().await;
            }
        };
        tokio::select! {
            biased;
            result = self.store.await_result(&earlier) => result,
            () = gone => Err(Reason::Cancelled.because("the caller has gone")),
            never = tell_of_questions => never,
        }
    }

    pub fn cancel(&self, principal: &Principal, call_id: &str) -> Result<()> {
        let id = self.store.find_call(&Scope::of(principal), call_id)?;
        lock(&self.calls.cancels)
            .get(&id)
            .into_iter()
            .for_each(CancellationToken::cancel);
        Ok(())
    }

    /// A call that waited for approval asks again, if what was `shown` of it still holds. No other is ever run again.
    pub(super) fn take_over(self: &Arc<Self>, earlier: HistoryEntry, shown: Option<String>) {
        let reopen = || {
            let (shown, sandbox) = (
                shown?,
                self.sandboxes
                    .find(&Principal::controller(), &earlier.sandbox)
                    .ok()?,
            );
            Some((
                sandbox.recorder.reopen(earlier.clone(), shown).ok()?,
                self.call_origin(&Principal::controller(), &sandbox).ok()?,
            ))
        };
        let Some((entry, call_origin)) = reopen() else {
            // On a full disk this fails, and the controller must still start so that `rm` can make room.
            return self
                .store
                .cut_off(&catalog::cut_off(&earlier))
                .unwrap_or_else(|failure| tracing::error!("{}", failure.message));
        };
        let (controller, silent) = (
            self.clone(),
            call_origin
                .sandbox
                .refuse_if_paused()
                .is_ok()
                .then(|| self.calls.silent.token()),
        );
        tokio::spawn(async move {
            call_origin.sandbox.until_resumed().await;
            let (_using, call_origin) = (
                InUse::new(call_origin.sandbox.clone()),
                CallOrigin {
                    caller: Arc::new(Absent(Mutex::new(silent))),
                    ..call_origin
                },
            );
            controller
                .attend(call_origin, (entry, &earlier.arguments_json), pending())
                .await
        });
    }

    /// After this, the list of approvals is whole.
    pub async fn calls_are_taken_over(&self) {
        self.calls.silent.close();
        let _ = tokio::time::timeout(TAKING_OVER, self.calls.silent.wait()).await;
    }

    async fn attend(
        self: &Arc<Self>,
        call_origin: CallOrigin,
        (entry, arguments): (Entry, &str),
        gone: impl Future<Output = ()>,
    ) -> ToolResult {
        let (id, cancel) = (entry.id.clone(), CancellationToken::new());
        lock(&self.calls.cancels).insert(id.clone(), cancel.clone());
        if entry.key.is_some() {
            call_origin.caller.started(&id);
        }
        // When the controller closes its connections, what still waits for approval is left for the next one.
        let gone = async {
            gone.await;
            if self.stopping.is_cancelled()
                && self.approvals.get(&Principal::controller(), &id).is_ok()
            {
                pending().await
            }
        };
        let cancelled = async {
            tokio::select! {
                () = cancel.cancelled() => {}
                () = gone => {}
                () = call_origin.sandbox.until_suspended() => {}
            }
        };
        let (context, route) = (
            self.context(&call_origin, &id),
            (
                &*call_origin.tool_session,
                call_origin.lineage.first().cloned(),
            ),
        );
        let result = Call::make(
            context,
            route,
            &self.approvals,
            (entry, arguments),
            &*call_origin.caller,
            cancelled,
        )
        .await;
        lock(&self.calls.cancels).remove(&id);
        result
    }
}
