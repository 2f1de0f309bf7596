//! The one path that every tool call takes. Nothing else runs a tool.
//!
//! | Step | Method | What can stop the call |
//! |---|---|---|
//! | 1 | `look_up` | The tool is unknown, hidden from this caller, or not bound |
//! | 2 | `parse` | The input is invalid, or a profile rules it out |
//! | 3 | `judge` | The path cannot be resolved |
//! | 4 | `prepare` | The policy denies the call, or the tool cannot make a plan |
//! | 5 | `wait_for_approval` | An operator denies the call, or nobody answers |
//! | 6 | `record_start` | The history cannot be written |
//! | 7 | `run`, after a checkpoint if the profile asks for those | |
//! | 8 | `finish` | Nothing: every call ends with a redacted result, which is stored |
//!
//! Each step has a `tracing` span. Spans hold the call's ID and the tool's name, and never arguments or results, which
//! may contain secrets.

mod approval;
mod checkpoint;
mod finish;

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use sandboxctl_host::{
    lock,
    store::{Entry, Status},
};
use sandboxctl_policy::{Decision, Effect, Intent, Ruling, SandboxPaths, Subject};
use sandboxctl_sandbox::{Clock, Sandbox, with_timeout};
use sandboxctl_tools::tool::{
    AnyTool, Context, DEFAULT_STEP_TIMEOUT, MAX_SHOWN, Output, ParsedCall, PermittedCall,
    PreparedCall, Safety, ToolMetadata, ToolOutcome, mebibytes, names,
};
use sandboxd_proto::{
    Reason, Result,
    controller::{Approval, ToolResult},
    daemon::StatRequest,
};
use tracing::{Instrument, debug_span};

use super::ToolSession;
use crate::approvals::Approvals;

/// The largest arguments of a call, in bytes.
pub const MAX_ARGUMENTS: usize = 16 << 20;

/// Whoever waits for a call.
pub trait Caller: Send + Sync {
    /// Reports the ID of a call that has an idempotency key.
    fn started(&self, _call_id: &str) {}

    /// Reports that the call has begun to wait for an operator.
    fn asking(&self, approval: Approval);
}

pub(crate) struct CallRequest<'a> {
    pub tool_session: &'a ToolSession,
    pub approvals: &'a Approvals,
    pub caller: &'a dyn Caller,
    /// The arguments as they were given. The history entry has them redacted.
    pub arguments: &'a str,
    /// The outermost call that waits for this one, such as a `run_code`.
    pub root_call_id: Option<String>,
}

pub(crate) struct Call<'a> {
    request: CallRequest<'a>,
    context: Context,
    /// The call's history entry. It names the tool, and each step adds what it decided.
    entry: Entry,
    /// How many bytes of text the model gets.
    max_shown: usize,
    /// The tool has begun to run, and may have changed the sandbox.
    may_have_changed_sandbox: bool,
    /// The tool's safety, once it has begun to run and may have changed something outside the sandbox.
    outside_change: Option<Safety>,
    /// The call named a tool that does not exist.
    unknown_tool: bool,
    /// The call was stopped because its history entry could not be written, and its failure says so.
    stopped_by_history: bool,
}

impl<'a> Call<'a> {
    pub(crate) fn new(request: CallRequest<'a>, context: Context, entry: Entry) -> Self {
        Self {
            request,
            context,
            entry,
            max_shown: MAX_SHOWN,
            may_have_changed_sandbox: false,
            outside_change: None,
            unknown_tool: false,
            stopped_by_history: false,
        }
    }

