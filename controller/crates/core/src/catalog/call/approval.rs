//! Step 5 of a call: asking an operator.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use sandboxctl_host::{secrets::Redactor, store::Status, time::now_ms};
use sandboxctl_policy::Ruling;
use sandboxctl_tools::tool::{HeldCall, PermittedCall, Safety, ToolMetadata, Via};
use sandboxd_proto::{Reason, Result, controller::Approval};
use sha2::{Digest, Sha256};

use super::{Call, with_step_timeout};
use crate::approvals::{self, Always, PendingApproval};

impl Call<'_> {
    /// Shows the call to an operator, and waits for the answer. All that the operator sees is redacted.
    pub(super) async fn wait_for_approval(
        &mut self,
        mut held: Box<dyn HeldCall>,
        ruling: Ruling,
        tool: ToolMetadata<'_>,
    ) -> Result<Box<dyn PermittedCall>> {
        let arguments = self.request.arguments;
        let sandbox = &self.context.sandbox;
        let preview =
            with_step_timeout(sandbox, tool.step_timeout, held.preview(&self.context)).await?;
        let patch = with_step_timeout(sandbox, tool.step_timeout, held.patch()).await?;
        let detail = if preview.is_empty() {
            arguments
        } else {
            &preview
        };
        let redactor = self.context.secrets.redactor();
        let rules = redact_rules(ruling.narrowest, &redactor);
        let prefix_rules = redact_rules(Ok(ruling.prefix_rules), &redactor).unwrap_or_default();
        // A call that an earlier controller left waiting keeps its original expiry.
        let asked_ms = match self.entry.approval_digest {
            Some(_) => self.entry.started_ms,
            None => now_ms(),
        };
        let approval = Approval {
            call_id: self.entry.id.clone(),
            parent_call_id: self.request.root_call_id.clone(),
            sandbox: self.entry.sandbox.clone(),
            sandbox_name: self.context.sandbox.name.clone(),
            tool: self.entry.tool.clone(),
            summary: self.entry.summary().to_owned(),
            detail: redactor.text(detail).into_owned(),
            reason: redactor.text(&ruling.why).into_owned(),
            narrowest_rules: rules.clone().unwrap_or_default(),
            prefix_rules,
            detail_is_diff: tool.safety == Safety::Write && detail.contains("\n@@ "),
            has_patch: !patch.is_empty(),
            questions: held.questions(),
            asked_ms,
            client_may_decide: false,
        };
        self.record_pending(&approval)?;

        let already_waited = Duration::from_millis((now_ms() - asked_ms).max(0) as u64);
        let queue = self.request.approvals;
        let pending = PendingApproval {
            approval: approval.clone(),
            always: Always::Rules(rules),
            patch: redactor.text(&patch).into(),
        };
        drop(patch);
        let question = queue.ask(&self.entry.team, pending, arguments.len());
        let waiting_since = Instant::now();
        self.request.caller.asking(approval);
        let (answer, decided_by) = question
            .answer(approvals::TIMEOUT.saturating_sub(already_waited))
            .await;
        self.entry.decided_by = Some(decided_by);
        self.entry.waited = waiting_since.elapsed();

        let permitted = held.resolve(answer);
        if permitted.is_err() {
            self.entry.status = Status::Denied;
        }
        permitted
    }

    /// Tells the caller of each connection that starts to wait for approval in the sandbox, as if this call had asked.
    ///
    /// The gateway does not know which process connects, so the first running command to see a request takes it.
    pub(super) fn report_connections(&self) -> impl Future<Output = Infallible> {
        let approvals = self.request.approvals;
        let caller = self.request.caller;
        let sandbox = &self.entry.sandbox;
        let call_id = self.request.root_call_id.as_ref().unwrap_or(&self.entry.id);
        let started_ms = now_ms();
        let mut added = approvals.watch();
        async move {
            loop {
                let _ = added.changed().await;
                for approval in approvals.claim_connections(sandbox, call_id, started_ms) {
                    caller.asking(approval);
                }
            }
        }
    }

    /// Stores the call as waiting, with a digest of what the operator is shown. After a restart the call asks again
    /// only if it still has that digest.
    fn record_pending(&mut self, approval: &Approval) -> Result<()> {
        let mut hasher = Sha256::new();
        hasher.update(&approval.summary);
        hasher.update(&approval.detail);
        let digest = hex::encode(hasher.finalize());
        if let Some(earlier) = &self.entry.approval_digest
            && *earlier != digest
        {
            return Err(Reason::StaleFile
                .because("what this call would do has changed since it asked for approval, so it did not run")
                .hint("make the call again"));
        }

        self.entry.status = Status::Pending;
        self.entry.approval_digest = self.can_resume_after_restart().then_some(digest);
        self.request
            .approvals
            .check_capacity(approval, self.request.arguments.len())?;
        self.require_recorded(self.context.store.save(&self.entry))
    }

    /// Whether a later controller could make the same call from the history entry alone. Arguments that were changed by
    /// redaction must never be run.
    fn can_resume_after_restart(&self) -> bool {
        self.context.via == Via::Model
            && self.request.tool_session.is_stored()
            && self.context.services.user_token.is_none()
            && self.entry.arguments() == self.request.arguments
    }
}

/// The rules that `approve --always` would add, or why there are none. A rule is stored as it is, so it must hold no secret.
fn redact_rules(
    rules: Result<Vec<String>, String>,
    redactor: &Redactor,
) -> Result<Vec<String>, String> {
    match rules {
        Ok(rules) if rules.iter().any(|rule| redactor.finds(rule.as_bytes())) => {
            Err("the rule would hold a secret".into())
        }
        Ok(rules) => Ok(rules),
        Err(why) => Err(redactor.text(&why).into_owned()),
    }
}
