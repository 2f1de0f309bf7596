//! Finds the errors that a change to one file has caused in others.
//!
//! The protocol cannot say which files depend on another. So files are ranked by the changed names that they
//! mention, and the first few are checked. Those that have errors are checked again while the server has the changed
//! file's old text, which shows the errors that are not new. A change that breaks nothing takes only the first pass.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use sandboxd_proto::{
    Result,
    daemon::{LanguageServer, QueryResponse, Readiness},
};
use serde_json::{Value, json};

use super::{
    connection::list,
    findings::{RawAnswer, RawFinding},
    navigation::{is_function, symbol_kind},
    project,
    session::Session,
    survey::{self, SERVER_FAILED},
    text::{self, Text},
};
use crate::{blocking, lock, process::CLOCK};

const MAX_CHECKED: usize = 10;
/// A change that fails leaves its file's text behind, so only this many are kept.
const MAX_KEPT: usize = 64;
const RANKING_TIME: Duration = Duration::from_millis(300);
const OUT_OF_TIME: &str = "time ran out";
const LESS_LIKELY: &str = "they are less likely to depend on the change";

impl Session {
    pub(super) fn keep_text(&mut self, file: &Path, text: Arc<Text>) {
        if self.kept_texts.len() >= MAX_KEPT {
            self.kept_texts.pop_first();
        }
        self.kept_texts.insert(file.into(), text);
    }

    /// The readiness of the answer is `Indexing` if time ran out.
    pub(super) async fn caused_errors(
        &mut self,
        file: &Path,
        deadline: Duration,
    ) -> Result<QueryResponse> {
        // A new file has no kept text.
        let old = self
            .kept_texts
            .remove(file)
            .unwrap_or_else(|| Arc::new(Text::new(String::new())));
        if !self.is_warm || self.is_unversioned() {
            return Ok(QueryResponse::default());
        }
        let new = survey::read(file).await?;
        let mut raw = RawAnswer::default();
        let mut files = self
            .likely_dependents(file, old.clone(), new.clone())
            .await?;
        raw.skip_files(files.len().saturating_sub(MAX_CHECKED), LESS_LIKELY);
        files.truncate(MAX_CHECKED);
        let closed = self.closed_among(&files);

        let first_deadline = deadline - deadline.saturating_sub(CLOCK.now()) / 2;
        let mut broken = Vec::new();
        for other in files {
            match self.errors_in(&other, &mut raw, first_deadline).await {
                Some(errors) if errors.is_empty() => raw.checked_files += 1,
                Some(errors) => broken.push((other, errors)),
                None => {}
            }
        }
        if !broken.is_empty() {
            self.sync_document(file, old);
            for (other, mut errors) in broken {
                let Some(earlier) = self.errors_in(&other, &mut raw, deadline).await else {
                    continue;
                };
                // The message of an old error may quote a type that has changed.
                errors.retain(|error| {
                    !earlier.iter().any(|known| {
                        known.position == error.position && known.finding.code == error.finding.code
                    })
                });
                raw.checked_files += 1;
                raw.findings.extend(errors);
            }
            self.sync_document(file, new);
        }
        for other in closed {
            self.close(&other);
        }
        let readiness = if raw.unchecked_files.contains_key(OUT_OF_TIME) {
            Readiness::Indexing
        } else {
            Readiness::Ready
        };
        self.respond(raw, readiness).await
    }

    /// Returns `None` if the file could not be checked, and notes the reason in `raw`.
    async fn errors_in(
        &mut self,
        file: &Path,
        raw: &mut RawAnswer,
        deadline: Duration,
    ) -> Option<Vec<RawFinding>> {
        let text = survey::read(file).await.ok()?;
        match self.problems_with(file, text, deadline).await {
            Some(Ok(mut problems)) => {
                problems.retain(|problem| problem.finding.kind == "error");
                return Some(problems);
            }
            Some(Err(_)) => raw.skip_files(1, SERVER_FAILED),
            None => raw.skip_files(1, OUT_OF_TIME),
        }
        None
    }

