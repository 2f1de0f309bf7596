//! `log` and `todos`.

use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Result,
    controller::{HistoryEntry, ListTodosRequest, LogRequest},
};
use serde_json::{Value, json};

use super::{args::Listing, display};

/// The history may be long and may go on, so its columns cannot be measured first.
const WIDTHS: [usize; 7] = [20, 16, 12, 10, 7, 8, 0];

pub(super) async fn log(client: &Client, request: LogRequest, listing: Listing) -> Result<()> {
    let (follow, mut stream) = (
        request.follow,
        client.history().log(request).await?.into_inner(),
    );
    if !listing.json {
        display::line(&display::row(
            &[
                "TIME", "CALL", "SANDBOX", "TOOL", "STATUS", "DECISION", "SUMMARY",
            ]
            .map(str::to_owned),
            WIDTHS,
        ));
    }
    let mut opening = "[";
    while let Some(entry) = stream.message().await?.and_then(|message| message.entry) {
        match (listing.json, follow) {
            (false, _) => display::line(&display::row(&cells(entry), WIDTHS)),
            (true, true) => display::json(&facts(entry)),
            (true, false) => display::write(
                format!(
                    "{}{}",
                    std::mem::replace(&mut opening, ",\n"),
                    display::json_text(&facts(entry))
                )
                .as_bytes(),
            ),
        }
    }
    if listing.json && !follow {
        display::line(if opening == "[" { "[]" } else { "]" });
    }
    Ok(())
}

pub(super) async fn todos(client: &Client, sandbox: String, listing: Listing) -> Result<()> {
    let todos = client
        .history()
        .list_todos(ListTodosRequest { sandbox })
        .await?
        .into_inner()
        .todos
        .into_iter();
    if listing.json {
        display::json(
            &todos
                .map(|todo| json!({"content": todo.content, "status": todo.status}))
                .collect(),
        );
    } else {
        display::table(
            [["STATUS", "TASK"].map(str::to_owned)]
                .into_iter()
                .chain(todos.map(|todo| [todo.status, todo.content])),
        );
    }
    Ok(())
}

fn cells(entry: HistoryEntry) -> [String; 7] {
    let grounds = entry.rule.map(|rule| {
        format!(
            " [{rule}{}]",
            entry
                .decided_by
                .filter(|by| by != "policy")
                .map(|by| format!(", then {by}"))
                .unwrap_or_default()
        )
    });
    let summary = entry.summary
        + &entry
            .outcome
            .map(|outcome| format!(" -> {outcome}"))
            .unwrap_or_default();
    [
        display::time(entry.started_ms),
        entry.call_id,
        entry.sandbox,
        entry.tool,
        entry.status,
        entry.decision.unwrap_or_default(),
        summary + &grounds.unwrap_or_default(),
    ]
}

fn facts(entry: HistoryEntry) -> Value {
    json!({
        "call_id": entry.call_id,
        "sandbox": entry.sandbox,
        "tool": entry.tool,
        "summary": entry.summary,
        "status": entry.status,
        "decision": entry.decision,
        "decided_by": entry.decided_by, "rule": entry.rule,
        "parent_call_id": entry.parent_call_id,
        "actor": entry.actor,
        "team": entry.team,
        "started": display::time(entry.started_ms),
        "duration_ms": entry.ended_ms.map(|ended| ended - entry.started_ms),
        "outcome": entry.outcome,
        "arguments": serde_json::from_str(&entry.arguments_json).unwrap_or(Value::String(entry.arguments_json)),
    })
}