    /// Makes the call and records it. A failure is a result too.
    pub(crate) async fn execute(mut self, cancelled: impl Future<Output = ()>) -> ToolResult {
        let sandbox = self.context.sandbox.clone();
        let mut output = Output::new(
            &self.entry.id,
            self.context.store.output_path(&self.entry.id),
            self.context.secrets.redactor(),
        );

        let mut has_ended_by_itself = false;
        let run = async {
            let outcome = self.look_up_and_run(&mut output).await;
            has_ended_by_itself = true;
            outcome
        };
        let outcome = tokio::select! {
            biased;
            () = sandbox.removed.cancelled() => Err(sandbox.removed_error()),
            () = cancelled => Err(Reason::Cancelled.because("the caller cancelled this call")),
            outcome = sandbox.unless_rolled_back(Box::pin(run)) => outcome,
        };

        if let Err(failure) = &outcome
            && failure.reason == Reason::TimedOut
        {
            sandbox.kill_if_hung().await;
        }
        sandbox.wait_for_room().await;
        // A call that was cut off leaves the notice to the next one.
        if has_ended_by_itself && let Some(notice) = lock(&sandbox.pending_notice).take() {
            output.note(format!("[Before this call, {notice}]"));
        }
        let outcome = match outcome {
            Ok(outcome) => Ok(outcome),
            Err(failure) => Err(sandbox.explain(failure).await),
        };
        debug_span!("finish").in_scope(|| self.finish(outcome, output))
    }

    async fn look_up_and_run(&mut self, output: &mut Output) -> Result<ToolOutcome> {
        let tool = self.look_up().instrument(debug_span!("look_up")).await?;

        // A panic in a tool fails this one call, which is still recorded.
        let steps = self
            .authorize_and_run(&tool, output)
            .instrument(debug_span!("tool", tool = tool.name()));
        match AssertUnwindSafe(steps).catch_unwind().await {
            Ok(outcome) => outcome,
            Err(_panic) => Err(Reason::Internal.because("the controller hit a bug in this call")),
        }
    }

    /// Steps 2 to 7. Only a `PermittedCall` can run, and only the policy's ruling or an approval yields one.
    async fn authorize_and_run(
        &mut self,
        tool: &AnyTool,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let sandbox = self.context.sandbox.clone();
        let metadata = tool.metadata();

        let (parsed, mut intent) = debug_span!("parse").in_scope(|| self.parse(tool))?;

        // Stored results can be read while the sandbox is paused.
        if metadata.name != names::READ_TOOL_RESULT {
            sandbox.refuse_if_paused()?;
        }

        let mut ruling = with_step_timeout(
            &sandbox,
            DEFAULT_STEP_TIMEOUT,
            self.judge(metadata, &mut intent),
        )
        .instrument(debug_span!("judge"))
        .await?;

        let prepare = parsed.prepare(&mut ruling, &mut intent, &self.context);
        let prepared = with_step_timeout(&sandbox, metadata.step_timeout, prepare)
            .instrument(debug_span!("prepare"))
            .await?;
        // The tool may have made its summary more exact, and its plan may have made the ruling stricter.
        self.entry.summarize(&intent.summary);
        self.note_ruling(&ruling);

        let permitted = match prepared {
            PreparedCall::Permitted(permitted) if ruling.decision() == Decision::Ask => {
                self.entry.decision = Some(Decision::Allow.name());
                self.entry.decided_by = Some("policy".into());
                self.entry.rule = Some("nothing to do".into());
                permitted
            }
            PreparedCall::Permitted(permitted) => permitted,
            PreparedCall::NeedsApproval(held) => {
                self.wait_for_approval(held, ruling, metadata)
                    .instrument(debug_span!("wait_for_approval"))
                    .await?
            }
            PreparedCall::Denied(failure) => {
                self.entry.status = Status::Denied;
                return Err(failure);
            }
        };

        debug_span!("record_start")
            .in_scope(|| self.record_start(metadata, permitted.was_approved()))?;

        if checkpoint::may_change_files(metadata, intent.effect) {
            self.take_checkpoint(output)
                .instrument(debug_span!("checkpoint"))
                .await;
        }
        self.run(permitted, metadata.safety, intent.effect, output)
            .instrument(debug_span!("run"))
            .await
    }

