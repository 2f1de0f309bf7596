//! The path of every call: look up, validate, decide, prepare, wait for approval, run, redact, store, trim.

use std::{
    panic::AssertUnwindSafe,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::OptionFuture};
use sandboxctl_host::{
    lock, stamp,
    store::{Entry, Status},
};
use sandboxctl_policy::{Decision, Effect, Held, Intent, Permit, Ruling, Subject, Verdict};
use sandboxctl_sandbox::{Backend, Sandbox};
use sandboxctl_tools::{
    builtin::results::ReadToolResult,
    tool::{Context, DEADLINE, MAX_SHOWN, Output, Safety, Tool, ToolOutcome, Via},
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Approval, ToolResult},
    daemon::StatRequest,
};
use sha2::{Digest, Sha256};

use super::{
    ToolSession,
    listed::{Steps, ToolMetadata},
    result,
};
use crate::{approvals, approvals::Approvals};

pub const MAX_ARGUMENTS: usize = 16 << 20;

/// Whoever waits for a call.
pub trait Caller: Send + Sync {
    /// The call has this ID, and an idempotency key.
    fn started(&self, _call_id: &str) {}

    /// The call has begun to wait for an operator.
    fn asking(&self, approval: Approval);
}

pub struct Call<'a> {
    context: Context,
    approvals: &'a Approvals,
    caller: &'a dyn Caller,
    entry: Entry,
    /// As they were given. The entry has them redacted.
    arguments: &'a str,
    /// It has begun to run, and can change something.
    acting: bool,
    /// What it has begun to change outside the sandbox.
    publishing: Option<Safety>,
    /// The outermost call that waits on it.
    root: Option<String>,
    /// A later controller could take it over from its entry alone.
    is_plain: bool,
    /// The call named a tool that does not exist.
    unknown_tool: bool,
}

