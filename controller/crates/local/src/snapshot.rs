//! Gives a snapshot the files of a sandbox, with as little copying as the sandbox allows.
//!
//! | The sandbox | The snapshot's layers |
//! |---|---|
//! | Can be restarted | The sandbox's own. It gets a new top layer |
//! | Must keep running | Its lower layers, and a copy of its top one or of what has changed there since the last copy |
//! | Has no overlay, or has no image and mounts a directory | One copy of its directories |

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use sandboxctl_host::lock;
use sandboxctl_layers::{Holder, Layers, Stack};
use sandboxctl_sandbox::backend::{
    MAX_SNAPSHOT_BYTES, SandboxContext, SavedFiles, SnapshotDirectory, WorkspaceCopy, blocking_io,
};
use sandboxd_archive::copy_tree;
use sandboxd_proto::{
    Failure, Result,
    daemon::{CopyLayers, Graft, Ids, Overlay, layer_job::Work},
    layers::STAGED,
};

use crate::{
    settings::LocalSettings,
    storage::{self, DIRECTORIES},
};

/// The latest copy of a running sandbox's top layer. This does not keep the copy from being deleted.
#[derive(Default)]
pub(crate) struct LastCopy(Mutex<Option<Copied>>);

#[derive(Clone)]
struct Copied {
    source: String,
    /// The stack of the snapshot, with the copy on top.
    layers: Vec<String>,
}

pub(crate) async fn can_share(sandbox: &SandboxContext, settings: &LocalSettings) -> bool {
    let layers = &sandbox.host.layers;
    let is_worth_a_restart = layers
        .stack(Holder::Sandbox(&sandbox.id))
        .is_ok_and(|stack| !is_unchanged(layers, &stack));
    sandbox.spec.mount.is_none()
        && is_worth_a_restart
        && storage::can_use_overlay(layers, settings).await
}

/// Whether the sandbox has written nothing on top of its lower layers.
fn is_unchanged(layers: &Layers, stack: &Stack) -> bool {
    let entries = fs::read_dir(layers.files(stack.top()));
    stack.len() > 1 && entries.is_ok_and(|mut entries| entries.next().is_none())
}

pub(crate) async fn share(
    sandbox: &SandboxContext,
    settings: &LocalSettings,
    snapshot: &SnapshotDirectory,
) -> Result<()> {
    let layers = &sandbox.host.layers;
    let stack = storage::stack(sandbox, settings)?;
    let owners = storage::owners(layers, settings, &stack).await?;
    let top = stack.len() - 1;
    let fixed = settings.image_layer_count();
    let shared = layers
        .add_snapshot_layer(&owners, &stack.part(..top), stack.part(top..), fixed)
        .await?;
    // The sandbox lets go of its top layer first, so that no crash leaves it writing to a snapshot.
    let continued = storage::with_new_top(sandbox, &owners, shared.clone())?;
    layers.set_stack(Holder::Sandbox(&sandbox.id), &continued)?;
    layers.set_stack(Holder::Snapshot(&snapshot.id), &shared)
}

pub(crate) async fn save(
    sandbox: &SandboxContext,
    settings: &LocalSettings,
    snapshot: &SnapshotDirectory,
    last_copy: &LastCopy,
) -> Result<SavedFiles> {
    let layers = &sandbox.host.layers;
    let stack = storage::stack(sandbox, settings)?;
    let mount = sandbox.spec.mount.as_ref();
    let mut files = SavedFiles::default();

    let copies_directories = settings.image.is_none()
        && stack.len() == 1
        && (mount.is_some() || !storage::can_use_overlay(layers, settings).await);
    let mut saved;
    if copies_directories {
        saved = copy_directories(sandbox, settings, &stack).await?;
        files.workspace = Some(WorkspaceCopy::Directory(
            layers.files(saved.top()).join("workspace"),
        ));
    } else if is_unchanged(layers, &stack) {
        saved = stack.part(..stack.len() - 1);
        files.is_shared = mount.is_none();
    } else {
        saved = copy_top(sandbox, settings, &stack, last_copy).await?;
    }
    if let Some(mount) = mount
        && settings.image.is_some()
    {
        saved.push(layers.create(&layers.image_owners().await?)?);
        let staged = layers.path(saved.top()).join(STAGED);
        copy_directory(
            mount.path.clone(),
            staged.clone(),
            settings.host_ids(),
            "workspace",
        )
        .await?;
        files.workspace = Some(WorkspaceCopy::Directory(staged));
    }
    layers.set_stack(Holder::Snapshot(&snapshot.id), &saved)?;
    Ok(files)
}

