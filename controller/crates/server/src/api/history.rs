//! What has happened.

use sandboxctl_host::{
    principal::{Principal, Role},
    store::{Notes, Scope, Store},
};
use sandboxd_proto::{
    Result,
    controller::{history_service_server::HistoryService, *},
};
use serde_json::Value;
use tonic::{Request, Response, Status};

use super::{Api, Replies, Stream, open, respond};

#[tonic::async_trait]
impl HistoryService for Api {
    type LogStream = Stream<LogResponse>;
    type WatchStream = Stream<WatchResponse>;

    async fn log(&self, request: Request<LogRequest>) -> Result<Response<Self::LogStream>, Status> {
        let (
            store,
            (
                principal,
                LogRequest {
                    sandbox,
                    follow,
                    for_end_user,
                },
            ),
        ) = (self.controller.store.clone(), open(request));
        let (scope, reply) = (self.scope(&principal, sandbox)?, move |_, entry| {
            Some(LogResponse {
                entry: Some(shown(entry, for_end_user)?),
            })
        });
        respond(|replies| async move {
            let seen = *store.watch_revision().borrow();
            send_pages(&replies, reply, 0, |after| store.history(&scope, after)).await?;
            if follow {
                send_changes(&replies, reply, &store, &scope, seen).await
            } else {
                Ok(())
            }
        })
    }

    async fn watch(
        &self,
        request: Request<WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (
            store,
            (
                principal,
                WatchRequest {
                    sandbox,
                    after,
                    for_end_user,
                },
            ),
        ) = (self.controller.store.clone(), open(request));
        let (scope, cursor) = (
            self.scope(&principal, sandbox)?,
            after.unwrap_or_else(|| *store.watch_revision().borrow()),
        );
        respond(|replies| async move {
            replies
                .send(WatchResponse {
                    cursor,
                    entry: None,
                })
                .await?;
            let for_end_user = for_end_user || principal.role == Role::Caller;
            let reply = |cursor, entry| {
                Some(WatchResponse {
                    cursor,
                    entry: Some(shown(entry, for_end_user)?),
                })
            };
            send_changes(&replies, reply, &store, &scope, cursor).await
        })
    }

    async fn list_todos(
        &self,
        request: Request<ListTodosRequest>,
    ) -> Result<Response<ListTodosResponse>, Status> {
        let (principal, request) = open(request);
        let id = self
            .controller
            .sandboxes
            .find_in_history(&principal, &request.sandbox)?;
        let stored: Vec<Value> =
            serde_json::from_str(&self.controller.store.notes(&id, Notes::Todos)?)
                .unwrap_or_default();
        let text = |field: &Value| field.as_str().unwrap_or_default().to_owned();
        let todos = stored.iter().map(|todo| Todo {
            content: text(&todo["content"]),
            status: text(&todo["status"]),
        });
        Ok(Response::new(ListTodosResponse {
            todos: todos.collect(),
        }))
    }
}

impl Api {
    fn scope(&self, principal: &Principal, sandbox: Option<String>) -> Result<Scope> {
        let Some(sandbox) = sandbox else {
            return Ok(Scope::of(principal));
        };
        self.controller
            .sandboxes
            .find_in_history(principal, &sandbox)
            .map(Scope::Sandbox)
    }
}

/// An end user sees what the tool's `activity` says, and never the rules or who decided.
fn shown(entry: HistoryEntry, for_end_user: bool) -> Option<HistoryEntry> {
    if !for_end_user {
        return Some(entry);
    }
    let HistoryEntry {
        call_id,
        sandbox,
        tool,
        status,
        started_ms,
        ended_ms,
        parent_call_id,
        activity,
        summary,
        outcome,
        arguments_json,
        ..
    } = entry;
    let bare = HistoryEntry {
        call_id,
        sandbox,
        tool,
        status,
        started_ms,
        ended_ms,
        parent_call_id,
        activity,
        ..Default::default()
    };
    match bare.activity.as_deref()? {
        "status" => Some(bare),
        "full" => Some(HistoryEntry {
            summary,
            outcome,
            arguments_json,
            ..bare
        }),
        _ => None,
    }
}

/// Sends what changes after the revision `seen`, for as long as the caller listens.
async fn send_changes<T>(
    replies: &Replies<T>,
    reply: impl Fn(i64, HistoryEntry) -> Option<T> + Copy,
    store: &Store,
    scope: &Scope,
    mut seen: i64,
) -> Result<()> {
    let mut revision = store.watch_revision();
    loop {
        // So that the changes of others are not looked through again.
        let latest = *revision.borrow_and_update();
        seen = send_pages(replies, reply, seen, |after| store.changes(scope, after))
            .await?
            .max(latest);
        replies
            .while_wanted(async { Ok(revision.changed().await.ok()) })
            .await?;
    }
}

/// Returns where the last page ended.
async fn send_pages<T>(
    replies: &Replies<T>,
    reply: impl Fn(i64, HistoryEntry) -> Option<T> + Copy,
    mut after: i64,
    page: impl Fn(i64) -> Result<Vec<(i64, HistoryEntry)>>,
) -> Result<i64> {
    loop {
        let entries = page(after)?;
        if entries.is_empty() {
            return Ok(after);
        }
        for (position, entry) in entries {
            if let Some(reply) = reply(position, entry) {
                replies.send(reply).await?;
            }
            after = position;
        }
    }
}
