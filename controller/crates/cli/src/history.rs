//! The `log` and `todos` commands.

use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Result,
    controller::{HistoryEntry, ListTodosRequest, LogRequest, LogResponse},
};
use serde_json::{Value, json};
use tonic::Streaming;

use crate::{
    args::{Log, OutputOptions},
    display,
};

const HEADER: [&str; 7] = [
    "TIME", "CALL", "SANDBOX", "TOOL", "STATUS", "DECISION", "SUMMARY",
];
/// The widths are fixed because the history is streamed, so its columns cannot be measured first.
const WIDTHS: [usize; 7] = [20, 16, 12, 10, 7, 8, 0];

pub(crate) async fn log(client: &Client, args: Log) -> Result<()> {
    if !args.tool.is_empty()
        || !args.status.is_empty()
        || args.since.is_some()
        || args.tail.is_some()
    {
        client.require_current_api("filter the history")?;
    }
    let request = LogRequest {
        sandbox: args.id,
        follow: args.follow,
        for_end_user: args.end_user,
        tools: args.tool,
        statuses: args.status,
        since_ms: args.since.map(|since| since.ms()),
        tail: args.tail,
    };
    let stream = client.history().log(request).await?.into_inner();
    if !args.listing.json {
        print_table(stream).await
    } else if args.follow {
        print_json_lines(stream).await
    } else {
        print_json_array(stream).await
    }
}

async fn next_entry(stream: &mut Streaming<LogResponse>) -> Result<Option<HistoryEntry>> {
    Ok(stream.message().await?.and_then(|response| response.entry))
}

async fn print_table(mut stream: Streaming<LogResponse>) -> Result<()> {
    display::line(&display::format_row(&HEADER.map(str::to_owned), WIDTHS));
    while let Some(entry) = next_entry(&mut stream).await? {
        display::line(&display::format_row(&to_row(entry), WIDTHS));
    }
    Ok(())
}

async fn print_json_lines(mut stream: Streaming<LogResponse>) -> Result<()> {
    while let Some(entry) = next_entry(&mut stream).await? {
        display::json(&to_json(entry));
    }
    Ok(())
}

/// Prints each element as it arrives, so that a long history is never held in memory.
async fn print_json_array(mut stream: Streaming<LogResponse>) -> Result<()> {
    let mut is_empty = true;
    while let Some(entry) = next_entry(&mut stream).await? {
        let prefix = if is_empty { "[" } else { ",\n" };
        let element = display::format_json(&to_json(entry));
        display::write(format!("{prefix}{element}").as_bytes());
        is_empty = false;
    }
    display::line(if is_empty { "[]" } else { "]" });
    Ok(())
}

fn to_row(entry: HistoryEntry) -> [String; 7] {
    let mut summary = entry.summary;
    if let Some(outcome) = entry.outcome {
        summary += &format!(" -> {outcome}");
    }
    if let Some(rule) = entry.rule {
        summary += &match entry.decided_by {
            Some(decider) if decider != "policy" => format!(" [{rule}, then {decider}]"),
            _ => format!(" [{rule}]"),
        };
    }
    [
        display::time(entry.started_ms),
        entry.call_id,
        entry.sandbox,
        entry.tool,
        entry.status,
        entry.decision.unwrap_or_default(),
        summary,
    ]
}

fn to_json(entry: HistoryEntry) -> Value {
    let arguments =
        serde_json::from_str(&entry.arguments_json).unwrap_or(Value::String(entry.arguments_json));
    json!({
        "call_id": entry.call_id,
        "sandbox": entry.sandbox,
        "tool": entry.tool,
        "summary": entry.summary,
        "status": entry.status,
        "decision": entry.decision,
        "decided_by": entry.decided_by,
        "rule": entry.rule,
        "parent_call_id": entry.parent_call_id,
        "actor": entry.actor,
        "team": entry.team,
        "started": display::time(entry.started_ms),
        "duration_ms": entry.ended_ms.map(|ended| ended - entry.started_ms),
        "cpu_time_ms": entry.cpu_time_ms,
        "peak_memory_bytes": entry.peak_memory_bytes,
        "outcome": entry.outcome,
        "arguments": arguments,
    })
}

pub(crate) async fn todos(client: &Client, sandbox: String, listing: OutputOptions) -> Result<()> {
    let request = ListTodosRequest { sandbox };
    let response = client.history().list_todos(request).await?;
    let todos = response.into_inner().todos.into_iter();
    if listing.json {
        let objects = todos.map(|todo| json!({"content": todo.content, "status": todo.status}));
        display::json(&objects.collect());
    } else {
        let rows = todos.map(|todo| [todo.status, todo.content]);
        display::table_with_header(["STATUS", "TASK"], rows);
    }
    Ok(())
}
