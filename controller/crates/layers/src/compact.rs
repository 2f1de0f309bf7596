//! Keeps a chain of snapshots short, by merging its top layers.
//!
//! Each layer slows down lookups, and the kernel limits their number.

use std::sync::Arc;

use sandboxd_proto::{Result, daemon::CopyLayers};

use crate::{Layers, Owners, Stack};

/// The most layers that a snapshot has on top of its image's.
pub const MAX_SNAPSHOT_LAYERS: usize = 24;
/// Copying an entry takes about as long as copying this many bytes.
const ENTRY_WEIGHT: u64 = 32 << 10;

impl Layers {
    /// Returns the stack of a snapshot that has `top` on `below`. The lowest `fixed` layers are never merged.
    pub async fn add_snapshot_layer(
        self: &Arc<Self>,
        owners: &Owners,
        below: &Stack,
        top: Stack,
        fixed: usize,
    ) -> Result<Stack> {
        if let Ok(mut stack) = self.make_room(owners, below, fixed).await {
            stack.push(top);
            return Ok(stack);
        }
        // What could not be merged, such as a tree that is too deep, may have been deleted in the new layer.
        let mut whole = below.clone();
        whole.push(top);
        self.make_room(owners, &whole, fixed).await
    }

    /// Returns a stack with the same files as `stack`, and fewer layers if it has reached the limit.
    async fn make_room(
        self: &Arc<Self>,
        owners: &Owners,
        stack: &Stack,
        fixed: usize,
    ) -> Result<Stack> {
        if stack.len() - fixed < MAX_SNAPSHOT_LAYERS {
            return Ok(stack.clone());
        }
        let mut weights = Vec::new();
        for layer in &stack[fixed..] {
            let size = self.size(owners, layer).await?;
            weights.push(size.bytes + (size.entries + 1) * ENTRY_WEIGHT);
        }
        let first = fixed + first_to_merge(&weights);
        let mut compacted = stack.part(..first);
        compacted.push(self.merge(owners, &stack[first..], first == 0).await?);
        Ok(compacted)
    }

    /// All the branches of one snapshot come to merge the same layers, and they share the result.
    async fn merge(
        self: &Arc<Self>,
        owners: &Owners,
        sources: &[String],
        bottom: bool,
    ) -> Result<Stack> {
        let digest = format!("merge:{}", sources.join(":"));
        let _merging = self.merge_locks.lock(digest.clone()).await;
        if let Some(merged) = self.find_by_digest(&digest)? {
            return Ok(merged);
        }
        let request = CopyLayers {
            sources: sources.to_vec(),
            bottom,
            max_bytes: u64::MAX,
            ..Default::default()
        };
        let merged = self.copy(owners, request).await?;
        // The copy takes the place of files that may already have been synced.
        self.sync().await?;
        self.set_digest(merged, &digest)
    }
}

/// Chooses the top layers to merge: at least two, and each further one that is at most twice as heavy as those above it.
///
/// So a heavy layer is copied only once as much has been written above it, and each file is copied a logarithmic number of times.
fn first_to_merge(weights: &[u64]) -> usize {
    let mut first = weights.len() - 2;
    let mut total = weights[first] + weights[first + 1];
    while first > 0 && weights[first - 1] <= 2 * total {
        first -= 1;
        total += weights[first];
    }
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_chain_copies_little_and_never_its_heavy_base() {
        let base = 1_000_000;
        let mut weights = vec![base];
        let mut copied = 0;
        for _ in 0..10_000 {
            if weights.len() == MAX_SNAPSHOT_LAYERS {
                let merged: u64 = weights.split_off(first_to_merge(&weights)).iter().sum();
                copied += merged;
                weights.push(merged);
            }
            weights.push(1);
        }
        assert_eq!(weights[0], base);
        assert!(copied < 10 * 10_000, "{copied}");
    }
}
