//! Who may answer a call that waits, and what an answer adds.

use sandboxctl_config::Approver;
use sandboxctl_host::principal::{Principal, Role};
use sandboxctl_policy::Answer;
use sandboxctl_sandbox::Sandbox;
use sandboxd_proto::{
    Reason, Result,
    controller::{DecideRequest, DecideResponse},
};

use super::Controller;
use crate::approvals;

impl Controller {
    /// With `always`, it adds the narrowest rules that allow the call from now on, or says why there are none.
    pub async fn decide(
        &self,
        principal: &Principal,
        request: DecideRequest,
    ) -> Result<DecideResponse> {
        let DecideRequest {
            call_id,
            approve,
            reason,
            always,
            by_client,
            replies,
        } = request;
        self.calls_are_taken_over().await;
        let found = self.approvals.get(principal, &call_id);
        // An answer gives no right, so whoever stands before the user may pass one on.
        let is_form = found
            .as_ref()
            .is_ok_and(|(approval, _)| !approval.questions.is_empty());
        match (principal.relays_answers && by_client && !always, is_form) {
            (true, _) => {}
            (false, true) => principal.must_be(Role::Orchestrator, "answer for the user")?,
            (false, false) => principal.must_be(Role::Operator, "approve or deny a call")?,
        }
        let (approval, rules) = found?;
        if approve {
            approvals::check_replies(&approval.call_id, &approval.questions, &replies)?;
        }
        let (sandbox, mut response) = (
            self.sandboxes.find(principal, &approval.sandbox)?,
            DecideResponse::default(),
        );
        if by_client && !is_form && !client_may_decide(principal, &sandbox) {
            return Err(Reason::PermissionDenied
                .because("the profile's approver is not `client`")
                .hint("an operator must answer"));
        }
        match rules {
            _ if !(approve && always) => {}
            Err(why) => response.no_rule = Some(why),
            Ok(rules) => {
                let summary = format!("always allow {}", rules.join(", "));
                self.sandboxes
                    .update(principal, &sandbox, &summary, |spec| {
                        spec.add_allow_rules(&rules)
                    })?;
                response.rules = rules;
            }
        }
        let principal = Principal {
            title: by_client.then_some("client"),
            ..principal.clone()
        };
        self.approvals
            .answer(
                &principal,
                &approval.call_id,
                if approve {
                    Answer::Approved(replies)
                } else {
                    Answer::Denied(reason)
                },
            )
            .map(|()| response)
    }
}

/// Whether the user of the MCP client that `principal` serves may answer. On stdio an operator has started that server.
pub fn client_may_decide(principal: &Principal, sandbox: &Sandbox) -> bool {
    match sandbox.policy().permissions.approver {
        None => principal.role == Role::Operator,
        Some(Approver::Client) => principal.role == Role::Operator || principal.relays_answers,
        Some(Approver::Operator) => false,
    }
}
