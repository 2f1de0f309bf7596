//! Prints the difference between a [`base`] and the work tree as it is, and names what a patch cannot hold.

use std::{
    collections::BTreeSet,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use git2::{
    Delta, Diff, DiffFindOptions, DiffFormat, DiffOptions, DiffStatsFormat, FileMode, Repository,
    Tree,
};
use sandboxd_proto::{
    Failure, Result,
    daemon::{Patch, PatchFormat, SendResponse},
};
use tempfile::TempDir;

use super::{base, files, git_error, lfs, mark, open, send::writer, shadow, worktree};
use crate::{blocking::Replies, setup::DaemonContext};

/// How many paths one message lists, which keeps it within what the controller accepts.
const PATHS_PER_MESSAGE: usize = 250;
const STAT_WIDTH: usize = 100;

pub(super) fn send(
    top: &Path,
    patch: &Patch,
    context: &DaemonContext,
    replies: &Replies<SendResponse>,
) -> Result<()> {
    if !patch.paths.is_empty() {
        return files::send_current(top, &patch.paths, replies);
    }
    // A directory that arrived without a repository keeps its record, even if it has become one since.
    let shadow = shadow::open(top, context).filter(|_| patch.base.is_none());
    let is_shadow = shadow.is_some();
    let repository = &match shadow {
        Some(shadow) => shadow,
        None => open(top)?,
    };
    let _scratch = write_to_scratch(repository)?;
    let base = if is_shadow {
        Some(shadow::base(repository)?)
    } else {
        base::choose(repository, patch, context)?
    };
    let snapshot = worktree::snapshot(repository, base.as_ref()).map_err(git_error)?;
    let current = repository.find_tree(snapshot.tree).map_err(git_error)?;
    let diff = compare(repository, base.as_ref(), &current, patch).map_err(git_error)?;

    replies.send(SendResponse {
        base: patch.base.clone(),
        ..Default::default()
    })?;
    let send_error = |error| Failure::io("send the patch", error);
    let mut output = writer(replies);
    match patch.format() {
        PatchFormat::Unspecified => print(&diff, &mut output).map_err(git_error)?,
        PatchFormat::Stat if diff.deltas().len() == 0 => {}
        PatchFormat::Stat => {
            let stats = diff
                .stats()
                .and_then(|stats| stats.to_buf(DiffStatsFormat::FULL, STAT_WIDTH));
            output
                .write_all(&stats.map_err(git_error)?)
                .map_err(send_error)?;
        }
        PatchFormat::Files => files::send(repository, &diff, replies)?,
    }
    output.flush().map_err(send_error)?;

    let mut nested = BTreeSet::from_iter(snapshot.nested);
    let mut pointers = Vec::new();
    for file in diff
        .deltas()
        .map(|delta| delta.new_file())
        .filter(|file| file.exists())
    {
        let Some(path) = file.path() else { continue };
        if file.mode() == FileMode::Commit {
            nested.insert(path.to_owned());
        } else if patch.format() == PatchFormat::Unspecified && lfs::is_tracked(repository, path) {
            pointers.push(path.to_owned());
        }
    }
    for path in snapshot.submodules {
        if !is_as_it_arrived(repository, &path, patch, context) {
            nested.insert(path);
        }
    }
    send_paths(replies, &Vec::from_iter(nested), |nested| SendResponse {
        nested,
        ..Default::default()
    })?;
    send_paths(replies, &pointers, |pointers| SendResponse {
        pointers,
        ..Default::default()
    })?;
    send_paths(replies, &snapshot.unreadable, |unreadable| SendResponse {
        unreadable,
        ..Default::default()
    })?;
    send_paths(replies, &snapshot.ignored, |ignored| SendResponse {
        ignored,
        ..Default::default()
    })
}

/// Sends new objects to a directory that goes with the result: looking changes nothing, and `.git` may be read-only.
fn write_to_scratch(repository: &Repository) -> Result<TempDir> {
    let scratch = tempfile::tempdir_in("/tmp")
        .map_err(|error| Failure::io("make a scratch directory", error))?;
    mark::redirect_writes(repository, scratch.path()).map_err(git_error)?;
    Ok(scratch)
}

fn compare<'a>(
    repository: &'a Repository,
    base: Option<&Tree>,
    current: &Tree,
    patch: &Patch,
) -> Result<Diff<'a>, git2::Error> {
    let mut options = DiffOptions::new();
    // The repository's `diff.noprefix` would give a patch that applies to other paths.
    options
        .show_binary(true)
        .id_abbrev(40)
        .old_prefix(format!("a/{}", patch.path_prefix))?
        .new_prefix(format!("b/{}", patch.path_prefix))?;
    let mut diff = repository.diff_tree_to_tree(base, Some(current), Some(&mut options))?;
    // The header of a rename has its paths without the prefix.
    if patch.format() != PatchFormat::Files && patch.path_prefix.is_empty() {
        diff.find_similar(Some(
            DiffFindOptions::new().renames(true).exact_match_only(true),
        ))?;
    }
    Ok(diff)
}

fn print(diff: &Diff, output: &mut impl Write) -> Result<(), git2::Error> {
    // Where a file has become a link, `git apply` needs the deletion first.
    for deletions in [true, false] {
        diff.print(DiffFormat::Patch, |delta, _, line| {
            if (delta.status() == Delta::Deleted) != deletions {
                return true;
            }
            let sign = [line.origin() as u8];
            let sign = if b" +-".contains(&sign[0]) {
                &sign[..]
            } else {
                &[]
            };
            output
                .write_all(sign)
                .and_then(|()| output.write_all(line.content()))
                .is_ok()
        })?;
    }
    Ok(())
}

/// Whether the submodule at `path` inside `outer` is known to be unchanged, along with those inside it.
fn is_as_it_arrived(
    outer: &Repository,
    path: &Path,
    patch: &Patch,
    context: &DaemonContext,
) -> bool {
    let top = outer.workdir().unwrap_or(outer.path()).join(path);
    let patch = &Patch {
        base: None,
        ..patch.clone()
    };
    let compare_with_base = || {
        let repository = open(&top).ok()?;
        let _scratch = write_to_scratch(&repository).ok()?;
        let base = base::choose(&repository, patch, context).ok()??;
        let snapshot = worktree::snapshot(&repository, Some(&base)).ok()?;
        let is_unchanged = |inner: &PathBuf| is_as_it_arrived(&repository, inner, patch, context);
        Some(
            snapshot.tree == base.id()
                && snapshot.nested.is_empty()
                && snapshot.submodules.iter().all(is_unchanged),
        )
    };
    let is_empty = fs::read_dir(&top).is_ok_and(|mut entries| entries.next().is_none());
    is_empty || compare_with_base() == Some(true)
}

fn send_paths(
    replies: &Replies<SendResponse>,
    paths: &[PathBuf],
    wrap: fn(Vec<String>) -> SendResponse,
) -> Result<()> {
    for chunk in paths.chunks(PATHS_PER_MESSAGE) {
        replies.send(wrap(
            chunk
                .iter()
                .map(|path| path.to_string_lossy().into_owned())
                .collect(),
        ))?;
    }
    Ok(())
}
