//! Reads calls and their results from the history. [`super::calls`] writes them.

use std::path::PathBuf;

use prost::Message;
use rusqlite::{Params, Row};
use sandboxd_proto::{
    Reason, Result,
    controller::{HistoryEntry, ToolResult},
};
use serde_json::json;
use tokio::sync::watch;

use super::Store;
use crate::{
    lock,
    principal::{Principal, Role},
};

/// A page of history ends at whichever of these limits it reaches first.
const MAX_PAGE_ENTRIES: usize = 500;
const MAX_PAGE_BYTES: usize = 4 << 20;

/// The columns that [`read_entry`] reads, in order.
const COLUMNS: &str = "id, sandbox, tool, summary, status, decision, decided_by, started_ms, ended_ms, outcome, arguments, \
                       rule, actor, team, parent, activity, cpu_time_ms, peak_memory_bytes";

/// The calls that a query covers.
pub enum Scope {
    All,
    Team(String),
    /// The calls of a team, without its administrative entries.
    SandboxesOfTeam(String),
    Sandbox(String),
    /// The calls of a sandbox that its model may see.
    Model(String),
}

impl Scope {
    /// All the calls that `principal` may see.
    pub fn of(principal: &Principal) -> Self {
        match (principal.role, &principal.team) {
            (Role::Caller, _) => Self::Model(principal.sandbox.clone().unwrap_or_default()),
            (Role::Orchestrator, _) => Self::SandboxesOfTeam(principal.own_team().into()),
            (Role::Operator, Some(team)) => Self::Team(team.clone()),
            (Role::Operator, None) => Self::All,
        }
    }

    /// Returns an SQL condition, and the value of the parameter `?2` in it.
    fn condition(&self) -> (&'static str, Option<&str>) {
        match self {
            Self::All => ("?2 IS NULL", None),
            Self::Team(team) => ("team = ?2", Some(team)),
            Self::SandboxesOfTeam(team) => ("team = ?2 AND sandbox != ''", Some(team)),
            Self::Sandbox(id) => ("sandbox = ?2", Some(id)),
            Self::Model(id) => ("sandbox = ?2 AND NOT by_host", Some(id)),
        }
    }
}

/// Narrows a query to some of the calls in its scope. An empty list allows any value.
#[derive(Default)]
pub struct Filter {
    pub tools: Vec<String>,
    pub statuses: Vec<String>,
    pub started_since_ms: i64,
    /// Leaves out the entries of which end users see nothing.
    pub for_end_user: bool,
}

/// The SQL condition of a [`Filter`], whose fields are the parameters `?3` to `?6`.
const FILTER: &str = "(?3 = '[]' OR tool IN (SELECT value FROM json_each(?3))) \
                      AND (?4 = '[]' OR status IN (SELECT value FROM json_each(?4))) \
                      AND started_ms >= ?5 AND (NOT ?6 OR activity IN ('status', 'full'))";

impl Filter {
    /// All the parameters of a query.
    fn parameters<'a>(&self, position: i64, owner: Option<&'a str>) -> impl Params + use<'a> {
        let tools = json!(self.tools).to_string();
        let statuses = json!(self.statuses).to_string();
        (
            position,
            owner,
            tools,
            statuses,
            self.started_since_ms,
            self.for_end_user,
        )
    }
}

/// The whole output of a call.
pub enum Body {
    Text(String),
    File(PathBuf),
}

impl Store {
    /// Returns the next page of calls, in the order that they began. Each comes with the `after` that continues from it.
    pub fn history(
        &self,
        scope: &Scope,
        filter: &Filter,
        after: i64,
    ) -> Result<Vec<(i64, HistoryEntry)>> {
        self.page("number", scope, filter, after)
    }

    /// Returns the next page of calls that changed after the revision `after`. Each comes with its own revision.
    pub fn changes(
        &self,
        scope: &Scope,
        filter: &Filter,
        after: i64,
    ) -> Result<Vec<(i64, HistoryEntry)>> {
        self.page("revision", scope, filter, after)
    }

    /// Returns the `after` with which [`Self::history`] gives only the last `count` calls.
    pub fn start_of_tail(&self, scope: &Scope, filter: &Filter, count: u64) -> Result<i64> {
        let (in_scope, owner) = scope.condition();
        let select = format!(
            "SELECT number FROM calls WHERE {in_scope} AND {FILTER} ORDER BY number DESC LIMIT 1 OFFSET ?1"
        );
        let offset = count.try_into().unwrap_or(i64::MAX);
        let number =
            self.query_optional(&select, filter.parameters(offset, owner), |row| row.get(0))?;
        Ok(number.unwrap_or(0))
    }

    /// Returns a call's tool and its summary, as one line.
    pub fn describe_call(&self, id: &str) -> Result<String> {
        self.query_one(
            "SELECT tool || ': ' || summary FROM calls WHERE id = ?",
            [id],
            |row| row.get(0),
        )
    }

    /// Returns a receiver that is notified of each change to a call.
    pub fn watch_revision(&self) -> watch::Receiver<i64> {
        self.revision.subscribe()
    }

    /// Returns the calls that an earlier controller left open. A call whose request for approval can be repeated comes
    /// with the hash of what that request showed.
    pub fn open_calls(&self) -> Result<Vec<(HistoryEntry, Option<String>)>> {
        let select = format!(
            "SELECT {COLUMNS}, iif(status = 'pending', shown, NULL) AS shown
             FROM calls WHERE ended_ms IS NULL ORDER BY number"
        );
        self.query_all(&select, [], |row| Ok((read_entry(row)?, row.get("shown")?)))
    }

