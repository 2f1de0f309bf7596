//! Deletes the layers that nothing holds or pins.

use std::{
    collections::{HashMap, HashSet},
    io::ErrorKind,
    path::PathBuf,
    sync::Arc,
};

use sandboxctl_host::{blocking, lock};
use sandboxd_proto::{Failure, Result, daemon::layer_job::Work};

use crate::{Holder, Layers, Stack};

/// The layers that are in use in memory. Its lock also orders each decision to delete a layer against each lookup.
#[derive(Default)]
pub(crate) struct Pins {
    counts: HashMap<String, usize>,
    /// The layers that are being deleted, which no lookup may find.
    doomed: HashSet<String>,
}

impl Pins {
    pub(crate) fn add(&mut self, ids: &[String]) {
        for id in ids {
            *self.counts.entry(id.clone()).or_default() += 1;
        }
    }

    pub(crate) fn is_doomed(&self, id: &str) -> bool {
        self.doomed.contains(id)
    }

    /// Returns whether that was the layer's last pin.
    fn remove(&mut self, id: &str) -> bool {
        let Some(count) = self.counts.get_mut(id) else {
            return false;
        };
        *count -= 1;
        *count == 0 && self.counts.remove(id).is_some()
    }
}

impl Layers {
    /// Ends a holder, and returns once the layers that only it used are deleted. Safe to repeat.
    pub async fn release(self: &Arc<Self>, holder: Holder<'_>) -> Result<()> {
        let key = holder.key();
        let stack = self.stack(holder)?;
        if stack.is_empty() {
            return Ok(());
        }
        let forgotten = self.store.set_stack(&key, &[]);
        // On a full disk nothing can be recorded until some files are gone. An image must not lose files while it is listed.
        if matches!(holder, Holder::Image(_)) {
            forgotten.clone()?;
        }
        let doomed = self.unpin(&stack.into_pinned_ids(), Some(&key));
        // The deletion runs in its own task, so that a caller that gives up does not leave it half done.
        let deletion = self.runtime.spawn(self.clone().delete_all(doomed));
        deletion.await.unwrap_or(Ok(()))?;
        forgotten.or_else(|_| self.store.set_stack(&key, &[]))
    }

    /// Ends a holder, and returns its layers.
    pub fn take(self: &Arc<Self>, holder: Holder<'_>) -> Result<Stack> {
        let stack = self.stack(holder)?;
        self.store.set_stack(&holder.key(), &[])?;
        Ok(stack)
    }

    /// Drops a stack, and returns once the layers that nothing else uses are deleted.
    pub async fn collect(self: &Arc<Self>, stack: Stack) -> Result<()> {
        let doomed = self.unpin(&stack.into_pinned_ids(), None);
        let deletion = self.runtime.spawn(self.clone().delete_all(doomed));
        deletion.await.unwrap_or(Ok(()))
    }

    pub(crate) fn unpin_and_collect(self: &Arc<Self>, ids: &[String]) {
        let doomed = self.unpin(ids, None);
        if doomed.is_empty() {
            return;
        }
        let deletion = self.clone().delete_all(doomed);
        self.runtime.spawn(async move {
            if let Err(failure) = deletion.await {
                tracing::error!("an unused layer was not deleted: {}", failure.message);
            }
        });
    }

    /// Returns the layers that are now to be deleted. A hold by `ended_holder` does not count.
    fn unpin(&self, ids: &[String], ended_holder: Option<&str>) -> Vec<String> {
        let mut doomed = Vec::new();
        if ids.is_empty() {
            return doomed;
        }
        let mut pins = lock(&self.pins);
        for id in ids {
            let is_unused =
                pins.remove(id) && self.store.is_layer_held(id, ended_holder) == Ok(false);
            if is_unused && pins.doomed.insert(id.clone()) {
                doomed.push(id.clone());
            }
        }
        doomed
    }

    /// A layer that cannot be deleted keeps its row, so the next controller tries again.
    async fn delete_all(self: Arc<Self>, ids: Vec<String>) -> Result<()> {
        let mut outcome = Ok(());
        for id in &ids {
            outcome = outcome.and(self.delete(id).await);
        }
        outcome
    }

    async fn delete(&self, id: &str) -> Result<()> {
        // A later controller must not take a half-deleted layer for a whole one. This fails only on a full disk, and the
        // layer is then among the first that such a controller deletes.
        let _ = self.store.set_layer_digest(id, None);
        self.release_quota(id);
        if !remove_directory(self.path(id)).await? {
            let owners = self.image_owners().await?;
            self.run(&owners, Work::Remove(id.into())).await?;
            remove_directory(self.path(id)).await?;
        }
        self.store.delete_layer(id)?;
        lock(&self.pins).doomed.remove(id);
        Ok(())
    }
}

/// Returns false if the directory has files of the user's subordinate IDs, which only a helper can delete.
async fn remove_directory(path: PathBuf) -> Result<bool> {
    blocking(move || match sandboxd_archive::remove_tree(&path) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(false),
        Err(error) => Err(Failure::io(
            format_args!("delete {}", path.display()),
            error,
        )),
    })
    .await
}
