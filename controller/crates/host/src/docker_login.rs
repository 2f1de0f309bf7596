//! Looks up registry credentials in Docker's configuration and its credential helpers.

use std::{
    collections::BTreeMap,
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use docker_credential::CredentialRetrievalError;
pub use docker_credential::DockerCredential;
use sandboxd_proto::{Reason, Result};
use tokio::time::timeout;

/// The registry of an image whose name has none.
pub const DEFAULT_REGISTRY: &str = "docker.io";
/// An older name of that registry.
const LEGACY_REGISTRY: &str = "index.docker.io";
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

/// Splits an image's name into its registry and the rest.
pub fn split_registry(image: &str) -> (&str, &str) {
    match image.split_once('/') {
        Some((LEGACY_REGISTRY, rest)) => (DEFAULT_REGISTRY, rest),
        Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (first, rest),
        _ => (DEFAULT_REGISTRY, image),
    }
}

/// The key under which `docker login` files a registry.
pub fn server_address(registry: &str) -> String {
    if registry == DEFAULT_REGISTRY {
        format!("https://{LEGACY_REGISTRY}/v1/")
    } else {
        registry.to_owned()
    }
}

/// Docker's configuration directory, for a caller with these variables.
pub fn config_dir(host_env: &BTreeMap<String, String>) -> Option<PathBuf> {
    if let Some(directory) = host_env.get("DOCKER_CONFIG") {
        return Some(directory.into());
    }
    let home = host_env.get("HOME")?;
    Some(Path::new(home).join(".docker"))
}

/// Returns the login for a registry, if there is one.
pub async fn find(
    registry: &str,
    host_env: &BTreeMap<String, String>,
) -> Result<Option<DockerCredential>> {
    let Some(config_dir) = config_dir(host_env) else {
        return Ok(None);
    };
    let Ok(config) = File::open(config_dir.join("config.json")) else {
        return Ok(None);
    };
    let server = server_address(registry);
    let lookup = tokio::task::spawn_blocking(move || {
        docker_credential::get_credential_from_reader(config, &server)
    });
    let Ok(Ok(answer)) = timeout(HELPER_TIMEOUT, lookup).await else {
        return Err(Reason::TimedOut
            .because("Docker's credential helper did not answer")
            .hint("unlock it, and try again"));
    };
    if let Err(CredentialRetrievalError::HelperCommunicationError) = answer {
        tracing::warn!(
            "Docker's credential helper cannot be run, so {registry} gets no credentials"
        );
    }
    // A helper fails in the same way for a registry that it does not know, and a public image needs nothing.
    Ok(answer.ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_looked_up_for_the_registry_that_is_pulled_from() {
        for (image, registry) in [
            ("debian:12", DEFAULT_REGISTRY),
            ("acme/tools", DEFAULT_REGISTRY),
            ("io/tools", DEFAULT_REGISTRY),
            ("images.example.com/acme/tools:1", "images.example.com"),
            ("localhost:5000/tools", "localhost:5000"),
        ] {
            assert_eq!(split_registry(image).0, registry);
        }
    }
}