    /// Step 1: finds the tool, if this caller may call it.
    async fn look_up(&mut self) -> Result<AnyTool> {
        if self.request.arguments.len() > MAX_ARGUMENTS {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "the arguments are larger than {}",
                    mebibytes(MAX_ARGUMENTS as u64)
                ))
                .hint("send a large file in parts, or with `sandboxctl cp`"));
        }
        let tool_session = self.request.tool_session;
        let name = &self.entry.tool;
        let services = &self.context.services;
        let Some(tool) = tool_session
            .try_find(name, self.context.via, services)
            .await?
        else {
            let failure = tool_session.unknown_tool(name, services).await;
            self.unknown_tool = true;
            return Err(failure);
        };
        let metadata = tool.metadata();
        self.max_shown = metadata.max_shown;
        self.entry.activity = Some(
            metadata
                .activity
                .unwrap_or(self.context.spec.tools.options.activity),
        );
        Ok(tool)
    }

    /// Step 2: parses and validates the arguments. A profile can deny a call here, before any rule is read: for example
    /// if it does not list the repository.
    fn parse(&mut self, tool: &AnyTool) -> Result<(Box<dyn ParsedCall>, Intent)> {
        let catalog = &self.request.tool_session.catalog;
        let result = catalog.parse(tool, self.request.arguments);
        match &result {
            Ok((_, intent)) => self.entry.summarize(&intent.summary),
            Err(failure) if failure.reason == Reason::Denied => {
                self.entry.status = Status::Denied;
                self.entry.decision = Some("deny");
                self.entry.decided_by = Some("policy".into());
                self.entry.rule = Some("profile".into());
            }
            Err(_) => {}
        }
        result
    }

    /// Step 3: gets the policy's ruling, and notes it in the history entry.
    async fn judge(&mut self, tool: ToolMetadata<'_>, intent: &mut Intent) -> Result<Ruling> {
        let policy = self.context.policy();
        let mut sandbox_paths = self.context.sandbox.spec.sandbox_paths();
        if intent.effect == Effect::Edit || policy.has_path_rules() {
            resolve_path(&self.context, &mut intent.subject, &mut sandbox_paths).await?;
        }
        sandbox_paths.mount_rules = self.context.sandbox.mount_rules();

        let mut ruling = policy.judge(tool.name, intent, &sandbox_paths);
        // Whether a command is harmless also depends on the image's variables, which only the daemon knows.
        if matches!(intent.subject, Subject::Script(..))
            && ruling.decision() == Decision::Allow
            && !policy.may_run_code()
        {
            let daemon = self.context.daemon().await?;
            if daemon.facts.has_startup_script || !daemon.facts.has_system_path {
                sandbox_paths.has_startup_script |= daemon.facts.has_startup_script;
                sandbox_paths.has_workspace_on_path = !daemon.facts.has_system_path;
                ruling = policy.judge(tool.name, intent, &sandbox_paths);
            }
        }
        apply_tool_requirements(&mut ruling, tool);
        self.judge_listings(&mut ruling).await;
        // The call was waiting for approval when the last controller stopped. Rules added since then do not approve it.
        if self.entry.approval_digest.is_some() {
            ruling.keep_asking();
        }

        self.note_ruling(&ruling);
        Ok(ruling)
    }

    fn note_ruling(&mut self, ruling: &Ruling) {
        self.entry.decision = Some(ruling.decision().name());
        self.entry.decided_by = match ruling.decision() {
            Decision::Allow | Decision::Deny => Some("policy".into()),
            Decision::Ask => None,
        };
        self.entry.rule = Some(if ruling.rules.is_empty() {
            format!("mode {}", self.context.policy().mode())
        } else {
            ruling.rules.join(", ")
        });
    }

    /// Makes a script ask if its `ls` would follow a link to a path that the rules restrict.
    async fn judge_listings(&self, ruling: &mut Ruling) {
        for path in std::mem::take(&mut ruling.listed_paths) {
            let mut listing = Intent {
                subject: Subject::Path(path, None),
                ..Intent::bare(Effect::Read, "")
            };
            let mut sandbox_paths = SandboxPaths::default();
            let resolved =
                resolve_path(&self.context, &mut listing.subject, &mut sandbox_paths).await;
            let decision = self
                .context
                .policy()
                .judge("ls", &listing, &sandbox_paths)
                .decision();
            if resolved.is_err() || decision != Decision::Allow {
                ruling
                    .require_approval("read rules", "`ls` may list a path that the rules restrict");
            }
        }
    }

    /// Step 6: records the call as running. If the history cannot be written, the tool does not run.
    fn record_start(&mut self, tool: ToolMetadata<'_>, was_approved: bool) -> Result<()> {
        self.entry.status = Status::Running;
        self.require_recorded(self.context.store.save(&self.entry))?;

        let changes_outside = tool.outward
            && matches!(
                tool.safety,
                Safety::Publish | Safety::Change | Safety::Destroy
            );
        // These entries must survive a power cut. A call that was still on record as waiting would ask again, and
        // could run twice.
        if changes_outside || was_approved {
            self.require_recorded(self.context.store.sync())?;
        }
        if changes_outside {
            self.outside_change = Some(tool.safety);
        }
        Ok(())
    }

    /// Passes on the result of a write to the history that the call cannot go on without.
    fn require_recorded(&mut self, written: Result<()>) -> Result<()> {
        self.stopped_by_history = written.is_err();
        written
    }

    /// Step 7: runs the tool.
    async fn run(
        &mut self,
        permitted: Box<dyn PermittedCall>,
        safety: Safety,
        effect: Effect,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let sandbox = &self.context.sandbox;
        if matches!(effect, Effect::Edit | Effect::Execute) {
            // Connect first, so that a sandbox that fails to start is not reported as a call with an unknown outcome.
            with_step_timeout(sandbox, DEFAULT_STEP_TIMEOUT, sandbox.daemon()).await?;
            self.may_have_changed_sandbox = true;
        }
        let _write_guard = match safety {
            Safety::Write if effect != Effect::Read => Some(sandbox.writing().await),
            _ => None,
        };
        let timeout = permitted.run_timeout();
        let run = with_step_timeout(sandbox, timeout, permitted.run(&self.context, output));
        if effect != Effect::Execute || !sandbox.gateway.asks() {
            return run.await;
        }
        tokio::select! {
            biased;
            never = self.report_connections() => match never {},
            outcome = run => outcome,
        }
    }
}

