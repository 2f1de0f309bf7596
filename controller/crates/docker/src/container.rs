//! Creates, inspects, kills and removes the container of a sandbox.

use std::{fs, path::PathBuf, time::Duration};

use bollard::{
    errors::Error,
    models::{ContainerCreateBody, ContainerInspectResponse},
    query_parameters::{
        CreateContainerOptions, LogsOptions, RemoveContainerOptions, RemoveVolumeOptions,
    },
};
use futures_util::StreamExt;
use sandboxctl_sandbox::backend::{MachineStatus, SandboxContext, state_write_error};
use sandboxd_proto::{Reason, Result};
use tokio::time;

use crate::{
    account,
    backend::DockerBackend,
    config,
    engine::{Engine, http_status},
    helper, mounts, podman_links, protect, snapshot,
};

const CREATE: &str = "create the container";
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const OBSERVE_TIMEOUT: Duration = Duration::from_secs(5);
const REMOVE_TIMEOUT: Duration = Duration::from_secs(60);
const REMOVE_RETRY_DELAY: Duration = Duration::from_millis(20);
const LOG_TAIL_LINES: usize = 3;

/// How the daemon gets into a container, and how its connection gets out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Transport {
    /// The daemon and the controller's socket are in a read-only bind mount.
    SharedSocket,
    /// The daemon is uploaded to a volume, and an exec stream carries its connection.
    Relay,
}

impl Transport {
    /// The transport of an existing container. Only one with a shared socket has a [`hosts_file`].
    pub(crate) fn of(sandbox: &SandboxContext) -> Self {
        if hosts_file(sandbox).exists() {
            Self::SharedSocket
        } else {
            Self::Relay
        }
    }
}

/// The file that is mounted as the container's `/etc/hosts`.
pub(crate) fn hosts_file(sandbox: &SandboxContext) -> PathBuf {
    sandbox.run_dir().join("hosts")
}

/// The name of a sandbox's first container. One that mounts a directory never has another.
pub(crate) fn container_name(sandbox: &SandboxContext) -> String {
    format!("sandboxctl-{}", sandbox.id)
}

impl DockerBackend {
    pub(crate) fn container_name(&self, sandbox: &SandboxContext) -> String {
        let first = container_name(sandbox);
        match &self.settings.name_suffix {
            Some(suffix) => format!("{first}-{suffix}"),
            None => first,
        }
    }
}

