//! A repository on the host that clones and fetches are served from: a mirror, or the operator's own repository.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use sandboxctl_host::git::Git;
use sandboxd_proto::{Failure, Reason, Result};

use super::{
    ObjectId, RefName,
    mirror::{self, MirrorLease},
};

/// How many branches a hint lists.
pub(super) const MAX_BRANCHES_IN_HINT: usize = 20;

pub(super) struct Source {
    pub git_dir: PathBuf,
    /// The URL that a clone gets for its `origin`.
    pub url: String,
    pub refs: Refs,
    /// The pack files, if they hold exactly the objects that `refs` need and so can be sent unchanged.
    pub exact_packs: Option<Vec<PathBuf>>,
    /// `Some` if this is a mirror.
    pub lease: Option<MirrorLease>,
}

/// A repository's refs. Omits those that are not a valid [`RefName`], since no caller could request them.
#[derive(Default)]
pub(super) struct Refs {
    pub default_branch: Option<RefName>,
    pub branches: BTreeMap<RefName, ObjectId>,
    pub tags: BTreeMap<RefName, ObjectId>,
}

/// What a caller's `ref` resolves to.
pub(super) struct Target {
    /// `None` for a tag or a commit.
    pub branch: Option<RefName>,
    /// `None` in an empty repository.
    pub commit: Option<ObjectId>,
}

impl Target {
    fn detached(commit: ObjectId) -> Self {
        Self {
            branch: None,
            commit: Some(commit),
        }
    }
}

impl Refs {
    pub(super) async fn read(git_dir: &Path) -> Result<Self> {
        let list_refs = Git::at(git_dir)
            .args(["for-each-ref", "--format=%(objectname)%09%(refname)"])
            .args(["refs/heads", "refs/tags"])
            .run();
        let read_head = Git::at(git_dir)
            .args(["symbolic-ref", "--quiet", "HEAD"])
            .attempt(Vec::new());
        let (listing, head) = tokio::try_join!(list_refs, read_head)?;
        let head = String::from_utf8_lossy(&head.output);
        Self::parse(format!("ref: {}\tHEAD\n{listing}", head.trim()).as_bytes())
    }

    /// Parses the output of `ls-remote --symref`.
    pub(super) fn parse(listing: &[u8]) -> Result<Self> {
        let mut refs = Self::default();
        for line in listing.split(|byte| *byte == b'\n') {
            let Ok(line) = str::from_utf8(line) else {
                continue;
            };
            let Some((value, name)) = line.split_once('\t') else {
                continue;
            };
            if let Some(target) = value.strip_prefix("ref: ") {
                if name == "HEAD" && refs.default_branch.is_none() {
                    refs.default_branch = RefName::branch(target).ok();
                }
                continue;
            }
            let Some(object) = ObjectId::new(value) else {
                return Err(Reason::InvalidInput
                    .because("it is a SHA-256 repository, and only SHA-1 is supported"));
            };
            if let Some(branch) = short_name(name, "refs/heads/") {
                refs.branches.insert(branch, object);
            } else if let Some(tag) = short_name(name, "refs/tags/") {
                refs.tags.insert(tag, object);
            }
        }
        Ok(refs)
    }

    /// Returns the objects that the branches and tags point at.
    pub(super) fn objects(&self) -> impl Iterator<Item = &ObjectId> {
        self.branches.values().chain(self.tags.values())
    }
}

fn short_name(full_name: &str, prefix: &str) -> Option<RefName> {
    let name = full_name.strip_prefix(prefix)?;
    if name == "HEAD" {
        return None;
    }
    RefName::new(name).ok()
}

impl Source {
    pub(super) fn git(&self) -> Git {
        Git::at(&self.git_dir)
    }

    /// Makes the next full clone repack this mirror, which finds any corruption. Never touches the operator's repository.
    pub(super) fn schedule_repack(&self) {
        if self.lease.is_some() {
            mirror::clear_exact_marker(&self.git_dir);
        }
    }

    /// Resolves `reference` as a branch, then as a tag, then as a commit, and lastly by asking the forge for it.
    pub(super) async fn resolve(&mut self, reference: Option<&RefName>) -> Result<Target> {
        let reference = match reference {
            Some(reference) if reference.as_str() != "HEAD" => reference,
            _ => return self.default_target().await,
        };
        let name = reference.as_str();
        let branch = RefName::new(name.strip_prefix("refs/heads/").unwrap_or(name))?;
        if let Some(commit) = self.refs.branches.get(&branch) {
            return Ok(Target {
                branch: Some(branch),
                commit: Some(commit.clone()),
            });
        }

        let tag = RefName::new(name.strip_prefix("refs/tags/").unwrap_or(name))?;
        let local_commit = match self.refs.tags.get(&tag) {
            Some(object) => self.peel_to_commit(object.as_str()).await?,
            None if reference.is_hex() => self.peel_to_commit(name).await?,
            None => None,
        };
        // A mirror may still hold commits that the forge has dropped, and must not serve them.
        if let Some(commit) = &local_commit
            && (self.lease.is_none() || self.is_reachable(commit).await?)
        {
            return Ok(Target::detached(commit.clone()));
        }

        let is_fetchable = ObjectId::new(name).is_some() || name.starts_with("refs/");
        if is_fetchable && let Some(lease) = &self.lease {
            self.exact_packs = None;
            let commit = lease
                .fetch_unlisted(&self.git_dir, reference, local_commit.is_some())
                .await?;
            return Ok(Target::detached(commit));
        }
        Err(self.ref_not_found(reference))
    }

    async fn default_target(&self) -> Result<Target> {
        let Refs {
            default_branch,
            branches,
            ..
        } = &self.refs;
        // The operator's repository has a detached HEAD.
        if default_branch.is_none() && self.lease.is_none() {
            return Ok(Target {
                branch: None,
                commit: self.peel_to_commit("HEAD").await?,
            });
        }
        // A forge's HEAD can name a branch that was never pushed. The first branch is used then, if there is one.
        let branch = match default_branch {
            Some(branch) if branches.contains_key(branch) => Some(branch),
            _ => branches.keys().next().or(default_branch.as_ref()),
        };
        Ok(Target {
            branch: branch.cloned(),
            commit: branch.and_then(|branch| branches.get(branch)).cloned(),
        })
    }

    async fn peel_to_commit(&self, revision: &str) -> Result<Option<ObjectId>> {
        let result = self
            .git()
            .args(["rev-parse", "--verify", "--quiet"])
            .args([format!("{revision}^{{commit}}")])
            .attempt(Vec::new())
            .await?;
        Ok(ObjectId::new(
            String::from_utf8_lossy(&result.output).trim(),
        ))
    }

    /// Whether `commit` is in the history of a branch or a tag.
    async fn is_reachable(&self, commit: &ObjectId) -> Result<bool> {
        let unreachable = self
            .git()
            .args(["rev-list", "--max-count=1", commit.as_str()])
            .args(["--not", "--branches", "--tags"])
            .run()
            .await?;
        Ok(unreachable.is_empty())
    }

    fn ref_not_found(&self, reference: &RefName) -> Failure {
        let branches = self.refs.branches.keys().take(MAX_BRANCHES_IN_HINT);
        let branches: Vec<_> = branches.map(RefName::as_str).collect();
        let hint = if branches.is_empty() {
            "it is empty; leave the ref out".to_owned()
        } else {
            format!("among its branches are: {}", branches.join(", "))
        };
        Reason::NotFound
            .because(format!(
                "the repository has no branch, tag or commit {reference}"
            ))
            .hint(hint)
    }
}
