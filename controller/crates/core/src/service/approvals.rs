//! Listing and answering the calls that wait for approval.

use std::collections::HashSet;

use sandboxctl_config::Approver;
use sandboxctl_host::principal::{Principal, Role};
use sandboxctl_policy::{Answer, Decision, Denial};
use sandboxctl_sandbox::Sandbox;
use sandboxd_proto::{
    Reason, Result,
    controller::{
        DecideRequest, DecideResponse, GetApprovalRequest, GetApprovalResponse,
        ListApprovalsRequest, ListApprovalsResponse,
    },
};

use super::{Operation, ResponseStream, Service, stream::spawn_stream};
use crate::approvals::{Always, PendingApproval, validate_replies};

impl Service {
    /// Streams the pending approvals, and with `watch` each new one.
    pub fn list_approvals(
        &self,
        principal: &Principal,
        request: ListApprovalsRequest,
    ) -> Result<ResponseStream<ListApprovalsResponse>> {
        let controller = self.authorize(principal, Operation::ListApprovals)?.clone();
        let principal = principal.clone();
        Ok(spawn_stream(|responder| async move {
            controller.wait_for_recovery().await;
            let mut added = controller.approvals.watch();
            let mut sent = HashSet::new();
            loop {
                let pending = controller.approvals.list(&principal);
                for approval in &pending {
                    if !sent.contains(&approval.call_id) {
                        let approval = Some(approval.clone());
                        responder.send(ListApprovalsResponse { approval }).await?;
                    }
                }
                if !request.watch {
                    return Ok(());
                }
                sent = pending
                    .into_iter()
                    .map(|approval| approval.call_id)
                    .collect();
                let changed = async { Ok(added.changed().await.ok()) };
                responder.until_closed(changed).await?;
            }
        }))
    }

    pub async fn get_approval(
        &self,
        principal: &Principal,
        request: GetApprovalRequest,
    ) -> Result<GetApprovalResponse> {
        let controller = self.authorize(principal, Operation::GetApproval)?;
        controller.wait_for_recovery().await;
        let pending = controller.approvals.get(principal, &request.call_id)?;
        Ok(GetApprovalResponse {
            approval: Some(pending.approval),
            patch: if request.patch {
                pending.patch.to_string()
            } else {
                String::new()
            },
        })
    }

    /// Approves or denies a call, or answers its questions.
    ///
    /// With `always`, an approval adds the narrowest rules that allow the call from now on, or says why there are none.
    pub async fn decide(
        &self,
        principal: &Principal,
        request: DecideRequest,
    ) -> Result<DecideResponse> {
        let controller = self.authorize(principal, Operation::Decide)?;
        let DecideRequest {
            call_id,
            approve,
            reason,
            always,
            prefix,
            by_client,
            replies,
        } = request;
        controller.wait_for_recovery().await;

        // The role is checked before a failed lookup is reported.
        let found = controller.approvals.get(principal, &call_id);
        let has_questions = found
            .as_ref()
            .is_ok_and(|pending| !pending.approval.questions.is_empty());
        let is_relayed = principal.relays_answers && by_client && !always;
        if !is_relayed {
            if has_questions {
                // An answer grants nothing, so whoever faces the user may pass one on.
                principal.require_role(Role::Orchestrator, "answer for the user")?;
            } else {
                principal.require_role(Role::Operator, "approve or deny a call")?;
            }
        }
        let PendingApproval {
            approval,
            always: mut addition,
            patch: _,
        } = found?;
        if approve && always && prefix {
            if approval.prefix_rules.is_empty() {
                return Err(Reason::InvalidInput
                    .because("this call has no command prefix that could be allowed")
                    .hint("it still waits: approve it without --prefix"));
            }
            addition = Always::Rules(Ok(approval.prefix_rules.clone()));
        }
        if approve {
            validate_replies(&approval.call_id, &approval.questions, &replies)?;
        }
        let sandbox = controller.sandboxes.find(principal, &approval.sandbox)?;
        if by_client && !has_questions && !client_may_decide(principal, &sandbox) {
            return Err(Reason::PermissionDenied
                .because("the profile's approver is not `client`")
                .hint("an operator must answer"));
        }

        let mut response = DecideResponse::default();
        let mut host_to_allow = None;
        if approve && always {
            match addition {
                Always::Rules(Ok(rules)) => {
                    let summary = format!("always allow {}", rules.join(", "));
                    controller
                        .sandboxes
                        .update(principal, &sandbox, &summary, |spec| {
                            spec.add_rules(Decision::Allow, &rules)
                        })?;
                    response.rules = rules;
                }
                Always::Rules(Err(why)) => response.no_rule = Some(why),
                Always::Host(host) => host_to_allow = Some(host),
            }
        }
        let decider = Principal {
            title: by_client.then_some("client"),
            ..principal.clone()
        };
        let answer = if approve {
            Answer::Approved(replies)
        } else {
            Answer::Denied(Denial { by_client, reason })
        };
        controller
            .approvals
            .answer(&decider, &approval.call_id, answer)?;
        // This follows the answer, since allowing the host would withdraw the request.
        if let Some(host) = host_to_allow {
            controller
                .sandboxes
                .allow_approved_host(principal, &sandbox, host)?;
            response.rules = approval.narrowest_rules;
        }
        Ok(response)
    }
}

/// Whether the user of the MCP client that `principal` serves may decide. On stdio an operator has started that server.
pub(super) fn client_may_decide(principal: &Principal, sandbox: &Sandbox) -> bool {
    match sandbox.policy().permissions.approver {
        None => principal.role == Role::Operator,
        Some(Approver::Client) => principal.role == Role::Operator || principal.relays_answers,
        Some(Approver::Operator) => false,
    }
}
