//! The JSON documents that describe an image, in the OCI format and in Docker's, which has the same shape.

use std::{collections::BTreeMap, fmt};

use sandboxctl_layers::MAX_IMAGE_LAYERS;
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest as _, Sha256};

use crate::ImageConfig;

pub(crate) const DIGEST_PREFIX: &str = "sha256:";
pub(crate) const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
/// The annotations of an archive's index that hold an image's name.
pub(crate) const NAME_ANNOTATIONS: [&str; 2] = [
    "io.containerd.image.name",
    "org.opencontainers.image.ref.name",
];
pub(crate) const MAX_DOCUMENT_BYTES: usize = 4 << 20;
/// How many indexes may lie above a manifest.
pub(crate) const MAX_INDEX_DEPTH: usize = 4;

/// A well-formed SHA-256 digest, which is therefore safe in a path, a URL or a message.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl Digest {
    pub(crate) fn of(content: impl AsRef<[u8]>) -> Self {
        Self::finish(Sha256::new_with_prefix(content))
    }

    pub(crate) fn finish(hasher: Sha256) -> Self {
        Self(format!("{DIGEST_PREFIX}{}", hex::encode(hasher.finalize())))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// Where an OCI archive keeps the blob with this digest.
    pub(crate) fn path(&self) -> String {
        format!("blobs/{}", self.0.replace(':', "/"))
    }

    /// Fails unless `actual` is this digest.
    pub(crate) fn verify(&self, actual: &Self) -> Result<()> {
        if self == actual {
            return Ok(());
        }
        Err(invalid(format!(
            "the content that should have the digest {self} has {actual}"
        )))
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.strip_prefix(DIGEST_PREFIX) {
            Some(digits) if digits.len() == 64 && is_hex(digits) => Ok(Self(text)),
            _ => Err("a digest is not a SHA-256 digest"),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

pub(crate) fn is_hex(text: &str) -> bool {
    text.bytes()
        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[derive(Clone, Deserialize)]
pub(crate) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

/// An index, which has `manifests`, or an image's manifest, which has the other fields.
#[derive(Deserialize)]
pub(crate) struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

impl Manifest {
    /// The configuration and the layers of an image's manifest.
    pub(crate) fn into_parts(self) -> Result<(Descriptor, Vec<Descriptor>)> {
        match self.config {
            Some(config) => Ok((config, self.layers.unwrap_or_default())),
            None => Err(invalid(
                "its manifest is neither in the OCI format nor in Docker's schema 2",
            )),
        }
    }
}

/// Picks the entry of an index that runs on Linux with this architecture, and on the oldest processors.
pub(crate) fn choose_platform(entries: &[Descriptor], architecture: &str) -> Result<Descriptor> {
    let mut fitting = Vec::new();
    let mut others = Vec::new();
    for entry in entries {
        match &entry.platform {
            None => fitting.push((true, "", entry)),
            Some(platform) if platform.os == "linux" && platform.architecture == architecture => {
                fitting.push((false, &platform.variant, entry));
            }
            Some(platform) => others.push(format!("{}/{}", platform.os, platform.architecture)),
        }
    }
    match fitting
        .into_iter()
        .min_by_key(|(is_unknown, variant, _)| (*is_unknown, *variant))
    {
        Some((_, _, entry)) => Ok(entry.clone()),
        None => Err(Reason::NotFound
            .because(format!(
                "it is not built for linux/{architecture}, only for {:.200}",
                others.join(", ")
            ))
            .hint("use an image for this machine's architecture")),
    }
}

/// Parses an image's configuration. Also returns the digests of its layers' uncompressed archives, of which there must be
/// `layer_count`.
pub(crate) fn parse_config(json: &[u8], layer_count: usize) -> Result<(ImageConfig, Vec<Digest>)> {
    #[derive(Deserialize)]
    struct Layered {
        rootfs: RootFs,
    }
    #[derive(Deserialize)]
    struct RootFs {
        diff_ids: Option<Vec<Digest>>,
    }

    let config: ImageConfig = parse("configuration", json)?;
    if !config.os.is_empty() && config.os != "linux" {
        return Err(Reason::InvalidInput
            .because(format!("it is for {:.50}", config.os))
            .hint("use an image for Linux"));
    }
    let diff_ids = parse::<Layered>("configuration", json)?
        .rootfs
        .diff_ids
        .unwrap_or_default();
    if diff_ids.len() != layer_count {
        return Err(invalid(
            "its manifest and its configuration list different numbers of layers",
        ));
    }
    if layer_count > MAX_IMAGE_LAYERS {
        return Err(Reason::LimitExceeded
            .because(format!(
                "it has {layer_count} layers, and the limit is {MAX_IMAGE_LAYERS}"
            ))
            .hint("build it with fewer layers"));
    }
    Ok((config, diff_ids))
}

/// `what` names the document, for the error.
pub(crate) fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        invalid(format!(
            "its {what} is not valid: {:.200}",
            error.to_string()
        ))
    })
}

/// The failure for an image that is damaged.
pub(crate) fn invalid(problem: impl Into<String>) -> Failure {
    Reason::InvalidInput
        .because(problem)
        .hint("get the image again from its source, or rebuild it")
}

pub(crate) fn document_too_large() -> Failure {
    invalid("a manifest or a configuration is larger than 4 MiB")
}

/// Puts what was being done in front of a failure's message.
pub(crate) fn during(action: impl fmt::Display, failure: Failure) -> Failure {
    Failure {
        message: format!("{action}: {}", failure.message),
        ..failure
    }
}
