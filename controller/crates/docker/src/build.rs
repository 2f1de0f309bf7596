//! Builds images: those that come with the program, and any other with the daemon added.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::Arc,
};

use bollard::{
    models::{BuildInfo, ImageInspect},
    query_parameters::{BuildImageOptions, ExportImageOptions, ImportImageOptions},
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use sandboxctl_host::{principal::Principal, progress::ProgressReporter};
use sandboxctl_sandbox::{
    EmbeddedDaemon,
    backend::{HostEnv, ImageBuilder, architecture, async_trait},
    bundled_images,
};
use sandboxd_proto::{Failure, Reason, Result};

use crate::{
    address,
    archive::Archive,
    engine::{Engine, EngineCache, http_status},
    image, snapshot,
};

/// Builds images on the engine that a caller's variables name, and reports each line of a build to `progress`.
pub(crate) struct DockerImageBuilder {
    daemon: EmbeddedDaemon,
    engine: Arc<Engine>,
    host_env: HostEnv,
    progress: ProgressReporter,
}

#[async_trait]
impl ImageBuilder for DockerImageBuilder {
    async fn build(&self, name: &str, tag: &str, arguments: HashMap<String, String>) -> Result<()> {
        // The engine would pull the base image without the user's credentials.
        if let Some(base) = arguments.get("BASE") {
            self.find_or_pull(base).await?;
        }
        let bundled = bundled_images::files(name, self.daemon)?;
        let files: Vec<_> = bundled
            .iter()
            .map(|(name, content)| (*name, &content[..]))
            .collect();
        self.run_build(&format!("{name}.Dockerfile"), &files, tag, arguments)
            .await
            .map_err(|failure| {
                failure.hint("the base must be a Debian 13 that can reach its packages")
            })
    }

    async fn add_daemon(&self, name: &str, tag: &str) -> Result<()> {
        if name.trim_end_matches(":latest") == tag.trim_end_matches(":latest") {
            return Err(Reason::InvalidInput
                .because(format!("the new image would take the tag of {name}"))
                .hint("give another --tag"));
        }
        let image = self.find_or_pull(name).await?;
        let daemon = self.daemon.content()?;
        image::check_architecture(&image, name, architecture(&daemon)?)?;
        let config = image.config.unwrap_or_default();
        if config.on_build.is_some_and(|steps| !steps.is_empty()) {
            return Err(Reason::Setup
                .because(format!("{name} has ONBUILD steps, which would run"))
                .hint("add the daemon to an image that was built from it"));
        }
        let dockerfile = format!("FROM {name}\nCOPY sandboxd /usr/local/bin/sandboxd\n");
        let files = [("Dockerfile", dockerfile.as_bytes()), ("sandboxd", &daemon)];
        self.run_build("Dockerfile", &files, tag, HashMap::new())
            .await
    }

    async fn labels(&self, name: &str) -> Result<BTreeMap<String, String>> {
        let config = self.find_or_pull(name).await?.config.unwrap_or_default();
        Ok(config.labels.into_iter().flatten().collect())
    }

    async fn base_id(&self, name: &str, pull: bool, principal: &Principal) -> Result<String> {
        let image =
            image::find_or_pull(&self.engine, name, pull, &self.host_env, &self.progress).await?;
        if image.config.as_ref().is_some_and(snapshot::is_snapshot) {
            // The snapshot may be another team's.
            principal.require_host_owner("name the image of a snapshot")?;
        }
        Ok(image.id.unwrap_or_default())
    }

    async fn has(&self, name: &str) -> Result<bool> {
        image::validate_name(name)?;
        match self.engine.inspect_image(name).await {
            Ok(_) => Ok(true),
            Err(error) if http_status(&error) == Some(404) => Ok(false),
            Err(error) => Err(self.engine.failure("find the image", error)),
        }
    }

    async fn load(&self, archive: BoxStream<'static, Bytes>) -> Result<()> {
        let options = ImportImageOptions {
            quiet: true,
            ..Default::default()
        };
        let client = snapshot::long_timeout_client(&self.engine);
        let mut events = client.import_image_stream(options, archive.map(Ok::<_, io::Error>), None);
        while let Some(event) = events.next().await {
            event.map_err(|error| self.engine.failure("load the image", error))?;
        }
        Ok(())
    }

    async fn save(&self, name: &str) -> Result<BoxStream<'static, Result<Bytes>>> {
        image::validate_name(name)?;
        let engine = self.engine.clone();
        let found = engine.inspect_image(name).await;
        found.map_err(|error| engine.failure("find the image", error))?;
        let archive = engine
            .client
            .export_image(&image::with_tag(name), None::<ExportImageOptions>);
        Ok(archive
            .map_err(move |error| engine.failure("save the image", error))
            .boxed())
    }
}

impl DockerImageBuilder {
    pub(crate) async fn connect(
        daemon: EmbeddedDaemon,
        host_env: HostEnv,
        progress: ProgressReporter,
    ) -> Result<Self> {
        let address = address::resolve(&host_env)?;
        let engine = EngineCache::default()
            .get(&address)
            .await
            .map_err(|failure| Failure {
                reason: Reason::Setup,
                ..failure
            })?;
        Ok(Self {
            daemon,
            engine,
            host_env,
            progress,
        })
    }

    async fn find_or_pull(&self, name: &str) -> Result<ImageInspect> {
        image::find_or_pull(&self.engine, name, false, &self.host_env, &self.progress).await
    }

    async fn run_build(
        &self,
        dockerfile: &str,
        files: &[(&str, &[u8])],
        tag: &str,
        arguments: HashMap<String, String>,
    ) -> Result<()> {
        let archive = pack(files).map_err(|error| Failure::io("pack the image's files", error))?;
        let context = bollard::body_full(archive.into());
        let options = BuildImageOptions {
            dockerfile: dockerfile.into(),
            t: Some(tag.into()),
            buildargs: Some(arguments),
            rm: true,
            forcerm: true,
            ..Default::default()
        };
        let mut events = self.engine.client.build_image(options, None, Some(context));
        while let Some(event) = events.next().await {
            let event =
                event.map_err(|error| self.engine.failure(&format!("build {tag}"), error))?;
            for line in event_text(event).unwrap_or_default().lines() {
                if !line.trim().is_empty() {
                    self.progress.announce(line);
                }
            }
        }
        Ok(())
    }
}

/// The output or the status that a build event carries. Byte counts are left out.
fn event_text(event: BuildInfo) -> Option<String> {
    if event.stream.is_some() {
        return event.stream;
    }
    let is_byte_count = event
        .progress_detail
        .is_some_and(|detail| detail.current.is_some());
    if is_byte_count { None } else { event.status }
}

fn pack(files: &[(&str, &[u8])]) -> io::Result<Vec<u8>> {
    let mut archive = Archive::with_mode(0o755);
    for (name, content) in files {
        archive.append(name, content.len() as u64, *content)?;
    }
    archive.finish()
}
