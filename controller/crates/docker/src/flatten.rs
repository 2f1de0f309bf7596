//! Saves a container as an image of one layer, so that a chain of snapshots never reaches the engine's limit on layers.

use std::{io, pin::pin};

use bollard::{models::ImageInspect, query_parameters::CreateImageOptions};
use futures_util::{StreamExt, TryStreamExt};
use sandboxd_proto::Result;

use crate::{
    engine::Engine,
    snapshot::{LABEL, REPOSITORY, long_timeout_client},
};

/// Docker cannot create a container from an image of about 125 layers.
const MAX_LAYERS: usize = 100;

/// Whether a commit on top of `image` would have too many layers.
pub(crate) fn is_due(image: &ImageInspect) -> bool {
    let layers = image.root_fs.as_ref().and_then(|root| root.layers.as_ref());
    layers.is_some_and(|layers| layers.len() >= MAX_LAYERS)
}

/// Streams the container's files back into the engine as the image of the snapshot `id`, and returns the image's ID.
/// The image has no configuration but its label.
pub(crate) async fn flatten(engine: &Engine, container: &str, id: &str) -> Result<String> {
    let copy_error = |error| engine.failure("copy the container", error);
    let client = long_timeout_client(engine);
    let files = client.export_container(container).map_err(io::Error::other);
    let options = CreateImageOptions {
        from_src: Some("-".into()),
        repo: Some(REPOSITORY.into()),
        tag: Some(id.into()),
        changes: vec![format!("LABEL {LABEL}={id}")],
        ..Default::default()
    };
    let body = bollard::body_try_stream(files);
    let mut progress = pin!(client.create_image(Some(options), Some(body), None));
    while let Some(step) = progress.next().await {
        step.map_err(copy_error)?;
    }
    let image = engine.inspect_image(&format!("{REPOSITORY}:{id}")).await;
    Ok(image.map_err(copy_error)?.id.unwrap_or_default())
}
