//! A scratch repository for what comes out of a sandbox. It borrows the objects of another, and adds nothing to that one.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    process::Stdio,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use sandboxctl_host::{
    git::Git,
    progress::ProgressReporter,
    secrets::{Redactor, Watch},
};
use sandboxd_proto::{Failure, Reason, Result, lfs::Pointer};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use super::{ObjectId, cannot, lfs};

/// What one bundle, with its LFS files, may bring to the host's disk.
const MAX_BYTES: u64 = 32 << 30;

/// What each git process may take to check it.
const MAX_MEMORY: u64 = 2 << 30;

/// Bytes from a sandbox.
pub type Pieces<'a> = BoxStream<'a, Result<Bytes>>;

/// The object IDs among what a sandbox sent.
pub fn object_ids<'a>(texts: impl IntoIterator<Item = &'a String>) -> std::vec::IntoIter<ObjectId> {
    Vec::from_iter(texts.into_iter().filter_map(|text| ObjectId::new(text))).into_iter()
}

pub struct Quarantine {
    folder: TempDir,
    /// Objects whose whole history the other repository has.
    trusted: String,
    /// How many bytes have come in.
    pub bytes: u64,
}

impl Quarantine {
    /// `lender` is the git folder that it borrows from, and `trusted` are the tips of that one's history.
    pub fn new<'a>(
        inside: &Path,
        lender: &Path,
        trusted: impl Iterator<Item = &'a ObjectId>,
    ) -> Result<Self> {
        let make = || {
            let folder = tempfile::Builder::new()
                .prefix("quarantine-")
                .tempdir_in(inside)?;
            let path = folder.path();
            ["objects/info", "objects/pack", "refs"]
                .into_iter()
                .try_for_each(|part| fs::create_dir_all(path.join(part)))?;
            fs::write(path.join("HEAD"), "ref: refs/heads/main\n")?;
            fs::write(path.join("config"), "[core]\n\tbare = true\n")?;
            // A link, because a path in the list of alternates would need quoting.
            std::os::unix::fs::symlink(lender.join("objects"), path.join("lent"))?;
            fs::write(path.join("objects/info/alternates"), "../lent\n")?;
            if lender.join("shallow").exists() {
                fs::copy(lender.join("shallow"), path.join("shallow"))?;
            }
            Ok(folder)
        };
        Ok(Self {
            folder: make().map_err(cannot)?,
            trusted: trusted.map(|object| format!("^{object}\n")).collect(),
            bytes: 0,
        })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(super) fn git(&self) -> Git {
        Git::at(self.path())
            .within(MAX_MEMORY)
            .set("pack.threads", "2")
            .set("core.bigFileThreshold", "16m")
    }

    /// The input of `rev-list --stdin` for what `tips` add to the trusted history.
    fn range(&self, tips: &[ObjectId]) -> String {
        tips.iter()
            .map(|tip| format!("{tip}\n"))
            .collect::<String>()
            + &self.trusted
    }

    /// Those of `candidates` that are commits here, and so need not be sent.
    pub async fn known(
        &self,
        candidates: impl Iterator<Item = ObjectId>,
    ) -> Result<BTreeSet<ObjectId>> {
        let input: String = candidates.map(|object| format!("{object}\n")).collect();
        let listed = self
            .git()
            .args([
                "cat-file",
                "--buffer",
                "--batch-check=%(objectname) %(objecttype)",
            ])
            .run_with(input)
            .await?;
        Ok(listed
            .lines()
            .filter_map(|line| ObjectId::new(line.strip_suffix(" commit")?))
            .collect())
    }

    /// Takes in a pack, and fails unless it is whole and sound, and completes the history of each of `commits`.
    pub async fn take(
        &mut self,
        mut pack: Pieces<'_>,
        commits: &[ObjectId],
        progress: &ProgressReporter,
    ) -> Result<()> {
        let unsound = |why: &str| {
            Reason::InvalidInput
                .because(format!("what the sandbox sent is not sound history: {why}"))
                .hint("nothing was changed; a shallow clone may need a deeper git_fetch, and `git fsck` finds damage")
        };
        let mut git = self
            .git()
            .args(["index-pack", "--stdin", "--strict", "--fix-thin"])
            .spawn(Stdio::piped())?;
        while let (Some(piece), Some(input)) = (pack.next().await.transpose()?, &mut git.input) {
            self.count(piece.len() as u64)?;
            progress.bytes("Receiving from the sandbox", self.bytes, 0);
            // Git copies whatever follows the pack to its output, which is not read until the end.
            if !matches!(
                tokio::time::timeout(std::time::Duration::from_secs(600), input.write_all(&piece))
                    .await,
                Ok(Ok(()))
            ) {
                break;
            }
        }
        let ran = git.finish().await?;
        if !ran.succeeded {
            return Err(unsound(&ran.complaint));
        }
        if self.known(commits.iter().cloned()).await? != commits.iter().cloned().collect() {
            return Err(unsound("a commit that it names is missing"));
        }
        let ran = self
            .git()
            .args(["rev-list", "--objects", "--quiet", "--stdin"])
            .attempt(self.range(commits).into())
            .await?;
        if ran.succeeded {
            Ok(())
        } else {
            Err(unsound(&ran.complaint))
        }
    }

    /// Reads every object that `tips` add. It fails at a secret, and returns the LFS pointers, each with a path.
    pub async fn scan(
        &self,
        tips: &[ObjectId],
        redactor: &Redactor,
    ) -> Result<BTreeMap<Pointer, String>> {
        let objects = self
            .git()
            .args(["rev-list", "--objects", "--stdin"])
            .attempt(self.range(tips).into())
            .await?
            .checked()?;
        let mut git = self
            .git()
            .args([
                "cat-file",
                "--buffer",
                "--batch=%(objectsize) %(objecttype) %(objectname) %(rest)",
            ])
            .spawn(Stdio::piped())?;
        git.feed(objects);
        let (mut pointers, mut header, mut piece) =
            (BTreeMap::new(), Vec::new(), vec![0; 256 << 10]);
        let unread = |error| Failure::io("read the commits", error);
        while git
            .output
            .read_until(b'\n', &mut header)
            .await
            .map_err(unread)?
            > 0
        {
            let line = String::from_utf8_lossy(&std::mem::take(&mut header)).into_owned();
            let [size, kind, object, path] = line
                .trim_end_matches('\n')
                .splitn(4, ' ')
                .collect::<Vec<_>>()[..]
            else {
                return Err(Reason::Internal.because(format!("git cannot read {}", line.trim())));
            };
            let size: usize = size
                .parse()
                .map_err(|_| Reason::Internal.because("git gave no size"))?;
            // The content, and a line break.
            let (mut left, mut watch) = (size + 1, Watch::new(redactor));
            while left > 0 {
                let length = left.min(piece.len());
                left -= git
                    .output
                    .read_exact(&mut piece[..length])
                    .await
                    .map_err(unread)?;
                if watch.finds(&piece[..length]) {
                    return Err(holds_secret(&match kind {
                        "blob" => format!("the file {path}"),
                        "commit" => format!("the message or the author of commit {object}"),
                        _ => "the name of a file".to_owned(),
                    }));
                }
            }
            let content = piece
                .get(..size)
                .filter(|_| kind == "blob" && size < Pointer::MAX_BYTES);
            pointers.extend(
                content
                    .and_then(Pointer::parse)
                    .map(|pointer| (pointer, path.to_owned())),
            );
        }
        git.finish().await?.checked().map(|_| pointers)
    }

    /// Takes in an LFS object, and fails unless it matches its pointer and holds no secret.
    pub async fn take_large_file(
        &mut self,
        pointer: &Pointer,
        path: &str,
        content: Pieces<'_>,
        redactor: &Redactor,
    ) -> Result<std::path::PathBuf> {
        self.count(pointer.size)?;
        let mut watch = Watch::new(redactor);
        let watched = content.map(|piece| {
            piece.and_then(|piece| {
                if watch.finds(&piece) {
                    Err(holds_secret(&format!("the LFS file {path}")))
                } else {
                    Ok(piece)
                }
            })
        });
        lfs::store(self.path(), pointer, watched).await
    }

    fn count(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES {
            Err(Reason::LimitExceeded.because("the commits and their files are larger than 32 GiB"))
        } else {
            Ok(())
        }
    }
}

