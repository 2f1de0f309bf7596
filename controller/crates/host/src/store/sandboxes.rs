//! The `sandboxes` table. A removed sandbox keeps its row until its history is pruned.

use rusqlite::{Connection, Row, params};
use sandboxd_proto::{Reason, Result};

use super::{Key, NO_SANDBOX, NO_TEAM, Store};
use crate::time::now_ms;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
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

    fn from_name(name: &str) -> Self {
        match name {
            "creating" => Self::Creating,
            "removing" => Self::Removing,
            "removed" => Self::Removed,
            _ => Self::Ready,
        }
    }
}

/// A stored sandbox. `spec`, `labels` and `life` are JSON, which the store does not interpret.
#[derive(Default)]
pub struct SandboxRow {
    pub id: String,
    pub name: String,
    pub team: String,
    pub phase: Phase,
    pub spec: String,
    pub labels: String,
    pub life: String,
    pub key: Option<Key>,
    pub created_ms: i64,
}

/// The JSON columns in which a sandbox's agents keep their state.
#[derive(Clone, Copy)]
pub enum Notes {
    Todos,
    Bound,
    Board,
    Conversation,
}

impl Notes {
    fn column(self) -> &'static str {
        match self {
            Self::Todos => "todos",
            Self::Bound => "bound",
            Self::Board => "board",
            Self::Conversation => "conversation",
        }
    }
}

impl Store {
    /// Inserts a sandbox, or replaces the row that it had in a warm pool. `row.key` is not stored until
    /// [`Self::commit_sandbox`].
    pub fn put_sandbox(&self, row: &SandboxRow) -> Result<()> {
        let insert =
            "REPLACE INTO sandboxes (id, name, team, phase, spec, labels, life, created_ms)
                      VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
        let values = params![
            row.id,
            row.name,
            row.team,
            row.phase.name(),
            row.spec,
            row.labels,
            row.life,
            row.created_ms
        ];
        self.execute(insert, values)
    }

    /// Commits a sandbox's creation: moves it from `Creating` to `Ready`, and stores its idempotency key.
    pub fn commit_sandbox(&self, id: &str, key: Option<&Key>) -> Result<()> {
        let update = "UPDATE sandboxes SET phase = 'ready', key = ?, digest = ? WHERE id = ? AND phase = 'creating'";
        let text = key.map(|key| &key.text);
        let digest = key.map(|key| &key.digest);
        self.execute(update, (text, digest, id))
    }

    /// Deletes a sandbox's row and history at once. Use this for a sandbox that was never handed out.
    pub fn delete_sandbox(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM sandboxes WHERE id = ?", [id])
    }

    /// Returns the ID of the sandbox that was created with `key`, even if it has been removed. Fails if the key was used
    /// for a different request.
    pub fn sandbox_by_key(&self, team: &str, key: &Key) -> Result<Option<String>> {
        let select = "SELECT id, digest FROM sandboxes WHERE team = ? AND key = ?";
        let row: Option<(String, String)> =
            self.query_optional(select, [team, &key.text], |row| row.try_into())?;
        let Some((id, digest)) = row else {
            return Ok(None);
        };
        key.check(&digest)?;
        Ok(Some(id))
    }

    pub fn set_life(&self, id: &str, life: &str) -> Result<()> {
        self.execute("UPDATE sandboxes SET life = ? WHERE id = ?", [life, id])
    }

    pub fn set_spec(&self, id: &str, spec: &str) -> Result<()> {
        self.execute("UPDATE sandboxes SET spec = ? WHERE id = ?", [spec, id])
    }

    pub fn set_phase(&self, id: &str, phase: Phase) -> Result<()> {
        let removed_ms = (phase == Phase::Removed).then(now_ms);
        let update = "UPDATE sandboxes SET phase = ?, removed_ms = ? WHERE id = ?";
        self.execute(update, (phase.name(), removed_ms, id))
    }

