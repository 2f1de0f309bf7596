//! Finds the parts of a repository on the host by reading its files.

use std::{
    collections::HashMap,
    ffi::OsString,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{git_config, git_index};

/// The nearest directory, from this one upward, that is the top of a working tree.
pub fn enclosing_tree(directory: &Path) -> Option<&Path> {
    directory
        .ancestors()
        .find(|ancestor| ancestor.join(".git").exists())
}

/// Whether this is a git directory, whatever its name.
pub fn is_git_dir(directory: &Path) -> bool {
    directory.join("HEAD").is_file()
        && directory.join("objects").is_dir()
        && directory.join("refs").is_dir()
}

/// The git directory of a working tree. For a submodule or a linked worktree, `.git` is a file that names it.
pub(super) fn git_dir(tree: &Path) -> PathBuf {
    named_in(&tree.join(".git"), "gitdir:").unwrap_or_else(|| tree.join(".git"))
}

/// The git directory that holds the configuration and the hooks. A linked worktree shares that of the main one.
pub(super) fn common_dir(git_dir: &Path) -> PathBuf {
    named_in(&git_dir.join("commondir"), "").unwrap_or_else(|| git_dir.to_owned())
}

/// The path that a file such as `.git` or `commondir` holds after `prefix`. No file need be at that path.
pub fn named_in(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = String::from_utf8(git_config::read(file)?).ok()?;
    Some(file.parent()?.join(text.strip_prefix(prefix)?.trim()))
}

/// The last value of a key in the configuration of a working tree's repository, in whichever section.
pub fn setting(tree: &Path, key: &str) -> Option<String> {
    setting_in(&git_dir(tree), key)
}

fn setting_in(git_dir: &Path, key: &str) -> Option<String> {
    let config = git_config::read(&common_dir(git_dir).join("config"))?;
    git_config::last_value(&config, key)
}

/// The files that the repository of a working tree tracks, relative to that tree.
pub fn tracked(tree: &Path) -> Vec<PathBuf> {
    let git_dir = git_dir(tree);
    git_index::tracked(&git_dir, hash_bytes(&git_dir))
}

/// Answers whether git tracks a file, and reads the index of each working tree only once.
#[derive(Default)]
pub(super) struct TrackedFiles {
    by_tree: HashMap<PathBuf, Vec<OsString>>,
}

impl TrackedFiles {
    pub(super) fn contains(&mut self, absolute: &Path) -> bool {
        if let Some(tree) = absolute.parent().and_then(enclosing_tree)
            && let Ok(path) = absolute.strip_prefix(tree)
        {
            return self.of(tree).binary_search(&path.into()).is_ok();
        }
        false
    }

    /// Removes the tracked files from the `names` in `directory`, which is relative to the working tree `tree`.
    pub(super) fn remove_from(&mut self, names: &mut Vec<OsString>, tree: &Path, directory: &Path) {
        let prefix = directory.join("");
        let prefix = prefix.as_os_str().as_bytes();
        let paths = self.of(tree);
        let paths = &paths[paths.partition_point(|path| path.as_bytes() < prefix)..];
        let paths = &paths[..paths.partition_point(|path| path.as_bytes().starts_with(prefix))];
        names.retain(|name| {
            let compare = |path: &OsString| path.as_bytes()[prefix.len()..].cmp(name.as_bytes());
            paths.binary_search_by(compare).is_err()
        });
    }

    /// The sorted paths that a working tree tracks, relative to its top.
    fn of(&mut self, tree: &Path) -> &[OsString] {
        self.by_tree.entry(tree.to_owned()).or_insert_with(|| {
            let mut paths: Vec<OsString> = tracked(tree)
                .into_iter()
                .map(PathBuf::into_os_string)
                .collect();
            paths.sort_unstable();
            paths
        })
    }
}

/// The length of an object's name in a repository.
pub(super) fn hash_bytes(git_dir: &Path) -> usize {
    if uses_sha256(git_dir) { 32 } else { 20 }
}

pub(super) fn uses_sha256(git_dir: &Path) -> bool {
    setting_in(git_dir, "objectformat").as_deref() == Some("sha256")
}
