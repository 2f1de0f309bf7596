//! Snapshots of a container: a committed image, and an archive of each volume, because an image leaves volumes out.
//!
//! The engine unpacks the archives. The host only stores them.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use bollard::{
    Docker,
    models::{ContainerConfig, ContainerInspectResponse, ImageConfig, ImageInspect},
    query_parameters::{
        CommitContainerOptions, ListImagesOptions, RemoveImageOptions, UploadToContainerOptions,
    },
};
use sandboxctl_sandbox::backend::{
    MAX_SNAPSHOT_BYTES, RUN, SandboxContext, SavedFiles, WorkspaceCopy, state_write_error,
};
use sandboxd_proto::{Failure, Reason, Result, transport::CHUNK};

use crate::{
    backend::DockerBackend,
    connect,
    container::{self, is_running},
    engine::{Engine, http_status},
    flatten,
    settings::{ContainerSettings, SnapshotSettings},
    volumes,
};

pub(crate) const REPOSITORY: &str = "sandboxctl-snapshot";
pub(crate) const LABEL: &str = "sandboxctl.snapshot";
pub(crate) const COPY_TIMEOUT: Duration = Duration::from_secs(3600);

/// Archives each volume of the container in `snapshot_dir`.
pub(crate) async fn save_volumes(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    snapshot_dir: &Path,
) -> Result<SavedFiles> {
    let engine = backend.engine().await?;
    let name = backend.container_name(sandbox);
    let container = engine
        .inspect(&name)
        .await
        .map_err(|error| engine.failure("copy the container", error))?;
    let is_stopped = !is_running(&container);
    let volumes = writable_volumes(container);
    let must_start = engine.is_podman && is_stopped && !volumes.is_empty();
    if must_start {
        connect::start(&engine, sandbox, &name).await?;
    }
    let saved = write_archives(&engine, sandbox, backend, volumes, snapshot_dir).await;
    if must_start {
        container::ensure_stopped(sandbox, backend).await?;
    }
    saved
}

async fn write_archives(
    engine: &Engine,
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    volumes: Vec<PathBuf>,
    snapshot_dir: &Path,
) -> Result<SavedFiles> {
    let name = backend.container_name(sandbox);
    // The workspace comes last, so that its withheld files are looked up right after it is copied.
    let mut downloads: Vec<_> = volumes.iter().enumerate().collect();
    downloads.sort_by_key(|(_, volume)| **volume == sandbox.spec.workspace);
    let mut total_bytes = 0;
    let mut workspace = None;
    for (index, volume) in downloads {
        let archive_path = archive_path(snapshot_dir, index);
        let mut archive = File::create(&archive_path).map_err(state_write_error)?;
        let write = |chunk: &[u8]| {
            total_bytes += chunk.len() as u64;
            if total_bytes > MAX_SNAPSHOT_BYTES {
                return Err(Reason::LimitExceeded
                    .because("its volumes hold more than 32 GiB")
                    .hint("delete some files"));
            }
            archive.write_all(chunk).map_err(state_write_error)
        };
        // See `restore` for the two layouts.
        let contents_only = backend.settings.read_only_root;
        volumes::archive(engine, &name, volume, contents_only, write).await?;
        if *volume == sandbox.spec.workspace {
            workspace = Some(WorkspaceCopy::TarArchive(archive_path));
        }
    }
    Ok(SavedFiles {
        workspace,
        volumes,
        is_shared: false,
    })
}

/// The sorted paths of the mounts to archive. A read-only mount is the controller's, or lies in the mounted directory.
fn writable_volumes(container: ContainerInspectResponse) -> Vec<PathBuf> {
    let mut volumes = Vec::new();
    for mount in container.mounts.unwrap_or_default() {
        if mount.rw == Some(true)
            && let Some(path) = mount.destination
            && path != RUN
        {
            volumes.push(PathBuf::from(path));
        }
    }
    volumes.sort();
    volumes
}

/// Saves the container as the image of the snapshot `id`, and returns the settings of a container that starts from it.
pub(crate) async fn save_image(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    id: &str,
    volumes: Vec<PathBuf>,
) -> Result<ContainerSettings> {
    let engine = backend.engine().await?;
    let inspect_error = |error| engine.failure("look at the container", error);
    let name = backend.container_name(sandbox);
    let container = engine.inspect(&name).await.map_err(inspect_error)?;
    let parent = container
        .image
        .as_ref()
        .unwrap_or(&backend.settings.image_id);
    let parent = engine.inspect_image(parent).await.map_err(inspect_error)?;
    let mut saved = SnapshotSettings {
        id: id.into(),
        volumes,
        base_bytes: 0,
        env: Vec::new(),
    };
    let image_id = if flatten::is_due(&parent) {
        saved.env = container
            .config
            .and_then(|config| config.env)
            .unwrap_or_default();
        flatten::flatten(&engine, &name, id).await?
    } else {
        saved.base_bytes = match &backend.settings.snapshot {
            Some(earlier) => earlier.base_bytes,
            None => size_of(&parent),
        };
        commit(sandbox, backend, id).await?
    };
    Ok(ContainerSettings {
        image_id,
        snapshot: Some(saved),
        name_suffix: None,
        ..backend.settings.clone()
    })
}

/// The size of a snapshot's image, without the image that the first sandbox started from.
pub(crate) async fn image_size(backend: &DockerBackend) -> Result<u64> {
    let engine = backend.engine().await?;
    let image = find_image(&engine, &backend.settings).await?;
    let saved = backend.settings.snapshot.as_ref();
    Ok(size_of(&image).saturating_sub(saved.map_or(0, |saved| saved.base_bytes)))
}

