//! The rows of calls.

use std::{path::PathBuf, sync::Arc};

use prost::Message;
use rusqlite::{Connection, OptionalExtension, Row, params};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{HistoryEntry, ToolResult},
};
use tokio::sync::watch;

use super::{Store, new_id, now_ms};
use crate::secrets::Redactor;

/// A page of history ends at whichever comes first.
const PAGE_ENTRIES: usize = 500;
const PAGE_BYTES: usize = 4 << 20;
const MAX_LINE: usize = 200;

const COLUMNS: &str =
    "id, sandbox, tool, summary, status, decision, decided_by, started_ms, ended_ms, outcome, arguments, rule";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Pending,
    Running,
    Ok,
    Error,
    Denied,
}

impl Status {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Ok => "ok",
            Self::Error => "error",
            Self::Denied => "denied",
        }
    }
}

/// One call as it stands. [`Store::save`] records it.
pub(crate) struct Entry {
    pub id: String,
    pub sandbox: String,
    pub tool: String,

    pub status: Status,
    /// `allow`, `ask` or `deny`.
    pub decision: Option<&'static str>,
    /// `policy`, `operator` or `timeout`.
    pub decided_by: Option<&'static str>,
    pub rule: Option<String>,
    /// With how many bytes of its text are the output. Output that was trimmed is in a file.
    pub result: Option<(ToolResult, Option<usize>)>,
    redactor: Arc<Redactor>,
    arguments: String,
    summary: String,
    started_ms: i64,
    ended: Option<(i64, String)>,
}

impl Entry {
    pub(crate) fn summary(&self) -> &str {
        &self.summary
    }

    pub(crate) fn summarize(&mut self, summary: &str) {
        self.summary = one_line(&self.redactor.text(summary));
    }

    /// `outcome` is a few words.
    pub(crate) fn end(&mut self, status: Status, outcome: &str) {
        (self.status, self.ended) = (status, Some((now_ms(), one_line(&self.redactor.text(outcome)))));
    }
}

/// What is cut is always counted, since an operator may decide on this line alone.
fn one_line(text: &str) -> String {
    let text = text.trim();
    let first = text.lines().next().unwrap_or_default();
    let (shown, rest) = text.split_at(first.floor_char_boundary(MAX_LINE));
    if rest.is_empty() { shown.to_owned() } else { format!("{shown} … [{} more characters]", rest.chars().count()) }
}

/// The whole output of a call.
pub(crate) enum Body {
    Text(String),
    File(PathBuf),
}

impl Store {
    /// A call that is not yet saved. All text that it is given is redacted.
    pub(crate) fn entry(&self, sandbox: &str, tool: &str, arguments: &str) -> Result<Entry> {
        let redactor = self.secrets.redactor();
        Ok(Entry {
            id: new_id(8)?,
            sandbox: sandbox.to_owned(),
            tool: one_line(&redactor.text(tool)),
            arguments: redactor.text(arguments).into_owned(),
            status: Status::Running,
            decision: None,
            decided_by: None,
            rule: None,
            result: None,
            summary: String::new(),
            started_ms: now_ms(),
            ended: None,
            redactor,
        })
    }

    /// Something that an operator does, which nobody is asked about.
    pub(crate) fn operator_entry(
        &self,
        sandbox: &str,
        command: &str,
        summary: &str,
        arguments: &serde_json::Value,
    ) -> Result<Entry> {
        let mut entry = Entry {
            decision: Some("allow"),
            decided_by: Some("operator"),
            ..self.entry(sandbox, command, &arguments.to_string())?
        };
        entry.summarize(summary);
        Ok(entry)
    }

