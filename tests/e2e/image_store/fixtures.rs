//! Images that a test writes entry by entry.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Write},
};

use flate2::{Compression, write::GzEncoder};
use sandboxd_tests::saved_image;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    "amd64"
};
pub(crate) const TIME: u64 = 1_600_000_000;

/// A tar archive. No path is checked or normalised.
pub(crate) struct Tar(Builder<Vec<u8>>);

impl Tar {
    pub(crate) fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    pub(crate) fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        content: &[u8],
        adjust: impl FnOnce(&mut Header),
    ) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(TIME);
        header.set_size(content.len() as u64);
        if path.len() > 100 {
            self = self.pax("path", path.as_bytes());
        }
        let short = &path.as_bytes()[..path.len().min(100)];
        header.as_old_mut().name[..short.len()].copy_from_slice(short);
        adjust(&mut header);
        header.set_cksum();
        self.0.append(&header, content).unwrap();
        self
    }

    /// Adds a record for the next entry.
    pub(crate) fn pax(self, key: &str, value: &[u8]) -> Self {
        self.pax_records(&[(key, value)])
    }

    pub(crate) fn pax_records(mut self, records: &[(&str, &[u8])]) -> Self {
        self.0
            .append_pax_extensions(records.iter().copied())
            .unwrap();
        self
    }

    pub(crate) fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref(), |_| {})
    }

    pub(crate) fn directory(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, b"", |_| {})
    }

    pub(crate) fn symlink(self, path: &str, target: &str) -> Self {
        self.link(EntryType::Symlink, path, target)
    }

    pub(crate) fn hard_link(self, path: &str, target: &str) -> Self {
        self.link(EntryType::Link, path, target)
    }

    fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.entry(kind, path, b"", |header| {
            header.set_link_name_literal(target).unwrap()
        })
    }

    pub(crate) fn finish(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

pub(crate) fn digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

pub(crate) fn descriptor(media_type: &str, content: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest(content), "size": content.len()})
}

pub(crate) fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// Bytes that do not compress.
pub(crate) fn noise(length: usize) -> Vec<u8> {
    (0..length / 32)
        .flat_map(|index| Sha256::digest(index.to_le_bytes()))
        .collect()
}

/// The files of a tar archive.
pub(crate) fn members(archive: impl Read) -> BTreeMap<String, Vec<u8>> {
    let mut members = BTreeMap::new();
    for entry in tar::Archive::new(archive).entries().unwrap() {
        let mut entry = entry.unwrap();
        let mut content = Vec::new();
        entry.read_to_end(&mut content).unwrap();
        members.insert(entry.path().unwrap().display().to_string(), content);
    }
    members
}

#[derive(Clone)]
pub(crate) struct TestImage {
    pub config: Value,
    /// The layers, as they are sent.
    pub blobs: Vec<Vec<u8>>,
}

impl TestImage {
    pub(crate) fn new(layers: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let layers = Vec::from_iter(layers);
        let diff_ids = Vec::from_iter(layers.iter().map(|layer| digest(layer)));
        Self {
            config: json!({
                "architecture": ARCHITECTURE,
                "os": "linux",
                "config": {"Env": ["PATH=/bin:/usr/bin"]},
                "rootfs": {"type": "layers", "diff_ids": diff_ids},
            }),
            blobs: layers.iter().map(|layer| gzip(layer)).collect(),
        }
    }

    /// An image with one layer for each name. The layer has a file of that name and content.
    pub(crate) fn with_files(names: &[&str]) -> Self {
        Self::new(
            names
                .iter()
                .map(|name| Tar::new().file(name, name).finish()),
        )
    }

    /// An image with these layers on top of those of the engine's busybox.
    pub(crate) fn on_busybox(layers: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let saved = members(File::open(saved_image("busybox")).unwrap());
        let listed: Value = serde_json::from_slice(&saved["manifest.json"]).unwrap();
        let paths = listed[0]["Layers"].as_array().unwrap().iter();
        Self::new(
            paths
                .map(|path| saved[path.as_str().unwrap()].clone())
                .chain(layers),
        )
    }

    pub(crate) fn manifest(&self) -> Vec<u8> {
        let layer =
            |blob: &Vec<u8>| descriptor("application/vnd.oci.image.layer.v1.tar+gzip", blob);
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": descriptor("application/vnd.oci.image.config.v1+json", self.config.to_string().as_bytes()),
            "layers": Vec::from_iter(self.blobs.iter().map(layer)),
        });
        manifest.to_string().into()
    }

    /// The manifest, the configuration and the layers, by their digests.
    pub(crate) fn contents(&self) -> BTreeMap<String, Vec<u8>> {
        let documents = [self.manifest(), self.config.to_string().into()];
        let all = documents.into_iter().chain(self.blobs.clone());
        all.map(|content| (digest(&content), content)).collect()
    }

    /// An OCI archive of the image.
    pub(crate) fn archive(&self, name: &str) -> Vec<u8> {
        let mut entry = descriptor(MANIFEST, &self.manifest());
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": name});
        let mut archive = Tar::new().directory("blobs").directory("blobs/sha256");
        for (digest, content) in self.contents() {
            archive = archive.file(&format!("blobs/{}", digest.replace(':', "/")), content);
        }
        archive
            .file("oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#)
            .file(
                "index.json",
                json!({"schemaVersion": 2, "manifests": [entry]}).to_string(),
            )
            .finish()
    }
}
