//! Refuses an image that would have Podman create a file in the mounted directory.
//!
//! Podman follows the image's links when it creates a mount point. Docker replaces these paths before it mounts on them.

use std::{error::Error, path::PathBuf, time::Duration};

use base64::prelude::{BASE64_URL_SAFE, Engine as _};
use hyper::{Request, StatusCode, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use sandboxctl_sandbox::backend::SandboxContext;
use sandboxd_proto::{Reason, Result};
use serde::Deserialize;
use tokio::{net::UnixStream, time::timeout};

use crate::{container::container_name, engine::Engine};

const MOUNT_POINTS: [&str; 9] = [
    "/etc",
    "/etc/group",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/passwd",
    "/etc/resolv.conf",
    "/run",
    "/run/.containerenv",
    "/run/secrets",
];
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PathStat {
    link_target: PathBuf,
}

pub(crate) async fn refuse_links_into_mount(
    engine: &Engine,
    sandbox: &SandboxContext,
) -> Result<()> {
    if !engine.is_podman || sandbox.spec.mount.is_none() {
        return Ok(());
    }
    let refuse = |problem: String| {
        Reason::Setup
            .because(format!("cannot mount a directory: {problem}"))
            .hint("add `--backend local`, or use --copy")
    };
    // The alias leads into the directory from the container's second start on.
    let spec = &sandbox.spec;
    let is_in_mount = |target: PathBuf| {
        let mut spellings = spec.workspace_alias.iter().chain([&spec.workspace]);
        spellings.any(|workspace| target.starts_with(workspace))
    };
    for path in MOUNT_POINTS {
        let target = resolve(engine, &container_name(sandbox), path)
            .await
            .map_err(|error| refuse(format!("Podman does not say where {path} leads: {error}")))?;
        if target.is_some_and(is_in_mount) {
            return Err(refuse(format!("the image's {path} is a link into it")));
        }
    }
    Ok(())
}

/// Where `path` leads, with every link resolved. `None` if it does not exist, or is one of our own mounts.
///
/// For a link to nothing, Podman answers 404 and still sends the target in a header. bollard drops that, so this request
/// is made without it. Only an engine on a Unix socket can mount a directory.
async fn resolve(
    engine: &Engine,
    container: &str,
    path: &str,
) -> Result<Option<PathBuf>, Box<dyn Error + Send + Sync>> {
    let socket = engine.host.trim_start_matches("unix://");
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (mut sender, connection) = http1::handshake(stream).await?;
    tokio::spawn(connection);
    let request = Request::head(format!("/containers/{container}/archive?path={path}"))
        .header(HOST, "localhost")
        .body(String::new())?;
    let response = timeout(REQUEST_TIMEOUT, sender.send_request(request)).await??;
    let Some(encoded) = response.headers().get("x-docker-container-path-stat") else {
        // Podman fails to describe a file that is mounted from the host.
        let is_own_mount = ["/etc/hosts", "/etc/resolv.conf"].contains(&path);
        if response.status() == StatusCode::NOT_FOUND || is_own_mount {
            return Ok(None);
        }
        return Err(response.status().to_string().into());
    };
    let stat: PathStat = serde_json::from_slice(&BASE64_URL_SAFE.decode(encoded)?)?;
    Ok(Some(stat.link_target))
}