    /// Returns a model's own finished calls, newest first, without their arguments.
    pub fn past_calls(
        &self,
        sandbox: &str,
        tool: Option<&str>,
        offset: u64,
        limit: u64,
    ) -> Result<Vec<HistoryEntry>> {
        let columns = COLUMNS.replace("arguments", "''");
        let select = format!(
            "SELECT {columns} FROM calls
             WHERE sandbox = ?1 AND NOT by_host AND result IS NOT NULL AND tool = coalesce(?2, tool)
             ORDER BY number DESC LIMIT ?3 OFFSET ?4"
        );
        // SQLite's integers are signed.
        let offset = offset.min(1 << 62) as i64;
        self.query_all(&select, (sandbox, tool, limit as i64, offset), read_entry)
    }

    /// Returns the full ID of the only call whose ID starts with `prefix`.
    pub fn find_call(&self, scope: &Scope, prefix: &str) -> Result<String> {
        let (in_scope, owner) = scope.condition();
        // `~` sorts after every hex digit. The unary `+` makes SQLite use the index of IDs, and not that of sandboxes.
        let select = format!(
            "SELECT id FROM calls WHERE ?1 != '' AND id >= ?1 AND id < ?1 || '~' AND +{in_scope} LIMIT 2"
        );
        let ids: Vec<String> = self.query_all(&select, (prefix, owner), |row| row.get(0))?;
        let hint = "`sandboxctl log` lists the calls";
        match ids.as_slice() {
            [id] => Ok(id.clone()),
            [] => Err(Reason::NotFound
                .because(format!("there is no call {prefix:?}"))
                .hint(hint)),
            _ => Err(Reason::AmbiguousMatch
                .because(format!("several calls start with {prefix:?}"))
                .hint(hint)),
        }
    }

    /// Returns a call's status and, once it has ended, its outcome. `None` if the sandbox has no such call.
    pub fn call_status(&self, sandbox: &str, id: &str) -> Result<Option<(String, Option<String>)>> {
        let select = "SELECT status, outcome FROM calls WHERE id = ? AND sandbox = ?";
        self.query_optional(select, [id, sandbox], |row| row.try_into())
    }

    /// Waits until a call has ended, and returns its result.
    pub async fn await_result(&self, id: &str) -> Result<ToolResult> {
        let mut revision = self.watch_revision();
        loop {
            if let Some(result) = self.result(id)? {
                return Ok(result);
            }
            let _ = revision.changed().await;
        }
    }

    /// Returns a call's result, or `None` if the call has not ended.
    pub fn result(&self, id: &str) -> Result<Option<ToolResult>> {
        if let Some(result) = self.result_in_backlog(id) {
            return Ok(Some(result));
        }
        let select = "SELECT ended_ms IS NOT NULL, result FROM calls WHERE id = ?";
        let (has_ended, encoded): (bool, Option<Vec<u8>>) =
            self.query_one(select, [id], |row| row.try_into())?;
        if !has_ended {
            return Ok(None);
        }
        let Some(encoded) = encoded else {
            return Err(Reason::InvalidInput
                .because(format!(
                    "{id} is a command, and only tool calls have results"
                ))
                .hint("`sandboxctl log` shows how it ended"));
        };
        match ToolResult::decode(encoded.as_slice()) {
            Ok(result) => Ok(Some(result)),
            Err(error) => {
                Err(Reason::Internal.because(format!("a stored result is damaged: {error}")))
            }
        }
    }

    /// Returns the whole output of a call that has ended.
    pub fn body(&self, result: &ToolResult) -> Result<Body> {
        let select = "SELECT body_bytes FROM calls WHERE id = ?";
        let length: Option<u32> = self.query_one(select, [&result.call_id], |row| row.get(0))?;
        let Some(length) = length else {
            return Ok(Body::File(self.output_path(&result.call_id)));
        };
        let text = result.text.get(..length as usize).unwrap_or_default();
        Ok(Body::Text(text.to_owned()))
    }

    fn result_in_backlog(&self, id: &str) -> Option<ToolResult> {
        let backlog = lock(&self.backlog);
        let entry = backlog.iter().find(|entry| entry.id == id)?;
        let (result, _) = entry.result.as_ref()?;
        Some(result.clone())
    }

    /// Reads the calls whose `cursor` column is above `after`, in its order. Each comes with its value of that column.
    fn page(
        &self,
        cursor: &str,
        scope: &Scope,
        filter: &Filter,
        after: i64,
    ) -> Result<Vec<(i64, HistoryEntry)>> {
        let (in_scope, owner) = scope.condition();
        let select = format!(
            "SELECT {COLUMNS}, {cursor} FROM calls WHERE {cursor} > ?1 AND {in_scope} AND {FILTER} ORDER BY {cursor}"
        );
        self.with_database(|database| {
            let mut statement = database.prepare_cached(&select)?;
            let mut rows = statement.query(filter.parameters(after, owner))?;
            let mut page = Vec::new();
            let mut bytes = 0;
            while let Some(row) = rows.next()? {
                let entry = read_entry(row)?;
                bytes += entry.arguments_json.len();
                page.push((row.get(cursor)?, entry));
                if page.len() >= MAX_PAGE_ENTRIES || bytes >= MAX_PAGE_BYTES {
                    break;
                }
            }
            Ok(page)
        })
    }
}

fn read_entry(row: &Row<'_>) -> rusqlite::Result<HistoryEntry> {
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
        cpu_time_ms: row.get::<_, Option<i64>>(16)?.map(i64::unsigned_abs),
        peak_memory_bytes: row.get::<_, Option<i64>>(17)?.map(i64::unsigned_abs),
    })
}
