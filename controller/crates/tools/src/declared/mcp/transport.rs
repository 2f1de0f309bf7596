//! Keeps a server from filling the controller's memory with requests whose answers it never reads.

use std::sync::Arc;

use rmcp::{
    RoleClient,
    model::JsonRpcMessage,
    service::{RxJsonRpcMessage, TxJsonRpcMessage},
    transport::Transport,
};
use tokio::sync::Semaphore;

const MAX_UNANSWERED: usize = 4;

/// A transport that closes the connection when the server has more than [`MAX_UNANSWERED`] requests pending.
pub(super) struct BoundedTransport<T> {
    inner: T,
    request_slots: Arc<Semaphore>,
}

impl<T> BoundedTransport<T> {
    pub(super) fn new(inner: T) -> Self {
        Self {
            inner,
            request_slots: Arc::new(Semaphore::new(MAX_UNANSWERED)),
        }
    }
}

impl<T: Transport<RoleClient>> Transport<RoleClient> for BoundedTransport<T> {
    type Error = T::Error;

    fn send(
        &mut self,
        message: TxJsonRpcMessage<RoleClient>,
    ) -> impl Future<Output = Result<(), T::Error>> + Send + 'static {
        let is_answer = matches!(
            message,
            JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_)
        );
        let send = self.inner.send(message);
        let request_slots = self.request_slots.clone();
        async move {
            send.await?;
            if is_answer {
                request_slots.add_permits(1);
            }
            Ok(())
        }
    }

    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleClient>> {
        // rmcp spawns a task for each message. Yield so that those tasks run before more messages are read.
        tokio::task::yield_now().await;
        let message = self.inner.receive().await?;
        if matches!(message, JsonRpcMessage::Request(_)) {
            self.request_slots.try_acquire().ok()?.forget();
        }
        Some(message)
    }

    fn close(&mut self) -> impl Future<Output = Result<(), T::Error>> + Send {
        self.inner.close()
    }
}
