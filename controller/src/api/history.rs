//! What has happened.

use sandboxd_proto::{
    Result,
    controller::{history_service_server::HistoryService, *},
};
use serde_json::Value;
use tonic::{Request, Response, Status};

use super::{Api, Replies, Stream, open, respond};
use crate::{
    store::{Scope, Store},
    who::Who,
};

#[tonic::async_trait]
impl HistoryService for Api {
    type LogStream = Stream<LogResponse>;
    type WatchStream = Stream<WatchResponse>;

    async fn log(&self, request: Request<LogRequest>) -> Result<Response<Self::LogStream>, Status> {
        let (store, (who, LogRequest { sandbox, follow })) = (self.controller.store.clone(), open(request));
        let (scope, reply) = (self.scope(&who, sandbox)?, |_, entry| LogResponse { entry: Some(entry) });
        respond(|replies| async move {
            let seen = *store.watch_revision().borrow();
            send_pages(&replies, reply, 0, |after| store.history(&scope, after)).await?;
            if follow { send_changes(&replies, reply, &store, &scope, seen).await } else { Ok(()) }
        })
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let (store, (who, WatchRequest { sandbox, after })) = (self.controller.store.clone(), open(request));
        let (scope, cursor) = (self.scope(&who, sandbox)?, after.unwrap_or_else(|| *store.watch_revision().borrow()));
        respond(|replies| async move {
            replies.send(WatchResponse { cursor, entry: None }).await?;
            send_changes(&replies, |cursor, entry| WatchResponse { cursor, entry: Some(entry) }, &store, &scope, cursor)
                .await
        })
    }

    async fn list_todos(&self, request: Request<ListTodosRequest>) -> Result<Response<ListTodosResponse>, Status> {
        let (who, request) = open(request);
        let id = self.controller.sandboxes.find_in_history(&who, &request.sandbox)?;
        let stored: Vec<Value> = serde_json::from_str(&self.controller.store.todos(&id)?).unwrap_or_default();
        let text = |field: &Value| field.as_str().unwrap_or_default().to_owned();
        let todos = stored.iter().map(|todo| Todo { content: text(&todo["content"]), status: text(&todo["status"]) });
        Ok(Response::new(ListTodosResponse { todos: todos.collect() }))
    }
}

impl Api {
    fn scope(&self, who: &Who, sandbox: Option<String>) -> Result<Scope> {
        let Some(sandbox) = sandbox else { return Ok(Scope::of(who)) };
        self.controller.sandboxes.find_in_history(who, &sandbox).map(Scope::Sandbox)
    }
}

/// Sends what changes after the revision `seen`, for as long as the caller listens.
async fn send_changes<T>(
    replies: &Replies<T>,
    reply: fn(i64, HistoryEntry) -> T,
    store: &Store,
    scope: &Scope,
    mut seen: i64,
) -> Result<()> {
    let mut revision = store.watch_revision();
    loop {
        // So that the changes of others are not looked through again.
        let latest = *revision.borrow_and_update();
        seen = send_pages(replies, reply, seen, |after| store.changes(scope, after)).await?.max(latest);
        replies.while_wanted(async { Ok(revision.changed().await.ok()) }).await?;
    }
}

/// Returns where the last page ended.
async fn send_pages<T>(
    replies: &Replies<T>,
    reply: fn(i64, HistoryEntry) -> T,
    mut after: i64,
    page: impl Fn(i64) -> Result<Vec<(i64, HistoryEntry)>>,
) -> Result<i64> {
    loop {
        let entries = page(after)?;
        if entries.is_empty() {
            return Ok(after);
        }
        for (position, entry) in entries {
            replies.send(reply(position, entry)).await?;
            after = position;
        }
    }
}
