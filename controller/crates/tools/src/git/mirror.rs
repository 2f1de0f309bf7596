//! Bare mirrors of forges' repositories, shared by all sandboxes. A mirror only ever receives objects from its forge.
//!
//! A mirror grants no access of its own: each use first lists the forge's refs with the caller's token.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_host::{
    git::{Git, Remote},
    lock,
    progress::ProgressReporter,
};
use sandboxd_proto::{Reason, Result};
use sha2::{Digest, Sha256};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use super::{
    ObjectId, RefName,
    source::{Refs, Source},
    storage_error,
};

const MAX_IDLE: Duration = Duration::from_secs(30 * 24 * 3600);
/// Each fetch adds a pack. A mirror with more than this many is repacked.
const MAX_PACKS: usize = 30;
/// A file that says that the packs hold exactly what the branches and tags need, and so can be sent unchanged.
/// Without the file, the packs may hold history that the forge has since dropped.
const EXACT_MARKER: &str = "exact";
/// A file whose modification time is that of the mirror's last use.
const LAST_USED_MARKER: &str = "used";
/// What git prints when the forge does not have a requested ref or commit.
const MISSING_REF_MESSAGES: [&str; 3] = [
    "couldn't find remote ref",
    "not our ref",
    "unadvertised object",
];

pub(super) struct Mirrors {
    root: PathBuf,
    scratch: PathBuf,
    locks: Mutex<BTreeMap<PathBuf, Arc<MirrorLocks>>>,
}

#[derive(Default)]
struct MirrorLocks {
    /// Held while the refs change.
    update: tokio::sync::Mutex<()>,
    /// Held for reading by every lease, and for writing while objects are deleted.
    objects: Arc<RwLock<()>>,
}

/// Keeps a mirror from being repacked or pruned while its objects are in use.
pub(super) struct MirrorLease {
    pub remote: Remote,
    scratch: PathBuf,
    locks: Arc<MirrorLocks>,
    _objects_guard: OwnedRwLockReadGuard<()>,
}

impl Mirrors {
    pub(super) fn new(root: PathBuf, scratch: PathBuf) -> Self {
        Self {
            root,
            scratch,
            locks: Mutex::default(),
        }
    }

    /// Creates or updates the mirror of `remote`, and leases it. For a full clone, also tries to make its packs exact.
    pub(super) async fn open(
        &self,
        remote: Remote,
        is_full_clone: bool,
        progress: &ProgressReporter,
    ) -> Result<Source> {
        let url_hash = Sha256::digest(remote.url.to_lowercase());
        let git_dir = self.root.join(hex::encode(&url_hash[..16]));
        let locks = self.locks_for(&git_dir);
        let update_guard = locks.update.lock().await;
        let mut refs = self.update_or_create(&git_dir, &remote, progress).await?;

        let mut packs = list_packs(&git_dir);
        let needs_repack = (is_full_clone && !is_exact(&git_dir)) || packs.len() > MAX_PACKS;
        // Repacking deletes objects, so it is skipped while the mirror is leased.
        if needs_repack && let Ok(_objects_guard) = locks.objects.try_write() {
            if repack(&git_dir).await.is_err() {
                refs = self.create(&git_dir, &remote, progress).await?;
            }
            set_exact_marker(&git_dir)?;
            packs = list_packs(&git_dir);
        }
        fs::write(git_dir.join(LAST_USED_MARKER), "").map_err(storage_error)?;
        let exact_packs = is_exact(&git_dir).then_some(packs);

        // Taken before the update lock is released, so that no repack can come in between.
        let objects_guard = locks.objects.clone().read_owned().await;
        drop(update_guard);
        Ok(Source {
            git_dir,
            url: remote.url.clone(),
            refs,
            exact_packs,
            lease: Some(MirrorLease {
                remote,
                scratch: self.scratch.clone(),
                locks,
                _objects_guard: objects_guard,
            }),
        })
    }

    fn locks_for(&self, git_dir: &Path) -> Arc<MirrorLocks> {
        lock(&self.locks)
            .entry(git_dir.to_owned())
            .or_default()
            .clone()
    }

    async fn update_or_create(
        &self,
        git_dir: &Path,
        remote: &Remote,
        progress: &ProgressReporter,
    ) -> Result<Refs> {
        if !git_dir.exists() {
            return self.create(git_dir, remote, progress).await;
        }
        match update(git_dir, remote, progress).await {
            // Git cannot read the mirror.
            Err(failure) if failure.reason == Reason::Internal => {
                self.create(git_dir, remote, progress).await
            }
            result => result,
        }
    }

