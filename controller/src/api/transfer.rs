//! Files in and out of sandboxes. The archives pass through unread.

use std::{sync::Arc, time::Duration};

use sandboxd_proto::{
    Reason, Result,
    controller::{transfer_service_server::TransferService, *},
    daemon::{PackRequest, UnpackRequest, unpack_request::Step},
};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Replies, Stream, caller_gone, respond};
use crate::sandbox::Sandbox;

/// How long a sandbox may take over one piece, or over putting an upload in place.
const STALL: Duration = Duration::from_secs(300);

#[tonic::async_trait]
impl TransferService for Api {
    type DownloadStream = Stream<DownloadResponse>;

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Result<Response<UploadResponse>, Status> {
        let (store, mut steps) = (self.0.store.clone(), request.into_inner());
        let first = steps.message().await?.unwrap_or_default();
        let sandbox = self.0.sandboxes.find(&first.sandbox)?;
        let Some(UnpackRequest { step: Some(Step::Destination(destination)) }) = &first.step else {
            return Err(Reason::InvalidInput.because("an upload starts with its destination").into());
        };
        let arguments = json!({"direction": "in", "name": destination.name, "path": destination.path});
        let entry = store.operator_entry(
            &sandbox.id,
            "cp",
            &format!("{} into {}", destination.name, destination.path),
            &arguments,
        )?;
        store.save(&entry)?;
        let upload = tokio::spawn(async move {
            let sent = upload(&sandbox, first, steps).await;
            store.conclude(entry, sent.as_ref().map(|()| "copied"));
            sent
        });
        upload.await.map_err(|error| Reason::Internal.because(error.to_string()))??;
        Ok(Response::new(UploadResponse {}))
    }

    async fn download(&self, request: Request<DownloadRequest>) -> Result<Response<Self::DownloadStream>, Status> {
        let (store, DownloadRequest { sandbox, path }) = (self.0.store.clone(), request.into_inner());
        let sandbox = self.0.sandboxes.find(&sandbox)?;
        let entry = store.operator_entry(
            &sandbox.id,
            "cp",
            &format!("{path} out"),
            &json!({"direction": "out", "path": path}),
        )?;
        // An operator must be able to save work from a full disk, so a failure to record does not stop the copy.
        let _ = store.save(&entry);
        respond(|replies| async move {
            let sent = replies.while_wanted(download(&sandbox, path, &replies)).await;
            store.conclude(entry, sent.as_ref().map(|()| "copied"));
            sent
        })
    }
}

async fn upload(sandbox: &Arc<Sandbox>, first: UploadRequest, mut steps: Streaming<UploadRequest>) -> Result<()> {
    let ((sender, receiver), mut archives) = (mpsc::channel(4), sandbox.daemon().await?.archives());
    let mut unpack = std::pin::pin!(archives.unpack(ReceiverStream::new(receiver)));
    let feed = async move {
        let mut next = Some(first);
        while let Some(request) = next {
            if unstalled(sender.send(request.step.unwrap_or_default())).await?.is_err() {
                break;
            }
            next = steps.message().await.map_err(|_| caller_gone())?;
        }
        Ok::<_, sandboxd_proto::Failure>(())
    };
    tokio::select! {
        unpacked = &mut unpack => drop(unpacked?),
        fed = feed => drop(fed.map(|()| unstalled(unpack))?.await??),
    }
    Ok(())
}

async fn download(sandbox: &Arc<Sandbox>, path: String, replies: &Replies<DownloadResponse>) -> Result<()> {
    let mut pieces = unstalled(sandbox.daemon().await?.archives().pack(PackRequest { path })).await??.into_inner();
    while let Some(piece) = unstalled(pieces.message()).await?? {
        replies.send(DownloadResponse { piece: Some(piece) }).await?;
    }
    Ok(())
}

pub(super) async fn unstalled<T>(step: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(STALL, step)
        .await
        .map_err(|_| Reason::TimedOut.because("the copy has stalled in the sandbox").hint("try again"))
}
