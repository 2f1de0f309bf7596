//! Patterns for paths in a sandbox.

use std::{
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use globset::{GlobBuilder, GlobMatcher};
use sandboxd_proto::host_files::Rules;

use crate::rule::RuleError;

/// The directories of a sandbox that paths and patterns can be relative to.
#[derive(Default)]
pub struct SandboxPaths {
    pub workspace: PathBuf,
    /// A symbolic link to the workspace. Paths and patterns may use either spelling.
    pub workspace_alias: Option<PathBuf>,
    pub workdir: PathBuf,
    pub home: PathBuf,
    /// Says which files of the workspace are protected, if the workspace is a mounted directory of the host.
    pub mount_rules: Option<Arc<Rules>>,
    /// Each shell starts by running a script, which may be a file that a model can edit.
    pub has_startup_script: bool,
    /// A file in the workspace could take the place of a program such as `ls`.
    pub has_workspace_on_path: bool,
}

impl SandboxPaths {
    /// Makes a path absolute, and resolves `~`, `..` and the workspace's alias, without reading the file system.
    pub fn absolute(&self, given: &str) -> PathBuf {
        let joined = match Path::new(given).strip_prefix("~") {
            Ok(relative) => self.home.join(relative),
            Err(_) => self.workdir.join(given),
        };
        let mut path = PathBuf::new();
        for component in joined.components() {
            if component == Component::ParentDir {
                path.pop();
            } else {
                path.push(component);
            }
            if self.workspace_alias.as_ref() == Some(&path) {
                path.clone_from(&self.workspace);
            }
        }
        path
    }

    /// The path that a call would really touch: the one with links resolved, if that is known.
    pub(crate) fn effective_path(&self, given: &str, resolved: &Option<PathBuf>) -> PathBuf {
        match resolved {
            Some(path) => path.clone(),
            None => self.absolute(given),
        }
    }

    /// Spells a path in the workspace through the alias. `None` if there is no alias, or the path is elsewhere.
    fn through_alias(&self, path: &Path) -> Option<PathBuf> {
        let alias = self.workspace_alias.as_ref()?;
        let relative = path.strip_prefix(&self.workspace).ok()?;
        Some(alias.join(relative))
    }
}

/// The directory that a pattern is relative to.
#[derive(Clone, Copy, PartialEq)]
enum Anchor {
    /// The pattern applies in any directory.
    Anywhere,
    Root,
    Workspace,
    Home,
}

pub(crate) struct PathPattern {
    anchor: Anchor,
    glob: GlobMatcher,
}

impl PathPattern {
    /// `restricts` is true for a deny or ask rule. A relative pattern of such a rule applies in any directory, because a
    /// repository may be cloned anywhere.
    pub(crate) fn parse(pattern: &str, restricts: bool) -> Result<Self, RuleError> {
        if pattern.split('/').any(|part| part == "..") {
            return Err(("holds `..`".into(), "write the path without it".into()));
        }
        let (anchor, glob) = match pattern.split_once('/') {
            None if pattern == "." => (Anchor::Workspace, String::new()),
            None if pattern == "~" => (Anchor::Home, String::new()),
            Some(("", rest)) => (Anchor::Root, rest.to_owned()),
            Some(("~", rest)) => (Anchor::Home, rest.to_owned()),
            Some((".", rest)) => (Anchor::Workspace, rest.to_owned()),
            _ if restricts => (Anchor::Anywhere, format!("**/{pattern}")),
            Some(_) => (Anchor::Workspace, pattern.to_owned()),
            None => (Anchor::Workspace, format!("**/{pattern}")),
        };
        let glob = match glob.trim_end_matches('/') {
            "" => "**",
            trimmed => trimmed,
        };
        let built = GlobBuilder::new(glob)
            .literal_separator(true)
            .backslash_escape(true)
            .build();
        match built {
            Ok(glob) => Ok(Self {
                anchor,
                glob: glob.compile_matcher(),
            }),
            Err(error) => Err((
                format!("is not a valid glob: {}", error.kind()),
                "escape a literal character with a backslash".into(),
            )),
        }
    }

    /// Returns the text of a pattern that matches only this path.
    pub(crate) fn escape(path: &Path) -> String {
        let mut pattern = String::new();
        for character in path.to_string_lossy().chars() {
            if character == '\\' {
                pattern.push_str(r"\\");
            } else if "*?[{}".contains(character) || character.is_whitespace() {
                // Brackets also keep white space from being trimmed off the end of a rule.
                pattern.extend(['[', character, ']']);
            } else {
                pattern.push(character);
            }
        }
        pattern
    }

    /// Whether the pattern matches `path`, or a directory that contains it.
    pub(crate) fn matches(&self, path: &Path, sandbox_paths: &SandboxPaths) -> bool {
        let Some(aliased) = sandbox_paths.through_alias(path) else {
            return self.matches_as_spelled(path, sandbox_paths);
        };
        // `build/**` must not match a whole project only because the host keeps it in a directory named build.
        if self.anchor == Anchor::Anywhere {
            return self.matches_as_spelled(&aliased, sandbox_paths);
        }
        self.matches_as_spelled(path, sandbox_paths)
            || self.matches_as_spelled(&aliased, sandbox_paths)
    }

    fn matches_as_spelled(&self, path: &Path, sandbox_paths: &SandboxPaths) -> bool {
        let Ok(relative) = path.strip_prefix(self.base(sandbox_paths)) else {
            return false;
        };
        relative.ancestors().any(|path| self.glob.is_match(path))
    }

    /// Returns the pattern as absolute globs, for a search that starts at `start`.
    pub(crate) fn absolute_globs(&self, start: &Path, sandbox_paths: &SandboxPaths) -> Vec<String> {
        let glob = self.glob.glob().glob();
        let as_written = join_glob(self.base(sandbox_paths), glob);
        let Some(alias) = &sandbox_paths.workspace_alias else {
            return vec![as_written];
        };
        if self.anchor == Anchor::Anywhere && start.starts_with(&sandbox_paths.workspace) {
            return vec![join_glob(&sandbox_paths.workspace, glob)];
        }

        // A search sees real paths, so a pattern that names the alias needs the workspace's real spelling too.
        let mut globs = vec![as_written.clone()];
        if let Some(after_alias) = as_written.strip_prefix(&Self::escape(alias)) {
            if after_alias.is_empty() {
                globs.push(Self::escape(&sandbox_paths.workspace));
            } else if let Some(relative) = after_alias.strip_prefix('/') {
                globs.push(join_glob(&sandbox_paths.workspace, relative));
            }
        }
        globs
    }

    fn base<'a>(&self, sandbox_paths: &'a SandboxPaths) -> &'a Path {
        match self.anchor {
            Anchor::Anywhere | Anchor::Root => Path::new("/"),
            Anchor::Workspace => &sandbox_paths.workspace,
            Anchor::Home => &sandbox_paths.home,
        }
    }
}

/// Returns a glob that applies the relative `glob` inside `directory`.
fn join_glob(directory: &Path, glob: &str) -> String {
    let directory = PathPattern::escape(directory);
    format!("{}/{glob}", directory.trim_end_matches('/'))
}
