//! The `docker` backend: a daemon as the first process of a container, in any image.
//!
//! Where the engine shares this machine's files and kernel, the daemon and its socket arrive by a read-only mount.
//! Otherwise the daemon is uploaded to a volume, and the [`relay`] carries its connection.

mod backend;
mod build;
mod container;
mod engine;
mod image;
mod leftovers;
mod protect;
mod relay;
mod resolve;
mod settings;
mod snapshot;

use std::{fs, time::Duration};

use bollard::{
    models::ContainerInspectResponse,
    query_parameters::{CreateContainerOptions, LogsOptions, RemoveContainerOptions},
};
use futures_util::StreamExt;
use sandboxctl_sandbox::{
    Daemon,
    backend::{MachineStatus, SandboxContext, state_write_error},
};
use sandboxd_proto::{Reason, Result};
use tokio::time;

pub use self::backend::DockerFactory;
use self::engine::{Engine, status};
use crate::backend::DockerBackend;

fn container_name(sandbox: &SandboxContext) -> String {
    format!("sandboxctl-{}", sandbox.id)
}

/// A sandbox whose daemon is not in its directory has it in a volume.
fn is_relayed(sandbox: &SandboxContext) -> bool {
    !sandbox.run_dir().join("hosts").exists()
}

async fn create(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<()> {
    let engine = backend.engine().await?;
    let create = async |relayed| {
        let options = CreateContainerOptions {
            name: Some(container_name(sandbox)),
            ..Default::default()
        };
        Ok::<_, sandboxd_proto::Failure>(
            engine
                .client
                .create_container(
                    Some(options),
                    container::body(sandbox, &backend.settings, &engine, relayed)?,
                )
                .await,
        )
    };
    let hosts = sandbox.run_dir().join("hosts");
    if engine.shares_sockets(backend.settings.runtime.as_deref()) {
        container::write_hosts(sandbox, &hosts)
            .and_then(|()| sandbox.host.binary.link_into(&sandbox.run_dir()))
            .map_err(state_write_error)?;
        match create(false).await? {
            // The controller is itself in a container, and the engine does not see its files.
            Err(error)
                if error
                    .to_string()
                    .contains("bind source path does not exist") =>
            {
                if sandbox.spec.mount.is_some() {
                    return Err(Reason::Setup
                        .because(
                            "cannot mount a directory: the engine does not see this machine's files",
                        )
                        .hint("use --copy"));
                }
                fs::remove_file(hosts).map_err(state_write_error)?;
            }
            created => {
                created.map_err(|error| engine.failure("create the container", error))?;
                return protect::require_own_daemon(&engine, sandbox).await;
            }
        }
    }
    create(true)
        .await?
        .map(drop)
        .map_err(|error| engine.failure("create the container", error))
}

/// Waits for the daemon that runs, or starts the container.
async fn connect(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<Daemon> {
    let (engine, name) = (backend.engine().await?, container_name(sandbox));
    sandbox
        .spec
        .mount
        .iter()
        .try_for_each(|mount| mount.repository().map(drop))?;
    let listener = Some(sandbox)
        .filter(|_| !is_relayed(sandbox))
        .map(SandboxContext::listen)
        .transpose()?;
    let meet = async || match &listener {
        Some(listener) => {
            Daemon::handshake(listener.accept(is_first_in_its_namespace).await?).await
        }
        None => Daemon::handshake(relay::open(&engine, &name).await?).await,
    };
    // The engine learns of a daemon's death a moment after the controller does, so the first start may do nothing.
    let mut starts = 0;
    loop {
        starts += 1;
        // Root in the container can have deleted the daemon, and a newer controller has a newer one.
        if listener.is_some() && starts == 1 && sandbox.spec.mount.is_some() {
            sandbox
                .host
                .binary
                .link_into(&sandbox.run_dir())
                .map_err(state_write_error)?;
        }
        if listener.is_none()
            && engine
                .client
                .inspect_container(&name, None)
                .await
                .is_ok_and(|container| !is_running(&container))
        {
            relay::upload_daemon(&engine, sandbox).await?;
        }
        engine
            .client
            .start_container(&name, None)
            .await
            .map_err(|error| match status(&error) {
                Some(404) => Reason::NotFound
                    .because(format!("the container {name} was deleted"))
                    .hint(format!("run `sandboxctl rm {}`", sandbox.name)),
                _ => engine.failure("start the container", error),
            })?;
        let met = tokio::select! {
            met = meet() => met,
            () = stopped(&engine, &name) => Err(Reason::Unavailable.because(format!("the container stopped: {}", last_words(&engine, &name).await))),
        };
        match met {
            Err(failure) if failure.reason == Reason::Unavailable && starts < 3 => {
                let _ = time::timeout(Duration::from_secs(2), stopped(&engine, &name)).await;
            }
            met => return met,
        }
    }
}

/// A process that the controller cannot see gets the benefit of the doubt: only this sandbox has the socket.
fn is_first_in_its_namespace(peer: i32) -> bool {
    let Ok(status) = fs::read(format!("/proc/{peer}/status")) else {
        return true;
    };
    String::from_utf8_lossy(&status)
        .lines()
        .any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
}

fn is_running(container: &ContainerInspectResponse) -> bool {
    container
        .state
        .as_ref()
        .is_some_and(|state| state.running == Some(true))
}

async fn stopped(engine: &Engine, name: &str) {
    loop {
        time::sleep(Duration::from_millis(100)).await;
        if !engine
            .client
            .inspect_container(name, None)
            .await
            .is_ok_and(|container| is_running(&container))
        {
            return;
        }
    }
}

async fn last_words(engine: &Engine, name: &str) -> String {
    let options = LogsOptions {
        stdout: true,
        stderr: true,
        tail: "3".into(),
        ..Default::default()
    };
    let lines: Vec<_> = engine
        .client
        .logs(name, Some(options))
        .take(3)
        .collect()
        .await;
    let words: String = lines.iter().flatten().map(ToString::to_string).collect();
    if words.is_empty() {
        "its daemon was killed".into()
    } else {
        words.trim().into()
    }
}

async fn observe(sandbox: &SandboxContext, backend: &DockerBackend) -> MachineStatus {
    let inspect = async {
        let engine = backend.engine().await.ok()?;
        match engine
            .client
            .inspect_container(&container_name(sandbox), None)
            .await
        {
            Err(error) if status(&error) == Some(404) => Some(ContainerInspectResponse::default()),
            found => found.ok(),
        }
    };
    let (container, relayed) = (
        time::timeout(Duration::from_secs(5), inspect)
            .await
            .ok()
            .flatten(),
        is_relayed(sandbox),
    );
    let pid = container
        .as_ref()
        .and_then(|container| container.state.as_ref()?.pid?.try_into().ok());
    MachineStatus {
        running: container.as_ref().map(is_running),
        daemon_pid: pid.filter(|pid| *pid != 0 && !relayed),
        relayed,
        lost: container.is_some_and(|container| container.id.is_none()),
    }
}

async fn kill(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<()> {
    let engine = backend.engine().await?;
    engine
        .client
        .kill_container(&container_name(sandbox), None)
        .await
        .map_err(|error| engine.failure("kill the container", error))
}

/// A container that was made with a mount for `.git` cannot start without one.
async fn stop_for_remount(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<()> {
    let (engine, name) = (backend.engine().await?, container_name(sandbox));
    let found = engine
        .client
        .inspect_container(&name, None)
        .await
        .map_err(|error| engine.failure("look at the container", error))?;
    let git = sandbox.spec.workspace.join(".git");
    let guards_git = found
        .mounts
        .iter()
        .flatten()
        .any(|mount| mount.destination.as_deref() == git.to_str());
    let has_git = sandbox
        .spec
        .mount
        .as_ref()
        .map(|mount| mount.repository())
        .transpose()?
        .flatten()
        .is_some();
    if guards_git && !has_git {
        return Err(Reason::Setup
            .because(format!(
                "the directory that {} mounts was replaced by one that has no .git",
                sandbox.name
            ))
            .hint("put the old one back, or remove the sandbox"));
    }
    if is_running(&found) {
        kill(sandbox, backend).await?;
        stopped(&engine, &name).await;
    }
    Ok(())
}

/// Deletes the container with its volumes.
async fn remove(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<()> {
    let (engine, name) = (backend.engine().await?, container_name(sandbox));
    if sandbox.spec.mount.is_some() {
        protect::remove_helper(&engine, sandbox).await;
    }
    let give_up = time::Instant::now() + Duration::from_secs(60);
    loop {
        let options = RemoveContainerOptions {
            force: true,
            v: true,
            link: false,
        };
        match engine.client.remove_container(&name, Some(options)).await {
            // The engine is already removing it.
            Err(error) if status(&error) == Some(409) && time::Instant::now() < give_up => {
                time::sleep(Duration::from_millis(20)).await
            }
            Err(error) if status(&error) != Some(404) => {
                return Err(engine.failure("remove the container", error));
            }
            _ => break,
        }
    }
    match &backend.settings.snapshot {
        // The last container that is made of it takes the image along.
        Some(saved) if !sandbox.host.has_snapshot(&saved.id)? => {
            snapshot::remove_saved(backend, &saved.id).await
        }
        _ => Ok(()),
    }
}
