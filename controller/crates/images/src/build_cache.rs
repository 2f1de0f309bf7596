//! Each team's results of build steps.

use sandboxctl_layers::Stack;
use sandboxd_proto::Result;

use crate::{Image, ImageConfig, Images};

impl Images {
    pub fn find_cached(&self, team: &str, key: &str) -> Result<Option<Image>> {
        match self.store.cached_image(team, key)? {
            Some(id) => self.get(&id),
            None => Ok(None),
        }
    }

    /// Stores a step's result. An image that had this key stays until it is pruned, since another build may be using it.
    pub fn add_cached(
        &self,
        team: &str,
        key: &str,
        config: ImageConfig,
        layers: Stack,
    ) -> Result<Image> {
        let image = self.add(config, layers)?;
        self.store.set_cached_image(team, key, &image.id)?;
        Ok(image)
    }
}
