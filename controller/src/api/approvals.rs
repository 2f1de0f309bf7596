//! The calls that wait for an operator.

use std::collections::HashSet;

use sandboxd_proto::controller::{approval_service_server::ApprovalService, *};
use tonic::{Request, Response, Status};

use super::{Api, Stream, respond};
use crate::policy::Answer;

#[tonic::async_trait]
impl ApprovalService for Api {
    type ListApprovalsStream = Stream<ListApprovalsResponse>;

    async fn list_approvals(
        &self,
        request: Request<ListApprovalsRequest>,
    ) -> Result<Response<Self::ListApprovalsStream>, Status> {
        let controller = self.0.clone();
        respond(|replies| async move {
            let (mut added, mut sent) = (controller.approvals.watch(), HashSet::new());
            loop {
                let waiting = controller.approvals.list();
                for approval in waiting.iter().filter(|approval| !sent.contains(&approval.call_id)) {
                    replies.send(ListApprovalsResponse { approval: Some(approval.clone()) }).await?;
                }
                if !request.get_ref().watch {
                    return Ok(());
                }
                sent = waiting.into_iter().map(|approval| approval.call_id).collect();
                replies.while_wanted(async { Ok(added.changed().await.ok()) }).await?;
            }
        })
    }

    async fn get_approval(
        &self,
        request: Request<GetApprovalRequest>,
    ) -> Result<Response<GetApprovalResponse>, Status> {
        Ok(Response::new(GetApprovalResponse { approval: Some(self.0.approvals.get(&request.get_ref().call_id)?.0) }))
    }

    async fn decide(&self, request: Request<DecideRequest>) -> Result<Response<DecideResponse>, Status> {
        let DecideRequest { call_id, approve, reason, always } = request.into_inner();
        if approve && always {
            let added = self.0.approve_always(&call_id)?;
            return Ok(Response::new(DecideResponse {
                no_rule: added.clone().err(),
                rules: added.unwrap_or_default(),
            }));
        }
        self.0.approvals.answer(&call_id, if approve { Answer::Approved } else { Answer::Denied(reason) })?;
        Ok(Response::new(DecideResponse::default()))
    }
}