    /// Returns the sandboxes that have not been removed, oldest first.
    pub fn sandboxes(&self) -> Result<Vec<SandboxRow>> {
        let select = "SELECT id, name, team, phase, spec, labels, life, created_ms, key, digest
                      FROM sandboxes WHERE phase != 'removed' ORDER BY rowid";
        self.query_all(select, [], read_sandbox)
    }

    /// Returns the ID of a removed sandbox: the latest of `team` with this name, or else the only one whose ID has this
    /// prefix of six or more characters. With `id_of_any_team`, the prefix may match another team's sandbox.
    pub fn removed_sandbox(
        &self,
        name_or_id: &str,
        team: &str,
        id_of_any_team: bool,
    ) -> Result<Option<String>> {
        let select = "SELECT id, name = ?1 AND team = ?2 AS matches_name FROM sandboxes
                      WHERE phase IN ('removing', 'removed')
                        AND (team = ?2 OR ?3)
                        AND (matches_name OR (length(?1) >= 6 AND instr(id, ?1) = 1))
                      ORDER BY matches_name DESC, rowid DESC LIMIT 2";
        let values = (name_or_id, team, id_of_any_team);
        let rows: Vec<(String, bool)> = self.query_all(select, values, |row| row.try_into())?;
        let Some((id, matches_name)) = rows.first() else {
            return Ok(None);
        };
        if *matches_name || rows.len() == 1 {
            return Ok(Some(id.clone()));
        }
        Err(Reason::AmbiguousMatch
            .because(format!("several sandboxes start with {name_or_id:?}"))
            .hint("give more of the ID"))
    }

    pub fn life_and_removal_time(&self, id: &str) -> Result<(String, Option<i64>)> {
        let select = "SELECT life, removed_ms FROM sandboxes WHERE id = ?";
        self.query_one(select, [id], |row| row.try_into())
    }

    /// Whether any sandbox of `team` has this name, including the removed ones.
    pub fn name_was_used(&self, name: &str, team: &str) -> Result<bool> {
        let select = "SELECT 1 FROM sandboxes WHERE name = ? AND team = ?";
        self.exists(select, [name, team])
    }

    pub fn set_notes(&self, id: &str, notes: Notes, json: &str) -> Result<()> {
        let update = format!("UPDATE sandboxes SET {} = ? WHERE id = ?", notes.column());
        self.execute(&update, [json, id])
    }

    pub fn notes(&self, id: &str, notes: Notes) -> Result<String> {
        let select = format!("SELECT {} FROM sandboxes WHERE id = ?", notes.column());
        self.query_one(&select, [id], |row| row.get(0))
    }
}

/// Inserts the row of [`NO_SANDBOX`] unless it exists, because the schema requires every entry to refer to a sandbox.
///
/// The row counts as removed and has no team, so no lookup finds it. It has no removal time, so it is never pruned.
pub(super) fn insert_placeholder(database: &Connection) -> rusqlite::Result<()> {
    let insert =
        "INSERT OR IGNORE INTO sandboxes (id, name, team, phase, spec, labels, life, created_ms)
                  VALUES (?, '', ?, 'removed', '{}', '{}', '{}', 0)";
    database.execute(insert, [NO_SANDBOX, NO_TEAM])?;
    Ok(())
}

fn read_sandbox(row: &Row<'_>) -> rusqlite::Result<SandboxRow> {
    let phase: String = row.get(3)?;
    let key = match (row.get(8)?, row.get(9)?) {
        (Some(text), Some(digest)) => Some(Key { text, digest }),
        _ => None,
    };
    Ok(SandboxRow {
        id: row.get(0)?,
        name: row.get(1)?,
        team: row.get(2)?,
        phase: Phase::from_name(&phase),
        spec: row.get(4)?,
        labels: row.get(5)?,
        life: row.get(6)?,
        created_ms: row.get(7)?,
        key,
    })
}
