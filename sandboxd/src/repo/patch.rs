//! All that has changed since a repository arrived: the difference between a marked tree and the work tree as it is.

use std::io::Write;

use git2::{Delta, DiffFormat, DiffOptions, FileMode, IndexEntryExtendedFlag, Oid, Repository};
use sandboxd_proto::{
    Failure, Result,
    daemon::{Patch, SendResponse},
};

use super::{failed, lfs, send::writer};
use crate::blocking::Replies;

/// It names a tree, so it shows in no log, and keeps that tree from being collected.
const MARK: &str = "refs/sandboxd/arrived";

pub(super) fn mark(repository: &Repository, tree: Oid) -> Result<(), git2::Error> {
    repository.reference(MARK, tree, true, "arrival").map(drop)
}

/// For a repository that was copied in, and may have had changes already.
pub(super) fn mark_work_tree(repository: &Repository) -> Result<()> {
    if repository.commondir().join("lfs").exists() {
        lfs::install_filter(repository).map_err(failed)?;
    }
    snapshot(repository, &mut Vec::new()).and_then(|tree| mark(repository, tree)).map_err(failed)
}

pub(super) fn send(repository: &Repository, how: Patch, replies: &Replies<SendResponse>) -> Result<()> {
    // The snapshot's objects go to a scratch repository: looking changes nothing, and `.git` may be read-only.
    let scratch = tempfile::tempdir_in("/tmp").map_err(|error| Failure::io("make a scratch folder", error))?;
    let (mut output, mut nested, mut pointers) = (writer(replies), Vec::new(), Vec::new());
    let mut print = || {
        let store = Repository::init_bare(scratch.path())?;
        let objects = store.odb()?;
        objects.add_disk_alternate(&repository.commondir().join("objects").to_string_lossy())?;
        repository.set_odb(&objects)?;
        let start = repository.find_reference(MARK).ok().or_else(|| repository.head().ok().filter(|_| how.from_head));
        let before = start.map(|start| start.peel_to_tree()).transpose()?;
        let after = repository.find_tree(snapshot(repository, &mut nested)?)?;
        let mut diff = repository.diff_tree_to_tree(
            before.as_ref(),
            Some(&after),
            Some(DiffOptions::new().show_binary(true).id_abbrev(40)),
        )?;
        diff.find_similar(Some(git2::DiffFindOptions::new().renames(true).exact_match_only(true)))?;
        for (file, path) in diff
            .deltas()
            .filter_map(|delta| Some((delta.new_file(), delta.new_file().path()?)))
            .filter(|(file, _)| file.exists())
        {
            match file.mode() {
                FileMode::Commit => nested.push(path.to_string_lossy().into_owned()),
                _ if lfs::is_tracked(repository, path) => pointers.push(path.to_string_lossy().into_owned()),
                _ => {}
            }
        }
        // Where a file has become a link, `git apply` needs the deletion first.
        [true, false].into_iter().try_for_each(|deletions| {
            diff.print(DiffFormat::Patch, |delta, _, line| {
                let sign = [line.origin() as u8];
                let sign = if b" +-".contains(&sign[0]) { &sign[..] } else { &[] };
                (delta.status() == Delta::Deleted) != deletions
                    || output.write_all(sign).and_then(|()| output.write_all(line.content())).is_ok()
            })
        })
    };
    print().map_err(failed)?;
    output.flush().map_err(|error| Failure::io("send the patch", error))?;
    nested.sort();
    nested.dedup();
    replies.send(SendResponse { nested, pointers, ..Default::default() })
}

/// The tree that `git add --all` would give. The index on disk stays as it is.
fn snapshot(repository: &Repository, nested: &mut Vec<String>) -> Result<Oid, git2::Error> {
    let (mut index, mut options) = (repository.index()?, DiffOptions::new());
    options.include_untracked(true).recurse_untracked_dirs(true).include_typechange(true);
    for delta in repository.diff_index_to_workdir(Some(&index), Some(&mut options))?.deltas() {
        let (file, Some(path)) = (delta.new_file(), delta.new_file().path()) else { continue };
        let is_sparse = index
            .get_path(path, 0)
            .is_some_and(|entry| IndexEntryExtendedFlag::from_bits_truncate(entry.flags_extended).is_skip_worktree());
        match (delta.status(), file.mode()) {
            (Delta::Deleted, _) if is_sparse => {}
            (Delta::Deleted, _) | (Delta::Conflicted, FileMode::Unreadable) => index.remove_path(path)?,
            (_, FileMode::Commit | FileMode::Tree) => {
                nested.push(path.to_string_lossy().trim_end_matches('/').to_owned())
            }
            (_, FileMode::Link) => index.add_path(path)?,
            _ if lfs::is_tracked(repository, path) => lfs::add_pointer(repository, &mut index, path, file.mode())?,
            _ => index.add_path(path)?,
        }
    }
    index.write_tree()
}
