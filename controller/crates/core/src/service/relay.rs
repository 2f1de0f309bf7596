//! Relays streams between a client and a sandbox's daemon, with bounds on what the daemon sends and how long it takes.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt};
use sandboxctl_host::store::{Entry, Store};
use sandboxctl_sandbox::{InUse, Sandbox};
use sandboxd_proto::{Failure, Reason, Result};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Streaming};

use super::stream::{Responder, ResponseStream, spawn_stream};

/// How long a sandbox may take over one message, or over putting an upload in place.
const STALL_TIMEOUT: Duration = Duration::from_secs(300);
/// An empty item takes two bytes to send, and eighty to keep for a slow reader.
const MAX_ITEMS_PER_MESSAGE: usize = 32_768;
/// Empty messages would keep a stream from ever stalling, or reaching a limit on its size.
const MAX_EMPTY_MESSAGES: usize = 16;

/// What one message of a daemon holds.
pub(super) struct MessageSize {
    pub bytes: usize,
    pub items: usize,
}

impl MessageSize {
    pub(super) fn of_data(data: &[u8]) -> Self {
        Self {
            bytes: data.len(),
            items: 0,
        }
    }

    pub(super) fn of_items(items: usize) -> Self {
        Self { bytes: 0, items }
    }
}

/// Streams what `read` takes out of a sandbox, and records it in the history as `entry`, with the outcome `on_success`.
pub(super) fn spawn_recorded_read<T, F>(
    store: &Arc<Store>,
    sandbox: InUse,
    entry: Entry,
    on_success: &'static str,
    read: impl FnOnce(Arc<Sandbox>, Responder<T>) -> F + Send + 'static,
) -> ResponseStream<T>
where
    T: Send + 'static,
    F: Future<Output = Result<()>> + Send,
{
    store.begin(&entry);
    let store = store.clone();
    spawn_stream(|responder| async move {
        let reading = read(Arc::clone(&sandbox), responder.clone());
        let sent = responder
            .until_closed(sandbox.unless_rolled_back(reading))
            .await;
        let sent = match sent {
            Ok(()) => Ok(()),
            Err(_) if sandbox.removed.is_cancelled() => Err(sandbox.removed_error()),
            Err(failure) => Err(sandbox.explain(failure).await),
        };
        store.conclude(entry, sent.as_ref().map(|()| on_success));
        sent
    })
}

/// Feeds a client's messages to a `call` of the daemon. `to_step` takes the daemon's part out of each.
pub(super) async fn relay_to_daemon<Request, Step, T, F>(
    first: Request,
    mut rest: impl Stream<Item = Result<Request>> + Unpin,
    to_step: fn(Request) -> Option<Step>,
    call: impl FnOnce(ReceiverStream<Step>) -> F,
) -> Result<T>
where
    Step: Default,
    F: Future<Output = Result<T>>,
{
    let (sender, receiver) = mpsc::channel(4);
    let mut call = pin!(call(ReceiverStream::new(receiver)));
    let feed = async move {
        let mut next = Some(first);
        while let Some(request) = next {
            let step = to_step(request).unwrap_or_default();
            if with_stall_timeout(sender.send(step)).await?.is_err() {
                // The daemon has stopped reading, and its answer says why.
                break;
            }
            next = rest
                .next()
                .await
                .transpose()
                .map_err(|_| Failure::caller_gone())?;
        }
        Ok::<_, Failure>(())
    };
    tokio::select! {
        answer = &mut call => return answer,
        fed = feed => fed?,
    }
    with_stall_timeout(call).await?
}

/// Sends a client each of a daemon's messages.
pub(super) async fn relay_to_client<Message, T: Send + 'static>(
    messages: Response<Streaming<Message>>,
    responder: &Responder<T>,
    size_of: fn(&Message) -> MessageSize,
    to_response: fn(Message) -> T,
) -> Result<()> {
    let mut messages = messages.into_inner();
    let mut empty_messages = 0;
    while let Some(message) = with_stall_timeout(messages.message()).await?? {
        let size = size_of(&message);
        if size.bytes == 0 && size.items == 0 {
            empty_messages += 1;
        }
        if size.items > MAX_ITEMS_PER_MESSAGE || empty_messages > MAX_EMPTY_MESSAGES {
            return Err(Reason::LimitExceeded
                .because("the sandbox sent too many items at once, or only empty messages"));
        }
        responder.send(to_response(message)).await?;
    }
    Ok(())
}

pub(super) async fn with_stall_timeout<T>(step: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(STALL_TIMEOUT, step)
        .await
        .map_err(|_| {
            Reason::TimedOut
                .because("the copy has stalled in the sandbox")
                .hint("try again")
        })
}
