//! A repository on the host that history is served from: a mirror, or one of the operator's own.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use sandboxctl_host::git::Git;
use sandboxd_proto::{Reason, Result};

use super::{ObjectId, RefName, mirror::Lease};

pub(super) struct Source {
    /// Its git folder.
    pub folder: PathBuf,
    /// What a clone's `origin` is to be.
    pub url: String,
    pub refs: Refs,
    /// The packs, if they hold just what `refs` need.
    pub packs: Option<Vec<PathBuf>>,
    /// Present for a mirror.
    pub lease: Option<Lease>,
}

/// Names that are not valid here are left out, since nothing could ask for them.
#[derive(Default)]
pub(super) struct Refs {
    pub default_branch: Option<RefName>,
    pub branches: BTreeMap<RefName, ObjectId>,
    pub tags: BTreeMap<RefName, ObjectId>,
}

/// What a caller's `ref` stands for.
pub(super) struct Target {
    /// Absent for a tag or a commit.
    pub branch: Option<RefName>,
    /// Absent in an empty repository.
    pub commit: Option<ObjectId>,
}

impl Refs {
    pub(super) async fn of(folder: &Path) -> Result<Self> {
        let listed = Git::at(folder)
            .args([
                "for-each-ref",
                "--format=%(objectname)%09%(refname)",
                "refs/heads",
                "refs/tags",
            ])
            .run();
        let (listed, head) = tokio::try_join!(
            listed,
            Git::at(folder)
                .args(["symbolic-ref", "--quiet", "HEAD"])
                .attempt(Vec::new())
        )?;
        Self::parse(
            format!(
                "ref: {}\tHEAD\n{listed}",
                String::from_utf8_lossy(&head.output).trim()
            )
            .as_bytes(),
        )
    }

    /// Reads what `ls-remote --symref` prints.
    pub(super) fn parse(listing: &[u8]) -> Result<Self> {
        let mut refs = Self::default();
        for (value, name) in listing
            .split(|byte| *byte == b'\n')
            .filter_map(|line| str::from_utf8(line).ok()?.split_once('\t'))
        {
            if let Some(target) = value.strip_prefix("ref: ") {
                refs.default_branch = refs
                    .default_branch
                    .or(RefName::branch(target).ok().filter(|_| name == "HEAD"));
                continue;
            }
            let object = ObjectId::new(value).ok_or_else(|| {
                Reason::InvalidInput
                    .because("it is a SHA-256 repository, and only SHA-1 ones can cross")
            })?;
            for (start, map) in [
                ("refs/heads/", &mut refs.branches),
                ("refs/tags/", &mut refs.tags),
            ] {
                let name = name
                    .strip_prefix(start)
                    .filter(|name| *name != "HEAD")
                    .and_then(|name| RefName::new(name).ok());
                map.extend(name.map(|name| (name, object.clone())));
            }
        }
        Ok(refs)
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = &ObjectId> {
        self.branches.values().chain(self.tags.values())
    }
}

impl Source {
    pub(super) fn git(&self) -> Git {
        Git::at(&self.folder)
    }

    /// A branch comes before a tag of the same name, and both before a commit.
    pub(super) async fn resolve(&mut self, wanted: Option<&RefName>) -> Result<Target> {
        let Some(wanted) = wanted.filter(|wanted| wanted.as_str() != "HEAD") else {
            return self.default_target().await;
        };
        let short = |start: &str| {
            RefName::new(
                wanted
                    .as_str()
                    .strip_prefix(start)
                    .unwrap_or(wanted.as_str()),
            )
        };
        if let Some((branch, commit)) = self.refs.branches.get_key_value(&short("refs/heads/")?) {
            return Ok(Target {
                branch: Some(branch.clone()),
                commit: Some(commit.clone()),
            });
        }
        let local = self
            .refs
            .tags
            .get(&short("refs/tags/")?)
            .map(ObjectId::as_str)
            .or(wanted.is_hex().then(|| wanted.as_str()));
        let found = self.commit(local).await?;
        if let Some(commit) = found.clone() {
            // A mirror may still hold what the forge has dropped.
            let beyond_the_refs = self.git().args([
                "rev-list",
                "--max-count=1",
                commit.as_str(),
                "--not",
                "--branches",
                "--tags",
            ]);
            if self.lease.is_none() || beyond_the_refs.run().await?.is_empty() {
                return Ok(Target {
                    branch: None,
                    commit: Some(commit),
                });
            }
        }
        let is_elsewhere =
            ObjectId::new(wanted.as_str()).is_some() || wanted.as_str().starts_with("refs/");
        if let Some(lease) = self.lease.as_ref().filter(|_| is_elsewhere) {
            self.packs = None;
            return Ok(Target {
                branch: None,
                commit: Some(
                    lease
                        .fetch_other(&self.folder, wanted, found.is_some())
                        .await?,
                ),
            });
        }
        let branches: Vec<_> = self
            .refs
            .branches
            .keys()
            .take(20)
            .map(RefName::as_str)
            .collect();
        let hint = if branches.is_empty() {
            "it is empty; leave the ref out".to_owned()
        } else {
            format!("among its branches are: {}", branches.join(", "))
        };
        Err(Reason::NotFound
            .because(format!(
                "the repository has no branch, tag or commit {wanted}"
            ))
            .hint(hint))
    }

    async fn default_target(&self) -> Result<Target> {
        let Refs {
            default_branch,
            branches,
            ..
        } = &self.refs;
        if default_branch.is_none() && self.lease.is_none() {
            return Ok(Target {
                branch: None,
                commit: self.commit(Some("HEAD")).await?,
            });
        }
        // A forge's HEAD can name a branch that was never pushed.
        let branch = default_branch
            .iter()
            .chain(branches.keys())
            .find(|branch| branches.contains_key(branch))
            .or(default_branch.as_ref());
        Ok(Target {
            branch: branch.cloned(),
            commit: branch.and_then(|branch| branches.get(branch)).cloned(),
        })
    }

    async fn commit(&self, name: Option<&str>) -> Result<Option<ObjectId>> {
        let Some(name) = name else { return Ok(None) };
        let ran = self
            .git()
            .args([
                "rev-parse",
                "--verify",
                "--quiet",
                &format!("{name}^{{commit}}"),
            ])
            .attempt(Vec::new())
            .await?;
        Ok(ObjectId::new(String::from_utf8_lossy(&ran.output).trim()))
    }
}
