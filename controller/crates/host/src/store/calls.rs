//! The rows of calls.

use std::path::PathBuf;

use prost::Message;
use rusqlite::{Connection, OptionalExtension, Row, params};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{HistoryEntry, ToolResult},
};
use tokio::sync::watch;

use super::{Entry, Status, Store};
use crate::{
    lock,
    principal::{Principal, Role},
    stamp::now_ms,
};

/// A page of history ends at whichever comes first.
const PAGE_ENTRIES: usize = 500;
const PAGE_BYTES: usize = 4 << 20;

/// What may wait in memory while the history cannot be written.
const MAX_BACKLOG_ENTRIES: usize = 10_000;
const MAX_BACKLOG_BYTES: usize = 64 << 20;

const COLUMNS: &str = "id, sandbox, tool, summary, status, decision, decided_by, started_ms, ended_ms, outcome, arguments, \
                       rule, actor, team, parent, activity";

/// Whose calls.
pub enum Scope {
    All,
    Team(String),
    Sandbox(String),
    /// Those of a sandbox that its model may see.
    Model(String),
}

impl Scope {
    /// All that they can see.
    pub fn of(principal: &Principal) -> Self {
        match principal.role {
            Role::Caller => Self::Model(principal.sandbox.clone().unwrap_or_default()),
            _ => principal.team.clone().map_or(Self::All, Self::Team),
        }
    }

    /// A condition, and the value of its `?2`.
    fn condition(&self) -> (&'static str, Option<&str>) {
        match self {
            Self::All => ("?2 IS NULL", None),
            Self::Team(team) => ("team = ?2", Some(team)),
            Self::Sandbox(id) => ("sandbox = ?2", Some(id)),
            Self::Model(id) => ("sandbox = ?2 AND NOT by_host", Some(id)),
        }
    }
}

/// The whole output of a call.
pub enum Body {
    Text(String),
    File(PathBuf),
}

impl Store {
    /// Records an entry. If that fails for the end of a call whose start is on record, the end goes to the backlog.
    pub fn save(&self, entry: &Entry) -> Result<()> {
        self.write_entry(entry, || {
            entry.ended.is_some() && matches!(self.standing(&entry.sandbox, &entry.id), Ok(Some(_)))
        })
    }

    /// Records the start of a command that runs even if it cannot be recorded, so that an operator can clear a full
    /// disk or save work from it. The entry then goes to the backlog, which [`history_warning`] reports.
    ///
    /// [`history_warning`]: Self::history_warning
    pub fn begin(&self, entry: &Entry) {
        self.save_or_defer(entry);
    }

    /// Tries to write the backlog. Returns a warning for the user if some of it is still not on record.
    pub fn history_warning(&self) -> Option<String> {
        let failure = self.write_backlog(&mut lock(&self.unsaved)).err()?;
        Some(format!(
            "the history cannot be written, so recent commands are missing from it ({}). Check that the controller's \
             disk has room: they are added once it has, unless the controller stops first",
            failure.message
        ))
    }

    fn save_or_defer(&self, entry: &Entry) {
        if let Err(failure) = self.write_entry(entry, || true) {
            tracing::error!("call {} was not recorded: {}", entry.id, failure.message);
        }
    }

    /// `may_defer` says whether an entry that cannot be written goes to the backlog.
    fn write_entry(&self, entry: &Entry, may_defer: impl FnOnce() -> bool) -> Result<()> {
        if entry.ended.is_some() {
            (self.observer)(entry);
        }
        // The lock is held throughout, so that an older state of this entry is never written over this one.
        let mut backlog = lock(&self.unsaved);
        // The backlog goes first, to keep the history in order. `history_warning` reports a failure of it.
        let _ = self.write_backlog(&mut backlog);
        let saved = self.change(|database, revision| upsert(database, revision, entry));
        let older_state = backlog.iter().position(|waiting| waiting.id == entry.id);
        match older_state {
            Some(index) if saved.is_ok() => drop(backlog.remove(index)),
            Some(index) => backlog[index] = entry.clone(),
            None if saved.is_err() && has_room(&backlog, entry) && may_defer() => {
                backlog.push(entry.clone())
            }
            None => {}
        }
        if saved.is_err() {
            // A caller that waits for this result finds it in the backlog.
            self.revision.send_modify(|_| {});
        }
        saved
    }

