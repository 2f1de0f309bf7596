//! The cache of embeddings.

use rusqlite::OptionalExtension;
use sandboxd_proto::Result;

use super::Store;
use crate::stamp::now_ms;

const DAY_MS: i64 = 24 * 3600 * 1000;

impl Store {
    /// One for each hash, in order.
    pub fn embeddings(&self, hashes: &[[u8; 32]]) -> Result<Vec<Option<Vec<f32>>>> {
        self.with(|database| {
            let (transaction, now) = (database.unchecked_transaction()?, now_ms());
            let mut select =
                database.prepare_cached("SELECT vector, used_ms FROM embeddings WHERE hash = ?")?;
            let mut touch =
                database.prepare_cached("UPDATE embeddings SET used_ms = ? WHERE hash = ?")?;
            let find = |hash: &[u8; 32]| {
                let found: Option<(Vec<u8>, i64)> =
                    select.query_row([hash], |row| row.try_into()).optional()?;
                if found
                    .as_ref()
                    .is_some_and(|(_, used_ms)| now - used_ms > DAY_MS)
                {
                    touch.execute((now, hash))?;
                }
                Ok(found.map(|(bytes, _)| {
                    bytes
                        .as_chunks()
                        .0
                        .iter()
                        .copied()
                        .map(f32::from_le_bytes)
                        .collect()
                }))
            };
            let found = hashes.iter().map(find).collect();
            transaction.commit().and(found)
        })
    }

    pub fn put_embeddings<'a>(
        &self,
        new: impl Iterator<Item = ([u8; 32], &'a Vec<f32>)>,
    ) -> Result<()> {
        self.with(|database| {
            let transaction = database.unchecked_transaction()?;
            let mut insert = database.prepare_cached("REPLACE INTO embeddings VALUES (?, ?, ?)")?;
            for (hash, vector) in new {
                insert.execute((
                    hash,
                    Vec::from_iter(vector.iter().flat_map(|part| part.to_le_bytes())),
                    now_ms(),
                ))?;
            }
            transaction.commit()
        })
    }

    pub(super) fn forget_embeddings(&self, unused_since_ms: i64) -> Result<()> {
        self.with(|database| {
            database
                .execute(
                    "DELETE FROM embeddings WHERE used_ms < ?",
                    [unused_since_ms],
                )
                .map(drop)
        })
    }
}
