//! Stores the images of a `docker save` archive or an OCI archive.
//!
//! Such an archive may list its images after their layers, so it is first written to a temporary file.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use rustix::fs::{FallocateFlags, fallocate};
use sandboxctl_host::blocking;
use sandboxd_archive::channel::Reader;
use sandboxd_proto::{Failure, Reason, Result};
use serde::Deserialize;

use crate::{
    ImageName, Images,
    compression::BUFFER_BYTES,
    manifest::{
        Descriptor, Digest, MAX_DOCUMENT_BYTES, MAX_INDEX_DEPTH, Manifest, NAME_ANNOTATIONS,
        choose_platform, document_too_large, during, invalid, parse, parse_config,
    },
    unpack::{LayerSource, consume, read_chunks, require_disk_space},
};

pub(crate) const DOCKER_LIST: &str = "manifest.json";
pub(crate) const OCI_LIST: &str = "index.json";
const MAX_IMAGES: usize = 1000;
/// The most that all the headers of an archive may take. That is room for 30,000 files.
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// One image of an archive, in the form that `docker save` lists it.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<PathBuf>>,
}

impl Images {
    /// Gives a team the images of an archive. Returns their names, and the ID of each that has none.
    ///
    /// `tag` takes the place of the archive's own names. No name changes unless all the images could be unpacked.
    pub async fn import(
        &self,
        team: &str,
        tag: Option<&str>,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Vec<String>> {
        let tag = tag.map(ImageName::parse_tag).transpose()?;
        let max_bytes = self.settings()?.max_layer_bytes();
        let scratch = self.host.home.scratch();
        let architecture = self.host.architecture;
        let receive = |input| {
            blocking(move || {
                let archive = Archive::receive(input, &scratch)?;
                let listed = archive.list(architecture)?;
                Ok((archive, listed))
            })
        };
        let (archive, listed) = consume(content, receive).await?;
        if tag.is_some() && listed.len() > 1 {
            return Err(Reason::InvalidInput
                .because(format!(
                    "the archive has {} images, and a tag can name only one",
                    listed.len()
                ))
                .hint("leave --tag out"));
        }

        let mut unpacked = Vec::new();
        for image in listed {
            let mut names = Vec::from_iter(tag.clone());
            if tag.is_none() {
                for name in image.repo_tags.iter().flatten() {
                    names.push(
                        ImageName::parse_tag(name)
                            .map_err(|failure| failure.hint("name the image with --tag"))?,
                    );
                }
            }
            let paths = image.layers.unwrap_or_default();
            let (config, diff_ids) = parse_config(&archive.read(&image.config)?, paths.len())?;
            let mut sources = Vec::new();
            for (path, diff_id) in paths.iter().zip(diff_ids) {
                let content = archive.stream_once(archive.find(path)?);
                sources.push(LayerSource { diff_id, content });
            }
            let layers = self.fetch_layers(team, sources, max_bytes).await?;
            unpacked.push((names, config, layers));
        }

        let mut stored = Vec::new();
        for (names, config, layers) in unpacked {
            let image = self.add(config, layers)?;
            if names.is_empty() {
                self.claim(team, None, &image)?;
                stored.push(image.id.clone());
            }
            for name in names {
                self.claim(team, Some(&name), &image)?;
                stored.push(name.to_string());
            }
        }
        Ok(stored)
    }
}

/// An uncompressed tar archive in a file that has no name. Its paths are only keys, and never reach the file system.
struct Archive {
    file: Arc<File>,
    members: HashMap<PathBuf, Extent>,
}

#[derive(Clone, Copy)]
struct Extent {
    offset: u64,
    length: u64,
}

impl Archive {
    fn receive(input: Reader, scratch: &Path) -> Result<Self> {
        let write_error = |error| Failure::io("store the archive", error);
        let mut file = tempfile::tempfile_in(scratch).map_err(write_error)?;
        read_chunks(input, |chunk| {
            require_disk_space(&file, chunk.len())?;
            file.write_all(chunk).map_err(write_error)
        })?;
        let members = find_members(&file).map_err(|_| not_an_archive())?;
        Ok(Self {
            file: Arc::new(file),
            members,
        })
    }

    fn list(&self, architecture: &str) -> Result<Vec<Listed>> {
        let mut listed = Vec::new();
        if self.members.contains_key(Path::new(DOCKER_LIST)) {
            listed = parse(DOCKER_LIST, &self.read(DOCKER_LIST.as_ref())?)?;
        } else if self.members.contains_key(Path::new(OCI_LIST)) {
            let index: Manifest = parse(OCI_LIST, &self.read(OCI_LIST.as_ref())?)?;
            let entries = select_platforms(index.manifests.unwrap_or_default(), architecture)?;
            for entry in entries.iter().take(MAX_IMAGES + 1) {
                listed.push(self.resolve(entry, architecture)?);
            }
        }
        match listed.len() {
            0 => Err(not_an_archive()),
            1..=MAX_IMAGES => Ok(listed),
            _ => Err(Reason::LimitExceeded
                .because(format!("the archive has more than {MAX_IMAGES} images"))
                .hint("save them in several archives")),
        }
    }

