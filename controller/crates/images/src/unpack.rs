//! Turns the archives of an image's layers into layers of the store, each only once.

use std::{
    fs::File,
    io::{self, Read, Write},
    pin::pin,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use sandboxctl_host::blocking;
use sandboxctl_layers::{Layers, Stack};
use sandboxd_archive::{
    channel::{self, Piece, Reader},
    has_disk_space,
};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{UnpackLayer, layer_job::Work},
};
use sha2::{Digest as _, Sha256};

use crate::{
    Images,
    compression::{BUFFER_BYTES, decompress},
    manifest::{Digest, during, invalid},
};

const PARALLEL_LAYERS: usize = 4;
const PIPE_BYTES: usize = 1 << 20;

pub(crate) struct LayerSource<'a> {
    /// The digest that the uncompressed archive must have.
    pub diff_id: Digest,
    /// The archive, which may be compressed. It is never polled if the team already has the layer.
    pub content: BoxStream<'a, Result<Bytes>>,
}

impl Images {
    /// Returns the layers of an image, whose `sources` go from the bottom up.
    pub(crate) async fn fetch_layers(
        &self,
        team: &str,
        sources: Vec<LayerSource<'_>>,
        max_bytes: u64,
    ) -> Result<Stack> {
        let diff_ids: Vec<_> = sources
            .iter()
            .map(|source| source.diff_id.clone())
            .collect();
        let mut fetches = Vec::new();
        for (index, source) in sources.into_iter().enumerate() {
            // An overlay cannot have a layer twice. Its highest place gives the same files as all of them.
            if diff_ids[index + 1..].contains(&source.diff_id) {
                continue;
            }
            let fetch = async move {
                match self.fetch_layer(team, source, max_bytes).await {
                    Ok(layer) => Ok((index, layer)),
                    Err(failure) => Err(during(format_args!("layer {}", index + 1), failure)),
                }
            };
            fetches.push(fetch.boxed());
        }
        let mut fetched: Vec<_> = stream::iter(fetches)
            .buffer_unordered(PARALLEL_LAYERS)
            .boxed()
            .try_collect()
            .await?;
        fetched.sort_by_key(|(index, _)| *index);
        let mut stack = self.layers.empty();
        for (_, layer) in fetched {
            stack.push(layer);
        }
        Ok(stack)
    }

    /// Whether a team can use a layer without fetching it.
    pub(crate) fn has_layer(&self, team: &str, diff_id: &Digest) -> Result<bool> {
        match self.store.layer_by_digest(diff_id.as_str())? {
            Some(layer) => self.store.is_layer_supplier(&layer, team),
            None => Ok(false),
        }
    }

    async fn fetch_layer(
        &self,
        team: &str,
        source: LayerSource<'_>,
        max_bytes: u64,
    ) -> Result<Stack> {
        let LayerSource { diff_id, content } = source;
        let _fetching = self.layer_locks.lock(format!("{team} {diff_id}")).await;
        let layer = match self.layers.find_by_digest(diff_id.as_str())? {
            Some(layer) if self.store.is_layer_supplier(layer.top(), team)? => return Ok(layer),
            // Anyone can write a digest into a manifest. So a team gets another's layer only by showing its content.
            Some(layer) => {
                let hash = |archive| blocking(move || copy_archive(archive, max_bytes, |_| Ok(())));
                diff_id.verify(&consume(content, hash).await?)?;
                layer
            }
            None => {
                let layers = self.layers.clone();
                let work = |archive| unpack(layers, archive, diff_id.clone(), max_bytes);
                let layer = consume(content, work).await?;
                self.layers.sync().await?;
                self.layers.set_digest(layer, diff_id.as_str())?
            }
        };
        self.store.add_layer_supplier(layer.top(), team)?;
        Ok(layer)
    }
}

