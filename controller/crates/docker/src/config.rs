//! The configuration with which a sandbox's container is created.

use std::{
    collections::HashMap,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use bollard::models::{ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig};
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{LINUX_CAPABILITIES, SandboxContext},
};
use sandboxd_proto::{
    Result,
    network::{RESOLVER, SYN_RETRIES},
};

use crate::{
    backend::DockerBackend, container::Transport, engine::Engine, limits::EnforcedLimits,
    mounts::Mounts, settings::ContainerSettings,
};

pub(crate) fn create_body(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    engine: &Engine,
    transport: Transport,
) -> Result<ContainerCreateBody> {
    let settings = &backend.settings;
    let image = if settings.snapshot.is_some() {
        &settings.image_id
    } else {
        &settings.image
    };
    let mut entrypoint = daemon_command(sandbox, settings, engine);
    let arguments = entrypoint.split_off(1);
    let labels = HashMap::from([("sandboxctl.sandbox".to_owned(), sandbox.id.clone())]);
    Ok(ContainerCreateBody {
        image: Some(image.clone()),
        hostname: Some(sandbox.hostname().into()),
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
        host_config: Some(host_config(sandbox, backend, engine, transport)?),
        ..Default::default()
    })
}

/// The variables to add to those of the image.
fn variables(spec: &MachineSpec, settings: &ContainerSettings) -> Vec<String> {
    let env = spec.daemon_env();
    let mut variables = Vec::new();
    for saved in settings.snapshot_env() {
        if let Some((name, _)) = saved.split_once('=')
            && !env.contains_key(name)
        {
            variables.push(saved.clone());
        }
    }
    for (name, value) in &env {
        variables.push(format!("{name}={value}"));
    }
    variables
}

fn daemon_command(
    sandbox: &SandboxContext,
    settings: &ContainerSettings,
    engine: &Engine,
) -> Vec<String> {
    let spec = &sandbox.spec;
    let mut command = spec.image_daemon_command(&sandbox.id, settings.home.as_deref());
    if let Some(alias) = &spec.workspace_alias {
        command.extend(["--alias".to_owned(), alias.display().to_string()]);
    }
    // Podman's own filter lets a command create a user namespace, and mount in it.
    if engine.is_podman {
        command.push("--confine".to_owned());
    }
    if !EnforcedLimits::of(engine).memory {
        command.push("--shared-cgroup".to_owned());
    }
    command
}

fn host_config(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    engine: &Engine,
    transport: Transport,
) -> Result<HostConfig> {
    let settings = &backend.settings;
    let Mounts { mounts, binds } = Mounts::new(sandbox, backend, engine, transport)?;
    let spec = &sandbox.spec;
    let memory = spec.memory.map(|bytes| bytes as i64);
    let enforces_swap = EnforcedLimits::of(engine).swap;
    let log_options = HashMap::from([("max-size".to_owned(), "1m".to_owned())]);
    let mut sysctls = HashMap::new();
    // Docker lets every user listen on ports below 1024, and Podman must be asked to.
    if engine.is_podman {
        sysctls.insert(
            "net.ipv4.ip_unprivileged_port_start".to_owned(),
            "0".to_owned(),
        );
    }
    if transport == Transport::SharedSocket {
        sysctls.insert(
            "net.ipv4.tcp_syn_retries".to_owned(),
            SYN_RETRIES.to_owned(),
        );
    }
    // With a shared socket, our own resolv.conf is mounted. Podman refuses this setting for a container with no network.
    let sets_resolver = transport == Transport::Relay && !engine.is_podman;
    Ok(HostConfig {
        mounts: Some(mounts),
        binds: Some(binds),
        network_mode: Some("none".into()),
        sysctls: Some(sysctls),
        dns: sets_resolver.then(|| vec![RESOLVER.to_string()]),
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

/// Writes a file that is mounted in the container, where every user must be able to read it.
pub(crate) fn write_readable(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    fs::write(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}
