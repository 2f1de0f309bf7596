//! One scope's memories: the store has them, and this keeps their index in step.

use std::{collections::HashMap, sync::Arc};

use sandboxctl_host::{
    blocking,
    store::{MemoryRow, MemoryScope, Store},
};
use sandboxd_proto::Result;
use tokio::sync::OwnedMutexGuard;

use super::{Corpora, Corpus, Text, slot};
use crate::model::Model;

/// Empty until the first search.
#[derive(Default)]
pub(super) struct Recall(Option<Index>);

#[derive(Default)]
struct Index {
    corpus: Corpus<Indexed>,
    /// By ID.
    places: HashMap<String, usize>,
}

struct Indexed {
    id: String,
    kind: String,
    updated_ms: i64,
    name: String,
    text: String,
}

impl Text for Indexed {
    fn parts(&self) -> [&str; 2] {
        [&self.name, &self.text]
    }
}

impl Index {
    fn put(
        &mut self,
        MemoryRow {
            id,
            name,
            entity_type,
            content,
            properties,
            updated_ms,
            ..
        }: MemoryRow,
    ) {
        self.remove(&id);
        let properties = properties.iter().map(|(name, value)| {
            format!(
                "\n{name}: {}",
                value
                    .as_str()
                    .map_or_else(|| value.to_string(), str::to_owned)
            )
        });
        let text = content + &properties.collect::<String>();
        self.places.insert(
            id.clone(),
            self.corpus.add(Indexed {
                id,
                kind: entity_type,
                updated_ms,
                name: name.unwrap_or_default(),
                text,
            }),
        );
    }

    fn remove(&mut self, id: &str) {
        self.places
            .remove(id)
            .into_iter()
            .for_each(|place| self.corpus.remove(place));
    }
}

/// While this lasts, nothing else changes its scope.
pub struct Memory {
    pub scope: MemoryScope,
    store: Arc<Store>,
    recall: OwnedMutexGuard<Recall>,
}

impl Corpora {
    pub async fn memory(&self, scope: MemoryScope, store: Arc<Store>) -> Memory {
        Memory {
            recall: slot(&self.memories, scope.clone()).lock_owned().await,
            scope,
            store,
        }
    }
}

impl Memory {
    /// Takes the place of one with its ID.
    pub fn put(&mut self, row: &MemoryRow) -> Result<()> {
        self.store.put_memory(&self.scope, row)?;
        self.recall
            .0
            .iter_mut()
            .for_each(|index| index.put(row.clone()));
        Ok(())
    }

    pub fn forget(&mut self, id: &str) -> Result<()> {
        self.store.forget_memory(&self.scope, id)?;
        self.recall.0.iter_mut().for_each(|index| index.remove(id));
        Ok(())
    }

    /// The best of those of a `kind` that have changed `since_ms`, or for an empty query the latest. With them comes what
    /// fell short.
    pub async fn search(
        mut self,
        (query, most): (&str, usize),
        (kind, since_ms): (Option<&str>, i64),
        model: Option<Model<'_>>,
    ) -> Result<(Vec<MemoryRow>, Option<String>)> {
        if self
            .recall
            .0
            .as_ref()
            .is_none_or(|index| index.corpus.is_worn())
        {
            self = blocking(move || {
                let mut index = Index::default();
                self.store.each_memory(&self.scope, |row| index.put(row))?;
                self.recall.0 = Some(index);
                Ok(self)
            })
            .await?;
        }
        let corpus = &mut self.recall.0.get_or_insert_default().corpus;
        let wanted =
            |own: &Indexed| own.updated_ms >= since_ms && kind.is_none_or(|kind| own.kind == kind);
        let (hits, gap) = match query.trim() {
            "" | "*" => {
                let mut all = Vec::from_iter(
                    corpus
                        .texts
                        .iter()
                        .rev()
                        .flatten()
                        .filter(|own| wanted(own)),
                );
                all.sort_by_key(|own| std::cmp::Reverse(own.updated_ms));
                (all.into_iter().take(most).collect(), None)
            }
            query => {
                corpus
                    .search(
                        query,
                        most,
                        wanted,
                        model.map(|model| (model, &*self.store)),
                    )
                    .await
            }
        };
        let rows = hits
            .into_iter()
            .filter_map(|hit| self.store.memory(&self.scope, &hit.id).transpose());
        Ok((rows.collect::<Result<_>>()?, gap))
    }
}
