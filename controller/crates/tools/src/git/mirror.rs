//! Bare copies of forges' repositories, shared by all sandboxes. Only a forge ever adds to one.
//!
//! A mirror is never served on its own say: each use asks the forge for its refs with the caller's own credential.

use std::{
    collections::BTreeMap,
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
    ObjectId, RefName, cannot,
    source::{Refs, Source},
};

const UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);
/// Each fetch adds a pack. Beyond this many they are joined.
const MAX_PACKS: usize = 30;
/// This file says that the packs hold just what the branches and tags need, and so can be handed over as they are.
/// Otherwise they may hold history that the forge has since dropped.
const EXACT: &str = "exact";
const USED: &str = "used";

pub(super) struct Mirrors {
    folder: PathBuf,
    scratch: PathBuf,
    locks: Mutex<BTreeMap<PathBuf, Arc<Locks>>>,
}

#[derive(Default)]
struct Locks {
    /// Held while refs change.
    updating: tokio::sync::Mutex<()>,
    /// Held for reading by whoever needs its objects, so that none is dropped meanwhile.
    objects: Arc<RwLock<()>>,
}

/// The use of one mirror.
pub(super) struct Lease {
    pub remote: Remote,
    scratch: PathBuf,
    locks: Arc<Locks>,
    _objects: OwnedRwLockReadGuard<()>,
}

impl Mirrors {
    pub(super) fn new(folder: PathBuf, scratch: PathBuf) -> Self {
        Self {
            folder,
            scratch,
            locks: Mutex::default(),
        }
    }

    /// Brings a mirror up to date. For a `whole` clone it also tries to make the packs exact.
    pub(super) async fn open(
        &self,
        remote: Remote,
        whole: bool,
        progress: &ProgressReporter,
    ) -> Result<Source> {
        let folder = self.folder.join(hex::encode(
            &Sha256::digest(remote.url.to_lowercase())[..16],
        ));
        let locks = lock(&self.locks).entry(folder.clone()).or_default().clone();
        let updating = locks.updating.lock().await;
        let git = || {
            Git::new()
                .reaching(&remote)
                .reporting(progress, format!("Fetching {}", remote.url))
                .set("fetch.unpackLimit", "1")
        };
        let kept = if folder.exists() {
            Some(update(git, &folder, &remote).await)
        } else {
            None
        };
        let mut refs = match kept {
            // Git cannot read it.
            Some(Err(failure)) if failure.reason == Reason::Internal => {
                self.create(git(), &folder, &remote).await?
            }
            Some(refs) => refs?,
            None => self.create(git(), &folder, &remote).await?,
        };
        let (exact, mut packs) = (folder.join(EXACT), list_packs(&folder));
        let untidy = (whole && !exact.exists()) || packs.len() > MAX_PACKS;
        if let Some(_sole) = untidy.then(|| locks.objects.try_write().ok()).flatten() {
            if Git::at(&folder)
                .args(["repack", "-a", "-d", "-q", "-n", "--no-write-bitmap-index"])
                .run()
                .await
                .is_err()
            {
                refs = self.create(git(), &folder, &remote).await?;
            }
            fs::write(&exact, "").map_err(cannot)?;
            packs = list_packs(&folder);
        }
        fs::write(folder.join(USED), "").map_err(cannot)?;
        let (packs, objects) = (
            exact.exists().then_some(packs),
            locks.objects.clone().read_owned().await,
        );
        drop(updating);
        Ok(Source {
            folder,
            url: remote.url.clone(),
            refs,
            packs,
            lease: Some(Lease {
                remote,
                scratch: self.scratch.clone(),
                locks,
                _objects: objects,
            }),
        })
    }

    /// It takes the place of one that is damaged.
    async fn create(&self, git: Git, folder: &Path, remote: &Remote) -> Result<Refs> {
        let draft = tempfile::tempdir_in(&self.scratch).map_err(cannot)?;
        git.args([
            "clone",
            "--bare",
            "--progress",
            "--template=",
            "--",
            &remote.url,
        ])
        .args([draft.path()])
        .attempt(Vec::new())
        .await?
        .answered(remote)?;
        let refs = Refs::of(draft.path()).await?;
        let aside = tempfile::tempdir_in(&self.scratch).map_err(cannot)?;
        let _ = fs::rename(folder, aside.path().join("damaged"));
        fs::write(draft.path().join(EXACT), "")
            .and_then(|()| fs::rename(draft.path(), folder))
            .map_err(cannot)?;
        Ok(refs)
    }

