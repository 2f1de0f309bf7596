//! Has a container's daemon catch connections to every port.
//!
//! That needs `NET_ADMIN`, which the container never gets: a volume of its image could put another program in the daemon's
//! place. So a [`Helper`] joins the container's network namespace, and hands the daemon its sockets.

use bollard::models::HostConfig;
use sandboxctl_sandbox::backend::SandboxContext;
use sandboxd_proto::Result;

use crate::{backend::DockerBackend, container::Transport, helper::Helper};

/// Returns false behind the relay, where the engine cannot give a helper the daemon's program.
pub(crate) async fn install(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<bool> {
    if Transport::of(sandbox) == Transport::Relay {
        return Ok(false);
    }
    let helper = Helper {
        command: &["redirect"],
        action: "redirect the container's connections",
        capabilities: &["NET_ADMIN", "NET_RAW"],
        host_config: HostConfig {
            network_mode: Some(format!("container:{}", backend.container_name(sandbox))),
            ..Default::default()
        },
    };
    let engine = backend.engine().await?;
    helper.run(&engine, sandbox).await?;
    Ok(true)
}
