//! Starts a sandbox's container, and connects to its daemon.

use std::{fs, time::Duration};

use sandboxctl_sandbox::{
    Daemon,
    backend::{DaemonListener, SandboxContext, state_write_error},
};
use sandboxd_proto::{Reason, Result};
use tokio::time;

use crate::{
    backend::DockerBackend,
    container::{Transport, exit_message, is_running, wait_until_stopped},
    engine::{Engine, http_status},
    relay,
};

/// The engine learns of a daemon's death a moment after the controller does, so the first start may do nothing.
const MAX_START_ATTEMPTS: u32 = 3;
/// How long to wait for the container to stop before the next attempt.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// Connects to the running daemon, or starts the container.
pub(crate) async fn connect(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<Daemon> {
    let engine = backend.engine().await?;
    let name = backend.container_name(sandbox);
    if let Some(mount) = &sandbox.spec.mount {
        // Only the validation of `.git` matters here.
        mount.repository()?;
    }
    let transport = Transport::of(sandbox);
    let listener = match transport {
        Transport::SharedSocket => Some(sandbox.listen()?),
        Transport::Relay => None,
    };
    // A newer controller has a newer daemon.
    if transport == Transport::SharedSocket && sandbox.spec.mount.is_some() {
        sandbox
            .host
            .binary
            .link_into(&sandbox.run_dir())
            .map_err(state_write_error)?;
    }
    let mut attempts = 0;
    loop {
        attempts += 1;
        start(&engine, sandbox, &name).await?;
        let result = tokio::select! {
            result = handshake(&engine, &name, listener.as_ref()) => result,
            () = wait_until_stopped(&engine, &name) => {
                let message = exit_message(&engine, &name).await;
                Err(Reason::Unavailable.because(format!("the container stopped: {message}")))
            }
        };
        match result {
            Err(failure)
                if failure.reason == Reason::Unavailable && attempts < MAX_START_ATTEMPTS =>
            {
                let _ = time::timeout(STOP_TIMEOUT, wait_until_stopped(&engine, &name)).await;
            }
            result => return result,
        }
    }
}

pub(crate) async fn start(engine: &Engine, sandbox: &SandboxContext, name: &str) -> Result<()> {
    // Root in the container can have deleted an uploaded daemon, and it too may be out of date.
    if Transport::of(sandbox) == Transport::Relay
        && let Ok(container) = engine.inspect(name).await
        && !is_running(&container)
    {
        relay::upload_daemon(engine, sandbox, name).await?;
    }
    match engine.client.start_container(name, None).await {
        Ok(_) => Ok(()),
        Err(error) if http_status(&error) == Some(404) => Err(Reason::NotFound
            .because(format!("the container {name} was deleted"))
            .hint(format!("run `sandboxctl rm {}`", sandbox.name))),
        Err(error) => Err(engine.failure("start the container", error)),
    }
}

/// Reaches the daemon through `listener`, or through the relay if there is none.
async fn handshake(
    engine: &Engine,
    name: &str,
    listener: Option<&DaemonListener>,
) -> Result<Daemon> {
    match listener {
        Some(listener) => Daemon::handshake(listener.accept(is_namespace_init).await?).await,
        None => Daemon::handshake(relay::open(engine, name).await?).await,
    }
}

/// Whether `peer` is PID 1 in its own namespace.
/// A process that the controller cannot see is accepted, because only this sandbox has the socket.
fn is_namespace_init(peer: i32) -> bool {
    let Ok(status) = fs::read(format!("/proc/{peer}/status")) else {
        return true;
    };
    String::from_utf8_lossy(&status)
        .lines()
        .any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
}