    /// Clones a new mirror and moves it to `git_dir`, replacing a corrupt one.
    async fn create(
        &self,
        git_dir: &Path,
        remote: &Remote,
        progress: &ProgressReporter,
    ) -> Result<Refs> {
        let staging = tempfile::tempdir_in(&self.scratch).map_err(storage_error)?;
        git_for_download(remote, progress)
            .args(["clone", "--bare", "--progress", "--template="])
            .args(["--", &remote.url])
            .args([staging.path()])
            .attempt(Vec::new())
            .await?
            .checked_remote(remote)?;
        let refs = Refs::read(staging.path()).await?;
        let trash = tempfile::tempdir_in(&self.scratch).map_err(storage_error)?;
        let _ = fs::rename(git_dir, trash.path().join("damaged"));
        set_exact_marker(staging.path())?;
        fs::rename(staging.path(), git_dir).map_err(storage_error)?;
        Ok(refs)
    }

    pub(super) fn prune(&self) {
        let Ok(entries) = fs::read_dir(&self.root) else {
            return;
        };
        for entry in entries.flatten() {
            let git_dir = entry.path();
            let locks = self.locks_for(&git_dir);
            if is_idle(&git_dir)
                && let Ok(_update_guard) = locks.update.try_lock()
                && let Ok(_objects_guard) = locks.objects.try_write()
            {
                // Moved first, so that a half-deleted mirror is never opened.
                let trash = self.scratch.join(entry.file_name());
                if fs::rename(&git_dir, &trash).is_ok() {
                    let _ = sandboxd_archive::remove_tree(&trash);
                }
            }
        }
    }
}

impl MirrorLease {
    /// Fetches a commit or a ref that is on no branch or tag, such as a pull request's head. The mirror gets no ref to it.
    pub(super) async fn fetch_unlisted(
        &self,
        mirror_dir: &Path,
        reference: &RefName,
        is_in_mirror: bool,
    ) -> Result<ObjectId> {
        let _update_guard = self.locks.update.lock().await;
        let empty_dir = tempfile::tempdir_in(&self.scratch).map_err(storage_error)?;
        let mut git_dir = mirror_dir;
        let mut options: &[&str] = &[];
        // Git does not ask the forge for a commit that it already has. To learn whether the forge still serves the
        // commit, fetch it into an empty repository.
        if is_in_mirror {
            git_dir = empty_dir.path();
            options = &["--depth=1", "--filter=blob:none"];
            Git::at(git_dir)
                .args(["init", "--bare", "--template="])
                .run()
                .await?;
        }
        clear_exact_marker(git_dir);
        let fetch = Git::at(git_dir)
            .remote(&self.remote)
            .set("fetch.unpackLimit", "1")
            .args(["fetch", "--no-tags"])
            .args(options)
            .args(["--", &self.remote.url, reference.as_str()])
            .attempt(Vec::new())
            .await?;
        let not_found = || Reason::NotFound.because(format!("the forge has no {reference}"));
        let is_missing = MISSING_REF_MESSAGES
            .iter()
            .any(|message| fetch.stderr_tail.contains(message));
        if is_missing {
            return Err(not_found());
        }
        fetch.checked_remote(&self.remote)?;
        let commit = Git::at(git_dir)
            .args(["rev-parse", "--verify", "FETCH_HEAD^{commit}"])
            .run()
            .await?;
        ObjectId::new(commit.trim()).ok_or_else(not_found)
    }
}

/// Lists the forge's refs. This is also the access check: the forge answers only if the token may read the repository.
pub(super) async fn list_remote_refs(remote: &Remote) -> Result<Refs> {
    let listing = Git::new()
        .remote(remote)
        .args(["ls-remote", "--symref", "--", &remote.url])
        .args(["HEAD", "refs/heads/*", "refs/tags/*"])
        .attempt(Vec::new())
        .await?
        .checked_remote(remote)?;
    Refs::parse(&listing)
}

/// Returns a git command that authenticates to `remote`, reports progress, and stores what it receives as a pack.
fn git_for_download(remote: &Remote, progress: &ProgressReporter) -> Git {
    Git::new()
        .remote(remote)
        .progress(progress, format!("Fetching {}", remote.url))
        .set("fetch.unpackLimit", "1")
}

