//! A team's artifacts.

use futures_util::TryStreamExt;
use sandboxctl_host::{principal::Principal, store::Store};
use sandboxd_proto::{Failure, Result, controller::*, transport::CHUNK};
use serde_json::json;
use tokio::fs::File;
use tokio_util::io::ReaderStream;

use super::{Operation, ResponseStream, Service, stream::spawn_stream};
use crate::controller::Change;

impl Service {
    pub fn list_artifacts(
        &self,
        principal: &Principal,
        request: ListArtifactsRequest,
    ) -> Result<ListArtifactsResponse> {
        let controller = self.authorize(principal, Operation::ListArtifacts)?;
        let list = |sandbox_id: Option<&str>| {
            controller
                .store
                .artifacts(principal.team.as_deref(), sandbox_id)
        };
        let Some(sandbox) = request.sandbox else {
            return Ok(ListArtifactsResponse {
                artifacts: list(None)?,
            });
        };
        let artifacts = match controller.sandboxes.find_in_history(principal, &sandbox) {
            Ok(id) => list(Some(&id))?,
            // Artifacts outlast even their sandbox's history, so this may still be the ID of one.
            Err(not_found) => {
                let artifacts = list(Some(&sandbox))?;
                if artifacts.is_empty() {
                    return Err(not_found);
                }
                artifacts
            }
        };
        Ok(ListArtifactsResponse { artifacts })
    }

    /// Streams the artifact's description, and then its content.
    pub async fn get_artifact(
        &self,
        principal: &Principal,
        request: GetArtifactRequest,
    ) -> Result<ResponseStream<GetArtifactResponse>> {
        let controller = self.authorize(principal, Operation::GetArtifact)?;
        let artifact = find(&controller.store, principal, &request.artifact)?;
        let path = controller.store.artifact_path(&artifact);
        let file = File::open(path).await.map_err(read_failure)?;
        Ok(spawn_stream(|responder| async move {
            let description = GetArtifactResponse {
                artifact: Some(artifact),
                ..Default::default()
            };
            responder.send(description).await?;
            let mut chunks = ReaderStream::with_capacity(file, CHUNK);
            while let Some(data) = chunks.try_next().await.map_err(read_failure)? {
                responder
                    .send(GetArtifactResponse {
                        artifact: None,
                        data,
                    })
                    .await?;
            }
            Ok(())
        }))
    }

    pub fn remove_artifact(
        &self,
        principal: &Principal,
        request: RemoveArtifactRequest,
    ) -> Result<RemoveArtifactResponse> {
        let controller = self.authorize(principal, Operation::RemoveArtifact)?;
        let artifact = find(&controller.store, principal, &request.artifact)?;
        controller.store.remove_artifact(&artifact)?;
        let change = Change {
            command: "artifact_rm",
            team: Some(&artifact.team),
            summary: &artifact.name,
            arguments: json!({"id": artifact.id, "name": artifact.name, "sandbox": artifact.sandbox}),
        };
        controller.record_change(principal, change);
        Ok(RemoveArtifactResponse {})
    }
}

fn find(store: &Store, principal: &Principal, id_or_name: &str) -> Result<Artifact> {
    store.artifact(principal.team.as_deref(), principal.own_team(), id_or_name)
}

fn read_failure(error: std::io::Error) -> Failure {
    Failure::io("read the artifact", error)
}
