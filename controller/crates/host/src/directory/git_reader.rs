//! Asks git about the objects of a repository on the host.
//!
//! Only plumbing that reads objects is run on the repository, and that runs no program that the repository names. Every
//! function here blocks, and must be called from a blocking thread of the runtime.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use sandboxd_proto::{Failure, Reason, Result};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt},
    runtime::Handle,
};

use super::{git_store::ObjectName, repository};
use crate::git::Git;

const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_GIT_MEMORY: u64 = 4 << 30;
const COMPARISONS_PER_RUN: usize = 1000;
/// Enough to skip the 100 loose objects that one fetch can leave. Past this, the repository counts as broken.
const MAX_FAILED_RUNS: usize = 256;

/// The refs that can lead to untracked files, as prefixes. What only they reach is not part of the history.
pub const PRIVATE_REFS: [&str; 2] = ["refs/stash", "refs/sandboxd"];

pub(super) struct GitReader {
    pub git_dir: PathBuf,
}

pub(super) struct ObjectInfo {
    pub name: ObjectName,
    /// `blob`, `tree`, `commit` or `tag`.
    pub kind: String,
    pub size: u64,
}

/// A file as some commit has it.
pub(super) struct StoredFile {
    pub path: PathBuf,
    pub blob: ObjectName,
}

impl GitReader {
    pub(super) fn describe(&self, objects: &[ObjectName]) -> Result<Vec<ObjectInfo>> {
        let output = self.run_on(objects, ["cat-file", "--batch-check", "--buffer"])?;
        Ok(output.lines().filter_map(parse_object_info).collect())
    }

