//! Snapshots, forks and rollbacks.

use futures_util::{StreamExt, future::join_all};
use sandboxctl_host::principal::Principal;
use sandboxd_proto::{Result, controller::*};

use super::{Operation, Service};
use crate::controller::run_to_completion;

const MAX_CONCURRENT_MEASUREMENTS: usize = 8;

impl Service {
    pub async fn create_snapshot(
        &self,
        principal: &Principal,
        request: CreateSnapshotRequest,
    ) -> Result<CreateSnapshotResponse> {
        let controller = self.authorize(principal, Operation::CreateSnapshot)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let snapshots = controller.sandboxes.snapshots.clone();
        let principal = principal.clone();
        let create = async move { snapshots.create(&principal, &sandbox, request).await };
        let snapshot = run_to_completion(create).await?;
        Ok(CreateSnapshotResponse {
            snapshot: Some(snapshot.describe()),
        })
    }

    pub async fn list_snapshots(
        &self,
        principal: &Principal,
        request: ListSnapshotsRequest,
    ) -> Result<ListSnapshotsResponse> {
        let controller = self.authorize(principal, Operation::ListSnapshots)?;
        let all = &controller.sandboxes.snapshots;
        let mut matching = all.list(principal);
        matching.retain(|snapshot| request.labels.iter().all(|label| snapshot.has_label(label)));
        let mut snapshots: Vec<_> = matching
            .iter()
            .map(|snapshot| snapshot.describe())
            .collect();
        if !request.skip_sizes {
            let sizes: Vec<_> = matching.iter().map(|snapshot| all.size(snapshot)).collect();
            let sizes: Vec<_> = futures_util::stream::iter(sizes)
                .buffered(MAX_CONCURRENT_MEASUREMENTS)
                .collect()
                .await;
            for (snapshot, size) in snapshots.iter_mut().zip(sizes) {
                snapshot.size_bytes = size;
            }
        }
        Ok(ListSnapshotsResponse { snapshots })
    }

    pub async fn remove_snapshot(
        &self,
        principal: &Principal,
        request: RemoveSnapshotRequest,
    ) -> Result<RemoveSnapshotResponse> {
        let controller = self
            .authorize(principal, Operation::RemoveSnapshot)?
            .clone();
        let principal = principal.clone();
        run_to_completion(async move {
            let snapshots = &controller.sandboxes.snapshots;
            let snapshot = snapshots.remove(&principal, &request.snapshot).await?;
            controller.record_snapshot_removal(&principal, &snapshot);
            Ok(RemoveSnapshotResponse {})
        })
        .await
    }

    pub async fn fork(&self, principal: &Principal, request: ForkRequest) -> Result<ForkResponse> {
        let controller = self.authorize(principal, Operation::Fork)?;
        let original = controller.use_sandbox(principal, &request.sandbox)?;
        let sandboxes = controller.sandboxes.clone();
        let principal = principal.clone();
        let fork = async move { sandboxes.fork(&principal, &original, request).await };
        let forks = run_to_completion(fork).await?;
        let descriptions = forks.iter().map(|fork| fork.describe());
        Ok(ForkResponse {
            sandboxes: join_all(descriptions).await,
        })
    }

    pub async fn rollback(
        &self,
        principal: &Principal,
        request: RollbackRequest,
    ) -> Result<RollbackResponse> {
        let controller = self.authorize(principal, Operation::Rollback)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let sandboxes = controller.sandboxes.clone();
        let principal = principal.clone();
        run_to_completion(async move { sandboxes.roll_back(&principal, &sandbox, &request).await })
            .await?;
        Ok(RollbackResponse {})
    }
}
