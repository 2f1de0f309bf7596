//! The rows of memories and of the relations between them.

use rusqlite::{OptionalExtension, Row, params};
use sandboxd_proto::{Reason, Result};
use serde::Serialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use unicode_normalization::UnicodeNormalization;

use super::Store;

const COLUMNS: &str = "id, name, entity_type, content, properties, created_ms, updated_ms";
const MAX_IN_SCOPE: i64 = 1_000_000;

/// Nothing is found across two of these.
#[derive(Clone, PartialEq, Eq)]
pub struct MemoryScope {
    pub team: String,
    pub name: String,
}

#[derive(Clone)]
pub struct MemoryRow {
    pub id: String,
    /// Only an entity has one.
    pub name: Option<String>,
    pub entity_type: String,
    pub content: String,
    pub properties: Map<String, Value>,
    pub created_ms: i64,
    pub updated_ms: i64,
}

/// Between two IDs.
#[derive(Clone, PartialEq, Serialize)]
pub struct Relation {
    pub source: String,
    pub target: String,
    pub relation_type: String,
    pub description: String,
}

/// What no two in a scope share.
fn identity(name: Option<&str>, content: &str) -> String {
    match name {
        Some(name) => format!("={}", name.trim().nfc().collect::<String>().to_lowercase()),
        None => hex::encode(Sha256::digest(content)),
    }
}

impl Store {
    pub fn put_memory(&self, scope: &MemoryScope, row: &MemoryRow) -> Result<()> {
        let upsert = "INSERT INTO memories VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
                      ON CONFLICT (id) DO UPDATE SET name = ?4, identity = ?5, entity_type = ?6, content = ?7, properties = ?8, updated_ms = ?10";
        let MemoryRow {
            id,
            name,
            entity_type,
            content,
            properties,
            created_ms,
            updated_ms,
        } = row;
        let (identity, properties) = (
            identity(name.as_deref(), content),
            Value::from(properties.clone()).to_string(),
        );
        // Counting takes long, and no scope can be full before the table is.
        let count = "SELECT iif(max(rowid) < ?3, 0, (SELECT count(*) FROM memories WHERE team = ?1 AND scope = ?2)) FROM memories";
        let values = (&scope.team, &scope.name, MAX_IN_SCOPE);
        if created_ms == updated_ms
            && self.with(|database| {
                database
                    .prepare_cached(count)?
                    .query_row(values, |row| row.get::<_, i64>(0))
            })? >= MAX_IN_SCOPE
        {
            return Err(Reason::LimitExceeded
                .because("this memory is full")
                .hint("forget what no longer holds"));
        }
        let values = params![
            id,
            scope.team,
            scope.name,
            name,
            identity,
            entity_type,
            content,
            properties,
            created_ms,
            updated_ms
        ];
        self.with(|database| database.prepare_cached(upsert)?.execute(values).map(drop))
    }

    /// Its relations go with it.
    pub fn forget_memory(&self, scope: &MemoryScope, id: &str) -> Result<()> {
        self.with(|database| {
            database
                .execute(
                    "DELETE FROM memories WHERE team = ? AND scope = ? AND id = ?",
                    [&scope.team, &scope.name, id],
                )
                .map(drop)
        })
    }

    /// By its ID, or an entity by its name.
    pub fn memory(&self, scope: &MemoryScope, wanted: &str) -> Result<Option<MemoryRow>> {
        self.memory_with("id", scope, wanted.trim())?.map_or_else(
            || self.same_memory(scope, Some(wanted), ""),
            |row| Ok(Some(row)),
        )
    }

    /// The entity of this name, or with none the memory of this content.
    pub fn same_memory(
        &self,
        scope: &MemoryScope,
        name: Option<&str>,
        content: &str,
    ) -> Result<Option<MemoryRow>> {
        self.memory_with("identity", scope, &identity(name, content))
    }

    fn memory_with(
        &self,
        column: &str,
        scope: &MemoryScope,
        value: &str,
    ) -> Result<Option<MemoryRow>> {
        let select =
            format!("SELECT {COLUMNS} FROM memories WHERE team = ? AND scope = ? AND {column} = ?");
        self.with(|database| {
            database
                .prepare_cached(&select)?
                .query_row([&scope.team, &scope.name, value], memory_row)
                .optional()
        })
    }

    /// Oldest first. It reads in pages, so that calls can be recorded meanwhile.
    pub fn each_memory(&self, scope: &MemoryScope, mut take: impl FnMut(MemoryRow)) -> Result<()> {
        let select = format!(
            "SELECT {COLUMNS}, rowid FROM memories WHERE team = ? AND scope = ? AND rowid > ? ORDER BY rowid LIMIT 1000"
        );
        let mut after = 0;
        loop {
            let read = |row: &Row<'_>| Ok((memory_row(row)?, row.get(7)?));
            let page: Vec<(MemoryRow, i64)> = self.with(|database| {
                database
                    .prepare_cached(&select)?
                    .query_map((&scope.team, &scope.name, after), read)?
                    .collect()
            })?;
            let Some((_, last)) = page.last() else {
                return Ok(());
            };
            after = *last;
            page.into_iter().for_each(|(row, _)| take(row));
        }
    }

    pub fn relate(
        &self,
        Relation {
            source,
            target,
            relation_type,
            description,
        }: &Relation,
    ) -> Result<()> {
        let upsert = "INSERT INTO relations VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET description = ?4 WHERE ?4 != ''";
        self.with(|database| {
            database
                .execute(upsert, [source, target, relation_type, description])
                .map(drop)
        })
    }

    /// Up to `most` of those that leave a memory, that come to it, or both.
    pub fn relations(
        &self,
        id: &str,
        (outgoing, incoming): (bool, bool),
        most: usize,
    ) -> Result<Vec<Relation>> {
        let select = "SELECT source, target, relation_type, description FROM relations WHERE source = ? OR target = ? LIMIT ?";
        let read = |row: &Row<'_>| {
            Ok(Relation {
                source: row.get(0)?,
                target: row.get(1)?,
                relation_type: row.get(2)?,
                description: row.get(3)?,
            })
        };
        self.with(|database| {
            database
                .prepare_cached(select)?
                .query_map(
                    (outgoing.then_some(id), incoming.then_some(id), most as i64),
                    read,
                )?
                .collect()
        })
    }
}

fn memory_row(row: &Row<'_>) -> rusqlite::Result<MemoryRow> {
    Ok(MemoryRow {
        id: row.get(0)?,
        name: row.get(1)?,
        entity_type: row.get(2)?,
        content: row.get(3)?,
        properties: serde_json::from_str(row.get_ref(4)?.as_str()?).unwrap_or_default(),
        created_ms: row.get(5)?,
        updated_ms: row.get(6)?,
    })
}
