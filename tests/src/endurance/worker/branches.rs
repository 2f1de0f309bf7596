//! A worker's forks, snapshots and rollbacks.
//!
//! A request that a kill interrupts is sent again, and may leave a second fork or snapshot. The run removes those by their label.

use std::collections::BTreeMap;

use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        CreateSnapshotRequest, ForkRequest, RemoveRequest, RemoveSnapshotRequest, RollbackRequest,
        sandbox_service_client::SandboxServiceClient,
        snapshot_service_client::SnapshotServiceClient,
    },
};
use serde_json::json;

use super::Worker;
use crate::endurance::BRANCH_LABEL;

impl Worker<'_> {
    pub(super) async fn branch(&mut self, mark: &str) {
        if self.random.below(2) == 0 {
            self.check_fork().await;
        } else {
            self.write_and_roll_back(mark).await;
        }
    }

    async fn check_fork(&mut self) {
        let request = ForkRequest {
            sandbox: self.id.into(),
            labels: labels(),
            ..Default::default()
        };
        let fork = async |channel| {
            Ok(SnapshotServiceClient::new(channel)
                .fork(request.clone())
                .await?)
        };
        let fork = self
            .until_answered(fork)
            .await
            .into_inner()
            .sandboxes
            .remove(0);
        self.check_content(&fork.id).await;
        let request = RemoveRequest {
            sandbox: fork.id,
            force: false,
        };
        let remove = async |channel| {
            ignore_not_found(
                SandboxServiceClient::new(channel)
                    .remove(request.clone())
                    .await,
            )
        };
        self.until_answered(remove).await;
        self.forks += 1;
    }

    async fn write_and_roll_back(&mut self, mark: &str) {
        let request = CreateSnapshotRequest {
            sandbox: self.id.into(),
            labels: labels(),
            ..Default::default()
        };
        let create = async |channel| {
            Ok(SnapshotServiceClient::new(channel)
                .create_snapshot(request.clone())
                .await?)
        };
        let snapshot = self
            .until_answered(create)
            .await
            .into_inner()
            .snapshot
            .unwrap()
            .id;
        self.call(
            "write",
            json!({"path": "data", "content": format!("{mark}\n")}),
        )
        .await;

        let request = RollbackRequest {
            before_call: String::new(),
            sandbox: self.id.into(),
            snapshot: snapshot.clone(),
        };
        let roll_back = async |channel| {
            Ok(SnapshotServiceClient::new(channel)
                .rollback(request.clone())
                .await?)
        };
        self.until_answered(roll_back).await;
        let request = RemoveSnapshotRequest { snapshot };
        let remove = async |channel| {
            ignore_not_found(
                SnapshotServiceClient::new(channel)
                    .remove_snapshot(request.clone())
                    .await,
            )
        };
        self.until_answered(remove).await;
        self.check_content(self.id).await;
        self.rollbacks += 1;
    }
}

fn labels() -> BTreeMap<String, String> {
    BTreeMap::from([(BRANCH_LABEL.to_owned(), String::new())])
}

/// An earlier attempt at a removal may have succeeded.
fn ignore_not_found<T>(removed: Result<T, tonic::Status>) -> Result<()> {
    match removed.map_err(Failure::from) {
        Err(failure) if failure.reason != Reason::NotFound => Err(failure),
        _ => Ok(()),
    }
}
