//! A sandbox's files, as a stack of layers.
//!
//! The stack has the image's layers, then those of snapshots, and on top the one that the sandbox writes to. Without an image,
//! the layers hold only [`DIRECTORIES`], and a stack of one needs no overlay.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
    sync::{Arc, Mutex},
};

use nix::unistd::Uid;
use sandboxctl_host::lock;
use sandboxctl_layers::{Holder, Layers, Owners, Quota, Stack};
use sandboxctl_sandbox::backend::{
    SandboxContext, SnapshotDirectory, blocking_io, state_write_error,
};
use sandboxd_archive::copy_tree;
use sandboxd_proto::{Reason, Result, daemon::Ids};

use crate::{jail, settings::LocalSettings};

/// The name and the mode of each writable directory of a sandbox without an image.
pub(crate) const DIRECTORIES: [(&str, u32); 3] =
    [("workspace", 0o755), ("home", 0o700), ("tmp", 0o1777)];

pub(crate) async fn create(sandbox: &SandboxContext, settings: &LocalSettings) -> Result<()> {
    let layers = &sandbox.host.layers;
    let stack = match &settings.image {
        Some(image) => {
            let stored = sandbox.host.images.get(&image.id)?.ok_or_else(|| {
                Reason::NotFound
                    .because(format!("the image {} has just been removed", image.name))
                    .hint("try again")
            })?;
            with_new_top(sandbox, &layers.image_owners().await?, stored.layers)?
        }
        None => {
            let stack = create_top(sandbox, &Owners::single(settings.host_ids()))?;
            for (name, mode) in DIRECTORIES {
                let path = layers.files(stack.top()).join(name);
                create_directory(&path, mode, settings.host_ids()).map_err(state_write_error)?;
            }
            stack
        }
    };
    layers.set_stack(Holder::Sandbox(&sandbox.id), &stack)
}

fn create_directory(path: &Path, mode: u32, owner: Ids) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    chown(path, Some(owner.uid), Some(owner.gid))
}

/// Gives a sandbox that does not run the files of a snapshot, in place of any that it has.
pub(crate) async fn restore(
    sandbox: &SandboxContext,
    settings: &LocalSettings,
    snapshot: &SnapshotDirectory,
) -> Result<()> {
    let layers = &sandbox.host.layers;
    let saved = layers.stack(Holder::Snapshot(&snapshot.id))?;
    let stack = if settings.image.is_none() && saved.is_empty() {
        // A snapshot from before state format 3 has its files in its own directory.
        copy_from(sandbox, &snapshot.path, snapshot, settings).await?
    } else if saved.len() == 1 && !can_use_overlay(layers, settings).await {
        copy_from(sandbox, &layers.files(saved.top()), snapshot, settings).await?
    } else {
        with_new_top(sandbox, &owners(layers, settings, &saved).await?, saved)?
    };
    // A rollback also undoes the changes to this file, which is in no layer.
    let _ = fs::remove_file(jail::hosts_path(sandbox));
    layers.set_stack(Holder::Sandbox(&sandbox.id), &stack)
}

async fn copy_from(
    sandbox: &SandboxContext,
    directory: &Path,
    snapshot: &SnapshotDirectory,
    settings: &LocalSettings,
) -> Result<Stack> {
    let _copy_guard = if Uid::effective().is_root() {
        None
    } else {
        Some(snapshot.copy_lock.lock().await)
    };
    let owner = settings.host_ids();
    let stack = create_top(sandbox, &Owners::single(owner))?;
    for (name, _) in DIRECTORIES {
        let from = directory.join(name);
        let to = sandbox.host.layers.files(stack.top()).join(name);
        blocking_io(move || copy_tree(&from, &to, Some((owner.uid, owner.gid)), u64::MAX))
            .await
            .map_err(state_write_error)?;
    }
    Ok(stack)
}

