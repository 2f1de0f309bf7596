//! A list of layers that keeps them from being deleted.

use std::{ops::Deref, slice::SliceIndex, sync::Arc};

use sandboxctl_host::lock;

use crate::{Layers, collect::Pins};

/// The IDs of some layers, from the bottom up. None of them is deleted while this value exists.
pub struct Stack {
    layers: Arc<Layers>,
    ids: Vec<String>,
}

impl Stack {
    pub(crate) fn pin(layers: &Arc<Layers>, pins: &mut Pins, ids: Vec<String>) -> Self {
        pins.add(&ids);
        Self {
            layers: layers.clone(),
            ids,
        }
    }

    /// Puts `other` on top.
    pub fn push(&mut self, other: Self) {
        self.ids.extend(other.into_pinned_ids());
    }

    /// The layers at these positions.
    #[must_use]
    pub fn part(&self, range: impl SliceIndex<[String], Output = [String]>) -> Self {
        let ids = self.ids[range].to_vec();
        Self::pin(&self.layers, &mut lock(&self.layers.pins), ids)
    }

    /// The ID of the top layer, or an empty string if there is none.
    pub fn top(&self) -> &str {
        self.ids.last().map_or("", String::as_str)
    }

    /// The caller must unpin the layers.
    pub(crate) fn into_pinned_ids(mut self) -> Vec<String> {
        std::mem::take(&mut self.ids)
    }
}

impl Clone for Stack {
    fn clone(&self) -> Self {
        self.part(..)
    }
}

impl Deref for Stack {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.ids
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.layers.unpin_and_collect(&self.ids);
    }
}
