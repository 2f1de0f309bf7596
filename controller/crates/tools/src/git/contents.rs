//! What a commit needs besides git's own objects: its submodules and its LFS files.

use std::collections::BTreeMap;

use bytes::Bytes;
use sandboxd_proto::{Result, lfs::Pointer};

use super::{ObjectId, source::Source};

#[derive(Default)]
pub(super) struct Contents {
    pub submodules: Vec<Submodule>,
    /// The paths that hold each pointer.
    pub large_files: BTreeMap<Pointer, Vec<Bytes>>,
}

pub(super) struct Submodule {
    pub path: String,
    pub commit: ObjectId,
    /// As `.gitmodules` has it.
    pub url: Option<String>,
}

struct Entry<'a> {
    mode: &'a str,
    object: &'a str,
    path: &'a [u8],
}

impl Contents {
    pub(super) async fn of(source: &Source, commit: Option<&ObjectId>) -> Result<Self> {
        let Some(commit) = commit else {
            return Ok(Self::default());
        };
        let listing = source
            .git()
            .args(["ls-tree", "-r", "-z", "--full-tree", commit.as_str()])
            .attempt(Vec::new())
            .await?
            .checked()?;
        let entries: Vec<_> = listing.split(|byte| *byte == 0).filter_map(entry).collect();
        let links: Vec<_> = entries
            .iter()
            .filter(|entry| entry.mode == "160000")
            .collect();
        let urls = if links.is_empty() {
            BTreeMap::new()
        } else {
            submodule_urls(source, commit).await?
        };
        let submodule = |link: &&Entry<'_>| {
            let path = String::from_utf8_lossy(link.path).into_owned();
            Some(Submodule {
                commit: ObjectId::new(link.object)?,
                url: urls.get(&path).cloned(),
                path,
            })
        };
        let files = || entries.iter().filter(|entry| entry.mode.starts_with("100"));
        let attributes = small_blobs(
            source,
            files().filter(|file| file.path.ends_with(b".gitattributes")),
            1 << 20,
        )
        .await?;
        let mut large_files: BTreeMap<_, Vec<_>> = BTreeMap::new();
        if attributes
            .values()
            .any(|content| memchr::memmem::find(content, b"filter=lfs").is_some())
        {
            let candidates = small_blobs(source, files(), Pointer::MAX_BYTES).await?;
            for (file, pointer) in files()
                .filter_map(|file| Some((file, Pointer::parse(candidates.get(file.object)?)?)))
            {
                large_files
                    .entry(pointer)
                    .or_default()
                    .push(Bytes::copy_from_slice(file.path));
            }
        }
        Ok(Self {
            submodules: links.iter().filter_map(submodule).collect(),
            large_files,
        })
    }
}

/// `MODE TYPE OBJECT`, a tab, and the path.
fn entry(record: &[u8]) -> Option<Entry<'_>> {
    let tab = memchr::memchr(b'\t', record)?;
    let mut fields = str::from_utf8(&record[..tab]).ok()?.split(' ');
    Some(Entry {
        mode: fields.next()?,
        object: fields.nth(1)?,
        path: &record[tab + 1..],
    })
}

/// The content of each of these files that is smaller than `limit`, by its object.
async fn small_blobs<'a>(
    source: &Source,
    files: impl Iterator<Item = &'a Entry<'a>>,
    limit: usize,
) -> Result<BTreeMap<String, Vec<u8>>> {
    let (objects, mut blobs): (String, _) = (
        files.flat_map(|file| [file.object, "\n"]).collect(),
        BTreeMap::new(),
    );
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
        .run_with(objects)
        .await?;
    let small = sizes.lines().filter_map(|line| {
        line.split_once(' ')
            .and_then(|(object, size)| Some((object, size.parse::<usize>().ok()?)))
    });
    let small: Vec<_> = small.filter(|(_, size)| *size < limit).collect();
    let wanted = small
        .iter()
        .flat_map(|(object, _)| [*object, "\n"])
        .collect::<String>();
    // With an empty format, each content stands between two line breaks.
    let contents = source
        .git()
        .args(["cat-file", "--buffer", "--batch="])
        .attempt(wanted.into())
        .await?
        .checked()?;
    let mut start = 1;
    for (object, size) in small {
        blobs.extend(
            contents
                .get(start..start + size)
                .map(|content| (object.to_owned(), content.to_vec())),
        );
        start += size + 2;
    }
    Ok(blobs)
}

/// By path.
async fn submodule_urls(source: &Source, commit: &ObjectId) -> Result<BTreeMap<String, String>> {
    let git = source.git().args([
        "config",
        "-z",
        "--no-includes",
        "--list",
        "--blob",
        &format!("{commit}:.gitmodules"),
    ]);
    let listing = String::from_utf8_lossy(&git.attempt(Vec::new()).await?.output).into_owned();
    let settings: BTreeMap<_, _> = listing
        .split('\0')
        .filter_map(|setting| setting.split_once('\n'))
        .collect();
    let url = |(key, path): (&&str, &&str)| {
        let url = settings.get(format!("{}.url", key.strip_suffix(".path")?).as_str())?;
        Some((path.trim_end_matches('/').to_owned(), (*url).to_owned()))
    };
    Ok(settings.iter().filter_map(url).collect())
}
