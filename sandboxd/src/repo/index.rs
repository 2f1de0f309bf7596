//! Gives a repository an index to compare its work tree with, even if libgit2 cannot read the one on disk.

use std::path::Path;

use git2::{Index, IndexEntryExtendedFlag, IndexEntryFlag, Repository};
use ignore::gitignore::GitignoreBuilder;

use super::worktree::path_of;

/// libgit2 reads neither a split index nor a sparse one. HEAD's files then stand in for it, in memory.
pub(super) fn load(repository: &Repository) -> Result<Index, git2::Error> {
    if let Ok(index) = repository.index() {
        return Ok(index);
    }
    let mut index = Index::new()?;
    if let Ok(head) = repository.head() {
        index.read_tree(&head.peel_to_tree()?)?;
    }
    if repository.config()?.get_bool("core.sparseCheckout") == Ok(true)
        || repository.path().join("config.worktree").exists()
    {
        skip_sparse_files(&mut index, &repository.path().join("info/sparse-checkout"))?;
    }
    repository.set_index(&mut index)?;
    Ok(index)
}

/// Flags the files that a sparse checkout leaves out, so that they do not look deleted.
fn skip_sparse_files(index: &mut Index, patterns: &Path) -> Result<(), git2::Error> {
    let mut builder = GitignoreBuilder::new("");
    if builder.add(patterns).is_some_and(|error| error.is_io()) {
        return Ok(());
    }
    // The file has the syntax of `.gitignore`, and what it would ignore is checked out.
    let checked_out = builder
        .build()
        .map_err(|error| git2::Error::from_str(&error.to_string()))?;
    for mut entry in Vec::from_iter(index.iter()) {
        if !checked_out
            .matched_path_or_any_parents(path_of(&entry), false)
            .is_ignore()
        {
            entry.flags |= IndexEntryFlag::EXTENDED.bits();
            entry.flags_extended |= IndexEntryExtendedFlag::SKIP_WORKTREE.bits();
            index.add(&entry)?;
        }
    }
    Ok(())
}
