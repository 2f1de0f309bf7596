//! Recognises copies of credential files by their content.

use std::{collections::HashSet, fs::Metadata, os::unix::fs::MetadataExt, path::Path};

use sha2::{Digest, Sha256};

use super::{Root, root::ResolvedPath};

/// Shorter content, such as `{}`, is no secret, and many unrelated files share it.
const MIN_BYTES: u64 = 8;
/// Two larger files count as equal if they have the same size and start alike.
pub(super) const MAX_COMPARED_BYTES: u64 = 1 << 20;

/// The sizes and hashes of some files.
#[derive(Default)]
pub(super) struct Fingerprints {
    sizes: HashSet<u64>,
    hashes: HashSet<[u8; 32]>,
    /// The inode number, size and change time of each file that has been hashed, so that it is not read again.
    versions: HashSet<(u64, u64, i64, i64)>,
}

impl Fingerprints {
    pub(super) fn is_empty(&self) -> bool {
        self.sizes.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.versions.len()
    }

    /// Adds the file that `path` leads to, if that is a readable file below `root`.
    pub(super) fn add(&mut self, root: &Root, path: &Path) {
        if let Some(target) = root.relative(&ResolvedPath::of(&root.path.join(path)).end)
            && let Ok(metadata) = root.metadata(&target)
            && metadata.len() >= MIN_BYTES
            && self.versions.insert((
                metadata.ino(),
                metadata.len(),
                metadata.ctime(),
                metadata.ctime_nsec(),
            ))
            && let Some(hash) = hash(root, &target)
        {
            self.sizes.insert(metadata.len());
            self.hashes.insert(hash);
        }
    }

    /// Whether a file equals one that was added. It is read only if its size matches.
    pub(super) fn matches(&self, root: &Root, path: &Path, metadata: &Metadata) -> bool {
        self.sizes.contains(&metadata.len())
            && hash(root, path).is_some_and(|hash| self.hashes.contains(&hash))
    }
}

fn hash(root: &Root, path: &Path) -> Option<[u8; 32]> {
    let content = root.read(path, MAX_COMPARED_BYTES).ok()?;
    Some(Sha256::digest(content).into())
}
