//! A container as a snapshot holds it: an image, and an archive of each volume, which an image leaves out.
//!
//! The engine writes and reads the archives. The host only stores them.

use std::{
    collections::HashMap,
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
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
use sandboxd_proto::{Failure, Reason, Result, transport::CHUNK};

use super::{
    container_name,
    engine::{Engine, status},
};
use crate::{
    Host, Sandbox,
    lifecycle::unwritable,
    mounted,
    snapshots::MAX_BYTES,
    spec::{Container, RUN, Saved},
};

const REPOSITORY: &str = "sandboxctl-snapshot";
const LABEL: &str = "sandboxctl.snapshot";
const TIMEOUT: Duration = Duration::from_secs(3600);

/// Makes `settings` those of a container that starts from the snapshot.
pub(crate) async fn save(
    sandbox: &Arc<Sandbox>,
    settings: &mut Container,
    id: &str,
    into: &Path,
) -> Result<()> {
    let (engine, name) = (
        sandbox.host.engines.get(&settings.engine).await?,
        container_name(sandbox),
    );
    let (client, cannot) = (patient(&engine), |error| {
        engine.failure("copy the container", error)
    });
    let mounts = client
        .inspect_container(&name, None)
        .await
        .map_err(cannot)?
        .mounts
        .unwrap_or_default();
    // What is read-only is ours, or lies in the mounted folder.
    let own = mounts
        .into_iter()
        .filter(|mount| mount.rw == Some(true))
        .filter_map(|mount| mount.destination);
    let mut volumes = Vec::from_iter(own.filter(|path| path != RUN).map(PathBuf::from));
    volumes.sort();
    let mut total = 0;
    for (index, volume) in volumes.iter().enumerate() {
        let path = format!(
            "{}{}",
            volume.display(),
            if settings.read_only_root { "/." } else { "" }
        );
        let mut pieces =
            client.download_from_container(&name, Some(DownloadFromContainerOptions { path }));
        let mut archive = File::create(archive_path(into, index)).map_err(unwritable)?;
        while let Some(piece) = pieces.next().await.transpose().map_err(cannot)? {
            total += piece.len() as u64;
            if total > MAX_BYTES {
                return Err(Reason::LimitExceeded
                    .because("its volumes hold more than 32 GiB")
                    .hint("delete some files"));
            }
            archive.write_all(&piece).map_err(unwritable)?;
        }
        if *volume == sandbox.spec.workspace {
            mounted::snapshot::clean_archive(sandbox, archive_path(into, index)).await?;
        }
    }
    let options = CommitContainerOptions {
        container: Some(name),
        repo: Some(REPOSITORY.into()),
        tag: Some(id.into()),
        pause: false,
        ..Default::default()
    };
    let config = ContainerConfig {
        labels: Some(HashMap::from([(LABEL.into(), id.into())])),
        ..Default::default()
    };
    settings.image_id = client
        .commit_container(options, config)
        .await
        .map_err(cannot)?
        .id;
    settings.snapshot = Some(Saved {
        id: id.into(),
        volumes,
    });
    Ok(())
}

/// Fills the volumes of a new container, whose daemon has given its own to the user.
///
/// An archive holds its volume's own folder, with the owner and mode of that, unless it must be unpacked inside: on a
/// read-only root, the engine takes it nowhere else.
pub(crate) async fn restore(sandbox: &Sandbox, settings: &Container, from: &Path) -> Result<()> {
    let (engine, name) = (
        sandbox.host.engines.get(&settings.engine).await?,
        container_name(sandbox),
    );
    for (index, volume) in settings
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
            .filter(|_| !settings.read_only_root)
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
pub(crate) async fn remove_saved(host: &Host, settings: &Container, id: &str) -> Result<()> {
    // The engine fails the slower of two removals of one image with an error of no known kind.
    static REMOVING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let (engine, _sole) = (
        host.engines.get(&settings.engine).await?,
        REMOVING.lock().await,
    );
    // One that a later snapshot builds on only loses its tag.
    let untagged = settings
        .snapshot
        .as_ref()
        .filter(|saved| saved.id == id)
        .map(|_| settings.image_id.clone());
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
pub(crate) async fn remove_unfinished(host: &Host, settings: &Container, id: &str) -> Result<bool> {
    let engine = host.engines.get(&settings.engine).await?;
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

fn archive_path(folder: &Path, index: usize) -> PathBuf {
    folder.join(format!("volume-{index}.tar"))
}
