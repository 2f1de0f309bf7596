//! The mounts and volumes of a sandbox's container.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use bollard::models::{Mount, MountType, MountVolumeOptions};
use sandboxctl_sandbox::backend::{RUN, SandboxContext, resolver_file, state_write_error};
use sandboxd_proto::{Reason, Result};

use crate::{
    account,
    backend::DockerBackend,
    config::write_readable,
    container::{Transport, hosts_file},
    engine::Engine,
};

/// The two lists in which the engine's API takes mounts.
pub(crate) struct Mounts {
    pub mounts: Vec<Mount>,
    /// Named volumes, as `NAME:TARGET:OPTIONS`.
    pub binds: Vec<String>,
}

impl Mounts {
    pub(crate) fn new(
        sandbox: &SandboxContext,
        backend: &DockerBackend,
        engine: &Engine,
        transport: Transport,
    ) -> Result<Self> {
        let spec = &sandbox.spec;
        let settings = &backend.settings;
        let mut mounts = Vec::new();
        let mut volumes = BTreeSet::new();
        match transport {
            Transport::SharedSocket => {
                mounts.push(bind_read_only(&sandbox.run_dir(), RUN));
                mounts.push(bind_read_only(&hosts_file(sandbox), "/etc/hosts"));
                let resolver = sandbox.run_dir().join("resolv.conf");
                write_readable(&resolver, resolver_file()).map_err(state_write_error)?;
                mounts.push(bind_read_only(&resolver, "/etc/resolv.conf"));
                mounts.extend(account::mounts(sandbox));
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
            if let Some(git_dir) = spec.main_git_dir() {
                mounts.push(bind_read_only(git_dir, git_dir));
            }
        }

        // A restored volume starts empty, so that a file of the image that had been deleted does not come back.
        let restored = settings.snapshot_volumes();
        volumes.retain(|target| !restored.iter().any(|other| other == target));
        mounts.extend(volumes.into_iter().map(anonymous_volume));
        let mut binds = Vec::new();
        if engine.is_podman {
            check_podman_paths(&mounts, restored)?;
            let names = named_volumes(sandbox, backend, engine);
            for (name, target) in names.iter().zip(restored) {
                binds.push(format!("{name}:{}:nocopy", target.display()));
            }
        } else {
            mounts.extend(restored.iter().map(|target| empty_volume(target)));
        }
        Ok(Self { mounts, binds })
    }
}

/// The volumes that outlast the container, and must be removed after it.
///
/// Podman ignores `NoCopy`, and takes `nocopy` only for a volume with a name. So there each restored volume has one.
pub(crate) fn named_volumes(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    engine: &Engine,
) -> Vec<String> {
    if !engine.is_podman {
        return Vec::new();
    }
    let container = backend.container_name(sandbox);
    (0..backend.settings.snapshot_volumes().len())
        .map(|index| format!("{container}.{index}"))
        .collect()
}

/// Refuses a path that Podman would read as mount options, because it joins the fields of a mount without quoting them.
/// An image chooses some of these paths, and could otherwise mount any directory of the host.
fn check_podman_paths(mounts: &[Mount], restored: &[PathBuf]) -> Result<()> {
    let refuse = |path: &str, character: char| {
        Err(Reason::Setup
            .because(format!(
                "Podman cannot mount {path:?}, because the path contains {character:?}"
            ))
            .hint("use another path, or add `--backend local`"))
    };
    for mount in mounts {
        for path in mount.source.iter().chain(&mount.target) {
            if let Some(character) = path.chars().find(|found| ",\"\r\n".contains(*found)) {
                return refuse(path, character);
            }
        }
    }
    for target in restored {
        let path = target.to_string_lossy();
        if path.contains(':') {
            return refuse(&path, ':');
        }
    }
    Ok(())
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

/// An anonymous volume that does not start with the image's files.
fn empty_volume(target: &Path) -> Mount {
    Mount {
        volume_options: Some(MountVolumeOptions {
            no_copy: Some(true),
            ..Default::default()
        }),
        ..anonymous_volume(target)
    }
}
