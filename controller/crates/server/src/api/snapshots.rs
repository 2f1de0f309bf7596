//! Snapshots and forks.

use sandboxd_proto::controller::{snapshot_service_server::SnapshotService, *};
use tonic::{Request, Response, Status};

use super::{Api, open, to_the_end};

#[tonic::async_trait]
impl SnapshotService for Api {
    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Result<Response<CreateSnapshotResponse>, Status> {
        let (snapshots, (principal, request)) =
            (self.controller.sandboxes.snapshots.clone(), open(request));
        let sandbox = self.using(&principal, &request.sandbox)?;
        let snapshot =
            to_the_end(async move { snapshots.create(&principal, &sandbox, request.name).await })
                .await?;
        Ok(Response::new(CreateSnapshotResponse {
            snapshot: Some(snapshot.facts.clone()),
        }))
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> Result<Response<ListSnapshotsResponse>, Status> {
        let all = self.controller.sandboxes.snapshots.list(&open(request).0);
        Ok(Response::new(ListSnapshotsResponse {
            snapshots: all.iter().map(|snapshot| snapshot.facts.clone()).collect(),
        }))
    }

    async fn remove_snapshot(
        &self,
        request: Request<RemoveSnapshotRequest>,
    ) -> Result<Response<RemoveSnapshotResponse>, Status> {
        let (snapshots, (principal, request)) =
            (self.controller.sandboxes.snapshots.clone(), open(request));
        to_the_end(async move { snapshots.remove(&principal, &request.snapshot).await }).await?;
        Ok(Response::new(RemoveSnapshotResponse {}))
    }

    async fn fork(&self, request: Request<ForkRequest>) -> Result<Response<ForkResponse>, Status> {
        let (sandboxes, (principal, request)) = (self.controller.sandboxes.clone(), open(request));
        let original = self.using(&principal, &request.sandbox)?;
        let forks =
            to_the_end(async move { sandboxes.fork(&principal, &original, request).await }).await?;
        Ok(Response::new(ForkResponse {
            sandboxes: futures_util::future::join_all(forks.iter().map(|fork| fork.describe()))
                .await,
        }))
    }
}