    /// The other sources of the project that may depend on the change, with the most likely first.
    async fn likely_dependents(
        &self,
        file: &Path,
        old: Arc<Text>,
        new: Arc<Text>,
    ) -> Result<Vec<PathBuf>> {
        if old == new {
            return Ok(Vec::new());
        }
        let params = json!({"textDocument": {"uri": text::uri(file)}});
        let outline = self.ask("textDocument/documentSymbol", params);
        let outline = CLOCK
            .timeout_at(CLOCK.now() + RANKING_TIME, outline)
            .await
            .and_then(Result::ok);
        let file = file.to_owned();
        let root = PathBuf::from(&self.started.cwd);
        let watch = self.watch.clone();
        let server = self.server.clone();
        let context = self.context.clone();
        blocking::run(move || {
            let mut sources = Vec::from_iter(lock(&watch).files().filter(|other| {
                project::language(other, &server).is_some()
                    && other.starts_with(&root)
                    && *other != file
            }));
            // If there is no time to read them all, the nearest matter most.
            sources.sort_by_cached_key(|other| {
                Reverse(
                    other
                        .iter()
                        .zip(&file)
                        .take_while(|(one, other)| one == other)
                        .count(),
                )
            });
            let mut words = changed_words(&old.content, &new.content);
            // Other files can depend only on a name that this one declares, or no longer has.
            if let Some(outline) = &outline {
                let mut declared = BTreeSet::new();
                add_declared_words(outline, &mut declared);
                let remaining = BTreeSet::from_iter(words_of(&new.content));
                words.retain(|word| declared.contains(word) || !remaining.contains(word));
            }
            words.extend(module_name(&file, &server));
            let mut ranked = rank(sources, &words);
            ranked.truncate(2 * MAX_CHECKED);
            ranked.retain(|other| {
                !other.is_symlink() && project::root_of(other, &server, &context) == root
            });
            Ok(ranked)
        })
        .await
    }
}

/// The name by which other files import this one.
fn module_name<'a>(file: &'a Path, server: &LanguageServer) -> Option<&'a str> {
    let stem = file.file_stem()?.to_str()?;
    if project::is_language(file, server, "go") || ["__init__", "index", "mod"].contains(&stem) {
        return file.parent()?.file_name()?.to_str();
    }
    Some(stem)
}

/// The recursion is bounded by the JSON parser's depth limit.
fn add_declared_words<'a>(symbols: &'a Value, words: &mut BTreeSet<&'a str>) {
    for symbol in list(symbols) {
        words.extend(words_of(symbol["name"].as_str().unwrap_or_default()));
        if !is_function(symbol_kind(symbol)) {
            add_declared_words(&symbol["children"], words);
        }
    }
}

fn words_of(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character| !text::in_word(character))
        .filter(|word| !word.is_empty())
}

/// The words on the lines that differ, and on the first line of each block that encloses one of those.
fn changed_words<'a>(old: &'a str, new: &'a str) -> BTreeSet<&'a str> {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut words = BTreeSet::new();
    for (text, other) in [(old, new), (new, old)] {
        let mut unmatched = HashMap::<&str, isize>::new();
        for line in text.lines() {
            *unmatched.entry(line).or_default() += 1;
        }
        for line in other.lines() {
            *unmatched.entry(line).or_default() -= 1;
        }
        let mut enclosing: Vec<&str> = Vec::new();
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            // A line that closes a bracket continues the declaration that opened it.
            let depth = indent(line) + usize::from(line.trim_start().starts_with([')', ']']));
            enclosing.retain(|outer| indent(outer) < depth);
            enclosing.push(line);
            if unmatched[line] > 0 {
                words.extend(enclosing.iter().flat_map(|line| words_of(line)));
            }
        }
    }
    words
}

/// Orders the sources that have any of `words`. A word counts for less the more files have it, as keywords do.
fn rank(sources: Vec<PathBuf>, words: &BTreeSet<&str>) -> Vec<PathBuf> {
    let deadline = CLOCK.now() + RANKING_TIME;
    let mut files_with = HashMap::<&str, u32>::new();
    let mut matches = Vec::new();
    for source in sources {
        if let Ok(text) = Text::read(&source) {
            let shared = BTreeSet::from_iter(
                words_of(&text.content).filter_map(|word| words.get(word).copied()),
            );
            for word in &shared {
                *files_with.entry(word).or_default() += 1;
            }
            if !shared.is_empty() {
                matches.push((source, shared));
            }
        }
        if CLOCK.now() >= deadline {
            break;
        }
    }
    matches.sort_by_cached_key(|(_, shared)| {
        let score: u64 = shared
            .iter()
            .map(|word| u64::from(u32::MAX / files_with[word]))
            .sum();
        Reverse(score)
    });
    matches.into_iter().map(|(source, _)| source).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_within_a_declaration_counts_for_its_name() {
        let old = "def first(): pass\n\ndef second(\n    a: int,\n) -> int:\n    pass\n";
        for new in [
            old.replace("a: int", "a: str"),
            old.replace("-> int", "-> str"),
        ] {
            let words = changed_words(old, &new);
            assert!(
                words.contains("second") && !words.contains("first"),
                "{words:?}"
            );
        }
    }
}
