//! Writes calls to the history. [`super::history`] reads them.
//!
//! An entry that cannot be written, as on a full disk, may wait in the backlog, which each later write tries first.

use prost::Message;
use rusqlite::{Connection, OptionalExtension, params};
use sandboxd_proto::{Failure, Result, controller::ToolResult};

use super::{Entry, Status, Store, sandboxes::insert_placeholder};
use crate::{lock, time::now_ms};

const MAX_BACKLOG_ENTRIES: usize = 10_000;
const MAX_BACKLOG_BYTES: usize = 64 << 20;

impl Store {
    /// Records an entry. If that fails for the end of a call whose start is on record, the end goes to the backlog.
    pub fn save(&self, entry: &Entry) -> Result<()> {
        let is_end_of_recorded_call = || {
            entry.ended.is_some()
                && matches!(self.call_status(&entry.sandbox, &entry.id), Ok(Some(_)))
        };
        self.write_entry(entry, is_end_of_recorded_call)
    }

    /// Records the start of a command that runs even if it cannot be recorded, so that an operator can clear a full
    /// disk or save work from it. The entry then goes to the backlog, which [`Self::history_warning`] reports.
    pub fn begin(&self, entry: &Entry) {
        self.save_or_defer(entry);
    }

    /// Records the end of a command. The command has already run, so an entry that cannot be written goes to the backlog.
    pub fn conclude(&self, mut entry: Entry, outcome: Result<&str, &Failure>) {
        match outcome {
            Ok(outcome) => entry.end(Status::Ok, outcome),
            Err(failure) => entry.end(Status::Error, &failure.message),
        }
        self.save_or_defer(&entry);
    }

    /// Records a new call under its idempotency key. If an earlier call has that key, records nothing and returns the
    /// earlier call's ID. An entry without a key is not recorded.
    pub fn claim(&self, entry: &Entry) -> Result<Option<String>> {
        let Some(key) = &entry.key else {
            return Ok(None);
        };
        // The lookup and the insert share one lock, so that only one of two concurrent calls gets the key.
        let earlier = self.with_next_revision(|database, revision| {
            let select = "SELECT id, digest FROM calls WHERE sandbox = ? AND key = ?";
            let earlier: Option<(String, String)> = database
                .prepare_cached(select)?
                .query_row([&entry.sandbox, &key.text], |row| row.try_into())
                .optional()?;
            if earlier.is_none() {
                upsert(database, revision, entry)?;
            }
            Ok(earlier)
        })?;
        let Some((id, digest)) = earlier else {
            return Ok(None);
        };
        key.check(&digest)?;
        Ok(Some(id))
    }

    /// Ends one of the [`Self::open_calls`] with `result`, and deletes its partial output.
    pub fn end_interrupted_call(&self, result: &ToolResult) -> Result<()> {
        let update = "UPDATE calls SET revision = ?, status = ?, ended_ms = ?, outcome = ?, body_bytes = 0, result = ?
                      WHERE id = ?";
        let outcome = result.error.as_ref().map(|error| &error.reason);
        let _ = std::fs::remove_file(self.output_path(&result.call_id));
        self.with_next_revision(|database, revision| {
            let encoded = result.encode_to_vec();
            let values = params![
                revision,
                result.status,
                now_ms(),
                outcome,
                encoded,
                result.call_id
            ];
            database.execute(update, values)?;
            Ok(())
        })
    }