impl<'a> Call<'a> {
    /// Makes one call and records it. Any failure is a result.
    pub async fn make(
        context: Context,
        (tool_session, root): (&ToolSession, Option<String>),
        approvals: &'a Approvals,
        (entry, arguments): (Entry, &'a str),
        caller: &'a dyn Caller,
        cancelled: impl Future<Output = ()>,
    ) -> ToolResult {
        let oversized = arguments.len() > MAX_ARGUMENTS;
        let mut output = Output::new(
            &entry.id,
            context.store.output_path(&entry.id),
            context.secrets.redactor(),
        );
        let (sandbox, mut shown) = (context.sandbox.clone(), MAX_SHOWN);
        let is_plain = context.via == Via::Model
            && tool_session.is_of_sandbox()
            && context.user_token.is_none();
        let mut call = Self {
            context,
            approvals,
            caller,
            entry,
            arguments,
            acting: false,
            publishing: None,
            root,
            is_plain,
            unknown_tool: false,
        };
        let steps = async {
            if oversized {
                return Err(result::oversized());
            }
            let tool = tool_session
                .lookup(&call.entry.tool, call.context.via, || call.context.means())
                .await?;
            let Some(tool) = tool else {
                let means = call.context.means()?;
                let failure = tool_session.unknown(&call.entry.tool, &means).await;
                call.unknown_tool = true;
                return Err(failure);
            };
            (shown, call.entry.activity) = (
                tool.conduct().shown,
                tool.conduct()
                    .activity
                    .or(Some(call.context.spec.options.activity)),
            );
            let outcome = AssertUnwindSafe(tool.call(&mut call, &mut output))
                .catch_unwind()
                .await;
            outcome.unwrap_or_else(|_| {
                Err(Reason::Internal.because("the controller hit a bug in this call"))
            })
        };
        let outcome = tokio::select! {
            biased;
            () = sandbox.removed.cancelled() => Err(sandbox.gone()),
            () = cancelled => Err(Reason::Cancelled.because("the caller cancelled this call")),
            outcome = steps => outcome,
        };
        if outcome
            .as_ref()
            .is_err_and(|failure| failure.reason == Reason::TimedOut)
        {
            sandbox.end_if_hung().await;
        }
        lock(&sandbox.news)
            .take()
            .into_iter()
            .for_each(|news| output.note(format!("[Before this call, {news}]")));
        let outcome = match outcome {
            Err(failure) => Err(sandbox.explain(failure).await),
            done => done,
        };
        call.finish(outcome, output, shown)
    }

    pub(super) async fn steps<T: Steps>(
        &mut self,
        tool: &T,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let conduct @ ToolMetadata {
            safety, patience, ..
        } = tool.conduct();
        let in_bounds = self
            .context
            .bounds
            .iter()
            .try_for_each(|spec| tool.intent(self.arguments, spec).map(drop));
        let (input, mut intent) = in_bounds
            .and_then(|()| tool.read(self.arguments, &self.context.spec))
            .inspect_err(|failure| {
                if failure.reason == Reason::Denied {
                    let entry = &mut self.entry;
                    (entry.status, entry.decision, entry.decided_by, entry.rule) = (
                        Status::Denied,
                        Some("deny"),
                        Some("policy".into()),
                        Some("profile".into()),
                    );
                }
            })?;
        self.entry.summarize(&intent.summary);
        self.context.sandbox.refuse_if_paused().or_else(|failure| {
            if tool.name() == ReadToolResult::NAME {
                Ok(())
            } else {
                Err(failure)
            }
        })?;
        let sandbox = self.context.sandbox.clone();
        let ruling = within(
            &sandbox,
            DEADLINE,
            self.judge(tool.name(), conduct, &mut intent),
        )
        .await?;
        let verdict = ruling
            .on(within(
                &sandbox,
                patience,
                tool.prepare(input, &mut intent, &self.context),
            ))
            .await?;
        self.entry.summarize(&intent.summary);
        let permit = match verdict {
            Verdict::Allow(permit) => permit,
            Verdict::Ask(held) => self.ask(tool, held, ruling).await?,
            Verdict::Deny(failure) => {
                self.entry.status = Status::Denied;
                return Err(failure);
            }
        };
        // Nothing runs that is not on record.
        self.entry.status = Status::Running;
        self.context.store.save(&self.entry)?;
        // After a power cut, one that is still on record as waiting would be asked about, and could run twice.
        let publishing = Some(safety).filter(|_| {
            conduct.outward && matches!(safety, Safety::Publish | Safety::Change | Safety::Destroy)
        });
        if publishing.is_some() || permit.was_approved() {
            self.context.store.sync()?;
        }
        self.publishing = publishing;
        if matches!(intent.effect, Effect::Edit | Effect::Execute) {
            within(&sandbox, DEADLINE, self.context.daemon()).await?;
            self.acting = true;
        }
        let _writing =
            OptionFuture::from((safety == Safety::Write).then(|| self.context.sandbox.writing()))
                .await;
        within(
            &sandbox,
            tool.deadline(permit.plan()),
            tool.run(permit, &self.context, output),
        )
        .await
    }

    /// A path is judged by the file that it would really touch.
    async fn judge(
        &mut self,
        tool: &str,
        conduct: ToolMetadata,
        intent: &mut Intent,
    ) -> Result<Ruling> {
        let (policy, mut places) = (self.context.policy(), self.context.sandbox.spec.places());
        if let Subject::Path(given, resolved) = &mut intent.subject
            && (intent.effect == Effect::Edit || policy.has_path_rules())
        {
            let daemon = self.context.daemon().await?;
            let real = daemon
                .files()
                .stat(StatRequest {
                    path: given.clone(),
                })
                .await?
                .into_inner()
                .resolved_path;
            if real.len() >= libc::PATH_MAX as usize || !real.starts_with('/') {
                return Err(Reason::InvalidInput
                    .because(format!("{given} leads to no path that a file can have")));
            }
            (*resolved, places) = (Some(real.into()), daemon.places());
        }
        places.mount_rules = self.context.sandbox.mount_rules();
        let mut ruling = conduct.tighten(policy.judge(tool, intent, &places));
        if self.entry.shown.is_some() {
            ruling.keep_asking();
        }
        self.entry.decision = Some(ruling.decision().name());
        self.entry.decided_by =
            Some("policy".into()).filter(|_| ruling.decision() != Decision::Ask);
        self.entry.rule = Some(if ruling.rules.is_empty() {
            format!("mode {}", policy.mode())
        } else {
            ruling.rules.join(", ")
        });
        Ok(ruling)
    }

    async fn ask<T: Steps>(
        &mut self,
        tool: &T,
        mut held: Held<T::Plan>,
        ruling: Ruling,
    ) -> Result<Permit<T::Plan>> {
        let (detail, redactor) = (
            within(
                &self.context.sandbox,
                tool.conduct().patience,
                tool.preview(held.plan(), &self.context),
            )
            .await?,
            self.context.secrets.redactor(),
        );
        let rules = match ruling.narrowest {
            Ok(rules) if rules.iter().any(|rule| redactor.finds(rule.as_bytes())) => {
                Err("the rule would hold a secret".into())
            }
            rules => rules.map_err(|why| redactor.text(&why).into_owned()),
        };
        let approval = Approval {
            detail: redactor
                .text(if detail.is_empty() {
                    self.arguments
                } else {
                    &detail
                })
                .into_owned(),
            reason: redactor.text(&ruling.why).into_owned(),
            narrowest_rules: rules.clone().unwrap_or_default(),
            call_id: self.entry.id.clone(),
            sandbox: self.entry.sandbox.clone(),
            sandbox_name: self.context.sandbox.name.clone(),
            tool: self.entry.tool.clone(),
            summary: self.entry.summary().to_owned(),
            asked_ms: if self.entry.shown.is_some() {
                self.entry.started_ms
            } else {
                stamp::now_ms()
            },
            client_may_decide: false,
            questions: tool.questions(held.plan()),
            parent_call_id: self.root.clone(),
        };
        let shown = hex::encode(
            Sha256::new()
                .chain_update(&approval.summary)
                .chain_update(&approval.detail)
                .finalize(),
        );
        if self
            .entry
            .shown
            .as_ref()
            .is_some_and(|earlier| *earlier != shown)
        {
            return Err(Reason::StaleFile
                .because("what this call would do has changed since it asked for approval, so it did not run")
                .hint("make the call again"));
        }
        // The history has the arguments redacted, and those must not be run.
        (self.entry.status, self.entry.shown) = (
            Status::Pending,
            Some(shown).filter(|_| self.is_plain && self.entry.arguments() == self.arguments),
        );
        self.approvals.has_room(&approval, self.arguments.len())?;
        self.context.store.save(&self.entry)?;
        let waited = Duration::from_millis((stamp::now_ms() - approval.asked_ms).max(0) as u64);
        let (question, asked) = (
            self.approvals.ask(
                &self.entry.team,
                (approval.clone(), self.arguments.len()),
                rules,
            ),
            Instant::now(),
        );
        self.caller.asking(approval);
        let (answer, by) = question
            .answer(approvals::TIMEOUT.saturating_sub(waited))
            .await;
        (self.entry.decided_by, self.entry.waited) = (Some(by), asked.elapsed());
        held.settle(answer)
            .inspect_err(|_| self.entry.status = Status::Denied)
    }

    fn finish(
        mut self,
        outcome: Result<ToolOutcome>,
        mut output: Output,
        limit: usize,
    ) -> ToolResult {
        let redactor = self.context.secrets.redactor();
        let mut outcome = outcome.map_err(|failure| redactor.failure(self.qualify(failure)));
        outcome
            .iter_mut()
            .for_each(|done| redactor.json(&mut done.data));
        match &outcome {
            Ok(done) => self.entry.end(Status::Ok, &done.outcome),
            Err(failure) => {
                let status = if self.entry.status == Status::Denied {
                    Status::Denied
                } else {
                    Status::Error
                };
                self.entry.end(status, &failure.message);
                output.note(failure.to_string());
            }
        }
        let shown = output.finish(limit);
        let body_bytes = shown.body_bytes;
        let mut result = result::ended(&self.entry, outcome, shown);
        if self.unknown_tool {
            result.data_json = result::UNKNOWN_TOOL_DATA.into();
        }
        self.entry.result = Some((result.clone(), body_bytes));
        let store = &self.context.store;
        if let Err(failure) = store.save(&self.entry).and_then(|()| {
            if self.publishing.is_some() {
                store.sync()
            } else {
                Ok(())
            }
        }) {
            tracing::error!(
                "the result of call {} was not recorded: {}",
                self.entry.id,
                failure.message
            );
            if result
                .error
                .as_ref()
                .is_none_or(|error| error.message != failure.message)
            {
                result.text += &format!("\n[The history lacks this result: {}]", failure.message);
            }
        }
        result
    }

    /// A change or a command that was cut off must not be reported as safe to try again. Nor can a sandbox pass its own
    /// failure off as a decision.
    fn qualify(&self, failure: Failure) -> Failure {
        match failure.reason {
            Reason::Cancelled | Reason::TimedOut if let Some(safety) = self.publishing => {
                Reason::OutcomeUnknown
                    .because(format!(
                        "{}, and what it sent may have arrived",
                        failure.message
                    ))
                    .hint(match safety {
                        Safety::Publish => {
                            "make the call again: it asks the forge first, and does nothing twice"
                        }
                        _ => "check what was done before you repeat it",
                    })
            }
            Reason::Unavailable | Reason::TimedOut if self.acting => {
                let of_pod = failure.hint.filter(|_| {
                    matches!(self.context.sandbox.spec.backend, Backend::Kubernetes(_))
                });
                let next =
                    of_pod.unwrap_or("it starts again with its files on the next call".into());
                Reason::OutcomeUnknown
                    .because(format!(
                        "the sandbox stopped answering during the call: {}",
                        failure.message
                    ))
                    .hint(format!(
                        "{next}; check what was done before you repeat this one"
                    ))
            }
            Reason::Denied if self.entry.status != Status::Denied => Failure {
                reason: Reason::PermissionDenied,
                ..failure
            },
            _ => failure,
        }
    }
}

/// Runs one step of a call. Time in which the sandbox is frozen does not count toward the deadline.
async fn within<T>(
    sandbox: &Sandbox,
    deadline: Duration,
    step: impl Future<Output = Result<T>>,
) -> Result<T> {
    sandbox.clock.timeout(deadline, step).await.ok_or_else(|| {
        Reason::TimedOut
            .because(format!("no answer came in {} seconds", deadline.as_secs()))
            .hint("try again with less to do")
    })?
}
