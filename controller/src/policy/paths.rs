//! Patterns for paths in a sandbox.

use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use super::rule::Flaw;

/// The folders of a sandbox that paths and patterns can be relative to.
pub(crate) struct Places {
    pub workspace: PathBuf,
    pub workdir: PathBuf,
    pub home: PathBuf,
}

impl Places {
    /// Works out `~` and `..` by the text alone.
    pub(super) fn absolute(&self, given: &str) -> PathBuf {
        let joined = Path::new(given)
            .strip_prefix("~")
            .map_or_else(|_| self.workdir.join(given), |inside| self.home.join(inside));
        let mut path = PathBuf::new();
        for part in joined.components() {
            if part == Component::ParentDir {
                path.pop();
            } else {
                path.push(part);
            }
        }
        path
    }

    /// The file that would really be touched, as far as is known.
    pub(super) fn real(&self, given: &str, resolved: &Option<PathBuf>) -> PathBuf {
        resolved.clone().unwrap_or_else(|| self.absolute(given))
    }
}

enum Anchor {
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
            _ if restricts => (Anchor::Root, format!("**/{pattern}")),
            Some(_) => (Anchor::Workspace, pattern.to_owned()),
            None => (Anchor::Workspace, format!("**/{pattern}")),
        };
        let glob = Some(glob.trim_end_matches('/')).filter(|glob| !glob.is_empty()).unwrap_or("**");
        let built = GlobBuilder::new(glob).literal_separator(true).backslash_escape(true).build();
        let glob = built.map_err(|error| {
            (format!("is not a valid glob: {}", error.kind()), "put a backslash before what is meant as itself".into())
        })?;
        Ok(Self { anchor, glob: glob.compile_matcher() })
    }

    /// The text of a pattern that matches only this path.
    pub(super) fn exactly(path: &Path) -> String {
        let escaped = |character: char| match character {
            '\\' => r"\\".to_owned(),
            // In brackets, so that it is not trimmed.
            _ if "*?[{} ".contains(character) || character.is_whitespace() => format!("[{character}]"),
            _ => character.to_string(),
        };
        path.to_string_lossy().chars().map(escaped).collect()
    }

    /// A pattern that matches a folder matches all that is in it.
    pub(super) fn matches(&self, path: &Path, places: &Places) -> bool {
        path.strip_prefix(self.base(places)).is_ok_and(|inside| inside.ancestors().any(|path| self.glob.is_match(path)))
    }

    /// The same pattern as one absolute glob.
    pub(super) fn absolute(&self, places: &Places) -> String {
        format!("{}/{}", Self::exactly(self.base(places)).trim_end_matches('/'), self.glob.glob())
    }

    fn base<'a>(&self, places: &'a Places) -> &'a Path {
        match self.anchor {
            Anchor::Root => "/".as_ref(),
            Anchor::Workspace => &places.workspace,
            Anchor::Home => &places.home,
        }
    }
}