/// The sandbox's layers.
pub(crate) fn stack(sandbox: &SandboxContext, settings: &LocalSettings) -> Result<Stack> {
    if DIRECTORIES
        .iter()
        .any(|(name, _)| sandbox.directory.join(name).exists())
    {
        migrate_format_2(sandbox, settings)?;
    }
    let stack = sandbox.host.layers.stack(Holder::Sandbox(&sandbox.id))?;
    if stack.is_empty() {
        return Err(Reason::NotFound
            .because(format!(
                "the files of the sandbox {} are gone",
                sandbox.name
            ))
            .hint(format!("run `sandboxctl rm {}`", sandbox.name)));
    }
    Ok(stack)
}

/// Moves the files that state format 2 kept in a sandbox's own directory into a layer. Its daemon may be running, since a
/// mount follows a directory that is renamed.
fn migrate_format_2(sandbox: &SandboxContext, settings: &LocalSettings) -> Result<()> {
    static MIGRATING: Mutex<()> = Mutex::new(());
    let _migrating = lock(&MIGRATING);
    let layers = &sandbox.host.layers;
    let holder = Holder::Sandbox(&sandbox.id);
    let mut stack = layers.stack(holder)?;
    if stack.is_empty() {
        stack = layers.create(&Owners::single(settings.host_ids()))?;
        layers.set_stack(holder, &stack)?;
    }
    // After a power cut, no file may be in a layer that the sandbox does not hold.
    layers.sync_holders()?;
    for (name, _) in DIRECTORIES {
        let old_place = sandbox.directory.join(name);
        if let Ok(metadata) = old_place.symlink_metadata() {
            let new_place = layers.files(&stack[0]).join(name);
            move_directory(&old_place, &new_place, metadata.permissions())
                .map_err(state_write_error)?;
        }
    }
    Ok(())
}

/// Only a writable directory can be given another parent.
fn move_directory(from: &Path, to: &Path, permissions: Permissions) -> io::Result<()> {
    fs::set_permissions(from, Permissions::from_mode(permissions.mode() | 0o200))?;
    fs::rename(from, to)?;
    fs::set_permissions(to, permissions)
}

/// The owners of the files in a stack of a sandbox with these settings.
///
/// Without an image, that is the host user of the sandbox that the first layer was created for. Under root, a fork has
/// another host user, and sees the layers through an ID mapping.
pub(crate) async fn owners(
    layers: &Layers,
    settings: &LocalSettings,
    stack: &Stack,
) -> Result<Owners> {
    match settings.image {
        Some(_) => layers.image_owners().await,
        None => layers.single_owner(stack.top()),
    }
}

pub(crate) async fn can_use_overlay(layers: &Arc<Layers>, settings: &LocalSettings) -> bool {
    if settings.image.is_some() {
        return true;
    }
    let owners = Owners::single(settings.host_ids());
    let probed = layers
        .require_overlays(&owners, Uid::effective().is_root())
        .await;
    // Without an image, a copy is better than an overlay that programs would notice.
    probed.is_ok_and(|support| support.renames_directories)
}

/// Adds an empty layer for a sandbox to write to.
pub(crate) fn with_new_top(
    sandbox: &SandboxContext,
    owners: &Owners,
    mut stack: Stack,
) -> Result<Stack> {
    stack.push(create_top(sandbox, owners)?);
    Ok(stack)
}

fn create_top(sandbox: &SandboxContext, owners: &Owners) -> Result<Stack> {
    let layers = &sandbox.host.layers;
    let layer = layers.create(owners)?;
    if sandbox.spec.disk.is_some() {
        layers.add_quota(layer.top())?;
    }
    Ok(layer)
}

/// The quota of the sandbox's top layer, if the kernel enforces one.
pub(crate) fn quota(sandbox: &SandboxContext, stack: &Stack) -> Option<Quota> {
    match sandbox.spec.disk {
        Some(_) => sandbox.host.layers.quota(stack),
        None => None,
    }
}