    pub(crate) fn save(&self, entry: &Entry) -> Result<()> {
        let upsert =
            "INSERT INTO calls (id, revision, sandbox, tool, summary, status, decision, decided_by, started_ms,
                          ended_ms, outcome, body_bytes, result, arguments, rule)
                      VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15)
                      ON CONFLICT (id) DO UPDATE SET revision = ?2, summary = ?5, status = ?6, decision = ?7,
                          decided_by = ?8, ended_ms = ?10, outcome = ?11, body_bytes = ?12, result = ?13, rule = ?15";
        let (ended_ms, outcome) = entry.ended.as_ref().map(|(time, outcome)| (time, outcome)).unzip();
        let result = entry.result.as_ref().map(|(result, _)| result.encode_to_vec());
        let body_bytes = entry.result.as_ref().and_then(|(_, bytes)| bytes.map(|bytes| bytes as i64));
        self.change(|database, revision| {
            let Entry { id, sandbox, tool, summary, status, decision, decided_by, started_ms, arguments, .. } = entry;
            let (status, rule) = (status.name(), entry.rule.as_ref().map(|rule| entry.redactor.text(rule)));
            database.prepare_cached(upsert)?.execute(params![
                id, revision, sandbox, tool, summary, status, decision, decided_by, started_ms, ended_ms, outcome,
                body_bytes, result, arguments, rule
            ])
        })
    }

    /// Ends an operator's entry. What it records has happened, so a failure to record it is only logged.
    pub(crate) fn conclude(&self, mut entry: Entry, outcome: Result<&str, &Failure>) {
        match outcome {
            Ok(outcome) => entry.end(Status::Ok, outcome),
            Err(failure) => entry.end(Status::Error, &failure.message),
        }
        if let Err(failure) = self.save(&entry) {
            tracing::error!("call {} was not recorded: {}", entry.id, failure.message);
        }
    }

    /// Ends the calls that an earlier controller left open. `result` words the end of one.
    pub(crate) fn end_open_calls(&self, result: impl Fn(&HistoryEntry) -> ToolResult) -> Result<()> {
        let open = self.page("number", "ended_ms IS NULL", None, 0)?;
        for (_, entry) in &open {
            let result = result(entry);
            let outcome = result.error.as_ref().map(|error| &error.reason);
            let update =
                "UPDATE calls SET revision = ?, status = ?, ended_ms = ?, outcome = ?, body_bytes = 0, result = ?
                          WHERE id = ?";
            let _ = std::fs::remove_file(self.output_path(&entry.call_id));
            self.change(|database, revision| {
                database.execute(
                    update,
                    params![revision, result.status, now_ms(), outcome, result.encode_to_vec(), entry.call_id],
                )
            })?;
        }
        if open.is_empty() { Ok(()) } else { self.end_open_calls(result) }
    }

    /// The next page of calls in the order that they began, each with the `after` that reads on from it.
    pub(crate) fn history(&self, sandbox: Option<&str>, after: i64) -> Result<Vec<(i64, HistoryEntry)>> {
        self.page("number", "true", sandbox, after)
    }

    /// The next page of calls that changed after a revision, each with its own.
    pub(crate) fn changes(&self, sandbox: Option<&str>, after: i64) -> Result<Vec<(i64, HistoryEntry)>> {
        self.page("revision", "true", sandbox, after)
    }

    pub(crate) fn watch_revision(&self) -> watch::Receiver<i64> {
        self.revision.subscribe()
    }

    /// The whole ID of the one call that starts with `prefix`.
    pub(crate) fn find_call(&self, prefix: &str) -> Result<String> {
        let select = "SELECT id FROM calls WHERE ?1 != '' AND id >= ?1 AND id < ?1 || '~' LIMIT 2";
        let mut found: Vec<String> =
            self.with(|database| database.prepare(select)?.query_map([prefix], |row| row.get(0))?.collect())?;
        let hint = "`sandboxctl log` lists the calls";
        match (found.pop(), found.pop()) {
            (Some(id), None) => Ok(id),
            (None, _) => Err(Reason::NotFound.because(format!("there is no call {prefix:?}")).hint(hint)),
            _ => Err(Reason::AmbiguousMatch.because(format!("several calls start with {prefix:?}")).hint(hint)),
        }
    }

    /// `None` until the call has ended.
    pub(crate) fn result(&self, id: &str) -> Result<Option<ToolResult>> {
        let select = "SELECT ended_ms IS NOT NULL, result FROM calls WHERE id = ?";
        match self.with(|database| database.query_row(select, [id], |row| <(bool, Option<Vec<u8>>)>::try_from(row)))? {
            (false, _) => Ok(None),
            (true, Some(result)) => decode(&result).map(Some),
            (true, None) => Err(Reason::InvalidInput
                .because(format!("{id} is an operator's command, and only tool calls have results"))
                .hint("`sandboxctl log` shows how it ended")),
        }
    }

    /// The tool and the output of a call that has ended, if it was made in this sandbox.
    pub(crate) fn body(&self, sandbox: &str, id: &str) -> Result<Option<(String, Body)>> {
        let select = "SELECT tool, body_bytes, result FROM calls WHERE id = ? AND sandbox = ? AND result IS NOT NULL";
        let read = |row: &Row<'_>| <(String, Option<u32>, Vec<u8>)>::try_from(row);
        Ok(match self.with(|database| database.prepare_cached(select)?.query_row([id, sandbox], read).optional())? {
            None => None,
            Some((tool, None, _)) => Some((tool, Body::File(self.output_path(id)))),
            Some((tool, Some(bytes), result)) => {
                Some((tool, Body::Text(decode(&result)?.text.get(..bytes as usize).unwrap_or_default().to_owned())))
            }
        })
    }

    fn change(&self, write: impl FnOnce(&Connection, i64) -> rusqlite::Result<usize>) -> Result<()> {
        self.with(|database| {
            let revision = *self.revision.borrow() + 1;
            write(database, revision)?;
            self.revision.send_replace(revision);
            Ok(())
        })
    }

    fn page(
        &self,
        order: &str,
        condition: &str,
        sandbox: Option<&str>,
        after: i64,
    ) -> Result<Vec<(i64, HistoryEntry)>> {
        let whose = if sandbox.is_some() { "sandbox = ?2" } else { "?2 IS NULL" };
        let select = format!(
            "SELECT {COLUMNS}, {order} FROM calls WHERE {order} > ?1 AND {whose} AND {condition} ORDER BY {order}"
        );
        self.with(|database| {
            let (mut statement, mut page, mut bytes) = (database.prepare_cached(&select)?, Vec::new(), 0);
            let mut rows = statement.query(params![after, sandbox])?;
            while let Some(row) = rows.next()?.filter(|_| page.len() < PAGE_ENTRIES && bytes < PAGE_BYTES) {
                let entry = history_entry(row)?;
                bytes += entry.arguments_json.len();
                page.push((row.get(order)?, entry));
            }
            Ok(page)
        })
    }
}

fn history_entry(row: &Row<'_>) -> rusqlite::Result<HistoryEntry> {
    Ok(HistoryEntry {
        call_id: row.get(0)?,
        sandbox: row.get(1)?,
        tool: row.get(2)?,
        summary: row.get(3)?,
        status: row.get(4)?,
        decision: row.get(5)?,
        decided_by: row.get(6)?,
        started_ms: row.get(7)?,
        ended_ms: row.get(8)?,
        outcome: row.get(9)?,
        arguments_json: row.get(10)?,
        rule: row.get(11)?,
    })
}

fn decode(result: &[u8]) -> Result<ToolResult> {
    ToolResult::decode(result).map_err(|error| Reason::Internal.because(format!("a stored result is damaged: {error}")))
}
