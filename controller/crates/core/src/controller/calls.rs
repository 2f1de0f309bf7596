//! Starts tool calls: gives each a history entry, runs it once for each idempotency key, and lets it be cancelled.

use std::{convert::Infallible, future::pending, sync::Arc};

use sandboxctl_host::{
    lock,
    principal::Principal,
    store::{Entry, Key, Scope},
};
use sandboxctl_sandbox::InUse;
use sandboxctl_tools::tool::Via;
use sandboxd_proto::{Failure, Reason, Result, controller::ToolResult};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, debug_span};

use super::{CallOrigin, Controller};
use crate::catalog::{Caller, MAX_ARGUMENTS};

impl Controller {
    /// Makes a call, or joins the earlier call that has the same idempotency key.
    ///
    /// `disconnected` cancels the call unless it has a key, since the caller may then be about to retry.
    pub(crate) async fn call(
        self: &Arc<Self>,
        origin: CallOrigin,
        tool: &str,
        arguments: &str,
        idempotency_key: Option<&str>,
        disconnected: impl Future<Output = ()>,
    ) -> Result<ToolResult> {
        origin.check_still_valid()?;
        let in_use = InUse::new(origin.sandbox.clone());
        // A call of `call_tool` counts as a call of the tool that it names.
        let unwrapped = origin.tool_session.unwrap_call_tool(tool, arguments);
        let (tool, arguments) = match &unwrapped {
            Some((tool, arguments)) => (&**tool, &**arguments),
            None => (tool, arguments),
        };
        let mut entry = history_entry(&origin, tool, arguments)?;
        let Some(key) = idempotency_key else {
            return Ok(self.run_call(origin, entry, arguments, disconnected).await);
        };
        entry.key = Some(Key::new(
            key.into(),
            format!("{tool:?}{arguments}").as_bytes(),
        )?);
        let Some(earlier_id) = self.store.claim(&entry)? else {
            // This is the first call with the key. A disconnect does not cancel it.
            return Ok(self.run_call(origin, entry, arguments, pending()).await);
        };
        // Only the earlier call counts as a use of the sandbox.
        drop(in_use);
        self.join_call(&origin, &earlier_id, disconnected).await
    }

    /// Does nothing if the call has ended.
    pub(crate) fn cancel_call(&self, call_id: &str) {
        if let Some(cancel) = lock(&self.open_calls).get(call_id) {
            cancel.cancel();
        }
    }

    /// Waits for the result of a call that an earlier request started.
    async fn join_call(
        &self,
        origin: &CallOrigin,
        call_id: &str,
        disconnected: impl Future<Output = ()>,
    ) -> Result<ToolResult> {
        self.store
            .find_call(&Scope::of(&origin.principal), call_id)?;
        origin.caller.started(call_id);
        tokio::select! {
            biased;
            result = self.store.await_result(call_id) => result,
            () = disconnected => Err(Failure::caller_gone()),
            never = self.report_approvals(call_id, &*origin.caller) => match never {},
        }
    }

    /// Tells `caller` once of each approval that the call waits for, now or later.
    async fn report_approvals(&self, call_id: &str, caller: &dyn Caller) -> Infallible {
        let mut added = self.approvals.watch();
        let mut reported = Vec::new();
        loop {
            for approval in self.approvals.of_call(call_id, &reported) {
                reported.push(approval.call_id.clone());
                caller.asking(approval);
            }
            let _ = added.changed().await;
        }
    }

    /// Runs a call until it ends, is cancelled, loses its caller, or its sandbox is suspended.
    pub(super) async fn run_call(
        self: &Arc<Self>,
        origin: CallOrigin,
        entry: Entry,
        arguments: &str,
        disconnected: impl Future<Output = ()>,
    ) -> ToolResult {
        let id = entry.id.clone();
        // The name of the tool is still any text that the caller sent, so it waits for the span `tool`.
        let span = debug_span!(
            "call",
            sandbox = entry.sandbox,
            call_id = id,
            parent_call_id = entry.parent
        );
        let cancel = CancellationToken::new();
        lock(&self.open_calls).insert(id.clone(), cancel.clone());
        if entry.key.is_some() {
            origin.caller.started(&id);
        }
        let abandoned = async {
            disconnected.await;
            // When the controller closes its connections, a call that waits for approval is left for the next controller.
            if self.stopping.is_cancelled()
                && self.approvals.get(&Principal::controller(), &id).is_ok()
            {
                pending().await
            }
        };
        let cancelled = async {
            tokio::select! {
                () = cancel.cancelled() => {}
                () = abandoned => {}
                () = origin.sandbox.until_suspended() => {}
            }
        };
        let result = self
            .new_call(&origin, entry, arguments)
            .execute(cancelled)
            .instrument(span)
            .await;
        lock(&self.open_calls).remove(&id);
        result
    }
}

/// Builds a call's entry. Refuses arguments that would put the end user's token in the history.
fn history_entry(origin: &CallOrigin, tool: &str, arguments: &str) -> Result<Entry> {
    let recorded_arguments = if arguments.len() > MAX_ARGUMENTS {
        ""
    } else {
        arguments
    };
    if let Some(token) = &origin.user_token
        && token.redactor.finds(recorded_arguments.as_bytes())
    {
        return Err(Reason::SecretFound
            .because("the arguments hold the end user's token")
            .hint("give it only as user_token"));
    }
    let mut entry = origin
        .sandbox
        .recorder
        .call(&origin.principal, tool, recorded_arguments)?;
    entry.parent = origin.lineage.last().cloned();
    entry.by_host = origin.is_for_host || origin.via == Via::Host;
    if let Some(agent) = &origin.agent {
        let profile = &origin.tool_session.catalog.spec.profile;
        entry.actor = format!("{} through {} ({profile})", entry.actor, agent.name);
    }
    Ok(entry)
}
