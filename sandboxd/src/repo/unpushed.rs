//! Finds the commits that would be lost with the sandbox.

use git2::{Oid, Reference, Repository, Sort};
use sandboxd_proto::daemon::UnpushedBranch;

use super::{arrival, open};
use crate::setup::DaemonContext;

const MAX_BRANCHES: usize = 100;

/// A repository that cannot be read is left out.
pub(super) fn list(context: &DaemonContext, since_ms: i64) -> Vec<UnpushedBranch> {
    let mut branches = Vec::new();
    for top in arrival::find_all(context) {
        let Ok(repository) = open(&top) else {
            continue;
        };
        for tip in tips(&repository) {
            if let Some(commit) = tip.target()
                && let Ok(commits @ 1..) = count_unpushed(&repository, commit, since_ms / 1000)
            {
                branches.push(UnpushedBranch {
                    path: top.to_string_lossy().into_owned(),
                    name: String::from_utf8_lossy(tip.shorthand_bytes()).into_owned(),
                    commit: commit.to_string(),
                    commits,
                });
            }
        }
    }
    branches.truncate(MAX_BRANCHES);
    branches
}

/// The local branches, and HEAD if it is on none.
fn tips(repository: &Repository) -> Vec<Reference<'_>> {
    let branches = repository
        .references_glob("refs/heads/*")
        .into_iter()
        .flatten();
    let mut tips = Vec::from_iter(branches.flatten());
    if repository.head_detached() == Ok(true) {
        tips.extend(repository.head());
    }
    tips
}

/// Counts the commits since `since`, in seconds, that no remote-tracking branch has.
fn count_unpushed(repository: &Repository, tip: Oid, since: i64) -> Result<u64, git2::Error> {
    let is_recent = |commit: Oid| {
        repository
            .find_commit(commit)
            .is_ok_and(|commit| commit.time().seconds() >= since)
    };
    if !is_recent(tip) {
        return Ok(0);
    }
    let mut walk = repository.revwalk()?;
    walk.set_sorting(Sort::TIME)?;
    walk.push(tip)?;
    walk.hide_glob("refs/remotes/*")?;
    Ok(walk
        .flatten()
        .take_while(|commit| is_recent(*commit))
        .count() as u64)
}