/// If `subject` is a path, asks the sandbox where it leads, so that the call is judged by the file that it would really
/// touch. Also replaces `sandbox_paths` with the daemon's, in which links are resolved too.
async fn resolve_path(
    context: &Context,
    subject: &mut Subject,
    sandbox_paths: &mut SandboxPaths,
) -> Result<()> {
    let Subject::Path(given, resolved) = subject else {
        return Ok(());
    };
    let daemon = context.daemon().await?;
    let request = StatRequest {
        path: given.clone(),
    };
    let path = daemon
        .files()
        .stat(request)
        .await?
        .into_inner()
        .resolved_path;
    // The daemon is not trusted.
    if path.len() >= libc::PATH_MAX as usize || !path.starts_with('/') {
        return Err(
            Reason::InvalidInput.because(format!("{given} leads to no path that a file can have"))
        );
    }
    *resolved = Some(path.into());
    *sandbox_paths = daemon.sandbox_paths();
    Ok(())
}

/// Makes a ruling stricter where the tool itself demands that. It never allows more.
pub(super) fn apply_tool_requirements(ruling: &mut Ruling, tool: ToolMetadata<'_>) {
    if tool.safety == Safety::Destroy {
        ruling.forbid_new_rules(
            "the tool is destructive, so only the profile's own rules can allow it",
        );
    }
    if tool.requires_approval {
        ruling.require_approval(
            "requires_approval",
            "the tool requires approval for every call",
        );
    }
}

/// Fails `step` after `timeout`. Time in which the sandbox is paused does not count.
fn with_step_timeout<T>(
    sandbox: &Sandbox,
    timeout: Duration,
    step: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    with_timeout(Clock::Sandbox(sandbox), timeout, step, move || {
        Reason::TimedOut
            .because(format!("no answer came in {} seconds", timeout.as_secs()))
            .hint("try again with less to do")
    })
}
