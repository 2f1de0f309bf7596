//! The `tokens` table. A token's secret is never stored, only its hash.

use rusqlite::{Row, params};
use sandboxd_proto::{Result, controller::Token};

use super::Store;

/// The columns that [`read_token`] reads, in order.
const COLUMNS: &str = "id, name, role, team, sandbox, created_ms, expires_ms, hash, parent";

pub struct TokenRow {
    pub token: Token,
    pub hash: String,
    /// The ID of the token that created this one.
    pub parent: Option<String>,
}

impl Store {
    pub fn add_token(&self, row: &TokenRow) -> Result<()> {
        let insert = format!("INSERT INTO tokens ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)");
        let values = params![
            row.token.id,
            row.token.name,
            row.token.role,
            row.token.team,
            row.token.sandbox,
            row.token.created_ms,
            row.token.expires_ms,
            row.hash,
            row.parent
        ];
        self.execute(&insert, values)
    }

    /// Deletes a token, and every token that descends from it.
    pub fn remove_token(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM tokens WHERE id = ?", [id])
    }

    /// Returns all tokens, oldest first.
    pub fn tokens(&self) -> Result<Vec<TokenRow>> {
        let select = format!("SELECT {COLUMNS} FROM tokens ORDER BY rowid");
        self.query_all(&select, [], read_token)
    }
}

fn read_token(row: &Row<'_>) -> rusqlite::Result<TokenRow> {
    Ok(TokenRow {
        token: Token {
            id: row.get(0)?,
            name: row.get(1)?,
            role: row.get(2)?,
            team: row.get(3)?,
            sandbox: row.get(4)?,
            created_ms: row.get(5)?,
            expires_ms: row.get(6)?,
        },
        hash: row.get(7)?,
        parent: row.get(8)?,
    })
}
