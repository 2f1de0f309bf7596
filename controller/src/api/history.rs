//! What has happened.

use sandboxd_proto::{
    Result,
    controller::{history_service_server::HistoryService, *},
};
use serde_json::Value;
use tonic::{Request, Response, Status};

use super::{Api, Replies, Stream, respond};

#[tonic::async_trait]
impl HistoryService for Api {
    type LogStream = Stream<LogResponse>;

    async fn log(&self, request: Request<LogRequest>) -> Result<Response<Self::LogStream>, Status> {
        let (store, LogRequest { sandbox, follow }) = (self.0.store.clone(), request.into_inner());
        let sandbox = sandbox.map(|sandbox| self.0.sandboxes.find_in_history(&sandbox)).transpose()?;
        respond(|replies| async move {
            let mut revision = store.watch_revision();
            let mut seen = *revision.borrow_and_update();
            send_pages(&replies, 0, |after| store.history(sandbox.as_deref(), after)).await?;
            while follow && replies.while_wanted(async { Ok(revision.changed().await.is_ok()) }).await? {
                seen = send_pages(&replies, seen, |after| store.changes(sandbox.as_deref(), after)).await?;
            }
            Ok(())
        })
    }

    async fn list_todos(&self, request: Request<ListTodosRequest>) -> Result<Response<ListTodosResponse>, Status> {
        let id = self.0.sandboxes.find_in_history(&request.get_ref().sandbox)?;
        let stored: Vec<Value> = serde_json::from_str(&self.0.store.todos(&id)?).unwrap_or_default();
        let text = |field: &Value| field.as_str().unwrap_or_default().to_owned();
        let todos = stored.iter().map(|todo| Todo { content: text(&todo["content"]), status: text(&todo["status"]) });
        Ok(Response::new(ListTodosResponse { todos: todos.collect() }))
    }
}

/// Returns where the last page ended.
async fn send_pages(
    replies: &Replies<LogResponse>,
    mut after: i64,
    page: impl Fn(i64) -> Result<Vec<(i64, HistoryEntry)>>,
) -> Result<i64> {
    loop {
        let entries = page(after)?;
        if entries.is_empty() {
            return Ok(after);
        }
        for (position, entry) in entries {
            replies.send(LogResponse { entry: Some(entry) }).await?;
            after = position;
        }
    }
}