pub(super) fn holds_secret(place: &str) -> Failure {
    Reason::SecretFound
        .because(format!("{place} holds one of the operator's secrets, so nothing was sent"))
        .hint("take it out, and out of every commit that is not yet on the remote; a later commit that deletes it is not enough")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_pack_that_is_truncated_corrupt_or_incomplete_is_refused_and_the_lender_gets_nothing()
    {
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
            "git init -q --bare lender; git init -q; for n in 1 2; do seq $n 999 >a; git add a; git -c user.name=T -c user.email=t@example.com commit -qm $n; done",
        );
        let commit =
            [ObjectId::new(String::from_utf8(sh("git rev-parse HEAD")).unwrap().trim()).unwrap()];
        let (whole, shallow) = (
            sh("echo HEAD | git pack-objects --revs --stdout -q"),
            sh("printf 'HEAD\\n^HEAD~\\n' | git pack-objects --revs --stdout -q"),
        );
        let mut corrupt = whole.clone();
        corrupt[whole.len() / 2] ^= 0x55;
        for (pack, sound) in [
            (&whole[..], true),
            (&whole[..whole.len() - 1], false),
            (&whole[..100], false),
            (&[], false),
            (&corrupt, false),
            (&shallow, false),
        ] {
            let mut quarantine =
                Quarantine::new(scratch.path(), &scratch.path().join("lender"), [].iter()).unwrap();
            let pieces = futures_util::stream::iter([Ok(Bytes::copy_from_slice(pack))]).boxed();
            assert_eq!(
                quarantine
                    .take(pieces, &commit, &ProgressReporter::new(drop))
                    .await
                    .is_ok(),
                sound,
                "{} bytes",
                pack.len()
            );
        }
        assert_eq!(sh("find lender/objects -type f; ls -d quarantine*"), b"");
    }
}
