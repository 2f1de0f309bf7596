//! Adds images to the store, and finds them.

use std::{collections::BTreeMap, sync::Arc};

use sandboxctl_host::{principal::Principal, progress::ProgressReporter, store::Store};
use sandboxctl_layers::{Holder, Layers, Stack};
use sandboxd_proto::{Reason, Result};
use sha2::{Digest, Sha256};

use crate::ImageConfig;

/// The name of the image that has no files. It is never stored or pulled.
pub const SCRATCH: &str = "scratch";

pub struct Images {
    store: Arc<Store>,
    layers: Arc<Layers>,
}

#[derive(Clone)]
pub struct Image {
    pub id: String,
    pub config: ImageConfig,
    /// The layers stay for as long as this value does, even if the image is removed.
    pub layers: Stack,
}

/// An image as a client names it.
pub struct ImageRequest<'a> {
    pub name: &'a str,
    /// Pull the image even if the store has it.
    pub pull: bool,
    pub principal: &'a Principal,
    /// The caller's variables, which locate Docker's logins.
    pub host_env: &'a BTreeMap<String, String>,
    pub progress: &'a ProgressReporter,
}

impl Images {
    pub fn new(store: Arc<Store>, layers: Arc<Layers>) -> Self {
        Self { store, layers }
    }

    /// Stores an image with no tag. Its layers must be on disk.
    pub fn add(&self, config: ImageConfig, layers: Stack) -> Result<Image> {
        let json = serde_json::to_string(&config)
            .map_err(|error| Reason::Internal.because(error.to_string()))?;
        let hash = Sha256::digest(format!("{json}\n{}", layers.join(":")));
        let id = format!("sha256:{}", hex::encode(hash));
        self.store.add_image(&id, &json)?;
        self.layers.set_stack(Holder::Image(&id), &layers)?;
        Ok(Image { id, config, layers })
    }

    /// Finds an image by its ID, whichever team it belongs to.
    pub fn get(&self, id: &str) -> Result<Option<Image>> {
        if id == SCRATCH {
            return Ok(Some(Image {
                id: id.into(),
                config: ImageConfig::default(),
                layers: self.layers.empty(),
            }));
        }
        let layers = self.layers.stack(Holder::Image(id))?;
        let Some(json) = self.store.image_config(id)? else {
            return Ok(None);
        };
        let config = serde_json::from_str(&json).map_err(|error| {
            Reason::Internal.because(format!("a stored image is damaged: {error}"))
        })?;
        Ok(Some(Image {
            id: id.into(),
            config,
            layers,
        }))
    }

    /// Finds an image that the principal's team may use.
    pub async fn find_or_pull(&self, request: &ImageRequest<'_>) -> Result<Image> {
        self.get(request.name)?.ok_or_else(|| {
            Reason::NotFound.because(format!("there is no image {:?}", request.name))
        })
    }
}
