//! An operator's view of the repositories in a sandbox. What the sandbox sends passes through unread.

use sandboxd_proto::{
    controller::{repository_service_server::RepositoryService, *},
    daemon::{self, send_request::Item},
};
use serde_json::json;
use tonic::{Request, Response, Status};

use super::{
    Api, Stream, open, respond,
    transfer::{pass_back, unstalled},
};

#[tonic::async_trait]
impl RepositoryService for Api {
    type ExportStream = Stream<ExportResponse>;

    async fn survey(
        &self,
        request: Request<SurveyRequest>,
    ) -> Result<Response<SurveyResponse>, Status> {
        let (principal, SurveyRequest { sandbox, path }) = open(request);
        let sandbox = self.using(&principal, &sandbox)?;
        let repository = unstalled(
            sandbox
                .daemon_even_if_paused()
                .await?
                .repos()
                .survey(daemon::SurveyRequest { path }),
        )
        .await??
        .into_inner();
        Ok(Response::new(SurveyResponse {
            repository: Some(repository),
            sandbox_name: sandbox.name.clone(),
        }))
    }

    async fn export(
        &self,
        request: Request<ExportRequest>,
    ) -> Result<Response<Self::ExportStream>, Status> {
        let (store, (principal, request)) = (self.controller.store.clone(), open(request));
        let (sandbox, mut item) = (
            self.using(&principal, &request.sandbox)?,
            request.item.unwrap_or_default(),
        );
        if let Some(Item::Patch(patch)) = &mut item.item {
            // The repository of a mounted folder is read-only, so its HEAD is where the sandbox started.
            patch.from_head = sandbox.spec.mount.is_some();
            patch.sandbox_created_ms = sandbox.created_ms;
            patch.ancestors = sandbox.spec.original.ancestors.clone();
        }
        let command = if matches!(item.item, Some(Item::Patch(_))) {
            "diff"
        } else {
            "pull"
        };
        let entry = sandbox.recorder.command(
            &principal,
            command,
            &item.path,
            &json!({"path": item.path}),
        )?;
        store.begin(&entry);
        respond(|replies| async move {
            let forward = async {
                let pieces = unstalled(sandbox.daemon_even_if_paused().await?.send(item)).await??;
                pass_back(pieces, &replies, weigh, |piece| ExportResponse {
                    piece: Some(piece),
                })
                .await
            };
            let sent = replies.while_wanted(forward).await;
            store.conclude(entry, sent.as_ref().map(|()| "sent"));
            sent
        })
    }
}

/// The bytes of data in a piece, and how many paths it lists.
fn weigh(piece: &daemon::SendResponse) -> (usize, usize) {
    let daemon::SendResponse {
        data,
        nested,
        pointers,
        unreadable,
        ignored,
        base: _,
    } = piece;
    (
        data.len(),
        nested.len() + pointers.len() + unreadable.len() + ignored.len(),
    )
}
