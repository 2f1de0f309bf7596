//! Finds the copies of untracked credential files in a repository's object store.
//!
//! `git stash -u` stores an untracked file as a blob, and so does `git add`. The blob stays after `git stash pop` or
//! `git reset`. It must be withheld like the file itself, unless the history or the index holds the same content.
//!
//! Only plumbing that reads objects is run on the repository, and that runs no program that the repository names. Every
//! function here blocks, and must be called from a blocking thread of the runtime.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use sandboxd_proto::{Failure, Reason, Result, host_files::names};
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tokio::{io::AsyncBufReadExt, runtime::Handle};

use super::{Root, repository, survey::is_package_dir};
use crate::git::Git;

const TIMEOUT: Duration = Duration::from_secs(600);
/// A larger credential file is looked for in the stash only.
const MAX_HASHED_BYTES: u64 = 1 << 20;
/// The largest index that is searched. A pack with a larger one would hold more than 30 million objects.
const MAX_INDEX_BYTES: u64 = 1 << 30;
const MAX_GIT_MEMORY: u64 = 4 << 30;

/// The refs that can lead to untracked files, as prefixes. What only they reach is not part of the history.
pub const PRIVATE_REFS: [&str; 2] = ["refs/stash", "refs/sandboxd"];

/// An object's name in hexadecimal, of either hash function.
type ObjectName = String;

/// The credentials in one repository's object store.
pub struct CredentialBlobs {
    /// The directory whose files the repository may have stored.
    tree: PathBuf,
    /// The git directory of a bare repository. That of a working tree is looked up each time, since it can change.
    bare_dir: Option<PathBuf>,
    withheld: BTreeSet<ObjectName>,
    /// Blobs with a credential's content that the history holds too, such as a `.env` that equals `.env.example`.
    in_history: BTreeSet<ObjectName>,
}

impl CredentialBlobs {
    pub fn new(tree: &Path) -> Self {
        Self {
            tree: tree.to_owned(),
            bare_dir: None,
            withheld: BTreeSet::new(),
            in_history: BTreeSet::new(),
        }
    }

    /// A bare repository can have linked worktrees anywhere in the shared directory `root`, and holds their stash.
    pub fn of_bare_repository(git_dir: &Path, root: &Path) -> Self {
        Self {
            bare_dir: Some(git_dir.to_owned()),
            ..Self::new(root)
        }
    }

    pub fn is_empty(&self) -> bool {
        self.withheld.is_empty()
    }

