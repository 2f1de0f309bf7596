//! A temporary repository in which objects from a sandbox are validated.
//!
//! A quarantine borrows the objects of a base repository through git's alternates, and never writes to the base.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use sandboxctl_host::{
    git::Git,
    progress::ProgressReporter,
    secrets::{Redactor, SecretScanner},
};
use sandboxd_proto::{Failure, Reason, Result, lfs::Pointer};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use super::{ObjectId, lfs, storage_error};

/// The most that one quarantine accepts, counting both packs and LFS files.
const MAX_RECEIVED_BYTES: u64 = 32 << 30;
/// The memory limit of each git process that reads the quarantine.
const MAX_GIT_MEMORY: u64 = 2 << 30;
/// Limits each write to `index-pack`. Git copies any bytes that follow the pack to its output, which is not read until
/// the end, so a pack with trailing data could block a write forever.
const WRITE_TIMEOUT: Duration = Duration::from_secs(600);
const SCAN_BUFFER_BYTES: usize = 256 << 10;

/// An untrusted stream of bytes from a sandbox.
pub type ByteStream<'a> = BoxStream<'a, Result<Bytes>>;

/// Parses object IDs that a sandbox sent, and skips the invalid ones.
pub fn object_ids<'a>(texts: impl IntoIterator<Item = &'a String>) -> std::vec::IntoIter<ObjectId> {
    let ids: Vec<_> = texts
        .into_iter()
        .filter_map(|text| ObjectId::new(text))
        .collect();
    ids.into_iter()
}

pub struct Quarantine {
    git_dir: TempDir,
    /// Lines for `rev-list --stdin` that exclude the history of the base repository.
    trusted_exclusions: String,
    received_bytes: u64,
}

