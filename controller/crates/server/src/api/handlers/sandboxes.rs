//! Sandboxes and snapshots.

use sandboxd_proto::controller::{
    sandbox_service_server::SandboxService, snapshot_service_server::SnapshotService, *,
};
use tonic::Request;

use super::{Api, GrpcResult, GrpcStream, split, streaming, unary};

#[tonic::async_trait]
impl SandboxService for Api {
    type CreateStream = GrpcStream<CreateResponse>;

    async fn create(&self, request: Request<CreateRequest>) -> GrpcResult<Self::CreateStream> {
        let (principal, request) = split(request);
        streaming(self.service.create(&principal, request))
    }

    async fn keep(&self, request: Request<KeepRequest>) -> GrpcResult<KeepResponse> {
        let (principal, request) = split(request);
        unary(self.service.keep(&principal, request).await)
    }

    async fn list_sandboxes(
        &self,
        request: Request<ListSandboxesRequest>,
    ) -> GrpcResult<ListSandboxesResponse> {
        let (principal, request) = split(request);
        unary(self.service.list_sandboxes(&principal, request).await)
    }

    async fn inspect(&self, request: Request<InspectRequest>) -> GrpcResult<InspectResponse> {
        let (principal, request) = split(request);
        unary(self.service.inspect(&principal, request).await)
    }

    async fn update(&self, request: Request<UpdateRequest>) -> GrpcResult<UpdateResponse> {
        let (principal, request) = split(request);
        unary(self.service.update(&principal, request).await)
    }

    async fn remove(&self, request: Request<RemoveRequest>) -> GrpcResult<RemoveResponse> {
        let (principal, request) = split(request);
        unary(self.service.remove(&principal, request).await)
    }

    async fn renew(&self, request: Request<RenewRequest>) -> GrpcResult<RenewResponse> {
        let (principal, request) = split(request);
        unary(self.service.renew(&principal, request))
    }

    async fn pause(&self, request: Request<PauseRequest>) -> GrpcResult<PauseResponse> {
        let (principal, request) = split(request);
        unary(self.service.pause(&principal, request).await)
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> GrpcResult<ResumeResponse> {
        let (principal, request) = split(request);
        unary(self.service.resume(&principal, request).await)
    }
}

#[tonic::async_trait]
impl SnapshotService for Api {
    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> GrpcResult<CreateSnapshotResponse> {
        let (principal, request) = split(request);
        unary(self.service.create_snapshot(&principal, request).await)
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> GrpcResult<ListSnapshotsResponse> {
        let (principal, request) = split(request);
        unary(self.service.list_snapshots(&principal, request).await)
    }

    async fn remove_snapshot(
        &self,
        request: Request<RemoveSnapshotRequest>,
    ) -> GrpcResult<RemoveSnapshotResponse> {
        let (principal, request) = split(request);
        unary(self.service.remove_snapshot(&principal, request).await)
    }

    async fn fork(&self, request: Request<ForkRequest>) -> GrpcResult<ForkResponse> {
        let (principal, request) = split(request);
        unary(self.service.fork(&principal, request).await)
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> GrpcResult<RollbackResponse> {
        let (principal, request) = split(request);
        unary(self.service.rollback(&principal, request).await)
    }
}