/// Puts the copy of an image's mounted directory in its place, now that the withheld files are gone from it.
pub(crate) async fn commit(
    sandbox: &SandboxContext,
    settings: &LocalSettings,
    id: &str,
) -> Result<()> {
    if sandbox.spec.mount.is_none() || settings.image.is_none() {
        return Ok(());
    }
    let layers = &sandbox.host.layers;
    let owners = layers.image_owners().await?;
    let stack = layers.stack(Holder::Snapshot(id))?;
    let graft = Graft {
        overlay: Some(Overlay {
            volatile: true,
            ..layers.overlay(&owners, &stack)
        }),
        path: sandbox.spec.workspace.to_string_lossy().into_owned(),
    };
    layers.run(&owners, Work::Graft(graft)).await?;
    Ok(())
}

async fn copy_top(
    sandbox: &SandboxContext,
    settings: &LocalSettings,
    stack: &Stack,
    last_copy: &LastCopy,
) -> Result<Stack> {
    let layers = &sandbox.host.layers;
    let owners = storage::owners(layers, settings, stack).await?;
    let copied = lock(&last_copy.0).clone();
    let previous = match copied {
        Some(copied) if copied.source == stack.top() => layers.find(&copied.layers)?,
        _ => None,
    };
    let lower = stack.part(..stack.len() - 1);
    let request = CopyLayers {
        sources: vec![stack.top().into()],
        bottom: lower.is_empty(),
        live: true,
        previous: previous.as_ref().map(|previous| previous.top().into()),
        max_bytes: MAX_SNAPSHOT_BYTES,
        ..Default::default()
    };
    let below = previous.as_ref().unwrap_or(&lower);
    let copy = layers.copy(&owners, request).await?;
    let saved = layers
        .add_snapshot_layer(&owners, below, copy.clone(), settings.image_layer_count())
        .await?;
    // A merge keeps no record of what was copied.
    *lock(&last_copy.0) = (saved.top() == copy.top()).then(|| Copied {
        source: stack.top().into(),
        layers: saved.to_vec(),
    });
    Ok(saved)
}

async fn copy_directories(
    sandbox: &SandboxContext,
    settings: &LocalSettings,
    stack: &Stack,
) -> Result<Stack> {
    let layers = &sandbox.host.layers;
    let owners = storage::owners(layers, settings, stack).await?;
    let copy = layers.create(&owners)?;
    for (name, _) in DIRECTORIES {
        let from = match &sandbox.spec.mount {
            Some(mount) if name == "workspace" => mount.path.clone(),
            _ => layers.files(stack.top()).join(name),
        };
        copy_directory(
            from,
            layers.files(copy.top()).join(name),
            owners.host_root,
            name,
        )
        .await?;
    }
    Ok(copy)
}

async fn copy_directory(from: PathBuf, to: PathBuf, owner: Ids, name: &str) -> Result<()> {
    blocking_io(move || copy_tree(&from, &to, Some((owner.uid, owner.gid)), MAX_SNAPSHOT_BYTES))
        .await
        .map_err(|error| Failure::io(format_args!("copy the sandbox's {name}"), error))
}

/// The disk space of a snapshot's layers, without those of its image. It may share any of them.
pub(crate) async fn size(layers: &Arc<Layers>, settings: &LocalSettings, id: &str) -> Result<u64> {
    let stack = layers.stack(Holder::Snapshot(id))?;
    let mut bytes = 0;
    for layer in stack.iter().skip(settings.image_layer_count()) {
        let owners = storage::owners(layers, settings, &stack).await?;
        bytes += layers.size(&owners, layer).await?.bytes;
    }
    Ok(bytes)
}