impl Quarantine {
    /// Creates a quarantine in `parent_dir`. The base repository must have the complete history of `trusted_tips`.
    pub fn new<'a>(
        parent_dir: &Path,
        base_git_dir: &Path,
        trusted_tips: impl Iterator<Item = &'a ObjectId>,
    ) -> Result<Self> {
        Ok(Self {
            git_dir: create_repository(parent_dir, base_git_dir).map_err(storage_error)?,
            trusted_exclusions: trusted_tips.map(|tip| format!("^{tip}\n")).collect(),
            received_bytes: 0,
        })
    }

    pub fn path(&self) -> &Path {
        self.git_dir.path()
    }

    pub(super) fn received_bytes(&self) -> u64 {
        self.received_bytes
    }

    /// Returns a git command with resource limits, since the objects that it reads are hostile.
    pub(super) fn git(&self) -> Git {
        Git::at(self.path())
            .max_memory(MAX_GIT_MEMORY)
            .set("pack.threads", "2")
            .set("core.bigFileThreshold", "16m")
    }

    /// Returns the input for `rev-list --stdin` that selects what `tips` add to the trusted history.
    pub(super) fn untrusted_range(&self, tips: &[ObjectId]) -> Vec<u8> {
        let mut range: String = tips.iter().map(|tip| format!("{tip}\n")).collect();
        range += &self.trusted_exclusions;
        range.into()
    }

    /// Returns the `candidates` that are commits in the quarantine or its base, and so need not be sent.
    pub async fn known_commits(
        &self,
        candidates: impl Iterator<Item = ObjectId>,
    ) -> Result<BTreeSet<ObjectId>> {
        let input: String = candidates.map(|object| format!("{object}\n")).collect();
        let listing = self
            .git()
            .args([
                "cat-file",
                "--buffer",
                "--batch-check=%(objectname) %(objecttype)",
            ])
            .run_with(input)
            .await?;
        let commits = listing
            .lines()
            .filter_map(|line| line.strip_suffix(" commit"));
        Ok(commits.filter_map(ObjectId::new).collect())
    }

    /// Receives a pack. Fails unless the pack is valid, and completes the history of each of `commits`.
    pub async fn receive_pack(
        &mut self,
        mut pack: ByteStream<'_>,
        commits: &[ObjectId],
        progress: &ProgressReporter,
    ) -> Result<()> {
        self.index_pack(&mut pack, progress).await?;
        self.check_connectivity(commits).await
    }

    async fn index_pack(
        &mut self,
        pack: &mut ByteStream<'_>,
        progress: &ProgressReporter,
    ) -> Result<()> {
        let mut git = self
            .git()
            .args(["index-pack", "--stdin", "--strict", "--fix-thin"])
            .spawn(Stdio::piped())?;
        while let Some(chunk) = pack.next().await {
            let chunk = chunk?;
            let Some(stdin) = &mut git.input else {
                break;
            };
            self.add_received_bytes(chunk.len() as u64)?;
            progress.bytes("Receiving from the sandbox", self.received_bytes, 0);
            let written = tokio::time::timeout(WRITE_TIMEOUT, stdin.write_all(&chunk)).await;
            // Git has stopped reading. Its exit status says whether the pack was valid.
            if !matches!(written, Ok(Ok(()))) {
                break;
            }
        }
        let result = git.finish().await?;
        if !result.succeeded {
            return Err(invalid_history(&result.stderr_tail));
        }
        Ok(())
    }

    /// Fails unless each of `commits` exists, is a commit, and has every object that it refers to.
    async fn check_connectivity(&self, commits: &[ObjectId]) -> Result<()> {
        let expected: BTreeSet<_> = commits.iter().cloned().collect();
        if self.known_commits(commits.iter().cloned()).await? != expected {
            return Err(invalid_history("a commit that it names is missing"));
        }
        let result = self
            .git()
            .args(["rev-list", "--objects", "--quiet", "--stdin"])
            .attempt(self.untrusted_range(commits))
            .await?;
        if !result.succeeded {
            return Err(invalid_history(&result.stderr_tail));
        }
        Ok(())
    }

    /// Reads every object that `tips` add, and fails if one contains a secret. Returns the LFS pointers among them,
    /// each with a path that holds it.
    pub async fn scan(
        &self,
        tips: &[ObjectId],
        redactor: &Redactor,
    ) -> Result<BTreeMap<Pointer, String>> {
        let objects = self
            .git()
            .args(["rev-list", "--objects", "--stdin"])
            .attempt(self.untrusted_range(tips))
            .await?
            .checked()?;
        let mut git = self
            .git()
            .args(["cat-file", "--buffer", ObjectHeader::FORMAT])
            .spawn(Stdio::piped())?;
        git.feed(objects);
        let read_error = |error| Failure::io("read the commits", error);
        let mut pointers = BTreeMap::new();
        let mut buffer = vec![0; SCAN_BUFFER_BYTES];
        loop {
            let mut line = Vec::new();
            git.output
                .read_until(b'\n', &mut line)
                .await
                .map_err(read_error)?;
            if line.is_empty() {
                break;
            }
            let line = String::from_utf8_lossy(&line);
            let header = ObjectHeader::parse(&line)?;

            let mut secret_scanner = SecretScanner::new(redactor);
            // A line break follows the content.
            let mut remaining = header.size + 1;
            while remaining > 0 {
                let chunk = &mut buffer[..remaining.min(SCAN_BUFFER_BYTES)];
                git.output.read_exact(chunk).await.map_err(read_error)?;
                remaining -= chunk.len();
                if secret_scanner.finds(chunk) {
                    return Err(secret_found(&header.describe()));
                }
            }

            // A blob this small was read as one chunk, so the buffer still holds all of it.
            if header.kind == "blob"
                && header.size < Pointer::MAX_BYTES
                && let Some(pointer) = Pointer::parse(&buffer[..header.size])
            {
                pointers.insert(pointer, header.path.to_owned());
            }
        }
        git.finish().await?.checked()?;
        Ok(pointers)
    }

    /// Receives an LFS object, and returns where it is stored. Fails if it does not match `pointer` or contains a secret.
    pub async fn receive_lfs_file(
        &mut self,
        pointer: &Pointer,
        path: &str,
        content: ByteStream<'_>,
        redactor: &Redactor,
    ) -> Result<PathBuf> {
        self.add_received_bytes(pointer.size)?;
        let mut secret_scanner = SecretScanner::new(redactor);
        let scanned = content.map(|chunk| {
            let chunk = chunk?;
            if secret_scanner.finds(&chunk) {
                return Err(secret_found(&format!("the LFS file {path}")));
            }
            Ok(chunk)
        });
        lfs::store_verified(self.path(), pointer, scanned).await
    }

    fn add_received_bytes(&mut self, bytes: u64) -> Result<()> {
        self.received_bytes = self.received_bytes.saturating_add(bytes);
        if self.received_bytes > MAX_RECEIVED_BYTES {
            return Err(
                Reason::LimitExceeded.because("the commits and their files are larger than 32 GiB")
            );
        }
        Ok(())
    }
}

