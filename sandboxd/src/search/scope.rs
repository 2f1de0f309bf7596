//! Parses a search's path and glob: where to start, how deep to go, and which files match.

use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher, GlobSet};
use sandboxd_proto::{Reason, Result};

use crate::setup::DaemonContext;

pub(super) struct GlobFilter {
    /// The literal directories at the start of the glob. They are treated like a path that the caller named.
    pub prefix: PathBuf,
    /// How many levels below the prefix can hold a match.
    pub depth: usize,
    matcher: Option<GlobMatcher>,
    by_name: bool,
    inverted: bool,
}

impl GlobFilter {
    pub(super) fn new(glob: &str) -> Result<Self> {
        let inverted = glob.starts_with('!');
        let pattern = glob.strip_prefix('!').unwrap_or(glob);
        let by_name = !pattern.contains('/');
        let literal_length = pattern
            .find(['*', '?', '[', '{', '}', '\\'])
            .unwrap_or(pattern.len());
        let split = if inverted {
            0
        } else {
            pattern[..literal_length]
                .rfind('/')
                .map_or(0, |slash| slash + 1)
        };
        let (prefix, rest) = pattern.split_at(split);
        let rest = rest.trim_start_matches("./");
        // A glob that ends in a slash names directories, and so stands for all that is in them.
        let rest = if !by_name && (rest.is_empty() || rest.ends_with('/')) {
            format!("{rest}**")
        } else {
            rest.to_owned()
        };
        let depth = if inverted || by_name || rest.contains("**") {
            usize::MAX
        } else {
            rest.split('/').count()
        };
        let matcher = if rest.is_empty() {
            None
        } else {
            let built = GlobBuilder::new(&rest)
                .literal_separator(true)
                .backslash_escape(true)
                .empty_alternates(true)
                .build();
            let parsed = built.map_err(|error| {
                Reason::InvalidInput
                    .because(format!("the glob {glob:?} is not valid: {}", error.kind()))
                    .hint(r"put a backslash before any of * ? [ ] { } that is meant as itself")
            })?;
            Some(parsed.compile_matcher())
        };
        Ok(Self {
            prefix: prefix.into(),
            depth,
            matcher,
            by_name,
            inverted,
        })
    }

    /// `path` is relative to the prefix.
    pub(super) fn accepts(&self, path: &Path) -> bool {
        let Some(matcher) = &self.matcher else {
            return true;
        };
        let subject = if self.by_name {
            path.file_name().map_or(path, Path::new)
        } else {
            path
        };
        matcher.is_match(subject) != self.inverted
    }

    /// Whether the glob excludes a whole directory, as `!vendor` does.
    pub(super) fn excludes_dir(&self, path: &Path) -> bool {
        self.inverted && !self.accepts(path)
    }
}

/// The files that the controller does not want opened.
pub(super) struct Withheld {
    globs: GlobSet,
    /// The search's root, with symlinks resolved.
    real_root: PathBuf,
}

impl Withheld {
    pub(super) fn new(globs: &[String], root: &Path) -> Result<Self> {
        let parsed = globs.iter().map(|glob| {
            GlobBuilder::new(glob)
                .literal_separator(true)
                .backslash_escape(true)
                .build()
        });
        let globs = parsed
            .collect::<Result<Vec<_>, _>>()
            .and_then(GlobSet::new)
            .map_err(|error| Reason::InvalidInput.because(error.to_string()))?;
        Ok(Self {
            globs,
            real_root: root.canonicalize().unwrap_or_else(|_| root.to_owned()),
        })
    }

    /// `relative` is `path` from the root of the search.
    pub(super) fn covers(&self, path: &Path, relative: &Path) -> bool {
        !self.globs.is_empty()
            && path
                .ancestors()
                .chain(self.real_root.join(relative).ancestors())
                .any(|path| self.globs.is_match(path))
    }
}

/// Formats a path for the caller: relative to the working directory if it is inside it, and otherwise absolute.
pub(super) fn display_path(path: &Path, context: &DaemonContext) -> String {
    match path.strip_prefix(&context.workdir) {
        Ok(relative) if !relative.as_os_str().is_empty() => relative.to_string_lossy().into_owned(),
        _ => path.to_string_lossy().into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(glob: &str, path: &str) -> bool {
        let filter = GlobFilter::new(glob).unwrap();
        let prefix = filter.prefix.strip_prefix(".").unwrap_or(&filter.prefix);
        Path::new(path)
            .strip_prefix(prefix)
            .is_ok_and(|rest| rest.iter().count() <= filter.depth && filter.accepts(rest))
    }

    #[test]
    fn a_slash_anchors_a_glob() {
        for (glob, path, expected) in [
            ("*.rs", "src/deep/a.rs", true),
            ("./*.rs", "src/a.rs", false),
            ("./*.rs", "a.rs", true),
            ("src/*.rs", "src/deep/a.rs", false),
            ("src/**/*.rs", "src/a.rs", true),
            ("src/", "src/deep/a.rs", true),
            ("{src/deep,lib}/*.{rs,c}", "lib/a.c", true),
            ("{src/deep,lib}/*.{rs,c}", "src/deep/a.rs", true),
            (r"\{a b\}.txt", "x/{a b}.txt", true),
            ("!*.md", "docs/a.md", false),
            ("!docs/**", "src/a.md", true),
        ] {
            assert_eq!(accepts(glob, path), expected, "{glob} on {path}");
        }
    }
}
