//! Records a copied directory that is no repository, or one that libgit2 cannot read, so that it has a patch too.
//!
//! The record is a repository in the user's home whose work tree is the directory. Nothing is added to the directory itself.

use std::{
    fs,
    path::{Path, PathBuf},
};

use git2::{Repository, Tree};
use ignore::WalkBuilder;
use sandboxd_proto::{Failure, Reason, Result};

use super::{git_error, mark, worktree};
use crate::setup::DaemonContext;

/// The record holds a compressed copy of each file, so a larger directory gets none.
const MAX_BYTES: u64 = 512 << 20;
/// The user's home may be inside the directory.
const OWN_FILES: &str = "**/.cache/sandboxd/\n**/.local/state/sandboxd/\n";

pub(super) fn create(top: &Path, ignore_rules: &str, context: &DaemonContext) -> Result<()> {
    let git_dir = git_dir(top, context);
    let _ = sandboxd_archive::remove_tree(&git_dir);
    let mut repository = Repository::init_bare(&git_dir).map_err(git_error)?;
    if is_too_large(top) {
        return Ok(());
    }
    let rules = format!("{ignore_rules}\n{OWN_FILES}");
    fs::create_dir_all(git_dir.join("info"))
        .and_then(|()| fs::write(git_dir.join("info/exclude"), rules))
        .map_err(|error| Failure::io("record the ignore rules", error))?;
    let mut record = || {
        repository.set_workdir(top, false)?;
        // An ignored file has arrived only because it is tracked or shared. The rules apply to the files that come later.
        repository.add_ignore_rule(&format!("!*\n{OWN_FILES}"))?;
        let tree = worktree::snapshot(&repository, None)?.tree;
        // With the index, a later patch reads only the files whose times have changed.
        repository.index()?.write()?;
        mark::set(&repository, tree)
    };
    record().map_err(git_error)
}

/// Returns `None` unless the directory was recorded when it arrived.
pub(super) fn open(top: &Path, context: &DaemonContext) -> Option<Repository> {
    let mut repository = Repository::open_bare(git_dir(top, context)).ok()?;
    repository.set_workdir(top, false).ok()?;
    Some(repository)
}

/// The directory's files as they arrived.
pub(super) fn base(repository: &Repository) -> Result<Tree<'_>> {
    let tree = repository
        .refname_to_id(mark::MARK)
        .and_then(|tree| repository.find_tree(tree));
    tree.map_err(|_| {
        Reason::LimitExceeded
            .because(format!(
                "the copied directory is no git repository, and was not recorded, which needs it to be at most {} MiB",
                MAX_BYTES >> 20
            ))
            .hint("take the files with `sandboxctl cp`; next time, copy a repository")
    })
}

fn is_too_large(top: &Path) -> bool {
    let mut walk = WalkBuilder::new(top);
    walk.standard_filters(false);
    walk.filter_entry(|entry| entry.file_name() != ".git" && !entry.path().join(".git").exists());
    let sizes = walk
        .build()
        .flatten()
        .filter_map(|entry| entry.metadata().ok());
    sizes.map(|metadata| metadata.len()).sum::<u64>() > MAX_BYTES
}

/// Not in `~/.cache`, because the record cannot be made again.
fn git_dir(top: &Path, context: &DaemonContext) -> PathBuf {
    context
        .absolute("~/.local/state/sandboxd/copies")
        .join(mark::entry_name(top))
}
