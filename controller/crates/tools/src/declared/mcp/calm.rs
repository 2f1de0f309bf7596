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

/// It ends the connection of a server that has more requests open than that.
pub(super) struct BoundedTransport<T>(T, Arc<Semaphore>);

impl<T> BoundedTransport<T> {
    pub(super) fn new(transport: T) -> Self {
        Self(transport, Arc::new(Semaphore::new(MAX_UNANSWERED)))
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
        let (sent, room) = (self.0.send(message), self.1.clone());
        async move { sent.await.inspect(|()| room.add_permits(is_answer.into())) }
    }

    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleClient>> {
        // Each message becomes a task, which must get its turn.
        tokio::task::yield_now().await;
        let message = self.0.receive().await?;
        if matches!(message, JsonRpcMessage::Request(_)) {
            self.1.try_acquire().ok()?.forget();
        }
        Some(message)
    }

    fn close(&mut self) -> impl Future<Output = Result<(), T::Error>> + Send {
        self.0.close()
    }
}
