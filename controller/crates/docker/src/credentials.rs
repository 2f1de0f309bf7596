//! Passes Docker's logins to the engine.

use bollard::auth::DockerCredentials;
use sandboxctl_host::docker_login::{self, DockerCredential};
use sandboxctl_sandbox::backend::HostEnv;
use sandboxd_proto::Result;

/// Returns the credentials for the registry of `image`. They are sent only to the engine.
pub(crate) async fn for_image(
    image: &str,
    host_env: &HostEnv,
) -> Result<Option<DockerCredentials>> {
    let (registry, _) = docker_login::split_registry(image);
    let mut credentials = DockerCredentials {
        serveraddress: Some(docker_login::server_address(registry)),
        ..Default::default()
    };
    match docker_login::find(registry, host_env).await? {
        Some(DockerCredential::IdentityToken(token)) => credentials.identitytoken = Some(token),
        Some(DockerCredential::UsernamePassword(user, password)) => {
            credentials.username = Some(user);
            credentials.password = Some(password);
        }
        None => return Ok(None),
    }
    Ok(Some(credentials))
}
