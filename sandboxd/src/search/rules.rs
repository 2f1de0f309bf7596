//! The ignore rules that hold in a folder. They hold outside a git repository too.

use std::{fs, path::Path, sync::Arc};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::setup::DaemonContext;

/// Weakest first.
const FILES: [(&str, &str); 3] = [
    (".git", ".git/info/exclude"),
    (".gitignore", ".gitignore"),
    (".ignore", ".ignore"),
];

/// The rules of one folder, and through `outer` those of the folders around it.
#[derive(Clone, Default)]
pub(super) struct Rules(Option<Arc<(Gitignore, Rules)>>);

impl Rules {
    /// The rules inside `folder`, which holds the names for which `has` is true. A repository starts afresh.
    pub(super) fn enter(&self, folder: &Path, has: impl Fn(&str) -> bool) -> Self {
        let outer = if has(".git") {
            Self::default()
        } else {
            self.clone()
        };
        let files = FILES
            .iter()
            .filter(|(name, _)| has(name))
            .map(|(_, file)| folder.join(file));
        let mut builder = None;
        for content in files
            .filter(|file| file.is_file())
            .filter_map(|file| fs::read(file).ok())
        {
            let builder = builder.get_or_insert_with(|| GitignoreBuilder::new(folder));
            for line in encoding_rs::UTF_8.decode(&content).0.lines() {
                // Git passes over a line that is not a valid pattern.
                let _ = builder.add_line(None, line);
            }
        }
        match builder.and_then(|builder| builder.build().ok()) {
            Some(own) if !own.is_empty() => Self(Some(Arc::new((own, outer)))),
            _ => outer,
        }
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    pub(super) fn hides(&self, path: &Path, is_folder: bool) -> bool {
        let Some((own, outer)) = self.0.as_deref() else {
            return false;
        };
        match own.matched(path, is_folder) {
            ignore::Match::None => outer.hides(path, is_folder),
            found => found.is_ignore(),
        }
    }
}

/// The rules that reach `root` from above. There are none to obey if the caller named a folder that they hide or empty.
pub(super) fn rules_around(root: &Path, context: &DaemonContext) -> Option<Rules> {
    let enter =
        |rules: &Rules, folder: &Path| rules.enter(folder, |name| folder.join(name).exists());
    let named = |folder: &Path| !context.workdir.starts_with(folder);
    let mut folders: Vec<_> = root.ancestors().collect();
    let top = folders
        .iter()
        .position(|folder| *folder == context.workspace || folder.join(".git").exists());
    folders.truncate(top.map_or(1, |top| top + 1));
    let mut rules = Rules::default();
    for pair in folders.windows(2).rev() {
        rules = enter(&rules, pair[1]);
        if named(pair[0]) && rules.hides(pair[0], true) {
            return None;
        }
    }
    let hides_any_name = named(root) && enter(&rules, root).hides(&root.join("\u{1}"), false);
    (!hides_any_name).then_some(rules)
}
