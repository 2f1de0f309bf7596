//! The configuration with which a sandbox's container is created.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType,
    MountVolumeOptions,
};
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{self, LINUX_CAPABILITIES, RUN, SandboxContext},
};
use sandboxd_proto::Result;

use crate::{
    container::{Transport, hosts_file},
    engine::Engine,
    settings::ContainerSettings,
};

pub(crate) fn create_body(
    sandbox: &SandboxContext,
    settings: &ContainerSettings,
    engine: &Engine,
    transport: Transport,
) -> Result<ContainerCreateBody> {
    let image = if settings.snapshot.is_some() {
        &settings.image_id
    } else {
        &settings.image
    };
    let mut entrypoint = daemon_command(&sandbox.spec, settings);
    let arguments = entrypoint.split_off(1);
    let labels = HashMap::from([("sandboxctl.sandbox".to_owned(), sandbox.id.clone())]);
    Ok(ContainerCreateBody {
        image: Some(image.clone()),
        hostname: Some(sandbox.id.clone()),
        entrypoint: Some(entrypoint),
        cmd: Some(arguments),
        // The daemon prepares the directories as root, and then acts as the image's user.
        user: Some("0:0".into()),
        working_dir: Some("/".into()),
        env: Some(variables(&sandbox.spec, settings)),
        labels: Some(labels),
        healthcheck: Some(HealthConfig {
            test: Some(vec!["NONE".into()]),
            ..Default::default()
        }),
        stop_signal: Some("SIGTERM".into()),
        // Disabling the network halves the time to start, and leaves /etc/hosts for us to supply.
        network_disabled: Some(transport == Transport::SharedSocket),
        host_config: Some(host_config(sandbox, settings, engine, transport)?),
        ..Default::default()
    })
}

/// The variables to add to those of the image.
fn variables(spec: &MachineSpec, settings: &ContainerSettings) -> Vec<String> {
    let mut variables = Vec::new();
    for saved in settings.snapshot_env() {
        if let Some((name, _)) = saved.split_once('=')
            && !spec.env.contains_key(name)
        {
            variables.push(saved.clone());
        }
    }
    for (name, value) in &spec.env {
        variables.push(format!("{name}={value}"));
    }
    variables
}

fn daemon_command(spec: &MachineSpec, settings: &ContainerSettings) -> Vec<String> {
    let mut command = spec.image_daemon_command(settings.home.as_deref());
    if let Some(alias) = &spec.workspace_alias {
        command.extend(["--alias".to_owned(), alias.display().to_string()]);
    }
    command
}

fn host_config(
    sandbox: &SandboxContext,
    settings: &ContainerSettings,
    engine: &Engine,
    transport: Transport,
) -> Result<HostConfig> {
    let spec = &sandbox.spec;
    let memory = spec.memory.map(|bytes| bytes as i64);
    let enforces_swap = engine.info.swap_limit == Some(true);
    let log_options = HashMap::from([("max-size".to_owned(), "1m".to_owned())]);
    Ok(HostConfig {
        mounts: Some(mounts(sandbox, settings, transport)?),
        network_mode: Some("none".into()),
        cap_drop: Some(vec!["ALL".into()]),
        cap_add: Some(LINUX_CAPABILITIES.map(str::to_owned).into()),
        security_opt: Some(vec!["no-new-privileges".into()]),
        readonly_rootfs: Some(settings.read_only_root),
        runtime: settings.runtime.clone(),
        init: Some(false),
        auto_remove: Some(spec.ephemeral),
        memory,
        memory_swap: if enforces_swap { memory } else { None },
        shm_size: spec.shared_memory().map(|bytes| bytes as i64),
        nano_cpus: spec.cpus.map(|cpus| (cpus * 1e9) as i64),
        pids_limit: spec.pids.map(|pids| pids as i64),
        log_config: Some(HostConfigLogConfig {
            typ: Some("json-file".into()),
            config: Some(log_options),
        }),
        ..Default::default()
    })
}

pub(crate) fn write_hosts(sandbox: &SandboxContext, path: &Path) -> io::Result<()> {
    fs::write(path, backend::hosts_file(&sandbox.id))?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

fn mounts(
    sandbox: &SandboxContext,
    settings: &ContainerSettings,
    transport: Transport,
) -> Result<Vec<Mount>> {
    let spec = &sandbox.spec;
    let mut mounts = Vec::new();
    let mut volumes = BTreeSet::new();
    match transport {
        Transport::SharedSocket => {
            mounts.push(bind_read_only(&sandbox.run_dir(), RUN));
            mounts.push(bind_read_only(&hosts_file(sandbox), "/etc/hosts"));
        }
        Transport::Relay => {
            volumes.insert(Path::new(RUN));
        }
    }
    if settings.read_only_root {
        volumes.extend(spec.writable_directories(settings.home.as_deref()));
    }
    if let Some(mount) = &spec.mount {
        volumes.remove(spec.workspace.as_path());
        mounts.push(Mount {
            read_only: Some(false),
            ..bind_read_only(&mount.path, &spec.workspace)
        });
        if let Some(git_dir) = mount.repository()? {
            mounts.push(bind_read_only(&git_dir, spec.workspace.join(".git")));
        }
    }
    let restored: BTreeSet<_> = settings
        .snapshot_volumes()
        .iter()
        .map(PathBuf::as_path)
        .collect();
    for target in volumes.union(&restored) {
        let mut volume = anonymous_volume(target);
        if restored.contains(target) {
            // A restored volume starts empty, so that a file of the image that had been deleted does not come back.
            volume.volume_options = Some(MountVolumeOptions {
                no_copy: Some(true),
                ..Default::default()
            });
        }
        mounts.push(volume);
    }
    Ok(mounts)
}

pub(crate) fn bind_read_only(source: &Path, target: impl AsRef<Path>) -> Mount {
    Mount {
        typ: Some(MountType::BIND),
        source: Some(source.to_string_lossy().into_owned()),
        target: Some(target.as_ref().to_string_lossy().into_owned()),
        read_only: Some(true),
        ..Default::default()
    }
}

/// A volume with no name is removed with its container.
fn anonymous_volume(target: &Path) -> Mount {
    Mount {
        typ: Some(MountType::VOLUME),
        target: Some(target.to_string_lossy().into_owned()),
        ..Default::default()
    }
}
