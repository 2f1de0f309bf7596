//! A container as a snapshot holds it: an image, and an archive of each volume, which an image leaves out.
//!
//! The engine writes and reads the archives. The host only stores them.

use std::{
    collections::HashMap,
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use bollard::{
    Docker,
    models::{ContainerConfig, ImageConfig, ImageInspect},
    query_parameters::{
        CommitContainerOptions, DownloadFromContainerOptions, InspectImageOptions,
        ListImagesOptions, RemoveImageOptions, UploadToContainerOptions,
    },
};
use futures_util::StreamExt;
use sandboxctl_sandbox::backend::{
    MAX_SNAPSHOT_BYTES, RUN, SandboxContext, SavedFiles, WorkspaceCopy, state_write_error,
};
use sandboxd_proto::{Failure, Reason, Result, transport::CHUNK};

use super::{
    container_name,
    engine::{Engine, status},
};
use crate::{backend::DockerBackend, settings::Container};

const REPOSITORY: &str = "sandboxctl-snapshot";
const LABEL: &str = "sandboxctl.snapshot";
const TIMEOUT: Duration = Duration::from_secs(3600);

/// Archives each volume of the container in the directory `into`.
pub(crate) async fn save_volumes(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    into: &Path,
) -> Result<SavedFiles> {
    let (engine, name) = (backend.engine().await?, container_name(sandbox));
    let (client, cannot) = (patient(&engine), |error| {
        engine.failure("copy the container", error)
    });
    let mounts = client
        .inspect_container(&name, None)
        .await
        .map_err(cannot)?
        .mounts
        .unwrap_or_default();
    // What is read-only is ours, or lies in the mounted directory.
    let own = mounts
        .into_iter()
        .filter(|mount| mount.rw == Some(true))
        .filter_map(|mount| mount.destination);
    let mut volumes = Vec::from_iter(own.filter(|path| path != RUN).map(PathBuf::from));
    volumes.sort();
    let mut total = 0;
    let mut workspace = None;
    // The workspace comes last, so that its withheld files are looked up right after it is copied.
    let mut downloads: Vec<_> = volumes.iter().enumerate().collect();
    downloads.sort_by_key(|(_, volume)| **volume == sandbox.spec.workspace);
    for (index, volume) in downloads {
        let path = format!(
            "{}{}",
            volume.display(),
            if backend.settings.read_only_root {
                "/."
            } else {
                ""
            }
        );
        let mut pieces =
            client.download_from_container(&name, Some(DownloadFromContainerOptions { path }));
        let mut archive = File::create(archive_path(into, index)).map_err(state_write_error)?;
        while let Some(piece) = pieces.next().await.transpose().map_err(cannot)? {
            total += piece.len() as u64;
            if total > MAX_SNAPSHOT_BYTES {
                return Err(Reason::LimitExceeded
                    .because("its volumes hold more than 32 GiB")
                    .hint("delete some files"));
            }
            archive.write_all(&piece).map_err(state_write_error)?;
        }
        if *volume == sandbox.spec.workspace {
            workspace = Some(WorkspaceCopy::TarArchive(archive_path(into, index)));
        }
    }
    Ok(SavedFiles { workspace, volumes })
}

/// Commits the container as the image of the snapshot `id`, and returns the image's ID.
pub(crate) async fn commit(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    id: &str,
) -> Result<String> {
    let engine = backend.engine().await?;
    let options = CommitContainerOptions {
        container: Some(container_name(sandbox)),
        repo: Some(REPOSITORY.into()),
        tag: Some(id.into()),
        pause: false,
        ..Default::default()
    };
    let config = ContainerConfig {
        labels: Some(HashMap::from([(LABEL.into(), id.into())])),
        ..Default::default()
    };
    let image = patient(&engine)
        .commit_container(options, config)
        .await
        .map_err(|error| engine.failure("copy the container", error))?;
    Ok(image.id)
}

/// Fills the volumes of a new container, whose daemon has given its own to the user.
///
/// An archive holds its volume's own directory, with the owner and mode of that, unless it must be unpacked inside: on a
/// read-only root, the engine takes it nowhere else.
pub(crate) async fn restore(
    sandbox: &SandboxContext,
    backend: &DockerBackend,
    from: &Path,
) -> Result<()> {
    let (engine, name) = (backend.engine().await?, container_name(sandbox));
    for (index, volume) in backend
        .settings
        .snapshot
        .iter()
        .flat_map(|saved| &saved.volumes)
        .enumerate()
    {
        let mut archive = File::open(archive_path(from, index))
            .map_err(|error| Failure::io("read the snapshot", error))?;
        let pieces = std::iter::from_fn(move || {
            let mut piece = Vec::new();
            let read = Read::by_ref(&mut archive)
                .take(CHUNK as u64)
                .read_to_end(&mut piece);
            read.map(|length| (length > 0).then(|| piece.into()))
                .transpose()
        });
        let place = volume
            .parent()
            .filter(|_| !backend.settings.read_only_root)
            .unwrap_or(volume);
        let options = UploadToContainerOptions {
            path: place.to_string_lossy().into_owned(),
            ..Default::default()
        };
        let body = bollard::body_try_stream(futures_util::stream::iter(pieces));
        let uploaded = patient(&engine)
            .upload_to_container(&name, Some(options), body)
            .await;
        uploaded.map_err(|error| engine.failure(&format!("fill {}", volume.display()), error))?;
    }
    Ok(())
}

/// An image that a container is made of stays, until that container is removed.
pub(crate) async fn remove_saved(backend: &DockerBackend, id: &str) -> Result<()> {
    // The engine fails the slower of two removals of one image with an error of no known kind.
    static REMOVING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let (engine, _sole) = (backend.engine().await?, REMOVING.lock().await);
    // One that a later snapshot builds on only loses its tag.
    let untagged = backend
        .settings
        .snapshot
        .as_ref()
        .filter(|saved| saved.id == id)
        .map(|_| backend.settings.image_id.clone());
    for name in [format!("{REPOSITORY}:{id}")].into_iter().chain(untagged) {
        match engine
            .client
            .remove_image(&name, None::<RemoveImageOptions>, None)
            .await
        {
            Err(error) if !matches!(status(&error), Some(404 | 409)) => {
                return Err(engine.failure("remove the image", error));
            }
            _ => {}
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
            .remove_image(&image.id, None::<RemoveImageOptions>, None)
            .await;
        removed.map_err(|error| engine.failure("remove the image", error))?;
    }
    Ok(!images.is_empty())
}

pub(super) async fn image(engine: &Engine, saved: &Container) -> Result<ImageInspect> {
    let found = engine
        .client
        .inspect_image(&saved.image_id, None::<InspectImageOptions>)
        .await;
    found.map_err(|error| {
        engine
            .failure("find the snapshot's image", error)
            .hint("someone has deleted it; remove the snapshot")
    })
}

pub(super) fn is_snapshot(config: &ImageConfig) -> bool {
    config
        .labels
        .as_ref()
        .is_some_and(|labels| labels.contains_key(LABEL))
}

fn patient(engine: &Engine) -> Docker {
    engine.client.clone().with_timeout(TIMEOUT)
}

fn archive_path(directory: &Path, index: usize) -> PathBuf {
    directory.join(format!("volume-{index}.tar"))
}
