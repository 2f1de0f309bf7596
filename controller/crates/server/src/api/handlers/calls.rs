//! Tool calls, agents and approvals, and the history and artifacts that they leave.

use futures_util::{StreamExt, TryStreamExt};
use sandboxd_proto::{
    Failure, Reason,
    controller::{
        agent_service_server::AgentService, approval_service_server::ApprovalService,
        artifact_service_server::ArtifactService, history_service_server::HistoryService,
        tool_service_server::ToolService, *,
    },
};
use tonic::{Request, Response};

use super::{Api, GrpcResult, GrpcStream, split, streaming, unary};

#[tonic::async_trait]
impl ToolService for Api {
    type CallStream = GrpcStream<CallResponse>;

    async fn list_tools(
        &self,
        request: Request<ListToolsRequest>,
    ) -> GrpcResult<ListToolsResponse> {
        let (principal, request) = split(request);
        unary(self.service.list_tools(&principal, request).await)
    }

    async fn get_instructions(
        &self,
        request: Request<GetInstructionsRequest>,
    ) -> GrpcResult<GetInstructionsResponse> {
        let (principal, request) = split(request);
        unary(self.service.get_instructions(&principal, request))
    }

    async fn check_policy(
        &self,
        request: Request<CheckPolicyRequest>,
    ) -> GrpcResult<CheckPolicyResponse> {
        let (principal, request) = split(request);
        unary(self.service.check_policy(&principal, request).await)
    }

    async fn call(&self, request: Request<CallRequest>) -> GrpcResult<Self::CallStream> {
        let (principal, request) = split(request);
        streaming(self.service.call(&principal, request))
    }

    async fn await_result(
        &self,
        request: Request<AwaitResultRequest>,
    ) -> GrpcResult<AwaitResultResponse> {
        let (principal, request) = split(request);
        unary(self.service.await_result(&principal, request).await)
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> GrpcResult<CancelResponse> {
        let (principal, request) = split(request);
        unary(self.service.cancel(&principal, request))
    }
}

#[tonic::async_trait]
impl AgentService for Api {
    type RunAgentStream = GrpcStream<RunAgentResponse>;

    async fn run_agent(
        &self,
        request: Request<RunAgentRequest>,
    ) -> GrpcResult<Self::RunAgentStream> {
        let (principal, request) = split(request);
        let events = self.service.run_agent(&principal, request)?;
        // A shutdown interrupts a running task. Clients treat that like a request that is rejected during shutdown.
        let service = self.service.clone();
        let to_status = move |failure: Failure| {
            if failure.reason == Reason::Unavailable && service.is_stopping() {
                failure.into_stopping_status()
            } else {
                failure.into()
            }
        };
        Ok(Response::new(events.map_err(to_status).boxed()))
    }
}

#[tonic::async_trait]
impl ApprovalService for Api {
    type ListApprovalsStream = GrpcStream<ListApprovalsResponse>;

    async fn list_approvals(
        &self,
        request: Request<ListApprovalsRequest>,
    ) -> GrpcResult<Self::ListApprovalsStream> {
        let (principal, request) = split(request);
        streaming(self.service.list_approvals(&principal, request))
    }

    async fn get_approval(
        &self,
        request: Request<GetApprovalRequest>,
    ) -> GrpcResult<GetApprovalResponse> {
        let (principal, request) = split(request);
        unary(self.service.get_approval(&principal, request).await)
    }

    async fn decide(&self, request: Request<DecideRequest>) -> GrpcResult<DecideResponse> {
        let (principal, request) = split(request);
        unary(self.service.decide(&principal, request).await)
    }
}

#[tonic::async_trait]
impl HistoryService for Api {
    type LogStream = GrpcStream<LogResponse>;
    type WatchStream = GrpcStream<WatchResponse>;

    async fn log(&self, request: Request<LogRequest>) -> GrpcResult<Self::LogStream> {
        let (principal, request) = split(request);
        streaming(self.service.log(&principal, request))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> GrpcResult<Self::WatchStream> {
        let (principal, request) = split(request);
        streaming(self.service.watch(&principal, request))
    }

    async fn list_todos(
        &self,
        request: Request<ListTodosRequest>,
    ) -> GrpcResult<ListTodosResponse> {
        let (principal, request) = split(request);
        unary(self.service.list_todos(&principal, request))
    }
}

#[tonic::async_trait]
impl ArtifactService for Api {
    type GetArtifactStream = GrpcStream<GetArtifactResponse>;

    async fn list_artifacts(
        &self,
        request: Request<ListArtifactsRequest>,
    ) -> GrpcResult<ListArtifactsResponse> {
        let (principal, request) = split(request);
        unary(self.service.list_artifacts(&principal, request))
    }

    async fn get_artifact(
        &self,
        request: Request<GetArtifactRequest>,
    ) -> GrpcResult<Self::GetArtifactStream> {
        let (principal, request) = split(request);
        streaming(self.service.get_artifact(&principal, request).await)
    }

    async fn remove_artifact(
        &self,
        request: Request<RemoveArtifactRequest>,
    ) -> GrpcResult<RemoveArtifactResponse> {
        let (principal, request) = split(request);
        unary(self.service.remove_artifact(&principal, request))
    }
}
