//! A sandbox's writable directories: creating them, and copying them to and from a snapshot.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
};

use nix::unistd::Uid;
use sandboxctl_sandbox::backend::{
    MAX_SNAPSHOT_BYTES, Owner, SandboxContext, SavedFiles, SnapshotDirectory, WorkspaceCopy,
    blocking_io, state_write_error,
};
use sandboxd_archive::copy_tree;
use sandboxd_proto::{Failure, Result};

/// The name and the mode of each writable directory.
const DIRECTORIES: [(&str, u32); 3] = [("workspace", 0o755), ("home", 0o700), ("tmp", 0o1777)];

pub(crate) fn create_empty(sandbox: &SandboxContext, owner: Owner) -> Result<()> {
    for (name, mode) in DIRECTORIES {
        create_directory(&sandbox.directory.join(name), mode, owner).map_err(state_write_error)?;
    }
    Ok(())
}

fn create_directory(path: &Path, mode: u32, owner: Owner) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    chown(path, Some(owner.uid), Some(owner.gid))
}

/// Creates the sandbox's directories as copies of a snapshot's.
pub(crate) async fn restore(
    sandbox: &SandboxContext,
    owner: Owner,
    snapshot: &SnapshotDirectory,
) -> Result<()> {
    let _copy_guard = if Uid::effective().is_root() {
        None
    } else {
        Some(snapshot.copy_lock.lock().await)
    };
    for (name, _) in DIRECTORIES {
        let from = snapshot.path.join(name);
        let to = sandbox.directory.join(name);
        blocking_io(move || copy_tree(&from, &to, Some((owner.uid, owner.gid)), u64::MAX))
            .await
            .map_err(state_write_error)?;
    }
    Ok(())
}

/// Copies the sandbox's directories into `snapshot_dir`.
pub(crate) async fn save(sandbox: &SandboxContext, snapshot_dir: &Path) -> Result<SavedFiles> {
    for (name, _) in DIRECTORIES {
        let from = match &sandbox.spec.mount {
            Some(mount) if name == "workspace" => mount.path.clone(),
            _ => sandbox.directory.join(name),
        };
        let to = snapshot_dir.join(name);
        blocking_io(move || copy_tree(&from, &to, None, MAX_SNAPSHOT_BYTES))
            .await
            .map_err(|error| Failure::io(format_args!("copy the sandbox's {name}"), error))?;
    }
    Ok(SavedFiles {
        workspace: Some(WorkspaceCopy::Directory(snapshot_dir.join("workspace"))),
        volumes: Vec::new(),
    })
}
