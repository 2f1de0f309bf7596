//! The names and IDs of images.

use std::{fmt, str::FromStr};

use sandboxctl_host::docker_login::{DEFAULT_REGISTRY, split_registry};
use sandboxd_proto::{Failure, Reason, Result};

use crate::manifest::{DIGEST_PREFIX, Digest, is_hex};

/// The default registry keeps the images whose name has no slash here.
const LIBRARY: &str = "library/";
const MAX_NAME_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;
const MIN_ID_DIGITS: usize = 12;

/// A name as Docker reads it. It displays in its shortest form, which is the same for all spellings.
#[derive(Clone, Debug)]
pub struct ImageName {
    pub(crate) registry: String,
    pub(crate) repository: String,
    pub(crate) version: Version,
}

#[derive(Clone, Debug)]
pub(crate) enum Version {
    Tag(String),
    Digest(Digest),
}

impl ImageName {
    /// Parses a name to give to an image. Only a registry can vouch for a digest, so the name must have none.
    pub fn parse_tag(text: &str) -> Result<Self> {
        let name: Self = text.parse()?;
        if matches!(name.version, Version::Digest(_)) {
            return Err(invalid_name(text));
        }
        Ok(name)
    }

    /// The name with its registry.
    pub(crate) fn full(&self) -> String {
        format!("{}/{}{}", self.registry, self.repository, self.suffix())
    }

    fn suffix(&self) -> String {
        match &self.version {
            Version::Tag(tag) => format!(":{tag}"),
            Version::Digest(digest) => format!("@{digest}"),
        }
    }
}

impl FromStr for ImageName {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self> {
        let (registry, rest) = split_registry(text);
        let (rest, digest) = match rest.split_once('@') {
            Some((rest, digest)) => (rest, Some(digest)),
            None => (rest, None),
        };
        let (path, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_valid = registry.len() + path.len() < MAX_NAME_BYTES
            && is_registry(registry)
            && path.split('/').all(is_path_component)
            && is_tag(tag)
            && !is_only_an_id(text);
        if !is_valid {
            return Err(invalid_name(text));
        }
        let version = match digest {
            Some(digest) => Version::Digest(
                digest
                    .to_owned()
                    .try_into()
                    .map_err(|_| invalid_name(text))?,
            ),
            None => Version::Tag(tag.into()),
        };
        let is_in_library = registry == DEFAULT_REGISTRY && !path.contains('/');
        let prefix = if is_in_library { LIBRARY } else { "" };
        Ok(Self {
            registry: registry.to_ascii_lowercase(),
            repository: format!("{prefix}{path}"),
            version,
        })
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = match self.repository.strip_prefix(LIBRARY) {
            Some(rest) if !rest.contains('/') => rest,
            _ => &self.repository,
        };
        // A path that starts like a host name would be read as one.
        if self.registry != DEFAULT_REGISTRY || split_registry(path).1 != path {
            return out.write_str(&self.full());
        }
        write!(out, "{path}{}", self.suffix())
    }
}

/// The start of an image's ID, if `text` could be one.
pub(crate) fn id_prefix(text: &str) -> Option<String> {
    let digits = text.strip_prefix(DIGEST_PREFIX).unwrap_or(text);
    (digits.len() >= MIN_ID_DIGITS && is_hex(digits)).then(|| format!("{DIGEST_PREFIX}{digits}"))
}

/// Whether `text` is an ID that cannot also be a name.
pub(crate) fn is_only_an_id(text: &str) -> bool {
    text.starts_with(DIGEST_PREFIX) || (text.len() == 64 && is_hex(text))
}

fn is_registry(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte);
    text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[')
        && text.bytes().all(is_allowed)
}

/// Runs of lower-case letters and digits, with `.`, `_`, `__` or dashes between them.
fn is_path_component(text: &str) -> bool {
    let is_alphanumeric =
        |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_separator =
        |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.split(is_alphanumeric).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    (1..=MAX_TAG_BYTES).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(is_allowed)
}

fn invalid_name(text: &str) -> Failure {
    Reason::InvalidInput
        .because(format!(
            "{:?} is not the name of an image",
            format!("{text:.300}")
        ))
        .hint("write it as NAME or NAME:TAG, with NAME in lower case")
}
