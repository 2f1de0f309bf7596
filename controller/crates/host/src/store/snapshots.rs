//! The `snapshots` table.

use rusqlite::{Row, params};
use sandboxd_proto::Result;

use super::Store;

/// The columns that [`read_snapshot`] reads, in order.
const COLUMNS: &str = "id, name, team, sandbox, spec, kept, created_ms, labels, life";

/// A stored snapshot. `spec`, `labels` and `life` are JSON, which the store does not interpret.
pub struct SnapshotRow {
    pub id: String,
    pub name: String,
    pub team: String,
    pub sandbox: String,
    pub spec: String,
    /// False while the snapshot is being created or removed, and for a temporary one that serves a fork.
    pub kept: bool,
    pub created_ms: i64,
    pub labels: String,
    pub life: String,
}

impl Store {
    /// Inserts or replaces a snapshot.
    pub fn put_snapshot(&self, row: &SnapshotRow) -> Result<()> {
        let insert =
            format!("REPLACE INTO snapshots ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)");
        let values = params![
            row.id,
            row.name,
            row.team,
            row.sandbox,
            row.spec,
            row.kept,
            row.created_ms,
            row.labels,
            row.life
        ];
        self.execute(&insert, values)
    }

    pub fn set_snapshot_life(&self, id: &str, life: &str) -> Result<()> {
        self.execute("UPDATE snapshots SET life = ? WHERE id = ?", [life, id])
    }

    pub fn has_snapshot(&self, id: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM snapshots WHERE id = ?", [id])
    }

    pub fn delete_snapshot(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM snapshots WHERE id = ?", [id])
    }

    /// Returns all snapshots, oldest first.
    pub fn snapshots(&self) -> Result<Vec<SnapshotRow>> {
        let select = format!("SELECT {COLUMNS} FROM snapshots ORDER BY created_ms");
        self.query_all(&select, [], read_snapshot)
    }
}

fn read_snapshot(row: &Row<'_>) -> rusqlite::Result<SnapshotRow> {
    Ok(SnapshotRow {
        id: row.get(0)?,
        name: row.get(1)?,
        team: row.get(2)?,
        sandbox: row.get(3)?,
        spec: row.get(4)?,
        kept: row.get(5)?,
        created_ms: row.get(6)?,
        labels: row.get(7)?,
        life: row.get(8)?,
    })
}
