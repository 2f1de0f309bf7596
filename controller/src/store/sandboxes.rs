//! The rows of sandboxes.

use rusqlite::{Row, params};
use sandboxd_proto::{Reason, Result};

use super::{Store, now_ms};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Creating,
    Ready,
    Removing,
    Removed,
}

impl Phase {
    fn name(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Ready => "ready",
            Self::Removing => "removing",
            Self::Removed => "removed",
        }
    }
}

pub(crate) struct SandboxRow {
    pub id: String,
    pub name: String,
    pub phase: Phase,
    pub spec: String,
    pub created_ms: i64,
}

impl Store {
    pub(crate) fn add_sandbox(&self, row: &SandboxRow) -> Result<()> {
        let insert = "INSERT INTO sandboxes (id, name, phase, spec, created_ms) VALUES (?, ?, ?, ?, ?)";
        let values = params![row.id, row.name, row.phase.name(), row.spec, row.created_ms];
        self.with(|database| database.prepare_cached(insert)?.execute(values).map(drop))
    }

    pub(crate) fn set_spec(&self, id: &str, spec: &str) -> Result<()> {
        self.with(|database| database.execute("UPDATE sandboxes SET spec = ? WHERE id = ?", [spec, id]).map(drop))
    }

    pub(crate) fn set_phase(&self, id: &str, phase: Phase) -> Result<()> {
        let values = params![phase.name(), (phase == Phase::Removed).then(now_ms), id];
        let update = "UPDATE sandboxes SET phase = ?, removed_ms = ? WHERE id = ?";
        self.with(|database| database.prepare_cached(update)?.execute(values).map(drop))
    }

    /// Those that are not yet removed, oldest first.
    pub(crate) fn sandboxes(&self) -> Result<Vec<SandboxRow>> {
        let read = |row: &Row<'_>| {
            let name: String = row.get(2)?;
            let phase = [Phase::Creating, Phase::Removing].into_iter().find(|phase| phase.name() == name);
            let phase = phase.unwrap_or(Phase::Ready);
            Ok(SandboxRow { id: row.get(0)?, name: row.get(1)?, phase, spec: row.get(3)?, created_ms: row.get(4)? })
        };
        let select = "SELECT id, name, phase, spec, created_ms FROM sandboxes WHERE phase != 'removed' ORDER BY rowid";
        self.with(|database| database.prepare(select)?.query_map([], read)?.collect())
    }

    /// The ID of the removed sandbox that last had this name, or of the only one whose ID starts so.
    pub(crate) fn removed_sandbox(&self, wanted: &str) -> Result<Option<String>> {
        let select = "SELECT id, name = ?1 AS named FROM sandboxes
                      WHERE phase = 'removed' AND ?1 != '' AND (named OR instr(id, ?1) = 1)
                      ORDER BY named DESC, rowid DESC LIMIT 2";
        let found: Vec<(String, bool)> =
            self.with(|database| database.prepare(select)?.query_map([wanted], |row| row.try_into())?.collect())?;
        match found.as_slice() {
            [] => Ok(None),
            [(id, _)] | [(id, true), ..] => Ok(Some(id.clone())),
            _ => Err(Reason::AmbiguousMatch
                .because(format!("several sandboxes start with {wanted:?}"))
                .hint("give more of the ID")),
        }
    }

    pub(crate) fn was_a_name(&self, name: &str) -> Result<bool> {
        self.with(|database| database.prepare_cached("SELECT 1 FROM sandboxes WHERE name = ?")?.exists([name]))
    }

    pub(crate) fn set_todos(&self, id: &str, mut todos: serde_json::Value) -> Result<()> {
        self.secrets.redactor().json(&mut todos);
        let todos = &todos.to_string();
        self.with(|database| database.execute("UPDATE sandboxes SET todos = ? WHERE id = ?", [todos, id]).map(drop))
    }

    pub(crate) fn todos(&self, id: &str) -> Result<String> {
        self.with(|database| database.query_row("SELECT todos FROM sandboxes WHERE id = ?", [id], |row| row.get(0)))
    }
}