    /// Writes the entries that wait, oldest first, up to the first that fails.
    fn write_backlog(&self, backlog: &mut Vec<Entry>) -> Result<()> {
        while let Some(entry) = backlog.first() {
            self.change(
                |database, revision| match upsert(database, revision, entry) {
                    // The entry's sandbox is not in the store, so the entry can never be written.
                    Err(rusqlite::Error::SqliteFailure(error, _))
                        if error.extended_code.get()
                            == rusqlite::ffi::SQLITE_CONSTRAINT_FOREIGNKEY =>
                    {
                        Ok(0)
                    }
                    written => written,
                },
            )?;
            backlog.remove(0);
        }
        Ok(())
    }

    /// Saves a new call, unless one with its key is on record. Returns the ID of that one.
    pub fn claim(&self, entry: &Entry) -> Result<Option<String>> {
        let Some(key) = &entry.key else {
            return Ok(None);
        };
        let mut earlier = None;
        self.change(|database, revision| {
            let mut select = database
                .prepare_cached("SELECT id, digest FROM calls WHERE sandbox = ? AND key = ?")?;
            earlier = select
                .query_row([&entry.sandbox, &key.text], |row| {
                    <(String, String)>::try_from(row)
                })
                .optional()?;
            if earlier.is_some() {
                Ok(0)
            } else {
                upsert(database, revision, entry)
            }
        })?;
        earlier
            .map(|(id, digest)| key.check(&digest).map(|()| id))
            .transpose()
    }

    /// Ends the entry of a command. What it records has happened, so if it cannot be written it goes to the backlog.
    pub fn conclude(&self, mut entry: Entry, outcome: Result<&str, &Failure>) {
        match outcome {
            Ok(outcome) => entry.end(Status::Ok, outcome),
            Err(failure) => entry.end(Status::Error, &failure.message),
        }
        self.save_or_defer(&entry);
    }

    /// The calls that an earlier controller left open. One that can be asked about again has the hash of what was shown.
    pub fn open_calls(&self) -> Result<Vec<(HistoryEntry, Option<String>)>> {
        let select = format!(
            "SELECT {COLUMNS}, iif(status = 'pending', shown, NULL) AS shown FROM calls WHERE ended_ms IS NULL ORDER BY number"
        );
        self.with(|database| {
            database
                .prepare(&select)?
                .query_map([], |row| Ok((history_entry(row)?, row.get("shown")?)))?
                .collect()
        })
    }

    /// Ends one of those.
    pub fn cut_off(&self, result: &ToolResult) -> Result<()> {
        let outcome = result.error.as_ref().map(|error| &error.reason);
        let update = "UPDATE calls SET revision = ?, status = ?, ended_ms = ?, outcome = ?, body_bytes = 0, result = ? WHERE id = ?";
        let _ = std::fs::remove_file(self.output_path(&result.call_id));
        self.change(|database, revision| {
            database.execute(
                update,
                params![
                    revision,
                    result.status,
                    now_ms(),
                    outcome,
                    result.encode_to_vec(),
                    result.call_id
                ],
            )
        })
    }

    /// The next page of calls in the order that they began, each with the `after` that reads on from it.
    pub fn history(&self, scope: &Scope, after: i64) -> Result<Vec<(i64, HistoryEntry)>> {
        self.page("number", scope, after)
    }

    /// The next page of calls that changed after a revision, each with its own.
    pub fn changes(&self, scope: &Scope, after: i64) -> Result<Vec<(i64, HistoryEntry)>> {
        self.page("revision", scope, after)
    }

