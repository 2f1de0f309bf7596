//! The rows of snapshots.

use rusqlite::{Row, params};
use sandboxd_proto::Result;

use super::Store;

pub struct SnapshotRow {
    pub id: String,
    pub name: String,
    pub team: String,
    pub sandbox: String,
    pub spec: String,
    /// Otherwise it is half made, half removed, or only for a fork.
    pub kept: bool,
    pub created_ms: i64,
}

impl Store {
    pub fn put_snapshot(&self, row: &SnapshotRow) -> Result<()> {
        let insert = "REPLACE INTO snapshots (id, name, team, sandbox, spec, kept, created_ms) VALUES (?, ?, ?, ?, ?, ?, ?)";
        let values = params![
            row.id,
            row.name,
            row.team,
            row.sandbox,
            row.spec,
            row.kept,
            row.created_ms
        ];
        self.with(|database| database.execute(insert, values).map(drop))
    }

    pub fn has_snapshot(&self, id: &str) -> Result<bool> {
        self.with(|database| {
            database
                .prepare("SELECT 1 FROM snapshots WHERE id = ?")?
                .exists([id])
        })
    }

    pub fn forget_snapshot(&self, id: &str) -> Result<()> {
        self.with(|database| {
            database
                .execute("DELETE FROM snapshots WHERE id = ?", [id])
                .map(drop)
        })
    }

    /// Oldest first.
    pub fn snapshots(&self) -> Result<Vec<SnapshotRow>> {
        let read = |row: &Row<'_>| {
            let (id, name, team, sandbox, spec, kept, created_ms) = row.try_into()?;
            Ok(SnapshotRow {
                id,
                name,
                team,
                sandbox,
                spec,
                kept,
                created_ms,
            })
        };
        let select = "SELECT id, name, team, sandbox, spec, kept, created_ms FROM snapshots ORDER BY created_ms";
        self.with(|database| database.prepare(select)?.query_map([], read)?.collect())
    }
}
