//! Finds what a checkout needs besides git objects: submodules and LFS files.

use std::collections::BTreeMap;

use bytes::Bytes;
use sandboxd_proto::{Result, lfs::Pointer};

use super::{ObjectId, source::Source};

const MAX_ATTRIBUTES_BYTES: usize = 1 << 20;
const SUBMODULE_MODE: &str = "160000";
const REGULAR_FILE_MODE_PREFIX: &str = "100";

#[derive(Default)]
pub(super) struct ExternalContents {
    pub submodules: Vec<Submodule>,
    /// Each LFS pointer, with the paths that hold it.
    pub lfs_files: BTreeMap<Pointer, Vec<Bytes>>,
}

pub(super) struct Submodule {
    pub path: String,
    pub commit: ObjectId,
    /// The URL in `.gitmodules`, unvalidated.
    pub url: Option<String>,
}

impl ExternalContents {
    pub(super) async fn list(source: &Source, commit: Option<&ObjectId>) -> Result<Self> {
        let Some(commit) = commit else {
            return Ok(Self::default());
        };
        let listing = source
            .git()
            .args(["ls-tree", "-r", "-z", "--full-tree", commit.as_str()])
            .attempt(Vec::new())
            .await?
            .checked()?;
        let mut gitlinks = Vec::new();
        let mut files = Vec::new();
        for entry in listing
            .split(|byte| *byte == 0)
            .filter_map(TreeEntry::parse)
        {
            if entry.mode == SUBMODULE_MODE {
                gitlinks.push(entry);
            } else if entry.mode.starts_with(REGULAR_FILE_MODE_PREFIX) {
                files.push(entry);
            }
        }
        Ok(Self {
            submodules: find_submodules(source, commit, &gitlinks).await?,
            lfs_files: find_lfs_files(source, &files).await?,
        })
    }
}

struct TreeEntry<'a> {
    mode: &'a str,
    object: &'a str,
    path: &'a [u8],
}

impl<'a> TreeEntry<'a> {
    /// Parses one record of `ls-tree`: `MODE TYPE OBJECT`, a tab, and the path.
    fn parse(record: &'a [u8]) -> Option<Self> {
        let tab = memchr::memchr(b'\t', record)?;
        let mut fields = str::from_utf8(&record[..tab]).ok()?.split(' ');
        Some(Self {
            mode: fields.next()?,
            object: fields.nth(1)?,
            path: &record[tab + 1..],
        })
    }
}

async fn find_submodules(
    source: &Source,
    commit: &ObjectId,
    gitlinks: &[TreeEntry<'_>],
) -> Result<Vec<Submodule>> {
    if gitlinks.is_empty() {
        return Ok(Vec::new());
    }
    let urls = submodule_urls_by_path(source, commit).await?;
    let mut submodules = Vec::new();
    for gitlink in gitlinks {
        let Some(commit) = ObjectId::new(gitlink.object) else {
            continue;
        };
        let path = String::from_utf8_lossy(gitlink.path).into_owned();
        let url = urls.get(&path).cloned();
        submodules.push(Submodule { path, commit, url });
    }
    Ok(submodules)
}

async fn submodule_urls_by_path(
    source: &Source,
    commit: &ObjectId,
) -> Result<BTreeMap<String, String>> {
    let config = source
        .git()
        .args(["config", "-z", "--no-includes", "--list", "--blob"])
        .args([format!("{commit}:.gitmodules")])
        .attempt(Vec::new())
        .await?;
    let listing = String::from_utf8_lossy(&config.output);
    let settings: BTreeMap<_, _> = listing
        .split('\0')
        .filter_map(|setting| setting.split_once('\n'))
        .collect();
    let mut urls = BTreeMap::new();
    for (key, path) in &settings {
        if let Some(section) = key.strip_suffix(".path")
            && let Some(&url) = settings.get(format!("{section}.url").as_str())
        {
            urls.insert(path.trim_end_matches('/').to_owned(), url.to_owned());
        }
    }
    Ok(urls)
}

async fn find_lfs_files(
    source: &Source,
    files: &[TreeEntry<'_>],
) -> Result<BTreeMap<Pointer, Vec<Bytes>>> {
    let mut lfs_files: BTreeMap<_, Vec<_>> = BTreeMap::new();
    if !uses_lfs(source, files).await? {
        return Ok(lfs_files);
    }
    let objects: Vec<_> = files.iter().map(|file| file.object).collect();
    let blobs = read_small_blobs(source, &objects, Pointer::MAX_BYTES).await?;
    for file in files {
        if let Some(blob) = blobs.get(file.object)
            && let Some(pointer) = Pointer::parse(blob)
        {
            let path = Bytes::copy_from_slice(file.path);
            lfs_files.entry(pointer).or_default().push(path);
        }
    }
    Ok(lfs_files)
}

/// Whether any `.gitattributes` among `files` mentions the LFS filter.
async fn uses_lfs(source: &Source, files: &[TreeEntry<'_>]) -> Result<bool> {
    let objects: Vec<_> = files
        .iter()
        .filter(|file| file.path.ends_with(b".gitattributes"))
        .map(|file| file.object)
        .collect();
    let blobs = read_small_blobs(source, &objects, MAX_ATTRIBUTES_BYTES).await?;
    Ok(blobs
        .values()
        .any(|blob| memchr::memmem::find(blob, b"filter=lfs").is_some()))
}

/// Reads the blobs among `objects` that are smaller than `size_limit`. Returns them by object ID.
async fn read_small_blobs(
    source: &Source,
    objects: &[&str],
    size_limit: usize,
) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut blobs = BTreeMap::new();
    if objects.is_empty() {
        return Ok(blobs);
    }
    let sizes = source
        .git()
        .args([
            "cat-file",
            "--buffer",
            "--batch-check=%(objectname) %(objectsize)",
        ])
        .run_with(objects.join("\n") + "\n")
        .await?;
    let mut small_blobs = Vec::new();
    let mut input = String::new();
    for line in sizes.lines() {
        if let Some((object, size)) = line.split_once(' ')
            && let Ok(size) = size.parse::<usize>()
            && size < size_limit
        {
            small_blobs.push((object, size));
            input.push_str(object);
            input.push('\n');
        }
    }
    // With an empty format, git prints each blob between two line breaks.
    let output = source
        .git()
        .args(["cat-file", "--buffer", "--batch="])
        .attempt(input.into())
        .await?
        .checked()?;
    let mut start = 1;
    for (object, size) in small_blobs {
        if let Some(blob) = output.get(start..start + size) {
            blobs.insert(object.to_owned(), blob.to_vec());
        }
        start += size + 2;
    }
    Ok(blobs)
}