    /// Tries to write the backlog. Returns a warning for the user if some of it is still not on record.
    pub fn history_warning(&self) -> Option<String> {
        let failure = self.write_backlog(&mut lock(&self.backlog)).err()?;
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

    /// `may_defer` says whether the entry goes to the backlog if it cannot be written.
    fn write_entry(&self, entry: &Entry, may_defer: impl FnOnce() -> bool) -> Result<()> {
        if entry.ended.is_some() {
            (self.on_call_ended)(entry);
        }
        // The lock is held throughout, so that an older state of this entry is never written over this one.
        let mut backlog = lock(&self.backlog);
        // The backlog goes first, to keep the history in order. `history_warning` reports a failure to write it.
        let _ = self.write_backlog(&mut backlog);
        let saved = self.with_next_revision(|database, revision| upsert(database, revision, entry));
        let older_state = backlog.iter().position(|waiting| waiting.id == entry.id);

        if saved.is_ok() {
            if let Some(index) = older_state {
                backlog.remove(index);
            }
            return Ok(());
        }
        if let Some(index) = older_state {
            backlog[index] = entry.clone();
        } else if fits_in_backlog(&backlog, entry) && may_defer() {
            backlog.push(entry.clone());
        }
        // Wakes any caller that waits for this result, which then finds it in the backlog.
        self.revision.send_modify(|_| {});
        saved
    }

    /// Writes the backlog, oldest entry first, and stops at the first failure.
    fn write_backlog(&self, backlog: &mut Vec<Entry>) -> Result<()> {
        while let Some(entry) = backlog.first() {
            self.with_next_revision(|database, revision| {
                match upsert(database, revision, entry) {
                    // The entry's sandbox is not in the store, so the entry can never be written and is dropped.
                    Err(error) if is_foreign_key_violation(&error) => Ok(()),
                    written => written,
                }
            })?;
            backlog.remove(0);
        }
        Ok(())
    }

    /// Runs `write` with the next revision number. If it succeeds, publishes that revision to the watchers.
    fn with_next_revision<T>(
        &self,
        write: impl FnOnce(&Connection, i64) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.with_database(|database| {
            let revision = *self.revision.borrow() + 1;
            let value = write(database, revision)?;
            self.revision.send_replace(revision);
            Ok(value)
        })
    }
}

/// The result of a tool call always fits, because a caller may be waiting for it. Such results are bounded too, since no
/// new call starts while the history cannot be written.
fn fits_in_backlog(backlog: &[Entry], entry: &Entry) -> bool {
    if entry.result.is_some() {
        return true;
    }
    let bytes: usize = backlog.iter().map(|waiting| waiting.arguments.len()).sum();
    backlog.len() < MAX_BACKLOG_ENTRIES && bytes < MAX_BACKLOG_BYTES
}

fn is_foreign_key_violation(error: &rusqlite::Error) -> bool {
    let rusqlite::Error::SqliteFailure(error, _) = error else {
        return false;
    };
    error.extended_code.get() == rusqlite::ffi::SQLITE_CONSTRAINT_FOREIGNKEY
}

/// Inserts an entry, or updates the columns that can change while its call runs.
fn upsert(database: &Connection, revision: i64, entry: &Entry) -> rusqlite::Result<()> {
    if entry.is_administrative() {
        insert_placeholder(database)?;
    }
    let upsert = "
        INSERT INTO calls (
            id, revision, sandbox, tool, summary, status, decision, decided_by, started_ms, ended_ms, outcome,
            body_bytes, result, arguments, rule, shown, team, actor, key, digest, parent, activity, by_host,
            cpu_time_ms, peak_memory_bytes
        )
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET
            revision = excluded.revision, summary = excluded.summary, status = excluded.status,
            decision = excluded.decision, decided_by = excluded.decided_by, ended_ms = excluded.ended_ms,
            outcome = excluded.outcome, body_bytes = excluded.body_bytes, result = excluded.result,
            rule = excluded.rule, shown = excluded.shown, activity = excluded.activity,
            cpu_time_ms = excluded.cpu_time_ms, peak_memory_bytes = excluded.peak_memory_bytes";
    let ended = entry.ended.as_ref();
    let key = entry.key.as_ref();
    let result = entry.result.as_ref();
    let body_bytes = result.and_then(|(_, body_bytes)| *body_bytes);
    // SQLite's integers are signed, and a daemon can report any number.
    let signed = |value: Option<u64>| i64::try_from(value?).ok();
    database.prepare_cached(upsert)?.execute(params![
        entry.id,
        revision,
        entry.sandbox,
        entry.tool,
        entry.summary,
        entry.status.name(),
        entry.decision,
        entry.decided_by,
        entry.started_ms,
        ended.map(|ended| ended.time_ms),
        ended.map(|ended| &ended.outcome),
        body_bytes.map(|bytes| bytes as i64),
        result.map(|(result, _)| result.encode_to_vec()),
        entry.arguments,
        entry.rule.as_ref().map(|rule| entry.redactor.text(rule)),
        entry.approval_digest,
        entry.team,
        entry.actor,
        key.map(|key| &key.text),
        key.map(|key| &key.digest),
        entry.parent,
        entry.activity.map(|activity| activity.to_string()),
        entry.by_host,
        signed(entry.usage.cpu_time_ms()),
        signed(entry.usage.peak_memory)
    ])?;
    Ok(())
}
