//! Looks up registry credentials in Docker's configuration and its credential helpers.

use std::{fs::File, time::Duration};

use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use sandboxctl_sandbox::backend::HostEnv;
use sandboxd_proto::{Reason, Result};
use tokio::time::timeout;

use crate::engine;

/// The key under which `docker login` files the default registry.
const DEFAULT_REGISTRY: &str = "https://index.docker.io/v1/";
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the credentials for the registry of `image`. They are sent only to the engine.
pub(crate) async fn for_image(
    image: &str,
    host_env: &HostEnv,
) -> Result<Option<DockerCredentials>> {
    let Some(config_dir) = engine::config_dir(host_env) else {
        return Ok(None);
    };
    let Ok(config) = File::open(config_dir.join("config.json")) else {
        return Ok(None);
    };
    let registry = registry(image).to_owned();
    let mut credentials = DockerCredentials {
        serveraddress: Some(registry.clone()),
        ..Default::default()
    };
    let lookup = tokio::task::spawn_blocking(move || {
        docker_credential::get_credential_from_reader(config, &registry)
    });
    let Ok(Ok(answer)) = timeout(HELPER_TIMEOUT, lookup).await else {
        return Err(Reason::TimedOut
            .because("Docker's credential helper did not answer")
            .hint("unlock it, or run `docker pull` first"));
    };
    match answer {
        Ok(DockerCredential::IdentityToken(token)) => credentials.identitytoken = Some(token),
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            credentials.username = Some(user);
            credentials.password = Some(password);
        }
        Err(CredentialRetrievalError::HelperCommunicationError) => {
            tracing::warn!(
                "Docker's credential helper cannot be run, so {image} is pulled without credentials"
            );
            return Ok(None);
        }
        // A helper fails in the same way for a registry that it does not know, and a public image needs nothing.
        Err(_) => return Ok(None),
    }
    Ok(Some(credentials))
}

fn registry(image: &str) -> &str {
    let Some((first, _)) = image.split_once('/') else {
        return DEFAULT_REGISTRY;
    };
    let is_host = first.contains(['.', ':']) || first == "localhost";
    let is_default_host = DEFAULT_REGISTRY.ends_with(&format!(".{first}/v1/"));
    if is_host && !is_default_host {
        first
    } else {
        DEFAULT_REGISTRY
    }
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
