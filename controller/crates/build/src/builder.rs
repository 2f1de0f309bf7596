//! Carries out a plan, and takes from the cache each step that it can.
//!
//! A step's layer is only pinned until it is in the cache. So a build that fails or is dropped leaves nothing else behind.

use std::{collections::BTreeMap, sync::Arc};

use sandboxctl_images::{Image, ImageConfig, Images};
use sandboxctl_layers::{Layers, MAX_IMAGE_LAYERS, Owners, Stack, UserMode};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{CopyFiles, Overlay, SourceFiles, layer_job::Work},
};
use sha2::{Digest, Sha256};

use crate::{
    Plan, RunCommand,
    dockerfile::Reference,
    steps::{Action, CopyStep},
};

/// What a build needs of the controller.
pub trait Runner: Sync {
    /// Runs a command in a sandbox of the image, and returns the layers of that sandbox once it has ended.
    fn run(&self, image: &Image, command: RunCommand)
    -> impl Future<Output = Result<Stack>> + Send;

    /// Describes the network that a command gets. A command may succeed with less, so this is part of its cache key.
    fn network_rules(&self) -> String;

    /// Adds a line to the build's log.
    fn log(&self, line: String) -> impl Future<Output = Result<()>> + Send;
}

pub struct Builder<'a, R> {
    pub layers: &'a Arc<Layers>,
    pub images: &'a Images,
    pub owners: &'a Owners,
    /// The team whose cache is used.
    pub team: &'a str,
    /// Run every step. The results still go into the cache.
    pub no_cache: bool,
    /// One layer, with the context's files.
    pub context: &'a Stack,
    pub runner: &'a R,
}

/// The files that a step reads.
struct Input {
    files: SourceFiles,
    content_hash: String,
    /// Holds the overlay's upper layer.
    _scratch: Stack,
}

