//! Decides what protects a path in one mounted directory.

use std::{
    collections::HashSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bytes::Bytes;

use super::names;
use crate::daemon::SetRulesRequest;

/// Why a sandbox cannot change a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    /// Editor, shell or agent settings. A tool can change them with an operator's approval.
    Settings,
    /// Git's configuration or hooks. Nothing in the sandbox can change them.
    Git,
    /// A credential or a socket of the host. Nothing in the sandbox can read it either.
    Withheld,
}

impl Protection {
    /// Completes "PATH ...".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Settings => "is a settings file that the host's editor, shell or agent may run",
            Self::Git => "is a git file or hook, and those are read-only in a mounted directory",
            Self::Withheld => "is withheld from the sandbox, because it may hold a credential",
        }
    }
}

/// The rules of one mounted directory. Every path is relative to that directory, and has no symbolic link in it.
#[derive(Debug, Default)]
pub struct Rules {
    git: PathSet,
    settings: PathSet,
    withheld: PathSet,
    work_trees: PathSet,
    /// The directories above all of those.
    pinned: PathSet,
    shared: Vec<PathBuf>,
}

impl Rules {
    pub fn new(found: &SetRulesRequest) -> Self {
        let mut rules = Self {
            shared: paths(&found.shared_paths).map(Path::to_owned).collect(),
            ..Self::default()
        };
        for (set, list) in [
            (&mut rules.git, &found.git_paths),
            (&mut rules.settings, &found.settings_paths),
            (&mut rules.withheld, &found.withheld_paths),
        ] {
            for path in paths(list) {
                set.insert(path);
                for directory in path.ancestors().skip(1) {
                    rules.pinned.insert(directory);
                }
            }
        }
        for path in paths(&found.work_trees) {
            rules.work_trees.insert(path);
        }
        rules
    }

    /// What protects this path, whether or not a file is there.
    pub fn protection(&self, path: &Path) -> Option<Protection> {
        if self.withheld.covers(path) {
            return Some(Protection::Withheld);
        }
        if path.iter().any(names::is_dot_git)
            || path.ends_with(names::GIT_HEAD)
            || self.git.covers(path)
        {
            return Some(Protection::Git);
        }
        if self.is_shared(path) {
            return None;
        }
        let is_settings = self.settings.covers(path)
            || path.ancestors().any(|item| self.is_project_settings(item));
        is_settings.then_some(Protection::Settings)
    }

    /// Whether a tool needs an operator's approval to write this path. That includes settings below a project's top.
    pub fn needs_approval(&self, path: &Path) -> bool {
        match self.protection(path) {
            Some(protection) => protection == Protection::Settings,
            None => path.iter().any(names::is_settings) && !self.is_shared(path),
        }
    }

    /// Whether a protected path lies below this one. Such a directory cannot be renamed, or replaced by a link.
    pub fn is_pinned(&self, path: &Path) -> bool {
        self.pinned.contains(path)
    }

    fn is_shared(&self, path: &Path) -> bool {
        self.shared.iter().any(|shared| path.starts_with(shared))
    }

    /// New settings are refused only at the top of a project. Deeper down, package managers and generators make their own.
    fn is_project_settings(&self, path: &Path) -> bool {
        let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else {
            return false;
        };
        let is_project_top =
            directory.as_os_str().is_empty() || self.work_trees.contains(directory);
        is_project_top && names::is_settings(name)
    }
}

fn paths(list: &[Bytes]) -> impl Iterator<Item = &Path> {
    list.iter().map(|bytes| Path::new(OsStr::from_bytes(bytes)))
}

/// A set of paths that ignores ASCII case.
#[derive(Debug, Default)]
struct PathSet(HashSet<Vec<u8>>);

impl PathSet {
    fn insert(&mut self, path: &Path) {
        self.0
            .insert(path.as_os_str().as_bytes().to_ascii_lowercase());
    }

    fn contains(&self, path: &Path) -> bool {
        !self.0.is_empty()
            && self
                .0
                .contains(&path.as_os_str().as_bytes().to_ascii_lowercase())
    }

    /// Whether the set holds this path or a directory above it.
    fn covers(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.contains(ancestor))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_protected_by_name_and_by_what_was_found() {
        let rules = Rules::new(&SetRulesRequest {
            git_paths: vec!["tools/hooks".into(), "lib/.git".into()],
            settings_paths: vec!["docs/.vscode".into()],
            withheld_paths: vec!["api/.env".into()],
            work_trees: vec!["lib".into()],
            shared_paths: vec![".zed".into(), ".git".into()],
        });
        for (path, expected) in [
            ("deep/new/.GIT/config", Some(Protection::Git)),
            (".git/config", Some(Protection::Git)),
            ("bare/HEAD", Some(Protection::Git)),
            ("Tools/Hooks/pre-commit", Some(Protection::Git)),
            (".envrc", Some(Protection::Settings)),
            ("lib/.claude/settings.json", Some(Protection::Settings)),
            ("docs/.vscode/tasks.json", Some(Protection::Settings)),
            ("api/.env", Some(Protection::Withheld)),
            ("app/.vscode/extensions.json", None),
            (".zed/tasks.json", None),
            ("tools/build.sh", None),
            (".gitignore", None),
            ("src/head", None),
        ] {
            assert_eq!(rules.protection(path.as_ref()), expected, "{path}");
        }
        assert!(
            ["tools", "lib", "docs", "api"]
                .iter()
                .all(|directory| rules.is_pinned(directory.as_ref()))
        );
        assert!(!rules.is_pinned("src".as_ref()));
    }
}
