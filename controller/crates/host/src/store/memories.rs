//! The `memories` and `relations` tables.

use rusqlite::{Row, params};
use sandboxd_proto::{Reason, Result};
use serde::Serialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use unicode_normalization::UnicodeNormalization;

use super::Store;

/// The columns that [`read_memory`] reads, in order.
const COLUMNS: &str = "id, name, entity_type, content, properties, created_ms, updated_ms";
const MAX_MEMORIES_PER_SCOPE: i64 = 1_000_000;

/// A namespace of memories. No lookup crosses from one scope into another.
#[derive(Clone, PartialEq, Eq)]
pub struct MemoryScope {
    pub team: String,
    pub name: String,
}

#[derive(Clone)]
pub struct MemoryRow {
    pub id: String,
    /// An entity has a name, and a plain note has none.
    pub name: Option<String>,
    pub entity_type: String,
    pub content: String,
    pub properties: Map<String, Value>,
    pub created_ms: i64,
    pub updated_ms: i64,
}

/// A directed edge between two memories. `source` and `target` are their IDs.
#[derive(Clone, PartialEq, Serialize)]
pub struct Relation {
    pub source: String,
    pub target: String,
    pub relation_type: String,
    pub description: String,
}

/// Which of a memory's relations to follow.
#[derive(Clone, Copy)]
pub struct Directions {
    pub outgoing: bool,
    pub incoming: bool,
}

/// The key that is unique within a scope: an entity's normalized name, or the hash of a note's content.
fn identity(name: Option<&str>, content: &str) -> String {
    match name {
        Some(name) => format!("={}", name.trim().nfc().collect::<String>().to_lowercase()),
        None => hex::encode(Sha256::digest(content)),
    }
}

impl Store {
    /// Inserts or updates a memory. Fails if the memory is new and its scope is full.
    pub fn put_memory(&self, scope: &MemoryScope, row: &MemoryRow) -> Result<()> {
        let is_new = row.created_ms == row.updated_ms;
        if is_new && self.is_scope_full(scope)? {
            return Err(Reason::LimitExceeded
                .because("this memory is full")
                .hint("forget what no longer holds"));
        }
        let upsert = "
            INSERT INTO memories (id, team, scope, name, identity, entity_type, content, properties, created_ms, updated_ms)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
            ON CONFLICT (id) DO UPDATE SET
                name = excluded.name, identity = excluded.identity, entity_type = excluded.entity_type,
                content = excluded.content, properties = excluded.properties, updated_ms = excluded.updated_ms";
        let identity = identity(row.name.as_deref(), &row.content);
        let properties = Value::from(row.properties.clone()).to_string();
        let values = params![
            row.id,
            scope.team,
            scope.name,
            row.name,
            identity,
            row.entity_type,
            row.content,
            properties,
            row.created_ms,
            row.updated_ms
        ];
        self.execute(upsert, values)
    }

    fn is_scope_full(&self, scope: &MemoryScope) -> Result<bool> {
        // Counting is slow, so it is skipped while the whole table is below the limit.
        let select = "SELECT iif(max(rowid) < ?3, 0, (SELECT count(*) FROM memories WHERE team = ?1 AND scope = ?2))
                      FROM memories";
        let values = (&scope.team, &scope.name, MAX_MEMORIES_PER_SCOPE);
        let count: i64 = self.query_one(select, values, |row| row.get(0))?;
        Ok(count >= MAX_MEMORIES_PER_SCOPE)
    }

    /// Deletes a memory and its relations.
    pub fn delete_memory(&self, scope: &MemoryScope, id: &str) -> Result<()> {
        let delete = "DELETE FROM memories WHERE team = ? AND scope = ? AND id = ?";
        self.execute(delete, [&scope.team, &scope.name, id])
    }

    /// Finds a memory by its ID, or else an entity by its name.
    pub fn memory(&self, scope: &MemoryScope, id_or_name: &str) -> Result<Option<MemoryRow>> {
        if let Some(row) = self.find_memory_by("id", scope, id_or_name.trim())? {
            return Ok(Some(row));
        }
        self.find_duplicate_memory(scope, Some(id_or_name), "")
    }

    /// Finds the entity with this name or, if `name` is `None`, the note with this content.
    pub fn find_duplicate_memory(
        &self,
        scope: &MemoryScope,
        name: Option<&str>,
        content: &str,
    ) -> Result<Option<MemoryRow>> {
        self.find_memory_by("identity", scope, &identity(name, content))
    }

    fn find_memory_by(
        &self,
        column: &str,
        scope: &MemoryScope,
        value: &str,
    ) -> Result<Option<MemoryRow>> {
        let select =
            format!("SELECT {COLUMNS} FROM memories WHERE team = ? AND scope = ? AND {column} = ?");
        self.query_optional(&select, [&scope.team, &scope.name, value], read_memory)
    }

    /// Calls `visit` with each memory of a scope, oldest first. The database is unlocked between pages, so that calls
    /// can be recorded meanwhile.
    pub fn visit_memories(
        &self,
        scope: &MemoryScope,
        mut visit: impl FnMut(MemoryRow),
    ) -> Result<()> {
        let select = format!(
            "SELECT {COLUMNS}, rowid FROM memories WHERE team = ? AND scope = ? AND rowid > ? ORDER BY rowid LIMIT 1000"
        );
        let mut last_rowid: i64 = 0;
        loop {
            let values = (&scope.team, &scope.name, last_rowid);
            let page =
                self.query_all(&select, values, |row| Ok((read_memory(row)?, row.get(7)?)))?;
            if page.is_empty() {
                return Ok(());
            }
            for (memory, rowid) in page {
                last_rowid = rowid;
                visit(memory);
            }
        }
    }

    /// Inserts a relation, or updates its description. An empty description does not replace the stored one.
    pub fn relate(&self, relation: &Relation) -> Result<()> {
        let upsert = "INSERT INTO relations VALUES (?1, ?2, ?3, ?4)
                      ON CONFLICT DO UPDATE SET description = ?4 WHERE ?4 != ''";
        let values = [
            &relation.source,
            &relation.target,
            &relation.relation_type,
            &relation.description,
        ];
        self.execute(upsert, values)
    }

    /// Returns up to `limit` relations of the memory `id`.
    pub fn relations(
        &self,
        id: &str,
        directions: Directions,
        limit: usize,
    ) -> Result<Vec<Relation>> {
        let select = "SELECT source, target, relation_type, description FROM relations
                      WHERE source = ? OR target = ? LIMIT ?";
        // NULL equals nothing, which turns a direction off.
        let source = directions.outgoing.then_some(id);
        let target = directions.incoming.then_some(id);
        self.query_all(select, (source, target, limit as i64), read_relation)
    }
}

fn read_relation(row: &Row<'_>) -> rusqlite::Result<Relation> {
    Ok(Relation {
        source: row.get(0)?,
        target: row.get(1)?,
        relation_type: row.get(2)?,
        description: row.get(3)?,
    })
}

fn read_memory(row: &Row<'_>) -> rusqlite::Result<MemoryRow> {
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
