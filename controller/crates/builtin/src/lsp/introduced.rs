//! The errors that a change to a file brought with it. No server is started for this, and it never fails the change.

use std::time::Duration;

use sandboxctl_tools::tool::{Context, Output, ToolOutcome, count};
use sandboxd_proto::{
    Reason,
    daemon::{self, Finding, QueryRequest, Readiness},
};
use serde_json::Value;

use super::{
    Operation,
    report::{self, Reader},
    server_of,
};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SHOWN: usize = 10;

/// The errors that a file had before.
pub(crate) struct Baseline {
    request: QueryRequest,
    errors: Vec<Finding>,
}

enum Checked {
    /// With whether the server can find them all.
    Errors(Vec<Finding>, bool),
    NoFile,
    Cold,
    Failed,
}

impl Baseline {
    pub(crate) async fn take(path: &str, context: &Context) -> Option<Self> {
        let request = QueryRequest {
            server: Some(server_of(
                path,
                &context
                    .spec
                    .language_servers(context.policy().may_run_code()),
            )?),
            operation: daemon::Operation::Diagnostics.into(),
            path: path.into(),
            timeout_ms: TIMEOUT.as_millis() as u64,
            only_if_warm: true,
            ..Default::default()
        };
        let (policy, places) = (context.policy(), context.daemon().await.ok()?.places());
        Reader {
            policy: &policy,
            places: &places,
        }
        .may_read(path)
        .then_some(())?;
        match check(&request, context).await {
            Checked::Errors(errors, _) => Some(Self { request, errors }),
            Checked::NoFile => Some(Self {
                request,
                errors: Vec::new(),
            }),
            Checked::Cold | Checked::Failed => None,
        }
    }

    /// An error that only moved to another line is not new.
    pub(crate) async fn report(
        mut self,
        context: &Context,
        output: &mut Output,
        done: &mut ToolOutcome,
    ) {
        let (mut new, are_all) = match check(&self.request, context).await {
            Checked::Errors(errors, are_all) => (errors, are_all),
            Checked::Failed => {
                return output
                    .note("[The language server did not check this change in time. Use lsp]");
            }
            Checked::Cold | Checked::NoFile => return,
        };
        // Of two with the same words, the old one is that on a line that still reads the same.
        for by_source in [true, false] {
            new.retain(|error| {
                let is_same = |old: &Finding| {
                    (&old.code, &old.text) == (&error.code, &error.text)
                        && (!by_source || old.source == error.source)
                };
                self.errors
                    .iter()
                    .position(is_same)
                    .map(|index| self.errors.swap_remove(index))
                    .is_none()
            });
        }
        done.data["new_errors"] = Value::from_iter(new.iter().map(report::facts));
        let (policy, places) = (context.policy(), context.sandbox.spec.places());
        if !new.is_empty() {
            output.note(format!(
                "[This change brought {} to the file:]",
                count(new.len() as u64, "error", "errors")
            ));
        } else if !are_all {
            output.note("[The compiler has not checked this change]");
        }
        let reader = Reader {
            policy: &policy,
            places: &places,
        };
        new.iter().take(MAX_SHOWN).for_each(|error| {
            output.note(format!(
                "{:.700}",
                reader.line(Operation::Diagnostics, error).trim_end()
            ))
        });
    }
}

async fn check(request: &QueryRequest, context: &Context) -> Checked {
    let ask = async { super::ask(&context.daemon().await?, request.clone()).await };
    match tokio::time::timeout(2 * TIMEOUT, ask).await {
        Ok(Ok(answer)) if answer.readiness() == Readiness::Unspecified => Checked::Cold,
        Ok(Ok(answer)) if answer.readiness() != Readiness::Indexing => Checked::Errors(
            answer
                .findings
                .into_iter()
                .filter(|finding| finding.kind == "error")
                .collect(),
            !answer.uncompiled,
        ),
        Ok(Err(failure)) if failure.reason == Reason::NotFound => Checked::NoFile,
        _ => Checked::Failed,
    }
}
