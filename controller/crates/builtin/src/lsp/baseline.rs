//! Reports the errors that a change introduced, by comparing a file's diagnostics before and after it.
//!
//! This never starts a language server, and never fails the change.

use std::time::Duration;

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
const MAX_SHOWN: usize = 10;

/// The errors that a file had before a change.
pub(crate) struct Baseline {
    request: QueryRequest,
    errors: Vec<Finding>,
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
        Some(Self { request, errors })
    }

    /// Checks the file again, and adds its new errors to the result. An error that only moved to another line is not
    /// new.
    pub(crate) async fn report(
        mut self,
        context: &Context,
        output: &mut Output,
        outcome: &mut ToolOutcome,
    ) {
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
        } else if !is_complete {
            output.note("[The compiler has not checked this change]");
        }
        let reporter = Reporter {
            policy: &context.policy(),
            sandbox_paths: &context.sandbox.spec.sandbox_paths(),
        };
        for error in errors.iter().take(MAX_SHOWN) {
            let text = reporter.format_finding(Operation::Diagnostics, error);
            output.note(format!("{:.700}", text.trim_end()));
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