    /// A model's own calls that have ended, newest first, without their arguments.
    pub fn past_calls(
        &self,
        sandbox: &str,
        tool: Option<&str>,
        skip: u64,
        most: u64,
    ) -> Result<Vec<HistoryEntry>> {
        let select = format!(
            "SELECT {} FROM calls WHERE sandbox = ?1 AND NOT by_host AND result IS NOT NULL AND tool = coalesce(?2, tool)
             ORDER BY number DESC LIMIT ?3 OFFSET ?4",
            COLUMNS.replace("arguments", "''")
        );
        let values = (sandbox, tool, most as i64, skip.min(1 << 62) as i64);
        self.with(|database| {
            database
                .prepare_cached(&select)?
                .query_map(values, history_entry)?
                .collect()
        })
    }

    pub fn watch_revision(&self) -> watch::Receiver<i64> {
        self.revision.subscribe()
    }

    /// The whole ID of the one call that starts with `prefix`.
    pub fn find_call(&self, scope: &Scope, prefix: &str) -> Result<String> {
        let (whose, owner) = scope.condition();
        let select = format!(
            "SELECT id FROM calls WHERE ?1 != '' AND id >= ?1 AND id < ?1 || '~' AND +{whose} LIMIT 2"
        );
        let mut found: Vec<String> = self.with(|database| {
            database
                .prepare_cached(&select)?
                .query_map((prefix, owner), |row| row.get(0))?
                .collect()
        })?;
        let hint = "`sandboxctl log` lists the calls";
        match (found.pop(), found.pop()) {
            (Some(id), None) => Ok(id),
            (None, _) => Err(Reason::NotFound
                .because(format!("there is no call {prefix:?}"))
                .hint(hint)),
            _ => Err(Reason::AmbiguousMatch
                .because(format!("several calls start with {prefix:?}"))
                .hint(hint)),
        }
    }

    pub async fn await_result(&self, id: &str) -> Result<ToolResult> {
        let mut revision = self.watch_revision();
        loop {
            if let Some(result) = self.result(id)? {
                return Ok(result);
            }
            let _ = revision.changed().await;
        }
    }

    /// Its status and how it ended, if it was made in this sandbox.
    pub fn standing(&self, sandbox: &str, id: &str) -> Result<Option<(String, Option<String>)>> {
        let select = "SELECT status, outcome FROM calls WHERE id = ? AND sandbox = ?";
        self.with(|database| {
            database
                .prepare_cached(select)?
                .query_row([id, sandbox], |row| row.try_into())
                .optional()
        })
    }

    /// `None` until the call has ended.
    pub fn result(&self, id: &str) -> Result<Option<ToolResult>> {
        if let Some((result, _)) = lock(&self.unsaved)
            .iter()
            .find(|entry| entry.id == id)
            .and_then(|entry| entry.result.as_ref())
        {
            return Ok(Some(result.clone()));
        }
        let select = "SELECT ended_ms IS NOT NULL, result FROM calls WHERE id = ?";
        match self.with(|database| {
            database
                .prepare_cached(select)?
                .query_row([id], |row| <(bool, Option<Vec<u8>>)>::try_from(row))
        })? {
            (false, _) => Ok(None),
            (true, Some(result)) => decode(&result).map(Some),
            (true, None) => Err(Reason::InvalidInput
                .because(format!(
                    "{id} is a command, and only tool calls have results"
                ))
                .hint("`sandboxctl log` shows how it ended")),
        }
    }

    /// The output of a call that has ended.
    pub fn body(&self, result: &ToolResult) -> Result<Body> {
        let select = "SELECT body_bytes FROM calls WHERE id = ?";
        let bytes: Option<u32> = self.with(|database| {
            database
                .prepare_cached(select)?
                .query_row([&result.call_id], |row| row.get(0))
        })?;
        Ok(match bytes {
            None => Body::File(self.output_path(&result.call_id)),
            Some(bytes) => Body::Text(
                result
                    .text
                    .get(..bytes as usize)
                    .unwrap_or_default()
                    .to_owned(),
            ),
        })
    }

