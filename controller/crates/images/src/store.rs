//! Adds images to the store, and finds them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use sandboxctl_config::{ImageStoreSettings, load_image_settings};
use sandboxctl_host::{
    home::Home, keyed_locks::KeyedLocks, lock, principal::Principal, progress::ProgressReporter,
    secrets::Vault, store::Store,
};
use sandboxctl_layers::{Holder, Layers, Stack};
use sandboxd_proto::{Failure, Reason, Result, controller::StoredImage};

use crate::{
    ImageConfig, ImageName,
    manifest::Digest,
    name::{id_prefix, is_only_an_id},
};

/// The name of the image that has no files. It is never stored or pulled.
pub const SCRATCH: &str = "scratch";

pub struct Images {
    pub(crate) store: Arc<Store>,
    pub(crate) layers: Arc<Layers>,
    pub(crate) host: ImageHost,
    /// Held while a team fetches a layer. Teams share no lock, so that a slow registry holds up only its own.
    pub(crate) layer_locks: KeyedLocks,
    /// Held while a team pulls an image that it lacks. Has the time and the failure of the last such pull.
    name_locks: KeyedLocks<Option<(Instant, Failure)>>,
    /// Held while an image's row, its stack and its claims are read or changed together.
    pub(crate) records: Mutex<()>,
}

/// What the store needs to know of the controller.
pub struct ImageHost {
    pub home: Home,
    /// Has the password of the upstream proxy.
    pub vault: Arc<Vault>,
    /// The daemon's architecture, as images name it.
    pub architecture: &'static str,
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
    /// Opens the store, and deletes the images that an earlier controller left without a claim.
    pub fn open(store: Arc<Store>, layers: Arc<Layers>, host: ImageHost) -> Result<Self> {
        let images = Self {
            store,
            layers,
            host,
            layer_locks: KeyedLocks::default(),
            name_locks: KeyedLocks::default(),
            records: Mutex::default(),
        };
        let leftovers = images.store.unclaimed_images(i64::MAX)?;
        // The controller must start even on a full disk.
        if let Err(failure) = images.forget_unclaimed(&leftovers) {
            tracing::error!("unused images were not deleted: {}", failure.message);
        }
        Ok(images)
    }

    /// Stores an image with no tag. Its layers must be on disk. Unless it gets a claim, it is later deleted.
    pub fn add(&self, config: ImageConfig, layers: Stack) -> Result<Image> {
        let digest = Digest::of(format!("{}\n{}", to_json(&config)?, layers.join(":")));
        let image = Image {
            id: digest.to_string(),
            config,
            layers,
        };
        let _records = lock(&self.records);
        self.record(&image)?;
        Ok(image)
    }

    /// Gives a team an image under this name. An image that had the name stays, until it is pruned.
    pub fn tag(&self, team: &str, name: &str, image: &Image) -> Result<()> {
        self.claim(team, Some(&ImageName::parse_tag(name)?), image)
    }

    /// Gives a team an image, with or without a name.
    pub fn claim(&self, team: &str, name: Option<&ImageName>, image: &Image) -> Result<()> {
        let name = name.map(ImageName::to_string);
        let _records = lock(&self.records);
        // The image may have been removed since the caller got it.
        self.record(image)?;
        self.store.claim_image(team, &image.id, name.as_deref())
    }

    fn record(&self, image: &Image) -> Result<()> {
        let holder = Holder::Image(&image.id);
        self.store.add_image(&image.id, &to_json(&image.config)?)?;
        if self.layers.stack(holder)?.is_empty() {
            self.layers.set_stack(holder, &image.layers)?;
        }
        Ok(())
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
        let _records = lock(&self.records);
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
        let cannot_be_pulled = request.name == SCRATCH || is_only_an_id(request.name);
        if (!request.pull || cannot_be_pulled)
            && let Some((image, _)) = self.find(request.principal.own_team(), request.name)?
        {
            return Ok(image);
        }
        if cannot_be_pulled {
            return Err(not_found(request.name));
        }
        let name = request.name.parse()?;
        // The future of a pull is large, and most callers never need it.
        if request.pull {
            Box::pin(self.pull(&name, request)).await
        } else {
            Box::pin(self.pull_missing(&name, request)).await
        }
    }

    /// Makes one pull for all who need the image at the same time, because a registry counts each against its rate limit.
    async fn pull_missing(&self, name: &ImageName, request: &ImageRequest<'_>) -> Result<Image> {
        let team = request.principal.own_team();
        let asked_at = Instant::now();
        let mut last_failure = self.name_locks.lock(format!("{team} {name}")).await;
        if let Some((image, _)) = self.find(team, request.name)? {
            return Ok(image);
        }
        // Any other failure may depend on the caller, who has logins of its own.
        if let Some((failed_at, failure)) = &*last_failure
            && *failed_at >= asked_at
            && matches!(failure.reason, Reason::Unavailable | Reason::TimedOut)
        {
            return Err(failure.clone());
        }
        let pulled = self.pull(name, request).await;
        pulled.inspect_err(|failure| *last_failure = Some((Instant::now(), failure.clone())))
    }

    /// Finds a team's image by a name, which is then returned too, or else by the start of its ID.
    fn find(&self, team: &str, text: &str) -> Result<Option<(Image, Option<ImageName>)>> {
        if text == SCRATCH {
            return Ok(self.get(text)?.map(|image| (image, None)));
        }
        if !is_only_an_id(text) {
            let name: ImageName = text.parse()?;
            if let Some(id) = self.store.image_by_name(team, &name.to_string())? {
                return Ok(self.get(&id)?.map(|image| (image, Some(name))));
            }
        }
        let Some(prefix) = id_prefix(text) else {
            return Ok(None);
        };
        match &self.store.images_by_prefix(team, &prefix)?[..] {
            [] => Ok(None),
            [id] => Ok(self.get(id)?.map(|image| (image, None))),
            _ => Err(Reason::AmbiguousMatch
                .because(format!("the IDs of several images start with {text}"))
                .hint("give the whole ID")),
        }
    }

    /// Finds a team's image without pulling it.
    pub fn find_stored(&self, team: &str, name: &str) -> Result<Option<Image>> {
        Ok(self.find(team, name)?.map(|(image, _)| image))
    }

    /// Does what [`Self::find`] does, and fails unless the store has the image.
    pub(crate) fn require(&self, team: &str, text: &str) -> Result<(Image, Option<ImageName>)> {
        let stored = self
            .find(team, text)?
            .filter(|(image, _)| image.id != SCRATCH);
        stored.ok_or_else(|| not_found(text))
    }

    /// Lists the images of one team, or of all.
    pub async fn list(&self, team: Option<&str>) -> Result<Vec<StoredImage>> {
        let mut images = self.store.list_images(team)?;
        for image in &mut images {
            let stack = self.layers.stack(Holder::Image(&image.id))?;
            for layer in stack.iter() {
                let owners = self.layers.image_owners().await?;
                image.size_bytes += self.layers.size(&owners, layer).await?.bytes;
            }
        }
        Ok(images)
    }

    pub(crate) fn settings(&self) -> Result<ImageStoreSettings> {
        load_image_settings(&self.host.home.config)
    }
}

fn to_json(config: &ImageConfig) -> Result<String> {
    serde_json::to_string(config).map_err(|error| Reason::Internal.because(error.to_string()))
}

fn not_found(name: &str) -> Failure {
    Reason::NotFound
        .because(format!("there is no image {:?}", format!("{name:.300}")))
        .hint("see `sandboxctl image ls`")
}