/// Lets `work` read `content` with blocking calls.
///
/// `work` has a task of its own. If the caller gives up, it sees its input break off, and cleans up in order.
pub(crate) async fn consume<T, F>(
    content: impl Stream<Item = Result<Bytes>>,
    work: impl FnOnce(Reader) -> F,
) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let (sender, reader) = channel::reader();
    let working = tokio::spawn(work(reader));
    let mut content = pin!(content);
    loop {
        let chunk = tokio::select! {
            chunk = content.try_next() => chunk?,
            () = sender.closed() => break,
        };
        let Some(chunk) = chunk else {
            let _ = sender.send(Piece::End).await;
            break;
        };
        let _ = sender.send(Piece::Data(chunk)).await;
    }
    working
        .await
        .map_err(|error| Reason::Internal.because(error.to_string()))?
}

/// Unpacks an archive into a new layer, and verifies its digest.
async fn unpack(
    layers: Arc<Layers>,
    archive: Reader,
    diff_id: Digest,
    max_bytes: u64,
) -> Result<Stack> {
    let owners = layers.image_owners().await?;
    let layer = layers.create(&owners)?;
    let disk = File::open(layers.path(layer.top()))
        .map_err(|error| Failure::io("open the layer", error))?;
    let request = UnpackLayer {
        layer: layer.top().into(),
        max_bytes,
    };
    let mut helper = layers.start(&owners, Work::Unpack(request)).await?;
    let pipe = helper.stdin.take().ok_or(io::ErrorKind::BrokenPipe.into());
    let pipe = pipe.and_then(|pipe| pipe.into_owned_fd());
    let mut pipe = File::from(pipe.map_err(|error| Failure::io("reach the layer helper", error))?);
    // A larger pipe only saves context switches.
    let _ = rustix::pipe::fcntl_setpipe_size(&pipe, PIPE_BYTES);

    let copying = blocking(move || {
        copy_archive(archive, max_bytes, |chunk| {
            require_disk_space(&disk, chunk.len())?;
            pipe.write_all(chunk).map_err(|_| helper_stopped())
        })
    });
    let (copied, unpacked) = tokio::join!(copying, Layers::finish(helper));
    match (copied, unpacked) {
        (Err(stopped), Err(cause)) if stopped == helper_stopped() => {
            return Err(suggest_next_step(cause));
        }
        (Err(failure), _) | (_, Err(failure)) => return Err(suggest_next_step(failure)),
        (Ok(actual), Ok(_)) => diff_id.verify(&actual)?,
    }
    Ok(layer)
}

fn helper_stopped() -> Failure {
    Reason::Internal.because("the layer helper stopped reading")
}

fn suggest_next_step(failure: Failure) -> Failure {
    match failure.reason {
        _ if failure.hint.is_some() => failure,
        Reason::InvalidInput => {
            failure.hint("rebuild the image without that, or run it with --backend docker")
        }
        Reason::LimitExceeded => failure
            .hint("check the free disk space, and images.max_layer_size in the configuration"),
        _ => failure,
    }
}

/// Decompresses an archive, and hands it to `write` in chunks. Returns the digest of those.
fn copy_archive(
    archive: Reader,
    max_bytes: u64,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Digest> {
    let mut hasher = Sha256::new();
    let mut total = 0;
    read_chunks(archive, |chunk| {
        total += chunk.len() as u64;
        if total > max_bytes {
            return Err(too_large());
        }
        hasher.update(chunk);
        write(chunk)
    })?;
    Ok(Digest::finish(hasher))
}

/// Decompresses an archive, and hands it to `write` in chunks.
pub(crate) fn read_chunks(
    archive: Reader,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let damaged = |error| invalid(format!("the archive is damaged: {error}"));
    let mut input = decompress(archive).map_err(damaged)?;
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match input.read(&mut buffer).map_err(damaged)? {
            0 => return Ok(()),
            length => write(&buffer[..length])?,
        }
    }
}

pub(crate) fn too_large() -> Failure {
    Reason::LimitExceeded
        .because("the layer is larger than images.max_layer_size")
        .hint("the operator can raise that in the configuration")
}

/// Fails if `bytes` more would take the room that the controller needs for its records.
pub(crate) fn require_disk_space(disk: &File, bytes: usize) -> Result<()> {
    if has_disk_space(disk, bytes) {
        return Ok(());
    }
    Err(Reason::LimitExceeded
        .because("the disk of the controller's state is full")
        .hint("free some space, for example with `sandboxctl image prune --all`"))
}
