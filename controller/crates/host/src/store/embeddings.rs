//! The `embeddings` table: a cache of vectors, by the hash of the endpoint, the model and the text.

use rusqlite::{Connection, OptionalExtension};
use sandboxd_proto::Result;

use super::Store;
use crate::time::now_ms;

/// An embedding's time of last use is updated at most once a day, so that most lookups write nothing.
const TOUCH_INTERVAL_MS: i64 = 24 * 3600 * 1000;

impl Store {
    /// Returns the cached vector of each hash, in order.
    pub fn embeddings(&self, hashes: &[[u8; 32]]) -> Result<Vec<Option<Vec<f32>>>> {
        self.with_database(|database| {
            let transaction = database.unchecked_transaction()?;
            let vectors = find_and_touch(database, hashes)?;
            transaction.commit()?;
            Ok(vectors)
        })
    }

    pub fn put_embeddings<'a>(
        &self,
        embeddings: impl Iterator<Item = ([u8; 32], &'a Vec<f32>)>,
    ) -> Result<()> {
        self.with_database(|database| {
            let transaction = database.unchecked_transaction()?;
            let mut insert = database.prepare_cached("REPLACE INTO embeddings VALUES (?, ?, ?)")?;
            for (hash, vector) in embeddings {
                insert.execute((hash, encode(vector), now_ms()))?;
            }
            transaction.commit()
        })
    }

    pub(super) fn delete_unused_embeddings(&self, unused_since_ms: i64) -> Result<()> {
        let delete = "DELETE FROM embeddings WHERE used_ms < ?";
        self.execute(delete, [unused_since_ms])
    }
}

fn find_and_touch(
    database: &Connection,
    hashes: &[[u8; 32]],
) -> rusqlite::Result<Vec<Option<Vec<f32>>>> {
    let now = now_ms();
    let mut select =
        database.prepare_cached("SELECT vector, used_ms FROM embeddings WHERE hash = ?")?;
    let mut touch = database.prepare_cached("UPDATE embeddings SET used_ms = ? WHERE hash = ?")?;
    let mut vectors = Vec::with_capacity(hashes.len());
    for hash in hashes {
        let row: Option<(Vec<u8>, i64)> =
            select.query_row([hash], |row| row.try_into()).optional()?;
        let Some((bytes, used_ms)) = row else {
            vectors.push(None);
            continue;
        };
        if now - used_ms > TOUCH_INTERVAL_MS {
            touch.execute((now, hash))?;
        }
        vectors.push(Some(decode(&bytes)));
    }
    Ok(vectors)
}

fn encode(vector: &[f32]) -> Vec<u8> {
    vector
        .iter()
        .flat_map(|float| float.to_le_bytes())
        .collect()
}

fn decode(bytes: &[u8]) -> Vec<f32> {
    let (floats, _) = bytes.as_chunks();
    floats.iter().copied().map(f32::from_le_bytes).collect()
}