fn size_of(image: &ImageInspect) -> u64 {
    image.size.unwrap_or(0).unsigned_abs()
}

/// Commits the container as the image of the snapshot `id`, and returns the image's ID.
async fn commit(sandbox: &SandboxContext, backend: &DockerBackend, id: &str) -> Result<String> {
    let engine = backend.engine().await?;
    let options = CommitContainerOptions {
        container: Some(backend.container_name(sandbox)),
        repo: Some(REPOSITORY.into()),
        tag: Some(id.into()),
        pause: false,
        // Podman 4 ignores a label in the configuration.
        changes: Some(format!("LABEL {LABEL}={id}")),
        ..Default::default()
    };
    let image = long_timeout_client(&engine)
        .commit_container(options, ContainerConfig::default())
        .await
        .map_err(|error| engine.failure("copy the container", error))?;
    Ok(image.id)
}

/// Fills the volumes of a new container, after its daemon has given its own directories to the user.
///
/// An archive normally holds the volume's directory itself, with its owner and mode, and is unpacked in the parent. On a
/// read-only root the engine unpacks only inside a volume, so there the archive holds just the contents.
pub(crate) async fn restore(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    snapshot_dir: &Path,
) -> Result<()> {
    let engine = backend.engine().await?;
    let name = backend.container_name(sandbox);
    for (index, volume) in backend.settings.snapshot_volumes().iter().enumerate() {
        let archive = File::open(archive_path(snapshot_dir, index))
            .map_err(|error| Failure::io("read the snapshot", error))?;
        let destination = match volume.parent() {
            Some(parent) if !backend.settings.read_only_root => parent,
            _ => volume,
        };
        let options = UploadToContainerOptions {
            path: destination.to_string_lossy().into_owned(),
            ..Default::default()
        };
        let chunks = read_chunks(archive).map(|chunk| chunk.map(Into::into));
        let body = bollard::body_try_stream(futures_util::stream::iter(chunks));
        long_timeout_client(&engine)
            .upload_to_container(&name, Some(options), body)
            .await
            .map_err(|error| engine.failure(&format!("fill {}", volume.display()), error))?;
    }
    Ok(())
}

fn read_chunks(file: File) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        match (&file).take(CHUNK as u64).read_to_end(&mut chunk) {
            Ok(0) => None,
            Ok(_) => Some(Ok(chunk)),
            Err(error) => Some(Err(error)),
        }
    })
}

/// Removes the image of the snapshot `id`. An image that a container uses stays until that container is removed.
pub(crate) async fn remove_image(backend: &DockerBackend, id: &str) -> Result<()> {
    // The engine fails the slower of two removals of one image with an error of no known kind.
    static REMOVING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let engine = backend.engine().await?;
    let _guard = REMOVING.lock().await;
    let mut references = vec![format!("{REPOSITORY}:{id}")];
    // An image that a later snapshot builds on only loses its tag, so it is also removed by ID.
    if let Some(saved) = &backend.settings.snapshot
        && saved.id == id
    {
        references.push(id_reference(&backend.settings.image_id));
    }
    for reference in references {
        let removed = engine
            .client
            .remove_image(&reference, None::<RemoveImageOptions>, None)
            .await;
        if let Err(error) = removed
            && !matches!(http_status(&error), Some(404 | 409))
        {
            return Err(engine.failure("remove the image", error));
        }
    }
    Ok(())
}

/// Removes the image of a snapshot that was never finished, and returns whether there was one.
///
/// The image is found by its label, because an engine that is interrupted may not have tagged the image.
pub(crate) async fn remove_unfinished(backend: &DockerBackend, id: &str) -> Result<bool> {
    let engine = backend.engine().await?;
    let filters = HashMap::from([("label".to_owned(), vec![format!("{LABEL}={id}")])]);
    let options = ListImagesOptions {
        all: true,
        filters: Some(filters),
        ..Default::default()
    };
    let images = engine
        .client
        .list_images(Some(options))
        .await
        .map_err(|error| engine.failure("list images", error))?;
    for image in &images {
        let removed = engine
            .client
            .remove_image(&id_reference(&image.id), None::<RemoveImageOptions>, None)
            .await;
        removed.map_err(|error| engine.failure("remove the image", error))?;
    }
    Ok(!images.is_empty())
}

pub(crate) async fn find_image(engine: &Engine, saved: &ContainerSettings) -> Result<ImageInspect> {
    let found = engine.inspect_image(&id_reference(&saved.image_id)).await;
    found.map_err(|error| {
        engine
            .failure("find the snapshot's image", error)
            .hint("someone has deleted it; remove the snapshot")
    })
}

/// Names an image by its ID. Podman returns IDs without their algorithm, and answers such an ID with status 500 instead of
/// 404 once the image is gone.
fn id_reference(id: &str) -> String {
    format!("sha256:{}", id.trim_start_matches("sha256:"))
}

pub(crate) fn is_snapshot(config: &ImageConfig) -> bool {
    config
        .labels
        .as_ref()
        .is_some_and(|labels| labels.contains_key(LABEL))
}

pub(crate) fn long_timeout_client(engine: &Engine) -> Docker {
    engine.client.clone().with_timeout(COPY_TIMEOUT)
}

fn archive_path(directory: &Path, index: usize) -> PathBuf {
    directory.join(format!("volume-{index}.tar"))
}