/// Creates a minimal bare repository that borrows the objects of `base_git_dir`.
fn create_repository(parent_dir: &Path, base_git_dir: &Path) -> io::Result<TempDir> {
    let git_dir = tempfile::Builder::new()
        .prefix("quarantine-")
        .tempdir_in(parent_dir)?;
    let path = git_dir.path();
    for dir in ["objects/info", "objects/pack", "refs"] {
        fs::create_dir_all(path.join(dir))?;
    }
    fs::write(path.join("HEAD"), "ref: refs/heads/main\n")?;
    fs::write(path.join("config"), "[core]\n\tbare = true\n")?;
    // The alternates file names a symlink, because the base's own path might need quoting.
    std::os::unix::fs::symlink(base_git_dir.join("objects"), path.join("lent"))?;
    fs::write(path.join("objects/info/alternates"), "../lent\n")?;
    let shallow = base_git_dir.join("shallow");
    if shallow.exists() {
        fs::copy(shallow, path.join("shallow"))?;
    }
    Ok(git_dir)
}

/// The line that `cat-file` prints before each object.
struct ObjectHeader<'a> {
    size: usize,
    kind: &'a str,
    id: &'a str,
    path: &'a str,
}

impl<'a> ObjectHeader<'a> {
    const FORMAT: &'static str = "--batch=%(objectsize) %(objecttype) %(objectname) %(rest)";

    fn parse(line: &'a str) -> Result<Self> {
        let fields: Vec<_> = line.trim_end_matches('\n').splitn(4, ' ').collect();
        let [size, kind, id, path] = fields[..] else {
            return Err(Reason::Internal.because(format!("git cannot read {}", line.trim())));
        };
        let Ok(size) = size.parse() else {
            return Err(Reason::Internal.because("git gave no size"));
        };
        Ok(Self {
            size,
            kind,
            id,
            path,
        })
    }

    /// Says where a secret in this object is, in terms that the author can act on.
    fn describe(&self) -> String {
        match self.kind {
            "blob" => format!("the file {}", self.path),
            "commit" => format!("the message or the author of commit {}", self.id),
            _ => "the name of a file".to_owned(),
        }
    }
}

fn invalid_history(detail: &str) -> Failure {
    Reason::InvalidInput
        .because(format!("the sandbox sent corrupt or incomplete history: {detail}"))
        .hint("nothing was changed; a shallow clone may need a deeper git_fetch, and `git fsck` finds damage")
}

pub(super) fn secret_found(location: &str) -> Failure {
    Reason::SecretFound
        .because(format!("{location} holds one of the operator's secrets, so nothing was sent"))
        .hint("take it out, and out of every commit that is not yet on the remote; a later commit that deletes it is not enough")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_pack_that_is_truncated_corrupt_or_incomplete_is_refused_and_the_base_gets_nothing() {
        let scratch = tempfile::tempdir().unwrap();
        let sh = |script: &str| {
            std::process::Command::new("sh")
                .current_dir(&scratch)
                .args(["-ec", script])
                .output()
                .unwrap()
                .stdout
        };
        sh(
            "git init -q --bare base; git init -q; for n in 1 2; do seq $n 999 >a; git add a; git -c user.name=T -c user.email=t@example.com commit -qm $n; done",
        );
        let commit =
            [ObjectId::new(String::from_utf8(sh("git rev-parse HEAD")).unwrap().trim()).unwrap()];
        let (whole, shallow) = (
            sh("echo HEAD | git pack-objects --revs --stdout -q"),
            sh("printf 'HEAD\\n^HEAD~\\n' | git pack-objects --revs --stdout -q"),
        );
        let mut corrupt = whole.clone();
        corrupt[whole.len() / 2] ^= 0x55;
        for (pack, is_valid) in [
            (&whole[..], true),
            (&whole[..whole.len() - 1], false),
            (&whole[..100], false),
            (&[], false),
            (&corrupt, false),
            (&shallow, false),
        ] {
            let mut quarantine =
                Quarantine::new(scratch.path(), &scratch.path().join("base"), [].iter()).unwrap();
            let chunks = futures_util::stream::iter([Ok(Bytes::copy_from_slice(pack))]).boxed();
            assert_eq!(
                quarantine
                    .receive_pack(chunks, &commit, &ProgressReporter::new(drop))
                    .await
                    .is_ok(),
                is_valid,
                "{} bytes",
                pack.len()
            );
        }
        assert_eq!(sh("find base/objects -type f; ls -d quarantine*"), b"");
    }
}
