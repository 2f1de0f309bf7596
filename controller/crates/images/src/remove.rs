//! Takes images from teams, and deletes those that no team has.

use std::time::Duration;

use sandboxctl_host::{lock, time::now_ms};
use sandboxctl_layers::{Holder, Stack};
use sandboxd_proto::Result;

use crate::Images;

/// An image that was just added may be about to get its first claim, so pruning leaves it for this long.
const CLAIM_GRACE: Duration = Duration::from_secs(600);

impl Images {
    /// Removes one of a team's names. Given an ID, removes all the team's names for that image.
    pub async fn remove(&self, team: &str, name: &str) -> Result<()> {
        let (image, name) = self.require(team, name)?;
        let id = image.id;
        // A layer that is still pinned would be deleted only later.
        drop(image.layers);
        match name {
            Some(name) => self.store.remove_image_name(team, &name.to_string(), &id)?,
            None => self.store.unclaim_image(team, &id)?,
        }
        self.layers.collect(self.forget_unclaimed(&[id])?).await
    }

    /// Removes a team's build cache, and those of its images that no sandbox or snapshot uses. Images with a name stay,
    /// unless `all` is set. Returns the names that were removed, and the IDs of the images without one.
    pub async fn prune(&self, team: &str, all: bool) -> Result<Vec<String>> {
        let mut candidates = self.store.clear_build_cache(team)?;
        let mut removed = Vec::new();
        let mut unused = Vec::new();
        for image in self.store.list_images(Some(team))? {
            let layers = self.layers.stack(Holder::Image(&image.id))?;
            if (all || image.name.is_empty()) && !self.store.is_layer_in_use(layers.top())? {
                unused.push(image);
            }
        }
        for image in unused {
            self.store.unclaim_image(team, &image.id)?;
            candidates.push(image.id.clone());
            removed.push(if image.name.is_empty() {
                image.id
            } else {
                image.name
            });
        }
        candidates.extend(
            self.store
                .unclaimed_images(now_ms() - CLAIM_GRACE.as_millis() as i64)?,
        );
        self.layers
            .collect(self.forget_unclaimed(&candidates)?)
            .await?;
        Ok(removed)
    }

    /// Deletes the records of those of these images that no team has. Returns their layers.
    pub(crate) fn forget_unclaimed(&self, ids: &[String]) -> Result<Stack> {
        let _records = lock(&self.records);
        let mut layers = self.layers.empty();
        for id in ids {
            if !self.store.is_image_claimed(id)? {
                // The row goes last, so that the next controller finds what is left if this one is killed.
                layers.push(self.layers.take(Holder::Image(id))?);
                self.store.delete_image(id)?;
            }
        }
        if !layers.is_empty() {
            // A power cut must not bring back an image whose files are gone.
            self.layers.sync_holders()?;
        }
        Ok(layers)
    }
}
