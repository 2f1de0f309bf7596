//! Finds an image in the engine, and pulls it if need be.

use std::{collections::BTreeMap, fs::File, time::Duration};

use bollard::{
    auth::DockerCredentials,
    models::ImageInspect,
    query_parameters::{CreateImageOptions, InspectImageOptions},
};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::StreamExt;
use sandboxctl_host::progress::ProgressReporter;
use sandboxd_proto::{Reason, Result};
use tokio::time::timeout;

use super::engine::{self, Engine, status};

/// The key under which `docker login` files the default registry.
const DEFAULT_REGISTRY: &str = "https://index.docker.io/v1/";
const STALL: Duration = Duration::from_secs(600);

pub(super) async fn obtain(
    engine: &Engine,
    name: &str,
    always_pull: bool,
    caller: &BTreeMap<String, String>,
    progress: &ProgressReporter,
) -> Result<ImageInspect> {
    let well_formed = name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[')
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "_.-/:@[]".contains(character))
        && !name.contains("..");
    if !well_formed {
        return Err(Reason::Setup
            .because(format!("{name:?} is not the name of an image"))
            .hint("write it as NAME or NAME:TAG"));
    }
    if !always_pull {
        match engine
            .client
            .inspect_image(name, None::<InspectImageOptions>)
            .await
        {
            Err(error) if status(&error) == Some(404) => {}
            found => return found.map_err(|error| engine.failure("find the image", error)),
        }
    }
    pull(engine, name, credentials(name, caller).await?, progress).await?;
    engine
        .client
        .inspect_image(name, None::<InspectImageOptions>)
        .await
        .map_err(|error| engine.failure("find the image", error))
}

pub(super) fn check_architecture(image: &ImageInspect, name: &str, daemons: &str) -> Result<()> {
    match image
        .architecture
        .as_deref()
        .filter(|built_for| !built_for.is_empty() && *built_for != daemons)
    {
        None => Ok(()),
        Some(built_for) => Err(Reason::Setup
            .because(format!(
                "the image {name} is for {built_for}, and the daemon for {daemons}"
            ))
            .hint("use a matching image, or set SANDBOXD_BINARY to a daemon built for it")),
    }
}

async fn pull(
    engine: &Engine,
    name: &str,
    credentials: Option<DockerCredentials>,
    progress: &ProgressReporter,
) -> Result<()> {
    // Without a tag the engine would pull every one.
    let tagged = name
        .rsplit('/')
        .next()
        .is_some_and(|last| last.contains([':', '@']));
    let options = CreateImageOptions {
        from_image: Some(name.into()),
        tag: (!tagged).then(|| "latest".into()),
        ..Default::default()
    };
    progress.announce(&format!("Pulling {name}"));
    let mut events = engine.client.create_image(Some(options), None, credentials);
    let mut layers: BTreeMap<String, (u64, u64)> = BTreeMap::new();
    let stalled = |_| {
        Reason::TimedOut
            .because(format!("the pull of {name} has stalled"))
            .hint("try again")
    };
    loop {
        let (done, total) = layers
            .values()
            .fold((0, 0), |sum, layer| (sum.0 + layer.0, sum.1 + layer.1));
        progress.bytes(name, done, total);
        let Some(event) = timeout(STALL, events.next()).await.map_err(stalled)? else {
            return Ok(());
        };
        let event = event.map_err(|error| {
            engine
                .failure(&format!("pull {name}"), error)
                .hint("check the name, and `docker login` for a private image")
        })?;
        let (layer, detail) = (
            layers.entry(event.id.unwrap_or_default()).or_default(),
            event.progress_detail.unwrap_or_default(),
        );
        match event.status.as_deref() {
            Some("Downloading") => {
                *layer = (
                    detail.current.unwrap_or(0).unsigned_abs(),
                    detail.total.unwrap_or(0).unsigned_abs(),
                )
            }
            Some("Download complete") => layer.0 = layer.1,
            _ => {}
        }
    }
}

/// What Docker's configuration or its credential helper has for the image's registry. It goes to the engine alone.
async fn credentials(
    image: &str,
    caller: &BTreeMap<String, String>,
) -> Result<Option<DockerCredentials>> {
    let Some(config) = engine::config_dir(caller)
        .and_then(|directory| File::open(directory.join("config.json")).ok())
    else {
        return Ok(None);
    };
    let registry = registry(image).to_owned();
    let serveraddress = Some(registry.clone());
    let lookup = tokio::task::spawn_blocking(move || {
        docker_credential::get_credential_from_reader(config, &registry)
    });
    let unanswered = || {
        Reason::TimedOut
            .because("Docker's credential helper did not answer")
            .hint("unlock it, or run `docker pull` first")
    };
    Ok(
        match timeout(Duration::from_secs(60), lookup)
            .await
            .ok()
            .and_then(Result::ok)
            .ok_or_else(unanswered)?
        {
            Ok(DockerCredential::IdentityToken(token)) => Some(DockerCredentials {
                identitytoken: Some(token),
                serveraddress,
                ..Default::default()
            }),
            Ok(DockerCredential::UsernamePassword(user, password)) => Some(DockerCredentials {
                username: Some(user),
                password: Some(password),
                serveraddress,
                ..Default::default()
            }),
            Err(CredentialRetrievalError::HelperCommunicationError) => {
                tracing::warn!(
                    "Docker's credential helper cannot be run, so {image} is pulled without credentials"
                );
                None
            }
            // A helper fails in the same way for a registry that it does not know, and a public image needs nothing.
            Err(_) => None,
        },
    )
}

fn registry(image: &str) -> &str {
    let first = image
        .split_once('/')
        .map(|(first, _)| first)
        .filter(|first| first.contains(['.', ':']) || *first == "localhost");
    first
        .filter(|first| !DEFAULT_REGISTRY.ends_with(&format!(".{first}/v1/")))
        .unwrap_or(DEFAULT_REGISTRY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_looked_up_for_the_registry_that_is_pulled_from() {
        assert_eq!(registry("debian:12"), DEFAULT_REGISTRY);
        assert_eq!(registry("acme/tools"), DEFAULT_REGISTRY);
        assert_eq!(registry("io/tools"), DEFAULT_REGISTRY);
        assert_eq!(
            registry("images.example.com/acme/tools:1"),
            "images.example.com"
        );
        assert_eq!(registry("localhost:5000/tools"), "localhost:5000");
    }
}
