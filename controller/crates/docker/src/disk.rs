//! Measures a container's files.
//!
//! The engine's own figure leaves out volumes and deleted files that are still open, and can take seconds. So it is good for
//! a report, but a limit needs a controller that can read the container's directories itself.

use std::{fs, path::PathBuf};

use bollard::{models::ContainerInspectResponse, query_parameters::InspectContainerOptions};
use sandboxctl_sandbox::backend::{Footprint, MachineRequest, SandboxContext};
use sandboxd_proto::Result;

use crate::{backend::DockerBackend, container, engine::Engine, snapshot};

/// The storage drivers that keep a container's changes in one directory.
const OVERLAY_DRIVERS: [&str; 3] = ["overlay2", "overlay", "fuse-overlayfs"];

/// Refuses `disk` where no watchdog can see the container.
pub(crate) fn check_limit(request: &MachineRequest, engine: &Engine) -> Result<()> {
    if request.settings.disk.is_some()
        && let Some(obstacle) = obstacle(engine, request.settings.runtime.as_deref())
    {
        return Err(request.refuse(
            "disk",
            format!("`disk` cannot be enforced on this engine: {obstacle}"),
            "use --backend local, or remove the limit",
        ));
    }
    Ok(())
}

/// Says why the controller cannot see the files and processes of this engine's containers.
fn obstacle(engine: &Engine, runtime: Option<&str>) -> Option<String> {
    let driver = engine.info.driver.as_deref().unwrap_or("unknown");
    if !engine.shares_sockets(runtime) {
        Some("the controller cannot see into its containers".into())
    } else if !nix::unistd::geteuid().is_root() {
        Some("only a controller that runs as root can read a container's files".into())
    } else if !OVERLAY_DRIVERS.contains(&driver) {
        Some(format!("its storage driver is {driver}, and not overlay2"))
    } else {
        None
    }
}

pub(crate) async fn footprint(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
) -> Result<Option<Footprint>> {
    let engine = backend.engine().await?;
    if obstacle(&engine, backend.settings.runtime.as_deref()).is_some() {
        return Ok(None);
    }
    let container = engine
        .inspect(&backend.container_name(sandbox))
        .await
        .map_err(|error| engine.failure("look at the container", error))?;
    let daemon_pid = container::main_pid(&container);
    let Some(top_layer) = driver_directory(&container, "UpperDir") else {
        return Ok(None);
    };
    // A controller that is itself in a container has other paths and other process IDs than the engine.
    if !top_layer.is_dir() || daemon_pid.is_some_and(|pid| !is_in(&container, pid)) {
        return Ok(None);
    }
    // fuse-overlayfs moves a deleted file there for as long as it is open.
    let work = driver_directory(&container, "WorkDir");
    let mut other_paths = writable_mounts(container);
    other_paths.extend(work);
    Ok(Some(Footprint {
        daemon_pid,
        top_layer,
        snapshot_layers: Vec::new(),
        other_paths,
        inherited_bytes: inherited_bytes(backend).await?,
        owners: None,
        quota: None,
    }))
}

pub(crate) async fn usage(sandbox: &SandboxContext, backend: &DockerBackend) -> Option<u64> {
    if let Some(footprint) = footprint(sandbox, backend).await.ok()? {
        return footprint.size(&sandbox.host).await.ok();
    }
    if backend.settings.read_only_root {
        // All its files are in volumes, so the daemon measures them.
        return None;
    }
    let engine = backend.engine().await.ok()?;
    let name = backend.container_name(sandbox);
    let options = InspectContainerOptions { size: true };
    let container = engine.client.inspect_container(&name, Some(options)).await;
    let written = u64::try_from(container.ok()?.size_rw?).ok()?;
    Some(written + inherited_bytes(backend).await.ok()?)
}

/// The volumes of a container with a read-only root.
pub(crate) fn directories_to_measure(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
) -> Vec<String> {
    let spec = &sandbox.spec;
    let mut directories = Vec::new();
    if backend.settings.read_only_root {
        for directory in spec.writable_directories(backend.settings.home.as_deref()) {
            if spec.mount.is_none() || !spec.workspace.starts_with(directory) {
                directories.push(directory.to_string_lossy().into_owned());
            }
        }
    }
    directories
}

async fn inherited_bytes(backend: &DockerBackend) -> Result<u64> {
    match backend.settings.snapshot {
        Some(_) => snapshot::image_size(backend).await,
        None => Ok(0),
    }
}

fn driver_directory(container: &ContainerInspectResponse, key: &str) -> Option<PathBuf> {
    let directory = container.graph_driver.as_ref()?.data.get(key)?;
    Some(directory.into())
}

/// Whether the process is in the container's cgroup, which is named after the container.
fn is_in(container: &ContainerInspectResponse, pid: u32) -> bool {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    container.id.as_ref().is_some_and(|id| cgroups.contains(id))
}

/// The container's volumes, and the files that the engine mounts in its `/etc`.
fn writable_mounts(container: ContainerInspectResponse) -> Vec<PathBuf> {
    let mut paths = vec![
        container.hostname_path,
        container.hosts_path,
        container.resolv_conf_path,
    ];
    for mount in container.mounts.unwrap_or_default() {
        // Only a volume has a name.
        if mount.name.is_some_and(|name| !name.is_empty()) {
            paths.push(mount.source);
        }
    }
    paths.into_iter().flatten().map(PathBuf::from).collect()
}
