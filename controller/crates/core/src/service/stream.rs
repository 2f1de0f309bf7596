//! Response streams, and the tasks that fill them.

use sandboxctl_host::progress::ProgressReporter;
use sandboxd_proto::{Failure, Result, controller::Progress};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tracing::Instrument;

/// How many responses may wait for a slow client.
const CAPACITY: usize = 6;
/// How many of those places progress reports leave free.
const RESERVED: usize = 3;

/// The responses of a streaming operation. An error is the last item. Dropping the stream tells the operation that the
/// client has gone.
pub type ResponseStream<T> = ReceiverStream<Result<T>>;

/// The sending end of a [`ResponseStream`].
pub(super) struct Responder<T>(mpsc::Sender<Result<T>>);

impl<T> Clone for Responder<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + 'static> Responder<T> {
    pub(super) async fn send(&self, response: T) -> Result<()> {
        self.0
            .send(Ok(response))
            .await
            .map_err(|_| Failure::caller_gone())
    }

    /// Completes when the client has gone.
    pub(super) async fn closed(&self) {
        self.0.closed().await;
    }

    /// Runs `work` until it ends or the client goes.
    pub(super) async fn until_closed<R>(&self, work: impl Future<Output = Result<R>>) -> Result<R> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.closed() => Err(Failure::caller_gone()),
        }
    }

    /// A sender that does not keep the stream open.
    pub(super) fn downgrade(&self) -> mpsc::WeakSender<Result<T>> {
        self.0.downgrade()
    }

    /// Progress is skipped while the client is behind, so that there is always room for the other responses.
    pub(super) fn progress_reporter(&self, to_response: fn(Progress) -> T) -> ProgressReporter {
        let sender = self.downgrade();
        ProgressReporter::new(move |progress| {
            let Some(sender) = sender.upgrade() else {
                return;
            };
            if progress.announcement || sender.capacity() > RESERVED {
                let _ = sender.try_send(Ok(to_response(progress)));
            }
        })
    }
}

/// Returns a stream that `produce` fills from a task of its own. The task outlives a client that goes, so it can clean up.
pub(super) fn spawn_stream<T, F>(produce: impl FnOnce(Responder<T>) -> F) -> ResponseStream<T>
where
    T: Send + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(CAPACITY);
    let producing = produce(Responder(sender.clone()));
    let task = async move {
        if let Err(failure) = producing.await {
            let _ = sender.send(Err(failure)).await;
        }
    };
    tokio::spawn(task.in_current_span());
    ReceiverStream::new(receiver)
}
