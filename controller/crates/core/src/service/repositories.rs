//! The git repositories in a sandbox. What the sandbox sends passes through unread.

use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    Result,
    controller::{
        ExportRequest, ExportResponse, ListUnpushedRequest, ListUnpushedResponse, SurveyRequest,
        SurveyResponse,
    },
    daemon::{self, send_request::Item},
};
use serde_json::json;

use super::{
    Operation, ResponseStream, Service,
    relay::{MessageSize, relay_to_client, spawn_recorded_read, with_stall_timeout},
};

impl Service {
    pub async fn survey(
        &self,
        principal: &Principal,
        request: SurveyRequest,
    ) -> Result<SurveyResponse> {
        let controller = self.authorize(principal, Operation::Survey)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let mut repos = sandbox.daemon_even_if_paused().await?.repos();
        let survey = repos.survey(daemon::SurveyRequest { path: request.path });
        let repository = with_stall_timeout(survey).await??.into_inner();
        Ok(SurveyResponse {
            repository: Some(repository),
            sandbox_name: sandbox.name.clone(),
        })
    }

    pub async fn list_unpushed(
        &self,
        principal: &Principal,
        request: ListUnpushedRequest,
    ) -> Result<ListUnpushedResponse> {
        let controller = self.authorize(principal, Operation::Survey)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        // The commits of a mounted directory are the user's own.
        if sandbox.spec.machine.mount.is_some() || !sandbox.spec.has_files() {
            return Ok(ListUnpushedResponse::default());
        }
        let mut origin = daemon::Patch::default();
        sandbox.describe_origin(&mut origin);
        let mut repos = sandbox.daemon_even_if_paused().await?.repos();
        let listing = repos.list_unpushed(daemon::ListUnpushedRequest {
            since_ms: origin.sandbox_created_ms,
        });
        let branches = with_stall_timeout(listing).await??.into_inner().branches;
        Ok(ListUnpushedResponse { branches })
    }

    /// Streams changes for `diff` and `apply`, or objects for `pull`.
    pub fn export(
        &self,
        principal: &Principal,
        request: ExportRequest,
    ) -> Result<ResponseStream<ExportResponse>> {
        let controller = self.authorize(principal, Operation::Export)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let mut item = request.item.unwrap_or_default();
        let command = match &mut item.item {
            Some(Item::Patch(patch)) => {
                sandbox.describe_origin(patch);
                if patch.format() == daemon::PatchFormat::Files {
                    "apply"
                } else {
                    "diff"
                }
            }
            _ => "pull",
        };
        let entry = sandbox.recorder.command(
            principal,
            command,
            &item.path,
            &json!({"path": item.path}),
        )?;
        let responses = spawn_recorded_read(
            &controller.store,
            sandbox,
            entry,
            "sent",
            |sandbox, responder| async move {
                let daemon = sandbox.daemon_even_if_paused().await?;
                let pieces = with_stall_timeout(daemon.send(item)).await??;
                relay_to_client(pieces, &responder, size_of_piece, |piece| ExportResponse {
                    piece: Some(piece),
                })
                .await
            },
        );
        Ok(responses)
    }
}

fn size_of_piece(piece: &daemon::SendResponse) -> MessageSize {
    let daemon::SendResponse {
        data,
        nested,
        pointers,
        unreadable,
        ignored,
        changed,
        base: _,
    } = piece;
    MessageSize {
        bytes: data.len() + changed.as_ref().map_or(0, |file| file.path.len()),
        items: nested.len() + pointers.len() + unreadable.len() + ignored.len(),
    }
}
