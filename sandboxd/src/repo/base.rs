//! Chooses the tree that a patch starts from. Where that cannot be known, it refuses.

use git2::{ErrorCode, Oid, Repository, Tree};
use sandboxd_proto::{Failure, Reason, Result, daemon::Patch};

use super::{git_error, mark};
use crate::setup::DaemonContext;

/// How a repository that was made inside the sandbox began.
enum Beginning {
    /// By `git init`.
    Empty,
    /// By `git clone`, or by checking out fetched history.
    Commit(Oid),
}

/// `None` stands for no files at all.
pub(super) fn choose<'a>(
    repository: &'a Repository,
    patch: &Patch,
    context: &DaemonContext,
) -> Result<Option<Tree<'a>>> {
    if let Some(name) = &patch.base {
        let tree = repository
            .revparse_single(name)
            .and_then(|object| object.peel_to_tree());
        return tree.map(Some).map_err(|error| {
            Reason::NotFound
                .because(format!(
                    "the base {name:?} is not in the sandbox's repository: {}",
                    error.message()
                ))
                .hint(
                    "give --base a commit, branch or tag that it has, such as HEAD or origin/main",
                )
        });
    }
    let created = patch.sandbox_created_ms / 1000;
    if !patch.from_head && mark::is_foreign(repository, &patch.ancestors, context) {
        return Err(Reason::InvalidInput
            .because("this repository was unpacked from another sandbox's copy, so its changes here are not known")
            .hint("name a commit to compare with, as in `--base HEAD`; next time, bring it in with `sandboxctl cp`"));
    }
    // Reflogs count whole seconds, and a mounted repository may have been made just before its sandbox.
    let beginning = beginning_since(repository, created + i64::from(patch.from_head));
    // A mounted directory outlives its sandboxes, and may hold the mark of an earlier one.
    let trusts_mark = !patch.from_head
        || beginning.is_some()
        || mark::was_set_since(repository, patch.sandbox_created_ms);
    let start = match (mark::find(repository, context), beginning) {
        (Some(marked), _) if trusts_mark => marked,
        (_, Some(Beginning::Commit(commit))) => commit,
        (_, Some(Beginning::Empty)) => return from_nothing(repository, context),
        _ => match repository.head().and_then(|head| head.peel_to_commit()) {
            Ok(head) if patch.from_head => head.id(),
            Ok(head) => return Err(unknown(head_at(repository, created).unwrap_or(head.id()))),
            Err(error) if error.code() == ErrorCode::UnbornBranch => {
                return from_nothing(repository, context);
            }
            Err(error) => return Err(git_error(error)),
        },
    };
    repository
        .find_object(start, None)
        .and_then(|object| object.peel_to_tree())
        .map(Some)
        .map_err(git_error)
}

/// After `rm -r .git; git init`, the files that arrived are not new.
fn from_nothing<'a>(repository: &Repository, context: &DaemonContext) -> Result<Option<Tree<'a>>> {
    if repository
        .workdir()
        .is_some_and(|top| mark::has_arrived_at(top, context))
    {
        return Err(Reason::InvalidInput
            .because("the repository that arrived here was replaced by a new one, so its changes are not known")
            .hint("name a commit to compare with, as in `--base HEAD`, or take the files with `sandboxctl cp`"));
    }
    Ok(None)
}

/// Reads the first entry of HEAD's reflog, if that was written at or after `time`.
fn beginning_since(repository: &Repository, time: i64) -> Option<Beginning> {
    let reflog = repository.reflog("HEAD").ok()?;
    let first = reflog.iter().next_back()?;
    if !first.id_old().is_zero() || first.committer().when().seconds() < time {
        return None;
    }
    if first
        .message_bytes()
        .is_some_and(|message| message.starts_with(b"commit (initial)"))
    {
        return Some(Beginning::Empty);
    }
    Some(Beginning::Commit(first.id_new()))
}

/// Where HEAD was at `time`, if it has moved since.
fn head_at(repository: &Repository, time: i64) -> Option<Oid> {
    let reflog = repository.reflog("HEAD").ok()?;
    let first_move = reflog
        .iter()
        .rfind(|entry| entry.committer().when().seconds() >= time)?;
    Some(first_move.id_old()).filter(|commit| !commit.is_zero())
}

fn unknown(likely_base: Oid) -> Failure {
    Reason::InvalidInput
        .because("there is no record of this repository's files as they arrived, so its changes are not known")
        .hint(format!("name the commit to compare with, such as `--base {:.12}`", likely_base.to_string()))
}
