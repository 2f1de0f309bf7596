//! Collects the ignore rules that a subdirectory of a repository inherits, so that patches of its copy omit the same files.

use std::{fs, path::Path};

use sandboxctl_host::directory::repository;

/// Returns the rules in `.gitignore` format, relative to `directory`. Empty unless it is below the top of a repository.
pub(crate) fn collect(directory: &Path) -> String {
    let Some(top) = repository::enclosing_tree(directory).filter(|top| *top != directory) else {
        return String::new();
    };
    let parents = Vec::from_iter(
        directory
            .ancestors()
            .skip(1)
            .take_while(|parent| parent.starts_with(top)),
    );
    // Later rules win, so the nearest file comes last.
    let mut files = vec![(top, top.join(".git/info/exclude"))];
    files.extend(
        parents
            .into_iter()
            .rev()
            .map(|parent| (parent, parent.join(".gitignore"))),
    );

    let mut rules = String::new();
    for (base, file) in files {
        let content = fs::read(file).unwrap_or_default();
        let prefix = directory
            .strip_prefix(base)
            .unwrap_or(directory)
            .to_string_lossy();
        for line in encoding_rs::UTF_8.decode(&content).0.lines() {
            if let Some(rule) = rebase(line, &prefix) {
                rules += &rule;
                rules.push('\n');
            }
        }
    }
    rules
}

/// Rewrites a rule for the subdirectory `prefix`. `None` if it matches nothing there.
fn rebase(line: &str, prefix: &str) -> Option<String> {
    if line.is_empty() || line.starts_with('#') {
        return None;
    }
    let (negation, pattern) = line.split_at(usize::from(line.starts_with('!')));
    let is_anchored = pattern.trim_end_matches('/').contains('/');
    if !is_anchored {
        return Some(line.into());
    }
    let mut rest = pattern.trim_start_matches('/');
    for name in prefix.split('/') {
        if rest.starts_with("**/") {
            return Some(format!("{negation}{rest}"));
        }
        let (first, after) = rest.split_once('/')?;
        if !sandboxctl_config::matches_wildcard(first.split('*'), name) {
            return None;
        }
        rest = after;
    }
    (!rest.is_empty()).then(|| format!("{negation}/{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_rewritten_for_the_subdirectory() {
        for (line, expected) in [
            ("target/", Some("target/")),
            ("!keep.log", Some("!keep.log")),
            ("/packages/app/dist", Some("/dist")),
            ("packages/*/out/", Some("/out/")),
            ("packages/**/cache", Some("**/cache")),
            ("/dist", None),
            ("packages/other/dist", None),
            ("packages/app/", None),
        ] {
            assert_eq!(rebase(line, "packages/app").as_deref(), expected, "{line}");
        }
    }
}
