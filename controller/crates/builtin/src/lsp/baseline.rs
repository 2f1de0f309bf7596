//! Reports the errors that a change introduced, by comparing diagnostics before and after it.
//!
//! This never starts a language server, and never fails the change.

use std::time::Duration;

use sandboxctl_policy::SandboxPaths;
use sandboxctl_tools::tool::{Context, Output, ToolOutcome, count};
use sandboxd_proto::{
    Reason,
    daemon::{self, Finding, QueryRequest, Readiness},
};

use super::{
    Operation,
    report::{self, Reporter},
    server_for,
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long the server has for the files that may depend on the changed one.
const OTHER_FILES_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_SHOWN: usize = 10;
const OTHER_FILES_LATE: &str = "[The language server did not check other files in time. Use lsp]";

/// The errors that a file had before a change.
pub(crate) struct Baseline {
    request: QueryRequest,
    errors: Vec<Finding>,
    sandbox_paths: SandboxPaths,
}

enum CheckResult {
    Errors {
        errors: Vec<Finding>,
        /// Whether the compiler ran. Without it, the server cannot find every error.
        is_complete: bool,
    },
    NoFile,
    ServerNotRunning,
    Failed,
}

impl Baseline {
    /// Records the file's current errors. Returns `None` if no running server can check the file, or the policy forbids
    /// reading it.
    pub(crate) async fn take(path: &str, context: &Context) -> Option<Self> {
        let servers = context
            .spec
            .language_servers(context.policy().may_run_code());
        let request = QueryRequest {
            server: Some(server_for(path, &servers)?),
            operation: daemon::Operation::Diagnostics.into(),
            path: path.into(),
            timeout_ms: TIMEOUT.as_millis() as u64,
            only_if_warm: true,
            keep_text: true,
            ..Default::default()
        };
        let policy = context.policy();
        let sandbox_paths = context.daemon().await.ok()?.sandbox_paths();
        let reporter = Reporter {
            policy: &policy,
            sandbox_paths: &sandbox_paths,
        };
        if !reporter.may_read(path) {
            return None;
        }
        let errors = match check(&request, context).await {
            CheckResult::Errors { errors, .. } => errors,
            CheckResult::NoFile => Vec::new(),
            CheckResult::ServerNotRunning | CheckResult::Failed => return None,
        };
        Some(Self {
            request,
            errors,
            sandbox_paths,
        })
    }

    /// Checks the file again, and adds its new errors to the result, and then those of other files. An error that only
    /// moved to another line is not new.
    pub(crate) async fn report(
        self,
        context: &Context,
        output: &mut Output,
        outcome: &mut ToolOutcome,
    ) {
        self.compare(true, context, output, outcome).await;
    }

    /// Like [`Self::report`], without other files. For a change that touched those too.
    pub(super) async fn report_file(
        self,
        context: &Context,
        output: &mut Output,
        outcome: &mut ToolOutcome,
    ) {
        self.compare(false, context, output, outcome).await;
    }

    async fn compare(
        mut self,
        with_other_files: bool,
        context: &Context,
        output: &mut Output,
        outcome: &mut ToolOutcome,
    ) {
        self.request.keep_text = false;
        let (mut errors, is_complete) = match check(&self.request, context).await {
            CheckResult::Errors {
                errors,
                is_complete,
            } => (errors, is_complete),
            CheckResult::Failed => {
                output.note("[The language server did not check this change in time. Use lsp]");
                return;
            }
            CheckResult::ServerNotRunning | CheckResult::NoFile => return,
        };
        // Match by source line first. Of two errors with the same message, the old one is that whose line is unchanged.
        errors.retain(|error| {
            !self.remove_first(|old| same_message(old, error) && old.source == error.source)
        });
        errors.retain(|error| !self.remove_first(|old| same_message(old, error)));

        outcome.data["new_errors"] = errors.iter().map(report::to_json).collect();
        if !errors.is_empty() {
            output.note(format!(
                "[This change brought {} to the file:]",
                count(errors.len() as u64, "error", "errors")
            ));
        }
        let policy = context.policy();
        let reporter = Reporter {
            policy: &policy,
            sandbox_paths: &self.sandbox_paths,
        };
        show(&errors, &reporter, output);
        if with_other_files {
            self.report_other_files(context, &reporter, output, outcome)
                .await;
        }
        if errors.is_empty() && !is_complete {
            output.note("[The compiler has not checked this change]");
        }
    }

    async fn report_other_files(
        &self,
        context: &Context,
        reporter: &Reporter<'_>,
        output: &mut Output,
        outcome: &mut ToolOutcome,
    ) {
        let request = QueryRequest {
            operation: daemon::Operation::CausedErrors.into(),
            timeout_ms: OTHER_FILES_TIMEOUT.as_millis() as u64,
            ..self.request.clone()
        };
        let query = async { super::query_server(&context.daemon().await?, request).await };
        let Ok(Ok(mut answer)) = tokio::time::timeout(2 * OTHER_FILES_TIMEOUT, query).await else {
            output.note(OTHER_FILES_LATE);
            return;
        };
        if answer.readiness() == Readiness::Unspecified {
            return;
        }
        answer
            .findings
            .retain(|error| reporter.may_read(&error.path));
        let errors = &answer.findings;
        outcome.data["new_errors_elsewhere"] = errors.iter().map(report::to_json).collect();
        if errors.is_empty() {
            if answer.readiness() == Readiness::Indexing {
                output.note(OTHER_FILES_LATE);
            }
            return;
        }
        output.note(format!(
            "[This change brought {} to other files:]",
            count(errors.len() as u64, "error", "errors")
        ));
        show(errors, reporter, output);
        if errors.len() > MAX_SHOWN || report::unchecked_files(&answer) > 0 {
            output.note("[There may be more. Use lsp diagnostics without a path]");
        }
    }

    /// Removes the first old error that `matches`, so that it accounts for only one current error. Returns whether
    /// there was one.
    fn remove_first(&mut self, matches: impl Fn(&Finding) -> bool) -> bool {
        let Some(index) = self.errors.iter().position(matches) else {
            return false;
        };
        self.errors.swap_remove(index);
        true
    }
}

fn show(errors: &[Finding], reporter: &Reporter<'_>, output: &mut Output) {
    for error in errors.iter().take(MAX_SHOWN) {
        let text = reporter.format_finding(Operation::Diagnostics, error);
        output.note(format!("{:.500}", text.trim_end()));
    }
}

fn same_message(a: &Finding, b: &Finding) -> bool {
    a.code == b.code && a.text == b.text
}

async fn check(request: &QueryRequest, context: &Context) -> CheckResult {
    let query = async { super::query_server(&context.daemon().await?, request.clone()).await };
    let mut answer = match tokio::time::timeout(2 * TIMEOUT, query).await {
        Ok(Ok(answer)) => answer,
        Ok(Err(failure)) if failure.reason == Reason::NotFound => return CheckResult::NoFile,
        Ok(Err(_)) | Err(_) => return CheckResult::Failed,
    };
    match answer.readiness() {
        Readiness::Unspecified => CheckResult::ServerNotRunning,
        Readiness::Indexing => CheckResult::Failed,
        _ => {
            answer.findings.retain(|finding| finding.kind == "error");
            CheckResult::Errors {
                errors: answer.findings,
                is_complete: !answer.uncompiled,
            }
        }
    }
}
