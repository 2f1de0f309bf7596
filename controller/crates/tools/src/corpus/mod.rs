//! Text that lives on the host: memories, the operator's knowledge directories, and skills.
//!
//! Memories and knowledge are searched through an in-memory index, which is built at the first search. [`Corpora`]
//! caches the most recently used indexes.

mod directories;
mod index;
mod knowledge;
mod memories;
mod passages;
mod skills;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use sandboxctl_host::{home::Home, lock, store::MemoryScope};

use self::{knowledge::KnowledgeIndex, memories::MemoryIndex};
pub use self::{
    knowledge::KnowledgeResults,
    memories::{Memory, MemoryQuery},
    skills::Skill,
};

const MAX_CACHED_INDEXES: usize = 32;

pub struct Corpora {
    /// The paths that no model may read, each with a description.
    private_paths: Vec<(PathBuf, &'static str)>,
    /// One of `private_paths`. Unlike the others, its subdirectories are private too.
    state_dir: PathBuf,
    /// Keyed by the list of root directories.
    knowledge: LruCache<Vec<PathBuf>, KnowledgeIndex>,
    /// An entry is `None` until its scope is first searched.
    memories: LruCache<MemoryScope, Option<MemoryIndex>>,
}

impl Corpora {
    pub fn new(home: &Home) -> Self {
        let [(state_dir, _), _config] = home.own_files();
        Self {
            private_paths: home.private_paths(),
            state_dir,
            knowledge: LruCache::new(),
            memories: LruCache::new(),
        }
    }
}

type Shared<T> = Arc<tokio::sync::Mutex<T>>;

struct LruCache<K, V> {
    /// Least recently used first.
    entries: Mutex<Vec<(K, Shared<V>)>>,
}

impl<K: PartialEq, V: Default> LruCache<K, V> {
    fn new() -> Self {
        Self {
            entries: Mutex::default(),
        }
    }

    /// Returns the value for `key`, creating it if needed. Never evicts a value that is in use.
    fn get_or_default(&self, key: K) -> Shared<V> {
        let mut entries = lock(&self.entries);
        let value = match entries.iter().position(|(other, _)| *other == key) {
            Some(position) => entries.remove(position).1,
            None => Shared::default(),
        };
        if entries.len() >= MAX_CACHED_INDEXES
            && let Some(unused) = entries
                .iter()
                .position(|(_, other)| Arc::strong_count(other) == 1)
        {
            entries.remove(unused);
        }
        entries.push((key, value.clone()));
        value
    }
}