    /// Looks for new blobs. A blob that was found earlier stays withheld until git tracks its content.
    ///
    /// `credentials` are the withheld files of `root`, and `shared` is what the operator has shared there.
    pub fn update<'a>(
        &mut self,
        root: &Root,
        credentials: impl IntoIterator<Item = &'a PathBuf>,
        shared: &[PathBuf],
    ) -> Result<()> {
        if !repository::is_git_dir(&self.common_dir()) {
            return Ok(());
        }
        match self.search(root, credentials, shared) {
            // The repository was deleted during the search.
            Err(_) if !repository::is_git_dir(&self.common_dir()) => Ok(()),
            Err(failure) => Err(Reason::Setup
                .because(format!(
                    "cannot look for credentials in {}: {}",
                    self.git_dir().display(),
                    failure.message
                ))
                .hint(
                    "check that `git fsck` works there, and that git is on the controller's PATH",
                )),
            Ok(()) => Ok(()),
        }
    }

    fn search<'a>(
        &mut self,
        root: &Root,
        credentials: impl IntoIterator<Item = &'a PathBuf>,
        shared: &[PathBuf],
    ) -> Result<()> {
        let mut candidates = self.hash_files(root, credentials);
        for (path, blob) in self.stashed_files()? {
            let is_shared = shared
                .iter()
                .any(|shared| self.tree.join(&path).starts_with(root.path.join(shared)));
            if names::is_credential(&path) && !path.iter().any(is_package_dir) && !is_shared {
                candidates.insert(blob);
            }
        }
        // An empty file holds no secret.
        candidates.remove(&self.hash_function()(b""));
        candidates.retain(|blob| !self.withheld.contains(blob) && !self.in_history.contains(blob));
        let mut new_blobs = self.keep_existing(candidates)?;
        if new_blobs.is_empty() && self.withheld.is_empty() {
            return Ok(());
        }

        // Searching the index is quick, and often saves the walk through the history.
        let index = read_index(&self.git_dir().join("index")).unwrap_or_default();
        new_blobs.retain(|blob| !lists_object(&index, blob));
        self.withheld.retain(|blob| !lists_object(&index, blob));

        let unreachable = block_on(self.keep_unreachable(new_blobs.clone()))?;
        self.in_history
            .extend(new_blobs.difference(&unreachable).cloned());
        self.withheld.extend(unreachable);
        Ok(())
    }

    /// The loose objects and the packs that hold a withheld blob, as absolute paths.
    pub fn files(&self) -> Vec<PathBuf> {
        if self.withheld.is_empty() {
            return Vec::new();
        }
        let objects = self.objects_dir();
        let mut files: Vec<_> = self
            .withheld
            .iter()
            .map(|blob| objects.join(&blob[..2]).join(&blob[2..]))
            .collect();
        for entry in fs::read_dir(objects.join("pack"))
            .into_iter()
            .flatten()
            .flatten()
        {
            let path = entry.path();
            if path.extension() == Some("idx".as_ref())
                && let Ok(pack_index) = read_index(&path)
                && self
                    .withheld
                    .iter()
                    .any(|blob| lists_object(&pack_index, blob))
            {
                files.push(path.with_extension("pack"));
            }
        }
        files.retain(|file| file.exists());
        files
    }

    pub fn objects_dir(&self) -> PathBuf {
        let objects = self.common_dir().join("objects");
        objects.canonicalize().unwrap_or(objects)
    }

    /// Writes a pack of the history and the index to `pack`, and its index beside it. No withheld blob is in it.
    pub fn pack_history(&self, pack: &Path) -> Result<()> {
        let cannot_write = |error| Failure::io("pack the repository's history", error);
        block_on(async {
            let mut lister = self.list_history().spawn(Stdio::null())?;
            let mut packer = self
                .git(["pack-objects", "--stdout", "--quiet"])
                .spawn(Stdio::piped())?;
            if let Some(mut input) = packer.input.take() {
                tokio::io::copy_buf(&mut lister.output, &mut input)
                    .await
                    .map_err(cannot_write)?;
            }
            lister.finish().await?.checked()?;
            let mut file = tokio::fs::File::create(pack).await.map_err(cannot_write)?;
            tokio::io::copy_buf(&mut packer.output, &mut file)
                .await
                .map_err(cannot_write)?;
            packer.finish().await?.checked()?;
            self.git(["index-pack"]).args([pack]).run().await?;
            Ok(())
        })
    }

    /// The names that these files would have as blobs, also with the line endings that `core.autocrlf` gives them.
    fn hash_files<'a>(
        &self,
        root: &Root,
        files: impl IntoIterator<Item = &'a PathBuf>,
    ) -> BTreeSet<ObjectName> {
        let hash = self.hash_function();
        let mut blobs = BTreeSet::new();
        for path in files {
            if !root.path.join(path).starts_with(&self.tree) {
                continue;
            }
            let Ok(content) = root.read(path, MAX_HASHED_BYTES) else {
                continue;
            };
            blobs.insert(hash(&content));
            if let Ok(text) = str::from_utf8(&content) {
                blobs.insert(hash(text.replace("\r\n", "\n").as_bytes()));
            }
        }
        blobs
    }

    fn hash_function(&self) -> fn(&[u8]) -> ObjectName {
        if repository::uses_sha256(&self.git_dir()) {
            blob_name::<Sha256>
        } else {
            blob_name::<Sha1>
        }
    }

    /// The files that some stash holds, and that the commit below that stash lacks.
    fn stashed_files(&self) -> Result<Vec<(PathBuf, ObjectName)>> {
        let directory = self.common_dir();
        if !directory.join("logs/refs/stash").exists() && !directory.join("reftable").exists() {
            return Ok(Vec::new());
        }
        let list = self.git([
            "rev-list",
            "--walk-reflogs",
            "--parents",
            "--ignore-missing",
            "refs/stash",
            "--",
        ]);
        let mut comparisons = String::new();
        for line in block_on(list.run())?.lines() {
            // The parents of a stash are HEAD, the index, and with `-u` or `-a` a commit of the untracked files.
            let mut commits = line.split(' ');
            let (Some(stash), Some(head)) = (commits.next(), commits.next()) else {
                continue;
            };
            for commit in commits.chain([stash]) {
                comparisons.push_str(&format!("{commit} {head}\n"));
            }
        }
        let compare = self.git([
            "diff-tree",
            "--stdin",
            "-r",
            "-z",
            "--no-commit-id",
            "--no-renames",
            "--diff-filter=A",
        ]);
        let output = block_on(compare.attempt(comparisons.into_bytes()))?.checked()?;

        // Each change is ":MODE MODE OLD NEW STATUS", a NUL, the path and a NUL.
        let mut files = Vec::new();
        let mut fields = output.split(|byte| *byte == 0);
        while let (Some(change), Some(path)) = (fields.next(), fields.next()) {
            if let Some(blob) = String::from_utf8_lossy(change).split(' ').nth(3) {
                files.push((OsStr::from_bytes(path).into(), blob.to_owned()));
            }
        }
        Ok(files)
    }

    fn keep_existing(&self, blobs: BTreeSet<ObjectName>) -> Result<BTreeSet<ObjectName>> {
        if blobs.is_empty() {
            return Ok(blobs);
        }
        let names: String = blobs.iter().map(|blob| format!("{blob}\n")).collect();
        // In a partial clone, `cat-file` would try to fetch a missing blob. With `--missing`, `rev-list` does not.
        let list = self
            .git([
                "rev-list",
                "--objects",
                "--no-object-names",
                "--missing=allow-any",
            ])
            .args(["--ignore-missing", "--stdin"]);
        let existing = block_on(list.run_with(names))?;
        Ok(existing.lines().map(str::to_owned).collect())
    }

    /// Walks the history until it has met every blob.
    async fn keep_unreachable(
        &self,
        mut blobs: BTreeSet<ObjectName>,
    ) -> Result<BTreeSet<ObjectName>> {
        if blobs.is_empty() {
            return Ok(blobs);
        }
        let cannot_read = |error: io::Error| Failure::io("read from git", error);
        let mut lister = self
            .list_history()
            .args(["--no-object-names"])
            .spawn(Stdio::null())?;
        let mut lines = (&mut lister.output).lines();
        while let Some(object) = lines.next_line().await.map_err(cannot_read)? {
            blobs.remove(&object);
            if blobs.is_empty() {
                return Ok(blobs);
            }
        }
        lister.finish().await?.checked()?;
        Ok(blobs)
    }

    fn list_history(&self) -> Git {
        let exclusions = PRIVATE_REFS.map(|prefix| format!("--exclude={prefix}*"));
        self.git([
            "rev-list",
            "--objects",
            "--indexed-objects",
            "--missing=allow-any",
        ])
        .args(exclusions)
        .args(["--all"])
    }

    fn git<const N: usize>(&self, arguments: [&str; N]) -> Git {
        Git::at(&self.git_dir())
            .max_memory(MAX_GIT_MEMORY)
            .args(arguments)
    }

    fn git_dir(&self) -> PathBuf {
        match &self.bare_dir {
            Some(git_dir) => git_dir.clone(),
            None => repository::git_dir(&self.tree),
        }
    }

    fn common_dir(&self) -> PathBuf {
        repository::common_dir(&self.git_dir())
    }
}

fn blob_name<Hash: Digest>(content: &[u8]) -> ObjectName {
    hex::encode(
        Hash::new()
            .chain_update(format!("blob {}\0", content.len()))
            .chain_update(content)
            .finalize(),
    )
}

/// Reads only a regular file, so that a pipe or a device in its place cannot stall the controller.
fn read_index(path: &Path) -> io::Result<Vec<u8>> {
    let path = path.canonicalize()?;
    let directory = Root::open(path.parent().unwrap_or(&path))?;
    directory.read(
        path.file_name().unwrap_or_default().as_ref(),
        MAX_INDEX_BYTES,
    )
}

/// Whether git's index, or that of a pack, has an entry for an object. Both hold each name as raw bytes.
fn lists_object(index: &[u8], object: &str) -> bool {
    hex::decode(object).is_ok_and(|name| memchr::memmem::find(index, &name).is_some())
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let timed_out =
        |_| Reason::TimedOut.because("git on the host did not finish reading the repository");
    Handle::current().block_on(async {
        tokio::time::timeout(TIMEOUT, work)
            .await
            .map_err(timed_out)?
    })
}