    /// Reads the blobs one at a time, and returns those whose content passes `test`.
    pub(super) fn filter_blobs(
        &self,
        blobs: &[ObjectName],
        test: impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<ObjectName>> {
        let mut passed = Vec::new();
        if blobs.is_empty() {
            return Ok(passed);
        }
        block_on(async {
            let mut reader = self
                .git(["cat-file", "--batch", "--buffer"])
                .spawn(Stdio::piped())?;
            reader.feed(one_per_line(blobs));
            loop {
                let mut header = String::new();
                let read = reader.output.read_line(&mut header).await;
                if read.map_err(cannot_read)? == 0 {
                    break;
                }
                let Some(blob) = parse_object_info(header.trim_end()) else {
                    continue;
                };
                // A newline follows each object.
                let mut content = Vec::new();
                let mut object = (&mut reader.output).take(blob.size + 1);
                object
                    .read_to_end(&mut content)
                    .await
                    .map_err(cannot_read)?;
                if test(&content) {
                    passed.push(blob.name);
                }
            }
            reader.finish().await?.checked()?;
            Ok(passed)
        })
    }

    /// The stashes that `git stash list` shows.
    pub(super) fn listed_stashes(&self) -> Result<Vec<ObjectName>> {
        let directory = repository::common_dir(&self.git_dir);
        if !directory.join("logs/refs/stash").exists() && !directory.join("reftable").exists() {
            return Ok(Vec::new());
        }
        let list = self
            .git(["rev-list", "--walk-reflogs", "--ignore-missing"])
            .args(["refs/stash", "--"]);
        Ok(block_on(list.run())?.lines().map(str::to_owned).collect())
    }

    /// The files that the stashes among `commits` hold, and that the commit below each stash lacks.
    pub(super) fn stashed_files(&self, commits: &[ObjectName]) -> Result<Vec<StoredFile>> {
        // A stash is a merge of HEAD, the index, and with `-u` or `-a` a commit of the untracked files.
        let merges = self.run_on(
            commits,
            [
                "rev-list",
                "--ignore-missing",
                "--stdin",
                "--no-walk",
                "--merges",
                "--format=%H %P%x00%s",
            ],
        )?;
        let mut comparisons = Vec::new();
        for (names, subject) in merges.lines().filter_map(|line| line.split_once('\0')) {
            let names: Vec<&str> = names.split(' ').collect();
            if let [stash, head, other_parents @ ..] = &names[..]
                && (subject.starts_with("WIP on ") || subject.starts_with("On "))
            {
                for commit in other_parents.iter().chain([stash]) {
                    comparisons.push(format!("{commit} {head}"));
                }
            }
        }
        self.compare(&comparisons, "--diff-filter=A")
    }

    /// The files that `commits` add or change.
    pub(super) fn committed_files(&self, commits: &[ObjectName]) -> Result<Vec<StoredFile>> {
        self.compare(commits, "--diff-filter=AMT")
    }

    /// Each comparison is a commit, optionally followed by the commit to compare it with.
    fn compare(&self, comparisons: &[String], filter: &str) -> Result<Vec<StoredFile>> {
        let mut files = Vec::new();
        let mut batches = Vec::from_iter(comparisons.chunks(COMPARISONS_PER_RUN));
        let mut failed_runs = 0;
        while let Some(batch) = batches.pop() {
            let compare = self
                .git(["diff-tree", "--stdin", "--root", "-r", "-z"])
                .args(["--no-commit-id", "--no-renames", filter]);
            match block_on(compare.attempt(one_per_line(batch)))?.checked() {
                Ok(output) => files.extend(parse_changes(&output)),
                Err(failure) if failed_runs == MAX_FAILED_RUNS => return Err(failure),
                // An interrupted fetch leaves commits without their trees, and git stops at the first of them. The batch is
                // halved until each of those is alone, and is skipped.
                Err(_) => {
                    failed_runs += 1;
                    if batch.len() > 1 {
                        batches.extend(batch.chunks(batch.len().div_ceil(2)));
                    }
                }
            }
        }
        Ok(files)
    }

    pub(super) fn keep_existing(&self, blobs: Vec<ObjectName>) -> Result<BTreeSet<ObjectName>> {
        // In a partial clone, `cat-file` would try to fetch a missing blob. With `--missing`, `rev-list` does not.
        let existing = self.run_on(
            &blobs,
            [
                "rev-list",
                "--objects",
                "--no-object-names",
                "--missing=allow-any",
                "--ignore-missing",
                "--stdin",
            ],
        )?;
        Ok(existing.lines().map(str::to_owned).collect())
    }

    pub(super) fn commits_outside_history(
        &self,
        commits: BTreeSet<ObjectName>,
    ) -> Result<BTreeSet<ObjectName>> {
        block_on(remove_listed(commits, self.list_commits()))
    }

    pub(super) fn blobs_outside_history(
        &self,
        blobs: BTreeSet<ObjectName>,
    ) -> Result<BTreeSet<ObjectName>> {
        let list = self.list_objects().args(["--no-object-names"]);
        block_on(remove_listed(blobs, list))
    }

    /// Writes a pack of the history and the index to `pack`, and its index beside it.
    pub(super) fn pack_history(&self, pack: &Path) -> Result<()> {
        let cannot_write = |error| Failure::io("pack the repository's history", error);
        block_on(async {
            let mut lister = self.list_objects().spawn(Stdio::null())?;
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

    fn list_commits(&self) -> Git {
        let exclusions = PRIVATE_REFS.map(|prefix| format!("--exclude={prefix}*"));
        self.git(["rev-list", "--ignore-missing"])
            .args(exclusions)
            .args(["--all"])
    }

    fn list_objects(&self) -> Git {
        self.list_commits()
            .args(["--objects", "--indexed-objects", "--missing=allow-any"])
    }

    /// Runs git with `objects` on its standard input, unless there are none.
    fn run_on<const N: usize>(
        &self,
        objects: &[ObjectName],
        arguments: [&str; N],
    ) -> Result<String> {
        if objects.is_empty() {
            return Ok(String::new());
        }
        block_on(self.git(arguments).run_with(one_per_line(objects)))
    }

    fn git<const N: usize>(&self, arguments: [&str; N]) -> Git {
        Git::at(&self.git_dir)
            .max_memory(MAX_GIT_MEMORY)
            .args(arguments)
    }
}

/// Removes the objects that `list` prints, and stops it as soon as none is left.
async fn remove_listed(
    mut objects: BTreeSet<ObjectName>,
    list: Git,
) -> Result<BTreeSet<ObjectName>> {
    if objects.is_empty() {
        return Ok(objects);
    }
    let mut lister = list.spawn(Stdio::null())?;
    let mut lines = (&mut lister.output).lines();
    while let Some(object) = lines.next_line().await.map_err(cannot_read)? {
        objects.remove(&object);
        if objects.is_empty() {
            return Ok(objects);
        }
    }
    lister.finish().await?.checked()?;
    Ok(objects)
}

/// Parses "NAME TYPE SIZE". The line for a missing object has another form.
fn parse_object_info(line: &str) -> Option<ObjectInfo> {
    let mut fields = line.split(' ');
    Some(ObjectInfo {
        name: fields.next()?.to_owned(),
        kind: fields.next()?.to_owned(),
        size: fields.next()?.parse().ok()?,
    })
}

/// Each change is ":MODE MODE OLD NEW STATUS", a NUL, the path and a NUL.
fn parse_changes(output: &[u8]) -> Vec<StoredFile> {
    let mut files = Vec::new();
    let mut fields = output.split(|byte| *byte == 0);
    while let (Some(change), Some(path)) = (fields.next(), fields.next()) {
        if let Some(blob) = String::from_utf8_lossy(change).split(' ').nth(3) {
            files.push(StoredFile {
                path: OsStr::from_bytes(path).into(),
                blob: blob.to_owned(),
            });
        }
    }
    files
}

fn one_per_line(items: &[String]) -> Vec<u8> {
    (items.join("\n") + "\n").into_bytes()
}

fn cannot_read(error: io::Error) -> Failure {
    Failure::io("read from git", error)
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
