//! The last step of a call: redacting, trimming and storing its result.

use sandboxctl_host::store::Status;
use sandboxctl_tools::tool::{Output, Safety, ToolOutcome};
use sandboxd_proto::{Failure, Reason, Result, controller::ToolResult};

use super::Call;
use crate::catalog::result;

impl Call<'_> {
    pub(super) fn finish(mut self, outcome: Result<ToolOutcome>, mut output: Output) -> ToolResult {
        let redactor = self.context.secrets.redactor();
        let outcome = match outcome {
            Ok(mut outcome) => {
                redactor.json(&mut outcome.data);
                self.entry.usage = outcome.usage;
                self.entry.end(Status::Ok, &outcome.outcome);
                Ok(outcome)
            }
            Err(failure) => {
                let failure = redactor.failure(self.classify_failure(failure));
                let status = match self.entry.status {
                    Status::Denied => Status::Denied,
                    _ => Status::Error,
                };
                self.entry.end(status, &failure.message);
                output.note(failure.to_string());
                Err(failure)
            }
        };

        let rendered = output.finish(self.max_shown);
        let body_bytes = rendered.body_bytes;
        let mut result = result::ended(&self.entry, outcome, rendered);
        if self.unknown_tool {
            result.data_json = result::UNKNOWN_TOOL_DATA.into();
        }
        self.entry.result = Some((result.clone(), body_bytes));
        if let Err(failure) = self.record_end() {
            tracing::error!(
                "the result of call {} was not recorded: {}",
                self.entry.id,
                failure.message
            );
            if !self.stopped_by_history {
                result.text += &format!("\n[The history lacks this result: {}]", failure.message);
            }
        }
        result
    }

    fn record_end(&self) -> Result<()> {
        self.context.store.save(&self.entry)?;
        if self.outside_change.is_some() {
            self.context.store.sync()?;
        }
        Ok(())
    }

    /// Corrects the reason of a failure, by how far the call got.
    fn classify_failure(&self, failure: Failure) -> Failure {
        match failure.reason {
            // An interrupted change or command must not be reported as safe to retry.
            Reason::Cancelled | Reason::TimedOut if let Some(safety) = self.outside_change => {
                interrupted_outside(&failure, safety)
            }
            Reason::Unavailable | Reason::TimedOut if self.may_have_changed_sandbox => {
                self.interrupted_in_sandbox(failure)
            }
            // Only the policy or an operator denies a call. A sandbox must not pass its own failure off as their decision.
            Reason::Denied if self.entry.status != Status::Denied => Failure {
                reason: Reason::PermissionDenied,
                ..failure
            },
            _ => failure,
        }
    }

    fn interrupted_in_sandbox(&self, failure: Failure) -> Failure {
        // The machine may have lost its files, and then the backend's own hint says so.
        let explains_disconnects = self.context.sandbox.capabilities().explains_disconnects;
        let recovery = match &failure.hint {
            Some(hint) if explains_disconnects => hint,
            _ => "it starts again with its files on the next call",
        };
        Reason::OutcomeUnknown
            .because(format!(
                "the sandbox stopped answering during the call: {}",
                failure.message
            ))
            .hint(format!(
                "{recovery}; check what was done before you repeat this one"
            ))
    }
}

fn interrupted_outside(failure: &Failure, safety: Safety) -> Failure {
    let hint = match safety {
        Safety::Publish => "make the call again: it asks the forge first, and does nothing twice",
        _ => "check what was done before you repeat it",
    };
    Reason::OutcomeUnknown
        .because(format!(
            "{}, and what it sent may have arrived",
            failure.message
        ))
        .hint(hint)
}
