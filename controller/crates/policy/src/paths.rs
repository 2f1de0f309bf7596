//! Patterns for paths in a sandbox.

use std::{
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use globset::{GlobBuilder, GlobMatcher};
use sandboxd_proto::host_files::Rules;

use super::rule::Flaw;

/// The folders of a sandbox that paths and patterns can be relative to.
#[derive(Default)]
pub struct Places {
    pub workspace: PathBuf,
    /// A symbolic link to the workspace. Paths and patterns may use either spelling.
    pub workspace_alias: Option<PathBuf>,
    pub workdir: PathBuf,
    pub home: PathBuf,
    /// What is protected in the workspace, if that is a folder of the host.
    pub mount_rules: Option<Arc<Rules>>,
}

impl Places {
    /// Works out `~`, `..` and the workspace's alias by the text alone.
    pub fn absolute(&self, given: &str) -> PathBuf {
        let joined = Path::new(given).strip_prefix("~").map_or_else(
            |_| self.workdir.join(given),
            |inside| self.home.join(inside),
        );
        let mut path = PathBuf::new();
        for part in joined.components() {
            if part == Component::ParentDir {
                path.pop();
            } else {
                path.push(part);
            }
            if self.workspace_alias.as_ref() == Some(&path) {
                path.clone_from(&self.workspace);
            }
        }
        path
    }

    /// A path in the workspace, spelled through the alias.
    fn through_alias(&self, path: &Path) -> Option<PathBuf> {
        Some(
            self.workspace_alias
                .as_ref()?
                .join(path.strip_prefix(&self.workspace).ok()?),
        )
    }

    /// The file that would really be touched, as far as is known.
    pub(super) fn real(&self, given: &str, resolved: &Option<PathBuf>) -> PathBuf {
        resolved.clone().unwrap_or_else(|| self.absolute(given))
    }
}

enum Anchor {
    /// A relative pattern that holds in any folder.
    Anywhere,
    Root,
    Workspace,
    Home,
}

pub(super) struct PathPattern {
    anchor: Anchor,
    glob: GlobMatcher,
}

impl PathPattern {
    /// A relative pattern that `restricts` holds in any folder, since a repository may be cloned anywhere.
    pub(super) fn parse(pattern: &str, restricts: bool) -> Result<Self, Flaw> {
        if pattern.split('/').any(|part| part == "..") {
            return Err(("holds `..`".into(), "write the path without it".into()));
        }
        let (anchor, glob) = match pattern.split_once('/') {
            _ if pattern == "." => (Anchor::Workspace, String::new()),
            _ if pattern == "~" => (Anchor::Home, String::new()),
            Some(("", rest)) => (Anchor::Root, rest.to_owned()),
            Some(("~", rest)) => (Anchor::Home, rest.to_owned()),
            Some((".", rest)) => (Anchor::Workspace, rest.to_owned()),
            _ if restricts => (Anchor::Anywhere, format!("**/{pattern}")),
            Some(_) => (Anchor::Workspace, pattern.to_owned()),
            None => (Anchor::Workspace, format!("**/{pattern}")),
        };
        let glob = Some(glob.trim_end_matches('/'))
            .filter(|glob| !glob.is_empty())
            .unwrap_or("**");
        let built = GlobBuilder::new(glob)
            .literal_separator(true)
            .backslash_escape(true)
            .build();
        let glob = built.map_err(|error| {
            (
                format!("is not a valid glob: {}", error.kind()),
                "put a backslash before what is meant as itself".into(),
            )
        })?;
        Ok(Self {
            anchor,
            glob: glob.compile_matcher(),
        })
    }

    /// The text of a pattern that matches only this path.
    pub(super) fn exactly(path: &Path) -> String {
        let escaped = |character: char| match character {
            '\\' => r"\\".to_owned(),
            // In brackets, so that it is not trimmed.
            _ if "*?[{} ".contains(character) || character.is_whitespace() => {
                format!("[{character}]")
            }
            _ => character.to_string(),
        };
        path.to_string_lossy().chars().map(escaped).collect()
    }

    /// A pattern that matches a folder matches all that is in it.
    pub(super) fn matches(&self, path: &Path, places: &Places) -> bool {
        let matches_as_spelled = |path: &Path| {
            let inside = path.strip_prefix(self.base(places));
            inside.is_ok_and(|inside| inside.ancestors().any(|path| self.glob.is_match(path)))
        };
        match (&self.anchor, places.through_alias(path)) {
            // `build/**` must not match a whole project only because the host keeps it in a folder named build.
            (Anchor::Anywhere, Some(aliased)) => matches_as_spelled(&aliased),
            (_, aliased) => {
                matches_as_spelled(path) || aliased.as_deref().is_some_and(matches_as_spelled)
            }
        }
    }

    /// The same pattern as absolute globs, for a search that starts at `start`.
    pub(super) fn absolute(&self, start: &Path, places: &Places) -> Vec<String> {
        let below = |base: &Path, glob: &str| {
            format!("{}/{glob}", Self::exactly(base).trim_end_matches('/'))
        };
        let glob = self.glob.glob().glob();
        let as_written = below(self.base(places), glob);
        let Some(alias) = &places.workspace_alias else {
            return vec![as_written];
        };
        if matches!(self.anchor, Anchor::Anywhere) && start.starts_with(&places.workspace) {
            return vec![below(&places.workspace, glob)];
        }
        // A search sees real paths, so a pattern that names the alias needs the other spelling too.
        let respelled = match as_written.strip_prefix(&Self::exactly(alias)) {
            Some("") => Some(Self::exactly(&places.workspace)),
            Some(rest) => rest
                .strip_prefix('/')
                .map(|inside| below(&places.workspace, inside)),
            None => None,
        };
        [as_written].into_iter().chain(respelled).collect()
    }

    fn base<'a>(&self, places: &'a Places) -> &'a Path {
        match self.anchor {
            Anchor::Anywhere | Anchor::Root => "/".as_ref(),
            Anchor::Workspace => &places.workspace,
            Anchor::Home => &places.home,
        }
    }
}