/// Brings an existing mirror up to date. Fails with [`Reason::Internal`] if the mirror is corrupt.
async fn update(git_dir: &Path, remote: &Remote, progress: &ProgressReporter) -> Result<Refs> {
    let (forge_refs, old_refs) = tokio::try_join!(list_remote_refs(remote), Refs::read(git_dir))?;
    let default_branch = forge_refs
        .default_branch
        .clone()
        .or(old_refs.default_branch.clone());
    if forge_refs.branches == old_refs.branches && forge_refs.tags == old_refs.tags {
        return Ok(Refs {
            default_branch,
            ..forge_refs
        });
    }
    let was_exact = clear_exact_marker(git_dir);
    if !was_exact {
        remove_stale_files(git_dir);
    }
    fetch_all(git_dir, remote, progress).await?;
    let new_refs = Refs::read(git_dir).await?;
    if was_exact && !has_dropped_history(git_dir, &old_refs, &new_refs).await? {
        set_exact_marker(git_dir)?;
    }
    Ok(Refs {
        default_branch,
        ..new_refs
    })
}

async fn fetch_all(git_dir: &Path, remote: &Remote, progress: &ProgressReporter) -> Result<()> {
    let fetch = git_for_download(remote, progress)
        .env("GIT_DIR", git_dir)
        .args(["fetch", "--progress", "--prune", "--no-tags"])
        .args(["--no-write-fetch-head", "--", &remote.url])
        .args(["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"])
        .attempt(Vec::new())
        .await?;
    if !fetch.succeeded {
        // Rules out a corrupt mirror before the failure is put down to the forge.
        Git::at(git_dir)
            .args(["fsck", "--connectivity-only"])
            .args(["--no-dangling", "--no-progress"])
            .run()
            .await?;
    }
    fetch.checked_remote(remote)?;
    Ok(())
}

/// Whether an update left objects that no branch or tag reaches, as a force-push does.
async fn has_dropped_history(git_dir: &Path, old_refs: &Refs, new_refs: &Refs) -> Result<bool> {
    let new_tips: BTreeSet<_> = new_refs.objects().collect();
    let mut former_tips = String::new();
    for tip in old_refs.objects() {
        if !new_tips.contains(tip) {
            former_tips += &format!("{tip}\n");
        }
    }
    if former_tips.is_empty() {
        return Ok(false);
    }
    let unreachable = Git::at(git_dir)
        .args(["rev-list", "--objects", "--max-count=1", "--stdin"])
        .args(["--not", "--branches", "--tags"])
        .run_with(former_tips)
        .await?;
    Ok(!unreachable.is_empty())
}

async fn repack(git_dir: &Path) -> Result<()> {
    Git::at(git_dir)
        .args(["repack", "-a", "-d", "-q", "-n", "--no-write-bitmap-index"])
        .run()
        .await?;
    Ok(())
}

/// Removes the lock files and partial packs that a killed fetch may have left.
fn remove_stale_files(git_dir: &Path) {
    let objects_dir = git_dir.join("objects");
    let entries = ignore::WalkBuilder::new(git_dir)
        .standard_filters(false)
        .filter_entry(|entry| entry.file_name() != "lfs" || entry.depth() > 1)
        .build();
    for entry in entries.flatten() {
        let name = entry.file_name().to_string_lossy();
        let is_partial_pack = entry.path().starts_with(&objects_dir)
            && (name.starts_with("tmp_") || name.ends_with(".keep"));
        if is_partial_pack || name.ends_with(".lock") {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Lists the packs that have an index.
fn list_packs(git_dir: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(git_dir.join("objects/pack")) else {
        return Vec::new();
    };
    let mut packs = Vec::new();
    for entry in entries.flatten() {
        let path = entry.path();
        if path.extension().is_some_and(|extension| extension == "idx") {
            packs.push(path.with_extension("pack"));
        }
    }
    packs
}

fn is_idle(git_dir: &Path) -> bool {
    let marker = git_dir.join(LAST_USED_MARKER);
    let Ok(last_used) = marker.metadata().and_then(|metadata| metadata.modified()) else {
        return false;
    };
    last_used.elapsed().is_ok_and(|idle| idle > MAX_IDLE)
}

fn is_exact(git_dir: &Path) -> bool {
    git_dir.join(EXACT_MARKER).exists()
}

fn set_exact_marker(git_dir: &Path) -> Result<()> {
    fs::write(git_dir.join(EXACT_MARKER), "").map_err(storage_error)
}

/// Returns whether the marker was set.
pub(super) fn clear_exact_marker(git_dir: &Path) -> bool {
    fs::remove_file(git_dir.join(EXACT_MARKER)).is_ok()
}
