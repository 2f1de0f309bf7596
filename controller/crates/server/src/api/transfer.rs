//! Files in and out of sandboxes. The archives pass through unread.

use std::{sync::Arc, time::Duration};

use sandboxctl_sandbox::Sandbox;
use sandboxd_proto::{
    Reason, Result,
    controller::{transfer_service_server::TransferService, *},
    daemon::{PackRequest, UnpackRequest, unpack_request::Step},
};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Replies, Stream, caller_gone, open, respond, to_the_end};

/// How long a sandbox may take over one piece, or over putting an upload in place.
const STALL: Duration = Duration::from_secs(300);
/// In one message. An empty item takes two bytes to send, and eighty to keep for a slow reader.
const MAX_ITEMS: usize = 32_768;
/// Such messages would keep a stream from ever stalling, or reaching a limit on its size.
const MAX_EMPTY: usize = 16;

#[tonic::async_trait]
impl TransferService for Api {
    type DownloadStream = Stream<DownloadResponse>;

    async fn upload(
        &self,
        request: Request<Streaming<UploadRequest>>,
    ) -> Result<Response<UploadResponse>, Status> {
        let (store, (principal, mut steps)) = (self.controller.store.clone(), open(request));
        let first = steps.message().await?.unwrap_or_default();
        let sandbox = self.using(&principal, &first.sandbox)?;
        let Some(UnpackRequest {
            step: Some(Step::Destination(destination)),
        }) = &first.step
        else {
            return Err(Reason::InvalidInput
                .because("an upload starts with its destination")
                .into());
        };
        let arguments =
            json!({"direction": "in", "name": destination.name, "path": destination.path});
        let entry = sandbox.recorder.command(
            &principal,
            "cp",
            &format!("{} into {}", destination.name, destination.path),
            &arguments,
        )?;
        store.save(&entry)?;
        let unpacked = to_the_end(async move {
            let _writing = sandbox.writing().await;
            let unpack = async |steps| Ok(sandbox.daemon().await?.archives().unpack(steps).await?);
            let sent = pass_on(first, steps, |request| request.step, unpack).await;
            store.conclude(entry, sent.as_ref().map(|_| "copied"));
            sent
        })
        .await?;
        Ok(Response::new(UploadResponse {
            unpacked: Some(unpacked.into_inner()),
        }))
    }

    async fn download(
        &self,
        request: Request<DownloadRequest>,
    ) -> Result<Response<Self::DownloadStream>, Status> {
        let (store, (principal, DownloadRequest { sandbox, path })) =
            (self.controller.store.clone(), open(request));
        let sandbox = self.using(&principal, &sandbox)?;
        let entry = sandbox.recorder.command(
            &principal,
            "cp",
            &format!("{path} out"),
            &json!({"direction": "out", "path": path}),
        )?;
        store.begin(&entry);
        respond(|replies| async move {
            let sent = replies
                .while_wanted(download(&sandbox, path, &replies))
                .await;
            store.conclude(entry, sent.as_ref().map(|()| "copied"));
            sent
        })
    }
}

/// Feeds the `step` of each of a client's messages to a `call` of the daemon.
pub(super) async fn pass_on<Request, Step: Default, T, Call: Future<Output = Result<T>>>(
    first: Request,
    mut rest: Streaming<Request>,
    step: fn(Request) -> Option<Step>,
    call: impl FnOnce(ReceiverStream<Step>) -> Call,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel(4);
    let mut call = std::pin::pin!(call(ReceiverStream::new(receiver)));
    let feed = async move {
        let mut next = Some(first);
        while let Some(request) = next {
            if unstalled(sender.send(step(request).unwrap_or_default()))
                .await?
                .is_err()
            {
                break;
            }
            next = rest.message().await.map_err(|_| caller_gone())?;
        }
        Ok::<_, sandboxd_proto::Failure>(())
    };
    tokio::select! {
        done = &mut call => done,
        fed = feed => fed.map(|()| unstalled(call))?.await?,
    }
}

async fn download(
    sandbox: &Arc<Sandbox>,
    path: String,
    replies: &Replies<DownloadResponse>,
) -> Result<()> {
    let daemon = sandbox.daemon_even_if_paused().await?;
    // A copy of the stand-in could end up in the place of the real file.
    if sandbox.is_withheld(&daemon.places().absolute(&path)) {
        return Err(Reason::PermissionDenied
            .because(format!(
                "cannot copy {path}: it is withheld from the sandbox"
            ))
            .hint("take it from the mounted folder on the host"));
    }
    let pieces = unstalled(daemon.archives().pack(PackRequest { path })).await??;
    pass_back(
        pieces,
        replies,
        |piece| (piece.data.len(), 0),
        |piece| DownloadResponse { piece: Some(piece) },
    )
    .await
}

/// Sends a client each of a daemon's messages. `weigh` gives the bytes of data in one, and how many items it lists.
pub(super) async fn pass_back<Piece, Reply>(
    pieces: Response<Streaming<Piece>>,
    replies: &Replies<Reply>,
    weigh: fn(&Piece) -> (usize, usize),
    wrap: fn(Piece) -> Reply,
) -> Result<()> {
    let (mut pieces, mut empty) = (pieces.into_inner(), 0);
    while let Some(piece) = unstalled(pieces.message()).await?? {
        let (bytes, items) = weigh(&piece);
        empty += usize::from(bytes + items == 0);
        if items > MAX_ITEMS || empty > MAX_EMPTY {
            return Err(Reason::LimitExceeded
                .because("the sandbox sent too many items at once, or only empty messages"));
        }
        replies.send(wrap(piece)).await?;
    }
    Ok(())
}

pub(super) async fn unstalled<T>(step: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(STALL, step).await.map_err(|_| {
        Reason::TimedOut
            .because("the copy has stalled in the sandbox")
            .hint("try again")
    })
}
