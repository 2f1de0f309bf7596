//! Reloading a sandbox's profile, and what that means for its calls.

use std::sync::Arc;

use sandboxctl_config::Origins;
use sandboxctl_host::{lock, principal::Principal};
use sandboxctl_policy::{Answer, Denial};
use sandboxctl_sandbox::{Sandbox, Spec};
use sandboxd_proto::{
    Reason, Result,
    controller::{CreateRequest, Reloaded},
};

use super::{CallOrigin, Controller};

impl Controller {
    /// `reused_by` is the request that has found the sandbox by its name, if the reload is part of one.
    pub(crate) async fn reload(
        &self,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
        reused_by: Option<&CreateRequest>,
    ) -> Result<Reloaded> {
        let validate_tools = |spec: Spec, origins: &Origins| {
            let in_sandbox_team = Principal {
                team: Some(sandbox.team().into()),
                ..principal.clone()
            };
            self.validate_tools(&spec, &in_sandbox_team, origins)
        };
        // A call that an earlier controller left waiting must be listed by the time that waiting calls are denied.
        self.wait_for_recovery().await;
        let mut reloaded = self
            .sandboxes
            .reload(principal, sandbox, reused_by, &validate_tools)?;
        if !reloaded.changed.is_empty() {
            self.deny_waiting_calls(principal, sandbox);
        }
        sandbox.finish_reload(&mut reloaded).await;
        // An MCP client's user seldom reads the server's log, so the next result says it too.
        if reused_by.is_some() && !reloaded.needs_new_sandbox.is_empty() {
            *lock(&sandbox.pending_notice) = Some(format!(
                "the profile was reloaded, except for settings that need a new sandbox: {}. Tell the user, who gets one \
                 after `sandboxctl rm {}`",
                reloaded.needs_new_sandbox.join(", "),
                sandbox.name
            ));
        }
        Ok(reloaded)
    }

    /// A call that waits for approval was judged and prepared under the old settings.
    fn deny_waiting_calls(&self, principal: &Principal, sandbox: &Sandbox) {
        for approval in self.approvals.list(principal) {
            if approval.sandbox == sandbox.id && approval.questions.is_empty() {
                let reason = "the profile was reloaded while it waited, so make the call again";
                // Someone may have answered it meanwhile.
                let _ = self.approvals.answer(
                    principal,
                    &approval.call_id,
                    Answer::Denied(Denial {
                        by_client: false,
                        reason: Some(reason.into()),
                    }),
                );
            }
        }
    }
}

impl CallOrigin {
    /// Refuses to go on after the lease has ended, or with tools that a reload has replaced.
    pub(super) fn check_still_valid(&self) -> Result<()> {
        self.sandbox.refuse_if_lease_ended()?;
        if self.tool_session.catalog.spec.provenance.tools_revision == self.sandbox.tools_revision()
        {
            return Ok(());
        }
        Err(Reason::Cancelled
            .because("the profile was reloaded with other tools after this work began")
            .hint("give the task, or make the call, again"))
    }
}