    pub(super) fn prune(&self) {
        for folder in fs::read_dir(&self.folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
        {
            let locks = lock(&self.locks).entry(folder.clone()).or_default().clone();
            let idle = folder
                .join(USED)
                .metadata()
                .and_then(|used| used.modified())
                .is_ok_and(|used| used.elapsed().is_ok_and(|idle| idle > UNUSED));
            if let (true, Ok(_updating), Ok(_objects)) =
                (idle, locks.updating.try_lock(), locks.objects.try_write())
            {
                // Moved first, so that half of one is never taken for a mirror.
                let aside = self.scratch.join(folder.file_name().unwrap_or_default());
                let _ = fs::rename(&folder, &aside)
                    .and_then(|()| sandboxd_archive::remove_tree(&aside));
            }
        }
    }
}

/// The forge's refs, which it gives only to a credential that may read them.
pub(super) async fn ask(remote: &Remote) -> Result<Refs> {
    let git = Git::new().reaching(remote).args([
        "ls-remote",
        "--symref",
        "--",
        &remote.url,
        "HEAD",
        "refs/heads/*",
        "refs/tags/*",
    ]);
    Refs::parse(&git.attempt(Vec::new()).await?.answered(remote)?)
}

async fn update(git: impl Fn() -> Git, folder: &Path, remote: &Remote) -> Result<Refs> {
    let (theirs, before) = tokio::try_join!(ask(remote), Refs::of(folder))?;
    let default_branch = theirs
        .default_branch
        .clone()
        .or(before.default_branch.clone());
    if (&theirs.branches, &theirs.tags) == (&before.branches, &before.tags) {
        return Ok(Refs {
            default_branch,
            ..theirs
        });
    }
    let was_exact = fs::remove_file(folder.join(EXACT)).is_ok();
    if !was_exact {
        clear_leftovers(folder);
    }
    let fetch = [
        "fetch",
        "--progress",
        "--prune",
        "--no-tags",
        "--no-write-fetch-head",
        "--",
        &remote.url,
        "+refs/heads/*:refs/heads/*",
        "+refs/tags/*:refs/tags/*",
    ];
    let fetched = git()
        .env("GIT_DIR", folder)
        .args(fetch)
        .attempt(Vec::new())
        .await?;
    if !fetched.succeeded {
        Git::at(folder)
            .args([
                "fsck",
                "--connectivity-only",
                "--no-dangling",
                "--no-progress",
            ])
            .run()
            .await?;
    }
    fetched.answered(remote)?;
    let after = Refs::of(folder).await?;
    let kept: std::collections::BTreeSet<_> = after.objects().collect();
    let moved: String = before
        .objects()
        .filter(|object| !kept.contains(object))
        .map(|object| format!("{object}\n"))
        .collect();
    let dropped = Git::at(folder).args([
        "rev-list",
        "--objects",
        "--max-count=1",
        "--stdin",
        "--not",
        "--branches",
        "--tags",
    ]);
    if was_exact && (moved.is_empty() || dropped.run_with(moved).await?.is_empty()) {
        fs::write(folder.join(EXACT), "").map_err(cannot)?;
    }
    Ok(Refs {
        default_branch,
        ..after
    })
}

/// A fetch that was killed may have left locks and half a pack.
fn clear_leftovers(folder: &Path) {
    for entry in ignore::WalkBuilder::new(folder)
        .standard_filters(false)
        .filter_entry(|entry| entry.file_name() != "lfs" || entry.depth() > 1)
        .build()
        .flatten()
    {
        let name = entry.file_name().to_string_lossy();
        if name.ends_with(".lock")
            || (entry.path().starts_with(folder.join("objects"))
                && (name.starts_with("tmp_") || name.ends_with(".keep")))
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn list_packs(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder.join("objects/pack"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    files
        .filter(|file| file.extension().is_some_and(|extension| extension == "idx"))
        .map(|index| index.with_extension("pack"))
        .collect()
}

impl Lease {
    /// For after a transfer that failed. The next whole clone repacks the mirror, which finds any damage.
    pub(super) fn doubt(&self, folder: &Path) {
        let _ = fs::remove_file(folder.join(EXACT));
    }

    /// Fetches a commit or a ref that is on no branch or tag, such as a pull request's. No ref of the mirror keeps it.
    ///
    /// Git does not ask for a commit that it has. So for one that is `present`, the forge is asked from an empty repository.
    pub(super) async fn fetch_other(
        &self,
        folder: &Path,
        wanted: &RefName,
        present: bool,
    ) -> Result<ObjectId> {
        let (_updating, empty) = (
            self.locks.updating.lock().await,
            tempfile::tempdir_in(&self.scratch).map_err(cannot)?,
        );
        let (folder, options) = if present {
            (empty.path(), &["--depth=1", "--filter=blob:none"][..])
        } else {
            (folder, &[][..])
        };
        if present {
            Git::at(folder)
                .args(["init", "--bare", "--template="])
                .run()
                .await?;
        }
        let _ = fs::remove_file(folder.join(EXACT));
        let git = Git::at(folder)
            .reaching(&self.remote)
            .set("fetch.unpackLimit", "1")
            .args(["fetch", "--no-tags"])
            .args(options);
        let ran = git
            .args(["--", &self.remote.url, wanted.as_str()])
            .attempt(Vec::new())
            .await?;
        let missing = || Reason::NotFound.because(format!("the forge has no {wanted}"));
        if [
            "couldn't find remote ref",
            "not our ref",
            "unadvertised object",
        ]
        .iter()
        .any(|words| ran.complaint.contains(words))
        {
            return Err(missing());
        }
        ran.answered(&self.remote)?;
        ObjectId::new(
            Git::at(folder)
                .args(["rev-parse", "--verify", "FETCH_HEAD^{commit}"])
                .run()
                .await?
                .trim(),
        )
        .ok_or_else(missing)
    }
}
