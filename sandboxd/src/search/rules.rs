//! The ignore rules that apply in a directory. They apply outside git repositories too.

use std::{fs, path::Path, sync::Arc};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::setup::DaemonContext;

/// The name to look for in a directory, and the ignore file that it implies. Later files take precedence.
const IGNORE_FILES: [(&str, &str); 3] = [
    (".git", ".git/info/exclude"),
    (".gitignore", ".gitignore"),
    (".ignore", ".ignore"),
];

/// The rules of a directory and its ancestors, as a linked list that starts at the innermost.
#[derive(Clone, Default)]
pub(super) struct Rules(Option<Arc<Layer>>);

struct Layer {
    own: Gitignore,
    outer: Rules,
}

impl Rules {
    /// Returns the rules inside `directory`. `has` says whether it holds a name. A repository inherits no outer rules.
    pub(super) fn enter(&self, directory: &Path, has: impl Fn(&str) -> bool) -> Self {
        let outer = if has(".git") {
            Self::default()
        } else {
            self.clone()
        };
        let mut builder = None;
        for (name, file) in IGNORE_FILES {
            if !has(name) {
                continue;
            }
            let file = directory.join(file);
            if !file.is_file() {
                continue;
            }
            let Ok(content) = fs::read(file) else {
                continue;
            };
            let builder = builder.get_or_insert_with(|| GitignoreBuilder::new(directory));
            for line in encoding_rs::UTF_8.decode(&content).0.lines() {
                // Git passes over a line that is not a valid pattern.
                let _ = builder.add_line(None, line);
            }
        }
        match builder.and_then(|builder| builder.build().ok()) {
            Some(own) if !own.is_empty() => Self(Some(Arc::new(Layer { own, outer }))),
            _ => outer,
        }
    }

    pub(super) fn ptr_eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    pub(super) fn ignores(&self, path: &Path, is_dir: bool) -> bool {
        let Some(Layer { own, outer }) = self.0.as_deref() else {
            return false;
        };
        match own.matched(path, is_dir) {
            ignore::Match::None => outer.ignores(path, is_dir),
            found => found.is_ignore(),
        }
    }
}

/// Returns the rules that `root` inherits from its ancestors. Returns `None`, for no rules at all, if the caller named
/// a directory that is ignored or whose whole content is.
pub(super) fn inherited_rules(root: &Path, context: &DaemonContext) -> Option<Rules> {
    let enter = |rules: &Rules, directory: &Path| {
        rules.enter(directory, |name| directory.join(name).exists())
    };
    let named_by_caller = |directory: &Path| !context.workdir.starts_with(directory);
    let mut directories: Vec<_> = root.ancestors().collect();
    let top = directories
        .iter()
        .position(|directory| *directory == context.workspace || directory.join(".git").exists());
    directories.truncate(top.map_or(1, |top| top + 1));
    let mut rules = Rules::default();
    for pair in directories.windows(2).rev() {
        let child = pair[0];
        let parent = pair[1];
        rules = enter(&rules, parent);
        if named_by_caller(child) && rules.ignores(child, true) {
            return None;
        }
    }
    // Only a pattern that matches every name matches this one.
    if named_by_caller(root) && enter(&rules, root).ignores(&root.join("\u{1}"), false) {
        return None;
    }
    Some(rules)
}
