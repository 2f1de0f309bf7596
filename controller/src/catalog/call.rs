//! The path of every call: look up, validate, prepare, decide, wait for approval, run under limits, store, trim.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Approval, ToolResult},
};

use super::{Catalog, result};
use crate::{
    approvals::{self, Approvals},
    policy::{self, Answer, Held, Permit, Verdict},
    store::{self, Entry, Status},
    tool::{self, Context, DEADLINE, Done, MAX_SHOWN, Output, Prepared, Safety, Tool},
};

pub(crate) const MAX_ARGUMENTS: usize = 16 << 20;

/// Whoever waits for a call.
pub(crate) trait Caller: Sync {
    /// The call has begun to wait for an operator.
    fn asking(&self, approval: Approval);
}

pub(crate) struct Call<'a> {
    context: Context,
    approvals: &'a Approvals,
    caller: &'a dyn Caller,
    entry: Entry,
    /// It has begun to run, and can change something.
    acting: bool,
}

impl<'a> Call<'a> {
    /// Makes one call and records it. It fails only if no ID can be made: any other failure is a result.
    pub(crate) async fn make(
        context: Context,
        approvals: &'a Approvals,
        (tool, arguments): (&str, String),
        caller: &'a dyn Caller,
        cancelled: impl Future<Output = ()>,
    ) -> Result<ToolResult> {
        let oversized = arguments.len() > MAX_ARGUMENTS;
        let entry = Entry::new(&context.sandbox.id, tool, if oversized { String::new() } else { arguments })?;
        let mut output = Output::new(&entry.id, context.store.output_path(&entry.id));
        let (sandbox, found) = (context.sandbox.clone(), Catalog::new(context.sandbox.has_files()).find(&entry.tool));
        let mut call = Self { context, approvals, caller, entry, acting: false };
        let shown = found.as_ref().map_or(MAX_SHOWN, |tool| tool.shown());
        let steps = async {
            if oversized {
                return Err(result::oversized());
            }
            let outcome = AssertUnwindSafe(found?.call(&mut call, &mut output)).catch_unwind().await;
            outcome.unwrap_or_else(|_| Err(Reason::Internal.because("the controller hit a bug in this call")))
        };
        let outcome = tokio::select! {
            biased;
            () = sandbox.removed.cancelled() => Err(sandbox.gone()),
            () = cancelled => Err(Reason::Cancelled.because("the caller cancelled this call")),
            outcome = steps => outcome,
        };
        if outcome.as_ref().is_err_and(|failure| failure.reason == Reason::TimedOut) {
            sandbox.end_if_hung().await;
        }
        Ok(call.finish(outcome, output, shown))
    }

    pub(super) async fn steps<T: Tool>(&mut self, tool: &T, output: &mut Output) -> Result<Done> {
        let input = tool::parse_input(T::NAME, &self.entry.arguments)?;
        let Prepared { plan, effect, summary } = within(DEADLINE, tool.prepare(input, &self.context)).await?;
        self.entry.summarize(&summary);
        let (mode, deadline) = (self.context.sandbox.spec.mode, T::deadline(&plan));
        self.entry.decided_by = Some(format!("mode {mode}"));
        let permit = match policy::decide(mode, effect, plan) {
            Verdict::Allow(permit) => {
                self.entry.decision = Some("allow");
                permit
            }
            Verdict::Deny(failure) => {
                (self.entry.decision, self.entry.status) = (Some("deny"), Status::Denied);
                return Err(failure);
            }
            Verdict::Ask(held) => self.ask(tool, held).await?,
        };
        // Nothing runs that is not on record.
        self.entry.status = Status::Running;
        self.context.store.save(&self.entry)?;
        if !matches!(T::SAFETY, Safety::Read) {
            within(DEADLINE, self.context.daemon()).await?;
            self.acting = true;
        }
        within(deadline, tool.run(permit, &self.context, output)).await
    }

    async fn ask<T: Tool>(&mut self, tool: &T, mut held: Held<T::Plan>) -> Result<Permit<T::Plan>> {
        self.entry.decided_by = None;
        let approval = Approval {
            detail: within(DEADLINE, tool.preview(held.plan(), &self.context)).await?,
            call_id: self.entry.id.clone(),
            sandbox: self.entry.sandbox.clone(),
            sandbox_name: self.context.sandbox.name.clone(),
            tool: self.entry.tool.clone(),
            summary: self.entry.summary().to_owned(),
            asked_ms: store::now_ms(),
        };
        (self.entry.decision, self.entry.status) = (Some("ask"), Status::Pending);
        self.context.store.save(&self.entry)?;
        let question = self.approvals.ask(approval.clone());
        self.caller.asking(approval);
        let answer = question.answer(approvals::PATIENCE).await;
        self.entry.decided_by = Some(if answer == Answer::Expired { "timeout" } else { "operator" }.into());
        held.settle(answer).inspect_err(|_| self.entry.status = Status::Denied)
    }

    fn finish(mut self, outcome: Result<Done>, mut output: Output, limit: usize) -> ToolResult {
        let outcome = outcome.map_err(|failure| self.qualify(failure));
        match &outcome {
            Ok(done) => self.entry.end(Status::Ok, &done.outcome),
            Err(failure) => {
                let status = if self.entry.status == Status::Denied { Status::Denied } else { Status::Error };
                self.entry.end(status, &failure.message);
                output.note(failure.to_string());
            }
        }
        let shown = output.finish(limit);
        let body_bytes = shown.body_bytes;
        let result = result::ended(&self.entry, outcome, shown);
        self.entry.result = Some((result.clone(), body_bytes));
        if let Err(failure) = self.context.store.save(&self.entry) {
            tracing::error!("the result of call {} was not recorded: {}", self.entry.id, failure.message);
        }
        result
    }

    /// A change or a command that was cut off must not be reported as safe to try again. Nor can a sandbox pass its own
    /// failure off as a decision.
    fn qualify(&self, failure: Failure) -> Failure {
        match failure.reason {
            Reason::Unavailable | Reason::TimedOut if self.acting => Reason::OutcomeUnknown
                .because(format!("the sandbox stopped answering during the call: {}", failure.message))
                .hint(
                    "it starts again with its files on the next call; check what was done before you repeat this one",
                ),
            Reason::Denied if self.entry.status != Status::Denied => {
                Failure { reason: Reason::PermissionDenied, ..failure }
            }
            _ => failure,
        }
    }
}

async fn within<T>(deadline: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(deadline, step).await.map_err(|_| {
        Reason::TimedOut
            .because(format!("no answer came in {} seconds", deadline.as_secs()))
            .hint("try again with less to do")
    })?
}
