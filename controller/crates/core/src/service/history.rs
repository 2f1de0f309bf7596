//! Reading and following the history.

use std::sync::Arc;

use sandboxctl_host::{
    principal::{Principal, Role},
    store::{Filter, Notes, Scope, Store},
    time::now_ms,
};
use sandboxd_proto::{Result, controller::*};
use serde_json::Value;

use super::{
    Operation, ResponseStream, Service,
    stream::{Responder, spawn_stream},
};
use crate::controller::Controller;

impl Service {
    /// Streams the history from its start, and with `follow` each later change.
    pub fn log(
        &self,
        principal: &Principal,
        request: LogRequest,
    ) -> Result<ResponseStream<LogResponse>> {
        let controller = self.authorize(principal, Operation::Log)?;
        let scope = resolve_scope(controller, principal, request.sandbox.as_deref())?;
        let store = controller.store.clone();
        let since_ms = request
            .since_ms
            .and_then(|age| now_ms().checked_sub_unsigned(age));
        let filter = Filter {
            tools: request.tools,
            statuses: request.statuses,
            started_since_ms: since_ms.unwrap_or(0),
            for_end_user: request.for_end_user,
        };
        Ok(spawn_stream(move |responder| async move {
            let feed = Feed {
                store,
                scope,
                filter,
                responder,
                to_response: |_, entry| LogResponse { entry: Some(entry) },
            };
            let revision = *feed.store.watch_revision().borrow();
            let start = match request.tail {
                Some(count) => feed.store.start_of_tail(&feed.scope, &feed.filter, count)?,
                None => 0,
            };
            feed.send_pages(Store::history, start).await?;
            if request.follow {
                feed.follow(revision).await?;
            }
            Ok(())
        }))
    }

    /// Streams the starting cursor, and then each change with the cursor to resume from.
    pub fn watch(
        &self,
        principal: &Principal,
        request: WatchRequest,
    ) -> Result<ResponseStream<WatchResponse>> {
        let controller = self.authorize(principal, Operation::Watch)?;
        let scope = resolve_scope(controller, principal, request.sandbox.as_deref())?;
        let store = controller.store.clone();
        let cursor = request
            .after
            .unwrap_or_else(|| *store.watch_revision().borrow());
        let for_end_user = request.for_end_user || principal.role == Role::Caller;
        Ok(spawn_stream(|responder| async move {
            responder
                .send(WatchResponse {
                    cursor,
                    entry: None,
                })
                .await?;
            let feed = Feed {
                store,
                scope,
                filter: Filter {
                    for_end_user,
                    ..Filter::default()
                },
                responder,
                to_response: |cursor, entry| WatchResponse {
                    cursor,
                    entry: Some(entry),
                },
            };
            feed.follow(cursor).await
        }))
    }

    pub fn list_todos(
        &self,
        principal: &Principal,
        request: ListTodosRequest,
    ) -> Result<ListTodosResponse> {
        let controller = self.authorize(principal, Operation::ListTodos)?;
        let id = controller
            .sandboxes
            .find_in_history(principal, &request.sandbox)?;
        let stored = controller.store.notes(&id, Notes::Todos)?;
        let stored: Vec<Value> = serde_json::from_str(&stored).unwrap_or_default();
        let text = |field: &Value| field.as_str().unwrap_or_default().to_owned();
        let todos = stored.iter().map(|todo| Todo {
            content: text(&todo["content"]),
            status: text(&todo["status"]),
        });
        Ok(ListTodosResponse {
            todos: todos.collect(),
        })
    }
}

/// One sandbox's history if one is named, or else all that the principal can see.
fn resolve_scope(
    controller: &Controller,
    principal: &Principal,
    sandbox: Option<&str>,
) -> Result<Scope> {
    let Some(sandbox) = sandbox else {
        return Ok(Scope::of(principal));
    };
    let id = controller.sandboxes.find_in_history(principal, sandbox)?;
    Ok(Scope::Sandbox(id))
}

/// Reads the entries after a position, each with its own position.
type ReadPage = fn(&Store, &Scope, &Filter, i64) -> Result<Vec<(i64, HistoryEntry)>>;

/// Sends the entries of one scope to one client.
struct Feed<T> {
    store: Arc<Store>,
    scope: Scope,
    filter: Filter,
    responder: Responder<T>,
    to_response: fn(i64, HistoryEntry) -> T,
}

impl<T: Send + 'static> Feed<T> {
    /// Sends what changes after the revision `after`, for as long as the client listens.
    async fn follow(&self, mut after: i64) -> Result<()> {
        let mut revision = self.store.watch_revision();
        loop {
            let latest = *revision.borrow_and_update();
            let last_sent = self.send_pages(Store::changes, after).await?;
            // Skipping to `latest` saves looking through the changes of other scopes again.
            after = last_sent.max(latest);
            let changed = async { Ok(revision.changed().await.ok()) };
            self.responder.until_closed(changed).await?;
        }
    }

    /// Returns the position at which the last page ended.
    async fn send_pages(&self, read_page: ReadPage, mut after: i64) -> Result<i64> {
        loop {
            let entries = read_page(&self.store, &self.scope, &self.filter, after)?;
            if entries.is_empty() {
                return Ok(after);
            }
            for (position, entry) in entries {
                let visible = if self.filter.for_end_user {
                    end_user_view(entry)
                } else {
                    Some(entry)
                };
                if let Some(entry) = visible {
                    let response = (self.to_response)(position, entry);
                    self.responder.send(response).await?;
                }
                after = position;
            }
        }
    }
}

/// An end user sees what the tool's `activity` says, and never the rules or who decided.
fn end_user_view(entry: HistoryEntry) -> Option<HistoryEntry> {
    let status_only = HistoryEntry {
        call_id: entry.call_id,
        sandbox: entry.sandbox,
        tool: entry.tool,
        status: entry.status,
        started_ms: entry.started_ms,
        ended_ms: entry.ended_ms,
        parent_call_id: entry.parent_call_id,
        activity: entry.activity,
        ..Default::default()
    };
    match status_only.activity.as_deref()? {
        "status" => Some(status_only),
        "full" => Some(HistoryEntry {
            summary: entry.summary,
            outcome: entry.outcome,
            arguments_json: entry.arguments_json,
            ..status_only
        }),
        _ => None,
    }
}