    /// Follows an entry of an OCI index down to an image.
    fn resolve(&self, entry: &Descriptor, architecture: &str) -> Result<Listed> {
        let mut digest = entry.digest.clone();
        for _ in 0..=MAX_INDEX_DEPTH {
            let manifest: Manifest = parse("manifest", &self.read(digest.path().as_ref())?)?;
            if let Some(entries) = &manifest.manifests {
                digest = choose_platform(entries, architecture)?.digest;
                continue;
            }
            let (config, layers) = manifest.into_parts()?;
            return Ok(Listed {
                config: config.digest.path().into(),
                repo_tags: name_of(entry).map(|name| vec![name.clone()]),
                layers: Some(
                    layers
                        .iter()
                        .map(|layer| layer.digest.path().into())
                        .collect(),
                ),
            });
        }
        Err(invalid("its indexes are nested too deeply"))
    }

    fn find(&self, path: &Path) -> Result<Extent> {
        let extent = self.members.get(&normalize(path)).copied();
        extent.ok_or_else(|| invalid(format!("the archive lacks {:.200}", path.to_string_lossy())))
    }

    /// Reads a JSON document. One whose name is a digest must have that digest.
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let extent = self.find(path)?;
        if extent.length > MAX_DOCUMENT_BYTES as u64 {
            return Err(document_too_large());
        }
        let content = read_extent(&self.file, extent)?;
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        if let Ok(digest) = Digest::try_from(format!("sha256:{stem}")) {
            digest.verify(&Digest::of(&content))?;
        }
        Ok(content)
    }

    /// Streams a layer's archive, and then frees its space, so that it is not written to disk along with the layer.
    fn stream_once(&self, whole: Extent) -> BoxStream<'_, Result<Bytes>> {
        let next = move |done: u64| async move {
            let file = self.file.clone();
            let extent = Extent {
                offset: whole.offset + done,
                length: (whole.length - done).min(BUFFER_BYTES as u64),
            };
            blocking(move || {
                if extent.length == 0 {
                    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                    let _ = fallocate(&file, flags, whole.offset, whole.length);
                    return Ok(None);
                }
                Ok(Some((
                    read_extent(&file, extent)?.into(),
                    done + extent.length,
                )))
            })
            .await
        };
        stream::try_unfold(0, next).boxed()
    }
}

fn read_extent(file: &File, extent: Extent) -> Result<Vec<u8>> {
    let mut content = vec![0; extent.length as usize];
    file.read_exact_at(&mut content, extent.offset)
        .map_err(|error| during("the archive is cut short", invalid(error.to_string())))?;
    Ok(content)
}

/// Entries with a platform and the same name, or none, are one image. Keeps only this machine's entries of those.
fn select_platforms(entries: Vec<Descriptor>, architecture: &str) -> Result<Vec<Descriptor>> {
    let mut selected = Vec::new();
    let mut platforms: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for entry in entries {
        match entry.platform {
            Some(_) => platforms
                .entry(name_of(&entry).cloned())
                .or_default()
                .push(entry),
            None => selected.push(entry),
        }
    }
    let mut refusal = None;
    for entries in platforms.values() {
        match choose_platform(entries, architecture) {
            Ok(entry) => selected.push(entry),
            Err(failure) => refusal = Some(failure),
        }
    }
    match refusal {
        Some(failure) if selected.is_empty() => Err(failure),
        _ => Ok(selected),
    }
}

/// The name of an index's entry. An annotation that has only a tag, such as `latest`, is no name.
fn name_of(entry: &Descriptor) -> Option<&String> {
    let annotations = entry.annotations.as_ref()?;
    let mut names = NAME_ANNOTATIONS
        .iter()
        .filter_map(|key| annotations.get(*key));
    names.find(|name| name.contains(['/', ':']) && !name.contains('@'))
}

fn find_members(mut file: &File) -> io::Result<HashMap<PathBuf, Extent>> {
    file.rewind()?;
    let mut members = HashMap::new();
    let mut links = Vec::new();
    let mut archive = tar::Archive::new(Headers(file.take(MAX_HEADER_BYTES)));
    for entry in archive.entries_with_seek()? {
        let entry = entry?;
        let path = normalize(&entry.path()?);
        let kind = entry.header().entry_type();
        let target = entry.link_name()?.unwrap_or_default();
        if kind.is_file() {
            let extent = Extent {
                offset: entry.raw_file_position(),
                length: entry.size(),
            };
            members.insert(path, extent);
        } else if kind.is_symlink() {
            links.push((normalize(&path.with_file_name(target.as_os_str())), path));
        } else if kind.is_hard_link() {
            links.push((normalize(&target), path));
        }
    }
    // `docker save` writes a repeated layer as a link.
    for (target, path) in links {
        if let Some(extent) = members.get(&target).copied() {
            members.insert(path, extent);
        }
    }
    Ok(members)
}

/// Bounds what the tar reader reads, and not what it seeks past.
struct Headers<'a>(io::Take<&'a File>);

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.get_mut().seek(position)
    }
}

fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => _ = normal.pop(),
            _ => {}
        }
    }
    normal
}

fn not_an_archive() -> Failure {
    Reason::InvalidInput
        .because("that is not a whole `docker save` or OCI archive")
        .hint("write one with `docker save IMAGE`, or with `skopeo copy SOURCE oci-archive:FILE`")
}
