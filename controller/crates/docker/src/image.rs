//! Finds an image in the engine, and pulls it if need be.

use std::{collections::BTreeMap, time::Duration};

use bollard::{
    auth::DockerCredentials,
    models::{CreateImageInfo, ImageInspect},
    query_parameters::CreateImageOptions,
};
use futures_util::StreamExt;
use sandboxctl_host::progress::ProgressReporter;
use sandboxctl_sandbox::backend::{HostEnv, require_architecture};
use sandboxd_proto::{Reason, Result};
use tokio::time::timeout;

use crate::{
    credentials,
    engine::{Engine, http_status},
};

/// How long a pull may go without reporting progress.
const STALL_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) async fn find_or_pull(
    engine: &Engine,
    name: &str,
    always_pull: bool,
    host_env: &HostEnv,
    progress: &ProgressReporter,
) -> Result<ImageInspect> {
    validate_name(name)?;
    let find_error = |error| engine.failure("find the image", error);
    if !always_pull {
        match engine.inspect_image(name).await {
            Err(error) if http_status(&error) == Some(404) => {}
            result => return result.map_err(find_error),
        }
    }
    let credentials = credentials::for_image(name, host_env).await?;
    pull(engine, name, credentials, progress).await?;
    engine.inspect_image(name).await.map_err(find_error)
}

pub(crate) fn validate_name(name: &str) -> Result<()> {
    if is_valid_name(name) {
        return Ok(());
    }
    Err(Reason::Setup
        .because(format!("{name:?} is not the name of an image"))
        .hint("write it as NAME or NAME:TAG"))
}

/// Adds the default tag to a name that has none, because the engine would take it to mean every tag.
pub(crate) fn with_tag(name: &str) -> String {
    let is_id = name.len() >= 12 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_id || has_version(name) {
        name.into()
    } else {
        format!("{name}:latest")
    }
}

fn has_version(name: &str) -> bool {
    let last_component = name.rsplit('/').next().unwrap_or(name);
    last_component.contains([':', '@'])
}

fn is_valid_name(name: &str) -> bool {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || "_.-/:@[]".contains(character);
    name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[')
        && name.chars().all(is_allowed)
        && !name.contains("..")
}

pub(crate) fn check_architecture(
    image: &ImageInspect,
    name: &str,
    daemon_arch: &str,
) -> Result<()> {
    let image_arch = image.architecture.as_deref().unwrap_or_default();
    require_architecture(name, image_arch, daemon_arch)
}

async fn pull(
    engine: &Engine,
    name: &str,
    credentials: Option<DockerCredentials>,
    progress: &ProgressReporter,
) -> Result<()> {
    let mut options = CreateImageOptions {
        from_image: Some(name.into()),
        ..Default::default()
    };
    // Without a tag the engine would pull every one.
    if !has_version(name) {
        options.tag = Some("latest".into());
    }
    progress.announce(&format!("Pulling {name}"));
    let mut events = engine.client.create_image(Some(options), None, credentials);
    let mut layers: BTreeMap<String, LayerProgress> = BTreeMap::new();
    loop {
        let downloaded = layers.values().map(|layer| layer.downloaded).sum();
        let total = layers.values().map(|layer| layer.total).sum();
        progress.bytes(name, downloaded, total);
        let event = match timeout(STALL_TIMEOUT, events.next()).await {
            Ok(Some(Ok(event))) => event,
            Ok(None) => return Ok(()),
            Ok(Some(Err(error))) => {
                return Err(engine
                    .failure(&format!("pull {name}"), error)
                    .hint("check the name, and `docker login` for a private image"));
            }
            Err(_) => {
                return Err(Reason::TimedOut
                    .because(format!("the pull of {name} has stalled"))
                    .hint("try again"));
            }
        };
        let layer_id = event.id.clone().unwrap_or_default();
        layers.entry(layer_id).or_default().update(event);
    }
}

/// The download of one layer, in bytes.
#[derive(Default)]
struct LayerProgress {
    downloaded: u64,
    total: u64,
}

impl LayerProgress {
    fn update(&mut self, event: CreateImageInfo) {
        match event.status.as_deref() {
            Some("Downloading") => {
                let detail = event.progress_detail.unwrap_or_default();
                self.downloaded = detail.current.unwrap_or(0).unsigned_abs();
                self.total = detail.total.unwrap_or(0).unsigned_abs();
            }
            Some("Download complete") => self.downloaded = self.total,
            _ => {}
        }
    }
}