impl<R: Runner> Builder<'_, R> {
    /// Returns the target's configuration and layers.
    pub async fn build(&self, plan: &Plan) -> Result<(ImageConfig, Stack)> {
        let total: usize = plan
            .stages
            .values()
            .map(|stage| stage.steps.len() + 1)
            .sum();
        let mut number = 0;
        let mut built = BTreeMap::new();
        let mut result = (ImageConfig::default(), self.layers.empty());
        for (index, stage) in &plan.stages {
            number += 1;
            self.runner
                .log(format!("[{number}/{total}] {}", stage.from.summary()))
                .await?;
            let mut image = find(&stage.base, plan, &built).clone();
            for (line, action) in &stage.steps {
                number += 1;
                self.runner
                    .log(format!("[{number}/{total}] {}", line.summary()))
                    .await?;
                let Some(action) = action else {
                    continue;
                };
                let source = match action {
                    Action::Copy(CopyStep {
                        from: Some(from), ..
                    }) => &find(from, plan, &built).layers,
                    _ => self.context,
                };
                image = self
                    .step(&image, action, source)
                    .await
                    .map_err(|failure| line.blame(failure))?;
            }
            result = (stage.config(), image.layers.clone());
            built.insert(*index, image);
        }
        Ok(result)
    }

    /// Only the layers of a step's image count. Its configuration is still that of the base.
    async fn step(&self, parent: &Image, action: &Action, source: &Stack) -> Result<Image> {
        let mut input = None;
        if let Action::Copy(copy) = action
            && !copy.patterns.is_empty()
        {
            let read = self.read_input(copy, source).await;
            input = Some(read.map_err(|failure| explain_missing_source(failure, copy))?);
        }
        let key = self.cache_key(parent, action, input.as_ref())?;
        if !self.no_cache
            && let Some(cached) = self.images.find_cached(self.team, &key)?
        {
            self.runner.log("Using the cache".into()).await?;
            return Ok(cached);
        }
        if parent.layers.len() >= MAX_IMAGE_LAYERS {
            return Err(Reason::LimitExceeded
                .because(format!("an image can have only {MAX_IMAGE_LAYERS} layers"))
                .hint("join some RUN instructions"));
        }
        let layers = match action {
            Action::Run(command) => self.run(parent, command.clone()).await?,
            Action::Copy(copy) => self.copy(parent, copy, input.as_ref()).await?,
        };
        self.layers.sync().await?;
        self.images
            .add_cached(self.team, &key, parent.config.clone(), layers)
    }

    /// A step that runs again gives a new layer, and so new keys to all the steps after it.
    fn cache_key(&self, parent: &Image, action: &Action, input: Option<&Input>) -> Result<String> {
        let outside_input = match action {
            Action::Run(command) => command.has_network.then(|| self.runner.network_rules()),
            Action::Copy(_) => input.map(|input| input.content_hash.clone()),
        };
        let json = serde_json::to_vec(&(&parent.layers[..], action, outside_input))
            .map_err(|error| Reason::Internal.because(error.to_string()))?;
        Ok(hex::encode(Sha256::digest(json)))
    }

    async fn run(&self, parent: &Image, mut command: RunCommand) -> Result<Stack> {
        if self.owners.mode == Some(UserMode::Emulated) {
            let user = std::mem::take(&mut command.user);
            if !["", "0", "root"].contains(&user.as_str()) {
                let note = format!(
                    "Images have only an emulated root here, so this runs as root and not as {user:.100}"
                );
                self.runner.log(note).await?;
            }
        }
        // A sandbox finds its image in the store, from which `image rm` or `image prune` may have taken it by now.
        let stored = self.images.add_cached(
            self.team,
            &parent.id,
            parent.config.clone(),
            parent.layers.clone(),
        )?;
        self.runner.run(&stored, command).await
    }

    async fn read_input(&self, copy: &CopyStep, source: &Stack) -> Result<Input> {
        // An overlay needs a lower layer even if the source has none. The base layer's mount points are no part of the source.
        let mut scratch = self.layers.create(self.owners)?;
        let mut lower = source.to_vec();
        if lower.is_empty() {
            lower.push(scratch.top().into());
            scratch.push(self.layers.create(self.owners)?);
        }
        let files = SourceFiles {
            overlay: Some(Overlay {
                lower,
                ..self.overlay(&scratch)
            }),
            patterns: copy.patterns.clone(),
        };
        let report = self
            .layers
            .run(self.owners, Work::HashFiles(files.clone()))
            .await?;
        Ok(Input {
            files,
            content_hash: report.content_hash,
            _scratch: scratch,
        })
    }

    async fn copy(&self, parent: &Image, copy: &CopyStep, input: Option<&Input>) -> Result<Stack> {
        let mut layers = parent.layers.clone();
        layers.push(self.layers.create(self.owners)?);
        let request = CopyFiles {
            target: Some(self.overlay(&layers)),
            source: input.map(|input| input.files.clone()),
            heredocs: copy.heredocs.clone(),
            destination: copy.destination.clone(),
            owner: copy.owner.clone(),
            mode: copy.mode,
            extract_archives: copy.extract_archives,
        };
        let written = self
            .layers
            .run(self.owners, Work::CopyFiles(request))
            .await?;
        if written.entries == 0 {
            return Ok(parent.layers.clone());
        }
        Ok(layers)
    }

    /// The step syncs its layer once, at its end.
    fn overlay(&self, layers: &Stack) -> Overlay {
        Overlay {
            volatile: true,
            ..self.layers.overlay(self.owners, layers)
        }
    }
}

/// A plan has every image that it refers to, and a stage refers only to earlier ones.
fn find<'a>(reference: &Reference, plan: &'a Plan, built: &'a BTreeMap<usize, Image>) -> &'a Image {
    match reference {
        Reference::Stage(index) => &built[index],
        Reference::Image(name) => &plan.images[name],
    }
}

fn explain_missing_source(failure: Failure, copy: &CopyStep) -> Failure {
    if failure.reason != Reason::NotFound {
        return failure;
    }
    failure.hint(match copy.from {
        Some(_) => "with --from, a path starts at the root of that image",
        None => "a path starts at the top of the context; check .dockerignore, and any notice about withheld files",
    })
}
