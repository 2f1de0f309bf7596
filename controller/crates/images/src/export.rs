//! Writes an image as an archive that is both an OCI archive and one of `docker save`.
//!
//! The store keeps no archives, so each layer is packed anew and gets a new digest. A tar header needs the layer's digest and
//! size before its content. So a layer is packed twice, which needs no room on disk.

use bytes::{Bytes, BytesMut};
use sandboxctl_layers::Layers;
use sandboxd_proto::{Failure, Reason, Result, daemon::layer_job::Work};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};
use tokio::{io::AsyncReadExt, sync::mpsc};

use crate::{
    Image, ImageName, Images,
    compression::BUFFER_BYTES,
    import::{DOCKER_LIST, OCI_LIST},
    manifest::{Digest, NAME_ANNOTATIONS, OCI_INDEX, OCI_MANIFEST},
    name::Version,
};

const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const OCI_LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
const BLOCK_BYTES: u64 = 512;

#[derive(PartialEq)]
struct Blob {
    digest: Digest,
    size: u64,
}

impl Blob {
    fn descriptor(&self, media_type: &str) -> Value {
        json!({"mediaType": media_type, "digest": self.digest, "size": self.size})
    }
}

impl Images {
    /// Sends the archive of a team's image to `output`, in chunks.
    pub async fn export(&self, team: &str, name: &str, output: mpsc::Sender<Bytes>) -> Result<()> {
        let (image, name) = self.require(team, name)?;
        let tag = name.filter(|name| matches!(name.version, Version::Tag(_)));
        let archive = Archive(output);
        let mut layers = Vec::new();
        for layer in image.layers.iter() {
            let blob = self.pack(layer, None).await?;
            if !layers.contains(&blob) {
                archive.start_file(&blob.digest.path(), blob.size).await?;
                if self.pack(layer, Some(&archive)).await? != blob {
                    return Err(Reason::Internal.because("a layer changed while it was exported"));
                }
                archive.end_file(blob.size).await?;
            }
            layers.push(blob);
        }
        archive
            .finish(&self.exported_config(&image, &layers), tag, &layers)
            .await
    }

    /// Packs a layer, into `archive` if there is one.
    async fn pack(&self, layer: &str, archive: Option<&Archive>) -> Result<Blob> {
        let owners = self.layers.image_owners().await?;
        let mut helper = self.layers.start(&owners, Work::Pack(layer.into())).await?;
        let mut hasher = Sha256::new();
        let mut size = 0;
        while let Some(pipe) = &mut helper.stdout {
            let mut chunk = BytesMut::with_capacity(BUFFER_BYTES);
            let length = pipe.read_buf(&mut chunk).await;
            if length.map_err(|error| Failure::io("read a layer", error))? == 0 {
                break;
            }
            hasher.update(&chunk);
            size += chunk.len() as u64;
            if let Some(archive) = archive {
                archive.write(chunk).await?;
            }
        }
        Layers::finish(helper).await?;
        Ok(Blob {
            digest: Digest::finish(hasher),
            size,
        })
    }

    fn exported_config(&self, image: &Image, layers: &[Blob]) -> Value {
        let mut config = image.config.clone();
        if config.os.is_empty() {
            config.os = "linux".into();
        }
        if config.architecture.is_empty() {
            config.architecture = self.host.architecture.into();
        }
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.digest).collect();
        config.other.insert(
            "rootfs".into(),
            json!({"type": "layers", "diff_ids": diff_ids}),
        );
        // Engines refuse a history that does not match the layers, as when a repeated layer was stored once.
        let steps = config.other.get("history").and_then(Value::as_array);
        let steps_with_layer = steps
            .into_iter()
            .flatten()
            .filter(|step| step["empty_layer"] != true);
        if steps_with_layer.count() != layers.len() {
            config.other.remove("history");
        }
        json!(config)
    }
}

/// A tar archive that is written to a channel.
struct Archive(mpsc::Sender<Bytes>);

impl Archive {
    /// Writes the documents that describe the image, and the archive's end.
    async fn finish(&self, config: &Value, tag: Option<ImageName>, layers: &[Blob]) -> Result<()> {
        let config = self.add_blob(config).await?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": config.descriptor(OCI_CONFIG),
            "layers": Vec::from_iter(layers.iter().map(|layer| layer.descriptor(OCI_LAYER))),
        });
        let mut entry = self.add_blob(&manifest).await?.descriptor(OCI_MANIFEST);
        if let Some(tag) = &tag {
            for key in NAME_ANNOTATIONS {
                entry["annotations"][key] = tag.full().into();
            }
        }
        let index = json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": [entry]});
        self.add_file(OCI_LIST, index.to_string()).await?;
        self.add_file(
            "oci-layout",
            json!({"imageLayoutVersion": "1.0.0"}).to_string(),
        )
        .await?;
        let listed = json!([{
            "Config": config.digest.path(),
            "RepoTags": Vec::from_iter(tag.map(|tag| tag.to_string())),
            "Layers": Vec::from_iter(layers.iter().map(|layer| layer.digest.path())),
        }]);
        self.add_file(DOCKER_LIST, listed.to_string()).await?;
        self.write(vec![0; 2 * BLOCK_BYTES as usize]).await
    }

    async fn add_blob(&self, document: &Value) -> Result<Blob> {
        let content = document.to_string();
        let blob = Blob {
            digest: Digest::of(&content),
            size: content.len() as u64,
        };
        self.add_file(&blob.digest.path(), content).await?;
        Ok(blob)
    }

    async fn add_file(&self, path: &str, content: String) -> Result<()> {
        let size = content.len() as u64;
        self.start_file(path, size).await?;
        self.write(content).await?;
        self.end_file(size).await
    }

    async fn start_file(&self, path: &str, size: u64) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header
            .set_path(path)
            .map_err(|error| Failure::io("write the archive", error))?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        header.set_cksum();
        self.write(header.as_bytes().to_vec()).await
    }

    async fn end_file(&self, size: u64) -> Result<()> {
        let padding = size.next_multiple_of(BLOCK_BYTES) - size;
        self.write(vec![0; padding as usize]).await
    }

    async fn write(&self, data: impl Into<Bytes>) -> Result<()> {
        let mut data = data.into();
        while !data.is_empty() {
            let chunk = data.split_to(data.len().min(BUFFER_BYTES));
            self.0
                .send(chunk)
                .await
                .map_err(|_| Failure::caller_gone())?;
        }
        Ok(())
    }
}