/// Creates the container, with an account for its user if that needs one.
pub(crate) async fn create(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<()> {
    let engine = backend.engine().await?;
    let name = backend.container_name(sandbox);
    if backend.settings.name_suffix.is_some() {
        // The container that this one replaces may yet be needed, so the files that the two share stay as they are.
        return create_with(&engine, sandbox, backend, Transport::of(sandbox)).await;
    }
    let transport = create_first(&engine, sandbox, backend).await?;
    podman_links::refuse_links_into_mount(&engine, sandbox).await?;
    let mut tables = account::changed_tables(&engine, sandbox, backend).await?;
    // Podman sets no name server for a container with no network, and behind the relay no file can be mounted.
    if engine.is_podman && transport == Transport::Relay {
        tables.push(account::Table::resolver());
    }
    if !tables.is_empty() {
        if !backend.settings.read_only_root {
            account::upload(&engine, &name, &tables).await?;
        } else if transport == Transport::SharedSocket {
            // An engine writes nothing to a read-only root, and adds no mount to a container that exists.
            account::save_for_mounting(sandbox, &tables)?;
            force_remove(&engine, &name).await?;
            create_with(&engine, sandbox, backend, transport).await?;
        }
    }
    if transport == Transport::SharedSocket {
        protect::require_own_daemon(&engine, sandbox).await?;
    }
    Ok(())
}

/// Creates the container with a shared socket if the engine allows that, and otherwise for the relay.
async fn create_first(
    engine: &Engine,
    sandbox: &SandboxContext,
    backend: &DockerBackend,
) -> Result<Transport> {
    if engine.shares_sockets(backend.settings.runtime.as_deref()) {
        let hosts = hosts_file(sandbox);
        config::write_readable(&hosts, sandbox.hosts_file()).map_err(state_write_error)?;
        sandbox
            .host
            .binary
            .link_into(&sandbox.run_dir())
            .map_err(state_write_error)?;
        let body = config::create_body(sandbox, backend, engine, Transport::SharedSocket)?;
        match create_named(engine, &backend.container_name(sandbox), body).await {
            Ok(()) => return Ok(Transport::SharedSocket),
            Err(error) if is_missing_bind_source(&error) => {}
            Err(error) => return Err(engine.failure(CREATE, error)),
        }
        // The controller is itself in a container, and the engine does not see its files.
        if sandbox.spec.mount.is_some() {
            return Err(Reason::Setup
                .because("cannot mount a directory: the engine does not see this machine's files")
                .hint("use --copy"));
        }
        fs::remove_file(hosts).map_err(state_write_error)?;
    }
    create_with(engine, sandbox, backend, Transport::Relay).await?;
    Ok(Transport::Relay)
}

async fn create_with(
    engine: &Engine,
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    transport: Transport,
) -> Result<()> {
    let body = config::create_body(sandbox, backend, engine, transport)?;
    create_named(engine, &backend.container_name(sandbox), body)
        .await
        .map_err(|error| engine.failure(CREATE, error))
}

pub(crate) async fn create_named(
    engine: &Engine,
    name: &str,
    body: ContainerCreateBody,
) -> Result<(), Error> {
    let options = CreateContainerOptions {
        name: Some(name.to_owned()),
        ..Default::default()
    };
    engine.client.create_container(Some(options), body).await?;
    Ok(())
}

fn is_missing_bind_source(error: &Error) -> bool {
    error
        .to_string()
        .contains("bind source path does not exist")
}

pub(crate) fn is_running(container: &ContainerInspectResponse) -> bool {
    container
        .state
        .as_ref()
        .is_some_and(|state| state.running == Some(true))
}

/// Returns once the container is not running, or cannot be inspected.
pub(crate) async fn wait_until_stopped(engine: &Engine, name: &str) {
    loop {
        time::sleep(POLL_INTERVAL).await;
        match engine.inspect(name).await {
            Ok(container) if is_running(&container) => {}
            _ => return,
        }
    }
}

/// Says why a container stopped, from the last lines of its log.
pub(crate) async fn exit_message(engine: &Engine, name: &str) -> String {
    let options = LogsOptions {
        stdout: true,
        stderr: true,
        tail: LOG_TAIL_LINES.to_string(),
        ..Default::default()
    };
    let logs = engine.client.logs(name, Some(options));
    let lines: Vec<_> = logs.take(LOG_TAIL_LINES).collect().await;
    let text: String = lines.iter().flatten().map(ToString::to_string).collect();
    if text.is_empty() {
        "its daemon was killed".into()
    } else {
        text.trim().into()
    }
}

pub(crate) async fn observe(sandbox: &SandboxContext, backend: &DockerBackend) -> MachineStatus {
    // Connecting has its own, longer timeout: on a busy host, Podman takes seconds to describe itself.
    let answer = match backend.engine().await {
        Ok(engine) => {
            let name = backend.container_name(sandbox);
            time::timeout(OBSERVE_TIMEOUT, engine.inspect(&name))
                .await
                .ok()
        }
        Err(_) => None,
    };
    let mut status = MachineStatus {
        relayed: Transport::of(sandbox) == Transport::Relay,
        ..MachineStatus::default()
    };
    match answer {
        Some(Ok(container)) => {
            status.running = Some(is_running(&container));
            status.lost = container.id.is_none();
            if !status.relayed {
                status.daemon_pid = main_pid(&container);
            }
        }
        Some(Err(error)) if http_status(&error) == Some(404) => {
            status.running = Some(false);
            status.lost = true;
        }
        // The engine did not answer, so the state is unknown.
        _ => {}
    }
    status
}

pub(crate) fn main_pid(container: &ContainerInspectResponse) -> Option<u32> {
    match container.state.as_ref()?.pid? {
        0 => None,
        pid => pid.try_into().ok(),
    }
}

pub(crate) async fn kill(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<()> {
    let engine = backend.engine().await?;
    engine
        .client
        .kill_container(&backend.container_name(sandbox), None)
        .await
        .map_err(|error| engine.failure("kill the container", error))
}

/// Kills the container if it runs, and waits until it has stopped.
pub(crate) async fn ensure_stopped(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
) -> Result<()> {
    let engine = backend.engine().await?;
    let name = backend.container_name(sandbox);
    let deadline = time::Instant::now() + REMOVE_TIMEOUT;
    loop {
        // The kill also fails if the container has stopped by itself, so its state decides.
        let killed = kill(sandbox, backend).await;
        match engine.inspect(&name).await {
            Ok(container) if is_running(&container) => {}
            Err(error) if http_status(&error) != Some(404) => {
                return Err(engine.failure("look at the container", error));
            }
            _ => return Ok(()),
        }
        if time::Instant::now() >= deadline {
            killed?;
            return Err(Reason::TimedOut
                .because(format!("the container {name} did not stop"))
                .hint("try again"));
        }
        time::sleep(REMOVE_RETRY_DELAY).await;
    }
}

/// Stops the container, unless it could not start again: one that was created with a mount for `.git` needs a `.git`.
pub(crate) async fn stop_for_remount(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
) -> Result<()> {
    let engine = backend.engine().await?;
    let name = backend.container_name(sandbox);
    let container = engine
        .inspect(&name)
        .await
        .map_err(|error| engine.failure("look at the container", error))?;
    let git_dir = sandbox.spec.workspace.join(".git");
    let mounts = container.mounts.as_deref().unwrap_or_default();
    let mounts_git = mounts
        .iter()
        .any(|mount| mount.destination.as_deref() == git_dir.to_str());
    let has_git = match &sandbox.spec.mount {
        Some(mount) => mount.repository()?.is_some(),
        None => false,
    };
    if mounts_git && !has_git {
        return Err(Reason::Setup
            .because(format!(
                "the directory that {} mounts was replaced by one that has no .git",
                sandbox.name
            ))
            .hint("put the old one back, or remove the sandbox"));
    }
    if is_running(&container) {
        kill(sandbox, backend).await?;
        wait_until_stopped(&engine, &name).await;
    }
    Ok(())
}

/// Deletes the container with its volumes.
pub(crate) async fn remove(sandbox: &SandboxContext, backend: &DockerBackend) -> Result<()> {
    let engine = backend.engine().await?;
    helper::remove_all(&engine, sandbox).await;
    force_remove(&engine, &backend.container_name(sandbox)).await?;
    for volume in mounts::named_volumes(sandbox, backend, &engine) {
        let removed = engine
            .client
            .remove_volume(&volume, None::<RemoveVolumeOptions>)
            .await;
        if let Err(error) = removed
            && http_status(&error) != Some(404)
        {
            return Err(engine.failure("remove a volume", error));
        }
    }
    // The image of a deleted snapshot goes with the last container that uses it.
    if let Some(saved) = &backend.settings.snapshot
        && !sandbox.host.has_snapshot(&saved.id)?
    {
        snapshot::remove_image(backend, &saved.id).await?;
    }
    Ok(())
}

async fn force_remove(engine: &Engine, name: &str) -> Result<()> {
    let deadline = time::Instant::now() + REMOVE_TIMEOUT;
    loop {
        let options = RemoveContainerOptions {
            force: true,
            v: true,
            link: false,
        };
        let Err(error) = engine.client.remove_container(name, Some(options)).await else {
            return Ok(());
        };
        match http_status(&error) {
            Some(404) => return Ok(()),
            // The engine is already removing the container.
            Some(409) if time::Instant::now() < deadline => time::sleep(REMOVE_RETRY_DELAY).await,
            _ => return Err(engine.failure("remove the container", error)),
        }
    }
}
