//! Directories in and out of sandboxes. The archives pass through unread.

use std::sync::Arc;

use futures_util::Stream;
use sandboxctl_host::principal::Principal;
use sandboxctl_sandbox::{Daemon, Sandbox};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{DownloadRequest, DownloadResponse, UploadRequest, UploadResponse},
    daemon::{PackRequest, UnpackRequest, unpack_request::Step},
};
use serde_json::json;

use super::{
    Operation, ResponseStream, Service,
    file_call::FileRequest,
    relay::{MessageSize, relay_to_client, relay_to_daemon, with_stall_timeout},
    stream::Responder,
};

impl Service {
    /// `first` names the sandbox and the destination, and `rest` has the archive.
    pub async fn upload(
        &self,
        principal: &Principal,
        first: UploadRequest,
        rest: impl Stream<Item = Result<UploadRequest>> + Unpin + Send + 'static,
    ) -> Result<UploadResponse> {
        self.authorize(principal, Operation::Upload)?;
        let Some(UnpackRequest {
            step: Some(Step::Destination(destination)),
        }) = &first.step
        else {
            return Err(Reason::InvalidInput.because("an upload starts with its destination"));
        };
        let call = self.file_call(principal, FileRequest {
            operation: Operation::Upload,
            sandbox: &first.sandbox,
            user: &destination.user,
            command: "cp",
            summary: &format!("{} into {}", destination.name, destination.path),
            arguments: json!({"direction": "in", "name": destination.name, "path": destination.path}),
        })?;
        let unpacked = call.write(
            |_| "copied".into(),
            |sandbox, daemon| async move {
                sandbox.expect_marks()?;
                let unpack = async |steps| Ok(daemon.archives().unpack(steps).await?.into_inner());
                relay_to_daemon(first, rest, |request| request.step, unpack).await
            },
        );
        Ok(UploadResponse {
            unpacked: Some(unpacked.await.map_err(mention_partial_copy)?),
        })
    }

    pub fn download(
        &self,
        principal: &Principal,
        request: DownloadRequest,
    ) -> Result<ResponseStream<DownloadResponse>> {
        let DownloadRequest {
            sandbox,
            path,
            user,
        } = request;
        let call = self.file_call(
            principal,
            FileRequest {
                operation: Operation::Download,
                sandbox: &sandbox,
                user: &user,
                command: "cp",
                summary: &format!("{path} out"),
                arguments: json!({"direction": "out", "path": path}),
            },
        )?;
        let pack = PackRequest { path, user };
        Ok(call.read("copied", |sandbox, daemon, responder| {
            send_archive(sandbox, daemon, pack, responder)
        }))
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
    daemon: Daemon,
    pack: PackRequest,
    responder: Responder<DownloadResponse>,
) -> Result<()> {
    let path = &pack.path;
    // The sandbox has a placeholder for a withheld file, and a copy of that could overwrite the real one.
    if sandbox.is_withheld(&daemon.sandbox_paths().absolute(path)) {
        return Err(Reason::PermissionDenied
            .because(format!(
                "cannot copy {path}: it is withheld from the sandbox"
            ))
            .hint("take it from the mounted directory on the host"));
    }
    let pieces = with_stall_timeout(daemon.archives().pack(pack)).await??;
    relay_to_client(
        pieces,
        &responder,
        |piece| MessageSize::of_data(&piece.data),
        |piece| DownloadResponse { piece: Some(piece) },
    )
    .await
}
