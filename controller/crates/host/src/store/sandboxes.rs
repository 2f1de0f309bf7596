//! The rows of sandboxes.

use rusqlite::{OptionalExtension, Row, params};
use sandboxd_proto::{Reason, Result};

use super::{Key, Store, now_ms};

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
}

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

/// The JSON that a sandbox's agents keep with it.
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
    /// A sandbox that was warm in a pool has a row already. The key is stored only once the sandbox is kept.
    pub fn put_sandbox(&self, row: &SandboxRow) -> Result<()> {
        let insert = "REPLACE INTO sandboxes (id, name, team, phase, spec, labels, life, created_ms) VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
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
        self.with(|database| database.prepare_cached(insert)?.execute(values).map(drop))
    }

    pub fn keep_sandbox(&self, id: &str, key: Option<&Key>) -> Result<()> {
        let (key, digest) = key.map(|key| (&key.text, &key.digest)).unzip();
        let update = "UPDATE sandboxes SET phase = 'ready', key = ?, digest = ? WHERE id = ? AND phase = 'creating'";
        self.with(|database| {
            database
                .prepare_cached(update)?
                .execute((key, digest, id))
                .map(drop)
        })
    }

    /// For one that nobody ever had.
    pub fn forget_sandbox(&self, id: &str) -> Result<()> {
        self.with(|database| {
            database
                .execute("DELETE FROM sandboxes WHERE id = ?", [id])
                .map(drop)
        })
    }

    /// The ID of the sandbox that a key made, even if it is gone.
    pub fn made_by(&self, team: &str, key: &Key) -> Result<Option<String>> {
        let select = "SELECT id, digest FROM sandboxes WHERE team = ? AND key = ?";
        let found: Option<(String, String)> = self.with(|database| {
            database
                .prepare_cached(select)?
                .query_row([team, &key.text], |row| row.try_into())
                .optional()
        })?;
        found
            .map(|(id, digest)| key.check(&digest).map(|()| id))
            .transpose()
    }

    pub fn set_life(&self, id: &str, life: &str) -> Result<()> {
        self.with(|database| {
            database
                .prepare_cached("UPDATE sandboxes SET life = ? WHERE id = ?")?
                .execute([life, id])
                .map(drop)
        })
    }

    pub fn set_spec(&self, id: &str, spec: &str) -> Result<()> {
        self.with(|database| {
            database
                .execute("UPDATE sandboxes SET spec = ? WHERE id = ?", [spec, id])
                .map(drop)
        })
    }

    pub fn set_phase(&self, id: &str, phase: Phase) -> Result<()> {
        let values = params![phase.name(), (phase == Phase::Removed).then(now_ms), id];
        let update = "UPDATE sandboxes SET phase = ?, removed_ms = ? WHERE id = ?";
        self.with(|database| database.prepare_cached(update)?.execute(values).map(drop))
    }

    /// Those that are not yet removed, oldest first.
    pub fn sandboxes(&self) -> Result<Vec<SandboxRow>> {
        let read = |row: &Row<'_>| {
            let name: String = row.get(2)?;
            let phase = [Phase::Creating, Phase::Removing]
                .into_iter()
                .find(|phase| phase.name() == name);
            let phase = phase.unwrap_or(Phase::Ready);
            let key = row
                .get::<_, Option<_>>(8)?
                .zip(row.get(9)?)
                .map(|(text, digest)| Key { text, digest });
            let [id, name, team, spec, labels, life] =
                [0, 1, 3, 4, 5, 6].map(|column| row.get(column));
            Ok(SandboxRow {
                id: id?,
                name: name?,
                team: team?,
                phase,
                spec: spec?,
                labels: labels?,
                life: life?,
                key,
                created_ms: row.get(7)?,
            })
        };
        let select = "SELECT id, name, phase, team, spec, labels, life, created_ms, key, digest FROM sandboxes
                      WHERE phase != 'removed' ORDER BY rowid";
        self.with(|database| database.prepare(select)?.query_map([], read)?.collect())
    }

    /// The ID of the removed sandbox that last had this name, or of the only one whose ID starts so.
    pub fn removed_sandbox(
        &self,
        wanted: &str,
        team: &str,
        id_of_any_team: bool,
    ) -> Result<Option<String>> {
        let select = "SELECT id, name = ?1 AND team = ?2 AS named FROM sandboxes
                      WHERE phase IN ('removing', 'removed') AND (team = ?2 OR ?3) AND (named OR length(?1) >= 6 AND instr(id, ?1) = 1)
                      ORDER BY named DESC, rowid DESC LIMIT 2";
        let found: Vec<(String, bool)> = self.with(|database| {
            database
                .prepare(select)?
                .query_map((wanted, team, id_of_any_team), |row| row.try_into())?
                .collect()
        })?;
        match found.as_slice() {
            [] => Ok(None),
            [(id, _)] | [(id, true), ..] => Ok(Some(id.clone())),
            _ => Err(Reason::AmbiguousMatch
                .because(format!("several sandboxes start with {wanted:?}"))
                .hint("give more of the ID")),
        }
    }

    pub fn life_and_removal_time(&self, id: &str) -> Result<(String, Option<i64>)> {
        let select = "SELECT life, removed_ms FROM sandboxes WHERE id = ?";
        self.with(|database| database.query_row(select, [id], |row| row.try_into()))
    }

    pub fn was_a_name(&self, name: &str, team: &str) -> Result<bool> {
        let select = "SELECT 1 FROM sandboxes WHERE name = ? AND team = ?";
        self.with(|database| database.prepare_cached(select)?.exists((name, team)))
    }

    pub fn set_notes(&self, id: &str, notes: Notes, json: &str) -> Result<()> {
        let update = format!("UPDATE sandboxes SET {} = ? WHERE id = ?", notes.column());
        self.with(|database| {
            database
                .prepare_cached(&update)?
                .execute([json, id])
                .map(drop)
        })
    }

    pub fn notes(&self, id: &str, notes: Notes) -> Result<String> {
        let select = format!("SELECT {} FROM sandboxes WHERE id = ?", notes.column());
        self.with(|database| database.query_row(&select, [id], |row| row.get(0)))
    }
}