    fn change(
        &self,
        write: impl FnOnce(&Connection, i64) -> rusqlite::Result<usize>,
    ) -> Result<()> {
        self.with(|database| {
            let revision = *self.revision.borrow() + 1;
            write(database, revision)?;
            self.revision.send_replace(revision);
            Ok(())
        })
    }

    fn page(&self, order: &str, scope: &Scope, after: i64) -> Result<Vec<(i64, HistoryEntry)>> {
        let (whose, owner) = scope.condition();
        let select = format!(
            "SELECT {COLUMNS}, {order} FROM calls WHERE {order} > ?1 AND {whose} ORDER BY {order}"
        );
        self.with(|database| {
            let (mut statement, mut page, mut bytes) =
                (database.prepare_cached(&select)?, Vec::new(), 0);
            let mut rows = statement.query(params![after, owner])?;
            while let Some(row) = rows
                .next()?
                .filter(|_| page.len() < PAGE_ENTRIES && bytes < PAGE_BYTES)
            {
                let entry = history_entry(row)?;
                bytes += entry.arguments_json.len();
                page.push((row.get(order)?, entry));
            }
            Ok(page)
        })
    }
}

/// The result of a tool call always has room, since a caller may be waiting for it. No new call starts meanwhile.
fn has_room(backlog: &[Entry], entry: &Entry) -> bool {
    let bytes: usize = backlog.iter().map(|waiting| waiting.arguments.len()).sum();
    entry.result.is_some() || (backlog.len() < MAX_BACKLOG_ENTRIES && bytes < MAX_BACKLOG_BYTES)
}

fn upsert(database: &Connection, revision: i64, entry: &Entry) -> rusqlite::Result<usize> {
    let upsert = "INSERT INTO calls (id, revision, sandbox, tool, summary, status, decision, decided_by, started_ms, ended_ms,
                      outcome, body_bytes, result, arguments, rule, shown, team, actor, key, digest, parent, activity, by_host)
                  VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19, ?20,
                      ?21, ?22, ?23)
                  ON CONFLICT (id) DO UPDATE SET revision = ?2, summary = ?5, status = ?6, decision = ?7, decided_by = ?8,
                      ended_ms = ?10, outcome = ?11, body_bytes = ?12, result = ?13, rule = ?15, shown = ?16, activity = ?22";
    let (ended_ms, outcome) = entry
        .ended
        .as_ref()
        .map(|(time, outcome)| (time, outcome))
        .unzip();
    let (key, digest) = entry
        .key
        .as_ref()
        .map(|key| (&key.text, &key.digest))
        .unzip();
    let result = entry
        .result
        .as_ref()
        .map(|(result, _)| result.encode_to_vec());
    let body_bytes = entry
        .result
        .as_ref()
        .and_then(|(_, bytes)| bytes.map(|bytes| bytes as i64));
    let Entry {
        id,
        sandbox,
        tool,
        summary,
        decision,
        decided_by,
        started_ms,
        arguments,
        shown,
        team,
        actor,
        ..
    } = entry;
    let (status, rule) = (
        entry.status.name(),
        entry.rule.as_ref().map(|rule| entry.redactor.text(rule)),
    );
    database.prepare_cached(upsert)?.execute(params![
        id,
        revision,
        sandbox,
        tool,
        summary,
        status,
        decision,
        decided_by,
        started_ms,
        ended_ms,
        outcome,
        body_bytes,
        result,
        arguments,
        rule,
        shown,
        team,
        actor,
        key,
        digest,
        entry.parent,
        entry.activity.map(|activity| activity.to_string()),
        entry.by_host
    ])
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
        actor: row.get(12)?,
        team: row.get(13)?,
        parent_call_id: row.get(14)?,
        activity: row.get(15)?,
    })
}

fn decode(result: &[u8]) -> Result<ToolResult> {
    ToolResult::decode(result)
        .map_err(|error| Reason::Internal.because(format!("a stored result is damaged: {error}")))
}
