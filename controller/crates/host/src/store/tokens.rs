//! The rows of tokens.

use rusqlite::{Row, params};
use sandboxd_proto::{Result, controller::Token};

use super::Store;

pub struct TokenRow {
    pub token: Token,
    pub hash: String,
    /// The ID of the token that made it.
    pub parent: Option<String>,
}

impl Store {
    pub fn add_token(
        &self,
        TokenRow {
            token,
            hash,
            parent,
        }: &TokenRow,
    ) -> Result<()> {
        let Token {
            id,
            name,
            role,
            team,
            sandbox,
            created_ms,
            expires_ms,
        } = token;
        let insert = "INSERT INTO tokens (id, hash, parent, name, role, team, sandbox, created_ms, expires_ms)
                      VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let values = params![
            id, hash, parent, name, role, team, sandbox, created_ms, expires_ms
        ];
        self.with(|database| database.execute(insert, values).map(drop))
    }

    /// Those that it made go with it.
    pub fn remove_token(&self, id: &str) -> Result<()> {
        self.with(|database| {
            database
                .execute("DELETE FROM tokens WHERE id = ?", [id])
                .map(drop)
        })
    }

    /// Oldest first.
    pub fn tokens(&self) -> Result<Vec<TokenRow>> {
        let read = |row: &Row<'_>| {
            let (id, hash, parent, name, role, team, sandbox, created_ms, expires_ms) =
                row.try_into()?;
            Ok(TokenRow {
                token: Token {
                    id,
                    name,
                    role,
                    team,
                    sandbox,
                    created_ms,
                    expires_ms,
                },
                hash,
                parent,
            })
        };
        let select = "SELECT id, hash, parent, name, role, team, sandbox, created_ms, expires_ms FROM tokens ORDER BY rowid";
        self.with(|database| database.prepare(select)?.query_map([], read)?.collect())
    }
}
