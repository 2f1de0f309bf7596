//! What a sandbox's container is made of.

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
use sandboxctl_sandbox::backend::{HOME, LINUX_CAPABILITIES, RUN, SandboxContext};
use sandboxd_proto::Result;

use super::engine::Engine;
use crate::settings::Container;

pub(super) fn body(
    sandbox: &SandboxContext,
    settings: &Container,
    engine: &Engine,
    relayed: bool,
) -> Result<ContainerCreateBody> {
    let spec = &sandbox.spec;
    let mut command = spec.daemon_command();
    command.extend(
        spec.user
            .iter()
            .flat_map(|user| ["--user".to_owned(), user.clone()]),
    );
    command.extend(settings.home.as_ref().map(|_| "--keep-home".to_owned()));
    command.extend(
        spec.workspace_alias
            .iter()
            .flat_map(|alias| ["--alias".to_owned(), alias.display().to_string()]),
    );
    let memory = spec.memory.map(|bytes| bytes as i64);
    let small_log = HashMap::from([("max-size".to_owned(), "1m".to_owned())]);
    let host_config = HostConfig {
        mounts: Some(mounts(sandbox, settings, relayed)?),
        network_mode: Some("none".into()),
        cap_drop: Some(vec!["ALL".into()]),
        cap_add: Some(LINUX_CAPABILITIES.map(str::to_owned).into()),
        security_opt: Some(vec!["no-new-privileges".into()]),
        readonly_rootfs: Some(settings.read_only_root),
        runtime: settings.runtime.clone(),
        init: Some(false),
        auto_remove: Some(spec.ephemeral),
        memory,
        memory_swap: memory.filter(|_| engine.info.swap_limit == Some(true)),
        shm_size: spec.shared_memory().map(|bytes| bytes as i64),
        nano_cpus: spec.cpus.map(|cpus| (cpus * 1e9) as i64),
        pids_limit: spec.pids.map(|pids| pids as i64),
        log_config: Some(HostConfigLogConfig {
            typ: Some("json-file".into()),
            config: Some(small_log),
        }),
        ..Default::default()
    };
    Ok(ContainerCreateBody {
        image: Some(
            if settings.snapshot.is_some() {
                &settings.image_id
            } else {
                &settings.image
            }
            .clone(),
        ),
        hostname: Some(sandbox.id.clone()),
        cmd: Some(command.split_off(1)),
        entrypoint: Some(command),
        // The daemon prepares the directories as root, and then acts as the image's user.
        user: Some("0:0".into()),
        working_dir: Some("/".into()),
        env: Some(
            spec.env
                .iter()
                .map(|(name, value)| format!("{name}={value}"))
                .collect(),
        ),
        labels: Some(HashMap::from([(
            "sandboxctl.sandbox".to_owned(),
            sandbox.id.clone(),
        )])),
        healthcheck: Some(HealthConfig {
            test: Some(vec!["NONE".into()]),
            ..Default::default()
        }),
        stop_signal: Some("SIGKILL".into()),
        // This halves the time to start, and leaves /etc/hosts for us to supply.
        network_disabled: Some(!relayed),
        host_config: Some(host_config),
        ..Default::default()
    })
}

pub(super) fn write_hosts(sandbox: &SandboxContext, path: &Path) -> io::Result<()> {
    fs::write(
        path,
        format!("127.0.0.1 localhost {}\n::1 localhost\n", sandbox.id),
    )?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

/// The volumes have no names, so they go with the container.
fn mounts(sandbox: &SandboxContext, settings: &Container, relayed: bool) -> Result<Vec<Mount>> {
    let (spec, run) = (&sandbox.spec, sandbox.run_dir());
    let text = |path: &Path| Some(path.to_string_lossy().into_owned());
    let bind = |source: &Path, target: &Path, read_only| Mount {
        typ: Some(MountType::BIND),
        source: text(source),
        target: text(target),
        read_only: Some(read_only),
        ..Default::default()
    };
    let (mut binds, mut volumes) = (Vec::new(), BTreeSet::<&Path>::new());
    if relayed {
        volumes.insert(RUN.as_ref());
    } else {
        binds.extend([
            bind(&run, RUN.as_ref(), true),
            bind(&run.join("hosts"), "/etc/hosts".as_ref(), true),
        ]);
    }
    if settings.read_only_root {
        let home = settings
            .home
            .as_deref()
            .map(Path::new)
            .filter(|home| home.is_absolute() && home.parent().is_some());
        volumes.extend([
            spec.workspace.as_path(),
            "/tmp".as_ref(),
            home.unwrap_or(HOME.as_ref()),
        ]);
    }
    if let Some(mount) = &spec.mount {
        volumes.remove(spec.workspace.as_path());
        binds.push(bind(&mount.path, &spec.workspace, false));
        binds.extend(
            mount
                .repository()?
                .map(|git| bind(&git, &spec.workspace.join(".git"), true)),
        );
    }
    // These start empty, so that a file of the image that had been deleted does not come back.
    let saved = BTreeSet::from_iter(
        settings
            .snapshot
            .iter()
            .flat_map(|saved| &saved.volumes)
            .map(PathBuf::as_path),
    );
    binds.extend(volumes.union(&saved).map(|target| Mount {
        volume_options: saved.contains(target).then(|| MountVolumeOptions {
            no_copy: Some(true),
            ..Default::default()
        }),
        typ: Some(MountType::VOLUME),
        target: text(target),
        ..Default::default()
    }));
    Ok(binds)
}
