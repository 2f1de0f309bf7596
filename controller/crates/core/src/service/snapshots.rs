//! Snapshots and forks.

use futures_util::future::join_all;
use sandboxctl_host::principal::Principal;
use sandboxd_proto::{Result, controller::*};
use serde_json::json;

use super::{Operation, Service};
use crate::controller::{Change, run_to_completion};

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
        let create = async move { snapshots.create(&principal, &sandbox, request.name).await };
        let snapshot = run_to_completion(create).await?;
        Ok(CreateSnapshotResponse {
            snapshot: Some(snapshot.facts.clone()),
        })
    }

    pub fn list_snapshots(&self, principal: &Principal) -> Result<ListSnapshotsResponse> {
        let controller = self.authorize(principal, Operation::ListSnapshots)?;
        let visible = controller.sandboxes.snapshots.list(principal);
        let snapshots = visible
            .iter()
            .map(|snapshot| snapshot.facts.clone())
            .collect();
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
            let change = Change {
                command: "snapshot_rm",
                team: Some(&snapshot.team),
                summary: &snapshot.name,
                arguments: json!({"id": snapshot.id, "name": snapshot.name}),
            };
            controller.record_change(&principal, change);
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
}
