//! The calls that wait for an operator.

use std::collections::HashSet;

use sandboxd_proto::controller::{approval_service_server::ApprovalService, *};
use tonic::{Request, Response, Status};

use super::{Api, Stream, open, respond};

#[tonic::async_trait]
impl ApprovalService for Api {
    type ListApprovalsStream = Stream<ListApprovalsResponse>;

    async fn list_approvals(
        &self,
        request: Request<ListApprovalsRequest>,
    ) -> Result<Response<Self::ListApprovalsStream>, Status> {
        let (controller, (principal, request)) = (self.controller.clone(), open(request));
        respond(|replies| async move {
            controller.calls_are_taken_over().await;
            let (mut added, mut sent) = (controller.approvals.watch(), HashSet::new());
            loop {
                let waiting = controller.approvals.list(&principal);
                for approval in waiting
                    .iter()
                    .filter(|approval| !sent.contains(&approval.call_id))
                {
                    replies
                        .send(ListApprovalsResponse {
                            approval: Some(approval.clone()),
                        })
                        .await?;
                }
                if !request.watch {
                    return Ok(());
                }
                sent = waiting
                    .into_iter()
                    .map(|approval| approval.call_id)
                    .collect();
                replies
                    .while_wanted(async { Ok(added.changed().await.ok()) })
                    .await?;
            }
        })
    }

    async fn get_approval(
        &self,
        request: Request<GetApprovalRequest>,
    ) -> Result<Response<GetApprovalResponse>, Status> {
        let (principal, GetApprovalRequest { call_id }) = open(request);
        self.controller.calls_are_taken_over().await;
        Ok(Response::new(GetApprovalResponse {
            approval: Some(self.controller.approvals.get(&principal, &call_id)?.0),
        }))
    }

    async fn decide(
        &self,
        request: Request<DecideRequest>,
    ) -> Result<Response<DecideResponse>, Status> {
        let (principal, request) = open(request);
        Ok(Response::new(
            self.controller.decide(&principal, request).await?,
        ))
    }
}
