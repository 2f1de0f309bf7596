//! Where each key stands in the file, so that a mistake that is found after parsing can still name its line.

use std::{collections::BTreeMap, path::Path};

use sandboxd_proto::{Failure, Reason};
use toml::{
    Spanned,
    de::{DeString, DeTable, DeValue},
};

/// Maps a key to its `FILE:LINE`.
///
/// For a profile, the keys are each `OPTION`, each `KEY` in an option's table, and `OPTION.KEY.INDEX` for each item of a
/// list. A declared tool is `tool.NAME`, and each of its keys is `tool.NAME.KEY`.
#[derive(Clone, Default)]
pub struct Origins(BTreeMap<String, String>);

impl Origins {
    /// The declared tools, and the keys of each.
    pub(crate) fn of_tools(path: &Path, text: &str) -> Self {
        let root = parse(text);
        let mut offsets = tool_offsets(&root);
        for (name, tool) in entries(root.get("tool")) {
            for (key, _) in entries(Some(tool)) {
                offsets.push((
                    format!("tool.{}.{}", name.get_ref(), key.get_ref()),
                    key.span().start,
                ));
            }
        }
        Self::from_offsets(path, text, offsets)
    }

    /// The declared tools, and the keys of one profile.
    pub(crate) fn of_profile(path: &Path, text: &str, name: &str) -> Self {
        let root = parse(text);
        let mut offsets = tool_offsets(&root);
        let profile = root
            .get("profile")
            .and_then(|profiles| profiles.get_ref().get(name));
        for (option, settings) in entries(profile) {
            let option = option.get_ref();
            offsets.push((option.to_string(), settings.span().start));
            for (key, value) in entries(Some(settings)) {
                offsets.push((key.get_ref().to_string(), key.span().start));
                let Some(items) = value.get_ref().as_array() else {
                    continue;
                };
                for (index, item) in items.iter().enumerate() {
                    offsets.push((
                        format!("{option}.{}.{index}", key.get_ref()),
                        item.span().start,
                    ));
                }
            }
        }
        Self::from_offsets(path, text, offsets)
    }

    fn from_offsets(path: &Path, text: &str, offsets: Vec<(String, usize)>) -> Self {
        let lines = LineIndex::new(path, text);
        let mut origins = BTreeMap::new();
        for (key, offset) in offsets {
            origins.insert(key, lines.locate(offset));
        }
        Self(origins)
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// Turns a failure into a setup error. If the file sets `key`, the message names that line.
    pub fn locate_error(&self, key: &str, mut failure: Failure) -> Failure {
        failure.reason = Reason::Setup;
        if let Some(location) = self.0.get(key) {
            failure.message += &format!("\n  at {location}");
        }
        failure
    }

    /// Forgets a key whose value a request has overridden, since the file is then not to blame for it.
    pub fn forget(&mut self, key: &str) {
        self.0.remove(key);
    }
}

/// Converts byte offsets in one file to `FILE:LINE`.
pub(crate) struct LineIndex<'a> {
    path: &'a Path,
    newlines: Vec<usize>,
}

impl<'a> LineIndex<'a> {
    pub(crate) fn new(path: &'a Path, text: &str) -> Self {
        let newlines = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Self { path, newlines }
    }

    pub(crate) fn locate(&self, offset: usize) -> String {
        let line = 1 + self.newlines.partition_point(|newline| *newline < offset);
        format!("{}:{line}", self.path.display())
    }
}

fn parse(text: &str) -> DeTable<'_> {
    DeTable::parse(text)
        .map(Spanned::into_inner)
        .unwrap_or_default()
}

fn tool_offsets(root: &DeTable<'_>) -> Vec<(String, usize)> {
    entries(root.get("tool"))
        .map(|(name, _)| (format!("tool.{}", name.get_ref()), name.span().start))
        .collect()
}

/// The keys and values of `value`, if it is a table.
fn entries<'a, 'text>(
    value: Option<&'a Spanned<DeValue<'text>>>,
) -> impl Iterator<Item = (&'a Spanned<DeString<'text>>, &'a Spanned<DeValue<'text>>)> {
    value
        .and_then(|value| value.get_ref().as_table())
        .into_iter()
        .flatten()
}
