//! A team's artifacts.

use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    Failure, Result,
    controller::{artifact_service_server::ArtifactService, *},
    transport::CHUNK,
};
use tokio_stream::StreamExt;
use tokio_util::io::ReaderStream;
use tonic::{Request, Response, Status};

use super::{Api, Stream, open, respond};

#[tonic::async_trait]
impl ArtifactService for Api {
    type GetArtifactStream = Stream<GetArtifactResponse>;

    async fn list_artifacts(
        &self,
        request: Request<ListArtifactsRequest>,
    ) -> Result<Response<ListArtifactsResponse>, Status> {
        let (principal, ListArtifactsRequest { sandbox }) = open(request);
        let (id, store) = (
            sandbox.as_ref().map(|sandbox| {
                self.controller
                    .sandboxes
                    .find_in_history(&principal, sandbox)
            }),
            &self.controller.store,
        );
        let artifacts = match id.transpose() {
            Ok(id) => store.artifacts(principal.team.as_deref(), id.as_deref())?,
            // They outlast even their sandbox's history.
            Err(unknown) => Some(store.artifacts(principal.team.as_deref(), sandbox.as_deref())?)
                .filter(|all| !all.is_empty())
                .ok_or(unknown)?,
        };
        Ok(Response::new(ListArtifactsResponse { artifacts }))
    }

    async fn get_artifact(
        &self,
        request: Request<GetArtifactRequest>,
    ) -> Result<Response<Self::GetArtifactStream>, Status> {
        let (principal, request) = open(request);
        let (artifact, cannot) = (self.artifact(&principal, &request.artifact)?, |error| {
            Failure::io("read the artifact", error)
        });
        let file = tokio::fs::File::open(self.controller.store.artifact_path(&artifact))
            .await
            .map_err(cannot)?;
        respond(|replies| async move {
            replies
                .send(GetArtifactResponse {
                    artifact: Some(artifact),
                    ..Default::default()
                })
                .await?;
            let mut pieces = ReaderStream::with_capacity(file, CHUNK);
            while let Some(data) = pieces.try_next().await.map_err(cannot)? {
                replies
                    .send(GetArtifactResponse {
                        artifact: None,
                        data,
                    })
                    .await?;
            }
            Ok(())
        })
    }

    async fn remove_artifact(
        &self,
        request: Request<RemoveArtifactRequest>,
    ) -> Result<Response<RemoveArtifactResponse>, Status> {
        let (principal, request) = open(request);
        self.controller
            .store
            .remove_artifact(&self.artifact(&principal, &request.artifact)?)?;
        Ok(Response::new(RemoveArtifactResponse {}))
    }
}

impl Api {
    fn artifact(&self, principal: &Principal, wanted: &str) -> Result<Artifact> {
        self.controller
            .store
            .artifact((principal.team.as_deref(), principal.own_team()), wanted)
    }
}
