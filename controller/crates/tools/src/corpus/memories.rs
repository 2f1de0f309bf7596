//! Reads and writes the memories of one scope. The store holds them, and this module keeps their index up to date.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use sandboxctl_host::{
    blocking,
    store::{MemoryRow, MemoryScope, Store},
};
use sandboxd_proto::Result;
use serde_json::Value;
use tokio::sync::OwnedMutexGuard;

use super::{
    Corpora,
    index::{Document, SearchIndex, SearchResults},
};
use crate::model::Model;

/// Exclusive access to the memories of one scope.
pub struct Memory {
    pub scope: MemoryScope,
    store: Arc<Store>,
    /// `None` until the scope is first searched.
    index: OwnedMutexGuard<Option<MemoryIndex>>,
}

pub struct MemoryQuery<'a> {
    /// An empty text or `*` selects the most recently updated memories.
    pub text: &'a str,
    pub limit: usize,
    /// Selects only the memories of this entity type.
    pub kind: Option<&'a str>,
    /// Selects only the memories updated at or after this time.
    pub since_ms: i64,
}

impl Corpora {
    /// Locks the memories of `scope` until the result is dropped.
    pub async fn memory(&self, scope: MemoryScope, store: Arc<Store>) -> Memory {
        let index = self.memories.get_or_default(scope.clone());
        Memory {
            index: index.lock_owned().await,
            scope,
            store,
        }
    }
}

impl Memory {
    /// Stores a memory, replacing any that has the same ID.
    pub fn put(&mut self, row: &MemoryRow) -> Result<()> {
        self.store.put_memory(&self.scope, row)?;
        if let Some(index) = &mut *self.index {
            index.put(row.clone());
        }
        Ok(())
    }

    pub fn forget(&mut self, id: &str) -> Result<()> {
        self.store.delete_memory(&self.scope, id)?;
        if let Some(index) = &mut *self.index {
            index.remove(id);
        }
        Ok(())
    }

    /// Returns the best matches, and a warning if embeddings could not be used for all memories.
    pub async fn search(
        mut self,
        query: MemoryQuery<'_>,
        model: Option<Model<'_>>,
    ) -> Result<(Vec<MemoryRow>, Option<String>)> {
        if self.needs_indexing() {
            self = blocking(move || self.rebuild_index()).await?;
        }
        let index = &mut self.index.get_or_insert_default().documents;
        let filter = |memory: &IndexedMemory| {
            memory.updated_ms >= query.since_ms && query.kind.is_none_or(|kind| memory.kind == kind)
        };
        let results = match query.text.trim() {
            "" | "*" => {
                let mut hits: Vec<_> = index
                    .last_added_first()
                    .filter(|memory| filter(memory))
                    .collect();
                hits.sort_by_key(|memory| Reverse(memory.updated_ms));
                hits.truncate(query.limit);
                SearchResults {
                    hits,
                    warning: None,
                }
            }
            text => {
                let embedder = model.map(|model| (model, &*self.store));
                index.search(text, query.limit, filter, embedder).await
            }
        };
        let mut rows = Vec::new();
        for hit in results.hits {
            if let Some(row) = self.store.memory(&self.scope, &hit.id)? {
                rows.push(row);
            }
        }
        Ok((rows, results.warning))
    }

    fn needs_indexing(&self) -> bool {
        match &*self.index {
            Some(index) => index.documents.needs_rebuild(),
            None => true,
        }
    }

    fn rebuild_index(mut self) -> Result<Self> {
        let mut index = MemoryIndex::default();
        self.store
            .visit_memories(&self.scope, |row| index.put(row))?;
        *self.index = Some(index);
        Ok(self)
    }
}

#[derive(Default)]
pub(super) struct MemoryIndex {
    documents: SearchIndex<IndexedMemory>,
    position_by_id: HashMap<String, usize>,
}

impl MemoryIndex {
    fn put(&mut self, row: MemoryRow) {
        self.remove(&row.id);
        let mut text = row.content;
        for (name, value) in &row.properties {
            text += &match value {
                Value::String(value) => format!("\n{name}: {value}"),
                value => format!("\n{name}: {value}"),
            };
        }
        let position = self.documents.add(IndexedMemory {
            id: row.id.clone(),
            kind: row.entity_type,
            updated_ms: row.updated_ms,
            name: row.name.unwrap_or_default(),
            text,
        });
        self.position_by_id.insert(row.id, position);
    }

    fn remove(&mut self, id: &str) {
        if let Some(position) = self.position_by_id.remove(id) {
            self.documents.remove(position);
        }
    }
}

struct IndexedMemory {
    id: String,
    kind: String,
    updated_ms: i64,
    name: String,
    /// The content, followed by a line for each property.
    text: String,
}

impl Document for IndexedMemory {
    fn title(&self) -> &str {
        &self.name
    }

    fn body(&self) -> &str {
        &self.text
    }
}
