//! Directories in and out of sandboxes. The archives pass through unread.

use std::sync::Arc;

use futures_util::Stream;
use sandboxctl_host::principal::Principal;
use sandboxctl_sandbox::Sandbox;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{DownloadRequest, DownloadResponse, UploadRequest, UploadResponse},
    daemon::{PackRequest, UnpackRequest, unpack_request::Step},
};
use serde_json::json;

use super::{
    Operation, ResponseStream, Service,
    relay::{
        MessageSize, relay_to_client, relay_to_daemon, spawn_recorded_read, with_stall_timeout,
    },
    stream::Responder,
};
use crate::controller::run_to_completion;

impl Service {
    /// `first` names the sandbox and the destination, and `rest` has the archive.
    pub async fn upload(
        &self,
        principal: &Principal,
        first: UploadRequest,
        rest: impl Stream<Item = Result<UploadRequest>> + Unpin + Send + 'static,
    ) -> Result<UploadResponse> {
        let controller = self.authorize(principal, Operation::Upload)?;
        let sandbox = controller.use_sandbox(principal, &first.sandbox)?;
        let Some(UnpackRequest {
            step: Some(Step::Destination(destination)),
        }) = &first.step
        else {
            return Err(Reason::InvalidInput.because("an upload starts with its destination"));
        };
        let summary = format!("{} into {}", destination.name, destination.path);
        let arguments =
            json!({"direction": "in", "name": destination.name, "path": destination.path});
        let entry = sandbox
            .recorder
            .command(principal, "cp", &summary, &arguments)?;
        let store = controller.store.clone();
        store.save(&entry)?;
        run_to_completion(async move {
            let _writing = sandbox.writing().await;
            let unpack = async |steps| {
                sandbox.expect_marks()?;
                let daemon = sandbox.daemon().await?;
                Ok(daemon.archives().unpack(steps).await?.into_inner())
            };
            let relay = relay_to_daemon(first, rest, |request| request.step, unpack);
            let unpacked = match sandbox.unless_rolled_back(relay).await {
                Ok(unpacked) => Ok(unpacked),
                Err(failure) => Err(mention_partial_copy(sandbox.explain(failure).await)),
            };
            sandbox.wait_for_room().await;
            store.conclude(entry, unpacked.as_ref().map(|_| "copied"));
            Ok(UploadResponse {
                unpacked: Some(unpacked?),
            })
        })
        .await
    }

    pub fn download(
        &self,
        principal: &Principal,
        request: DownloadRequest,
    ) -> Result<ResponseStream<DownloadResponse>> {
        let controller = self.authorize(principal, Operation::Download)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let path = request.path;
        let arguments = json!({"direction": "out", "path": path});
        let entry =
            sandbox
                .recorder
                .command(principal, "cp", &format!("{path} out"), &arguments)?;
        let read = |sandbox, responder| send_archive(sandbox, path, responder);
        Ok(spawn_recorded_read(
            &controller.store,
            sandbox,
            entry,
            "copied",
            read,
        ))
    }
}

/// A daemon that is stopped during an upload cannot delete what it has unpacked so far.
fn mention_partial_copy(mut failure: Failure) -> Failure {
    if let (Reason::OutcomeUnknown, Some(hint)) = (failure.reason, &mut failure.hint) {
        hint.push_str(
            ". The partial copy is in a hidden directory, .sandboxd-*, at the destination",
        );
    }
    failure
}

async fn send_archive(
    sandbox: Arc<Sandbox>,
    path: String,
    responder: Responder<DownloadResponse>,
) -> Result<()> {
    let daemon = sandbox.daemon_even_if_paused().await?;
    // The sandbox has a placeholder for a withheld file, and a copy of that could overwrite the real one.
    if sandbox.is_withheld(&daemon.sandbox_paths().absolute(&path)) {
        return Err(Reason::PermissionDenied
            .because(format!(
                "cannot copy {path}: it is withheld from the sandbox"
            ))
            .hint("take it from the mounted directory on the host"));
    }
    let pieces = with_stall_timeout(daemon.archives().pack(PackRequest { path })).await??;
    relay_to_client(
        pieces,
        &responder,
        |piece| MessageSize::of_data(&piece.data),
        |piece| DownloadResponse { piece: Some(piece) },
    )
    .await
}
