//! Keeps a server in step with the disk.
//!
//! Servers read a changed file in their own time, and never say when they have. So a changed source is also opened, which
//! takes effect at once. For any other change that matters, only a new start is as sure.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use globset::{Glob, GlobSet};
use sandboxd_proto::Result;
use serde_json::{Value, json};

use super::{
    connection::list,
    dialect::Dialect,
    project,
    session::{Document, Session},
    text::{self, Text},
    watch::{Change, Changes},
};
use crate::{blocking, lock};

/// How many files are open at most. After more changes at once, starting again is the quicker way.
const MAX_OPEN: usize = 200;
/// Of files that are no source. After more, they are not looked for one by one.
const MAX_INPUTS: usize = 1000;

impl Session {
    /// Tells the server what has changed, before a question about `subject`. Returns false if it must be started again.
    ///
    /// With `quick`, as for the check around an edit, installed packages that cannot be watched are not listed.
    pub(super) async fn catch_up(&mut self, subject: &Path, quick: bool) -> Result<bool> {
        let (watch, libraries) = (self.watch.clone(), self.libraries.clone());
        let mut outside = self.outside.take();
        let look = move || {
            let changes = lock(&watch).changes()?;
            let linked = if changes.is_empty() {
                Vec::new()
            } else {
                lock(&watch).linked()
            };
            let links_changed = changes
                .iter()
                .any(|(path, change)| *change == Change::Deleted || path.is_symlink());
            let outside_changed = outside.as_mut().is_some_and(|outside| {
                (!quick || outside.is_watched())
                    && outside.has_changed(&lock(&watch), links_changed)
            });
            Ok((
                changes,
                linked,
                outside,
                outside_changed,
                project::library_stamps(&libraries),
            ))
        };
        let seen = blocking::run(look)
            .await
            .ok()
            .filter(|(.., stamps)| !self.is_warm || *stamps == self.library_stamps);
        let Some((changes, linked, outside, false, _)) = seen else {
            return Ok(false);
        };
        self.outside = outside;
        let (mut sources, others): (Vec<_>, Vec<_>) = changes
            .keys()
            .cloned()
            .partition(|path| project::language(path, &self.server).is_some());
        let settings = || {
            self.server
                .project_files
                .iter()
                .chain(self.server.hazards.keys())
        };
        if sources.len() > MAX_OPEN / 2
            || sources.iter().any(|path| {
                self.would_miss(path, changes[path])
                    || linked.iter().any(|target| path.starts_with(target))
            })
            || changes
                .keys()
                .any(|path| settings().any(|name| path.ends_with(name)))
            || self.names_any(others, subject).await?
        {
            return Ok(false);
        }
        self.announce(&changes);
        sources.extend(
            self.documents
                .keys()
                .filter(|path| !lock(&self.watch).follows(path))
                .cloned(),
        );
        if !sources.is_empty() {
            let read = move || {
                Ok(Vec::from_iter(
                    sources.into_iter().map(|path| (Text::read(&path), path)),
                ))
            };
            for (text, path) in blocking::run(read).await? {
                match text {
                    Ok(text) => self.show(&path, Arc::new(text)),
                    Err(_) => self.close(&path),
                }
            }
        }
        Ok(true)
    }

    /// Whether to open this source would not be enough.
    fn would_miss(&self, source: &Path, change: Change) -> bool {
        let within = source.strip_prefix(&self.started.cwd);
        let is_target = |part: &std::ffi::OsStr| {
            ["lib.rs", "main.rs", "bin", "tests", "examples", "benches"]
                .iter()
                .any(|name| part == *name)
        };
        match self.dialect {
            _ if change == Change::Deleted => true,
            // It would take the file for one of another project.
            Dialect::Pyright => within.is_err(),
            Dialect::RustAnalyzer => {
                change == Change::Created && within.unwrap_or(source).iter().any(is_target)
            }
            _ => false,
        }
    }

    /// Whether the project's settings or the files at hand name one of `inputs`, as they would to extend, import or embed it.
    async fn names_any(&self, inputs: Vec<PathBuf>, subject: &Path) -> Result<bool> {
        // For Rust the compiler follows them, and Python's code has none.
        if inputs.is_empty() || self.dialect == Dialect::RustAnalyzer {
            return Ok(false);
        }
        let code = self
            .documents
            .keys()
            .map(PathBuf::as_path)
            .chain([subject])
            .filter(|_| self.dialect != Dialect::Pyright);
        let settings = self
            .server
            .project_files
            .iter()
            .map(|name| Path::new(&self.started.cwd).join(name));
        let files = Vec::from_iter(code.map(Path::to_owned).chain(settings));
        blocking::run(move || {
            let names = Vec::from_iter(
                inputs
                    .iter()
                    .filter(|path| path.extension().is_some())
                    .filter_map(|path| path.file_name()?.to_str()),
            );
            let mut texts = files.iter().filter_map(|file| Text::read(file).ok());
            Ok(names.len() > MAX_INPUTS
                || texts.any(|text| names.iter().any(|name| text.content.contains(name))))
        })
        .await
    }

    fn announce(&mut self, changes: &Changes) {
        if changes.is_empty() {
            return;
        }
        let patterns: Vec<_> = self
            .watchers()
            .iter()
            .filter_map(|pattern| {
                pattern
                    .as_str()
                    .or(pattern["pattern"].as_str())
                    .map(Glob::new)?
                    .ok()
            })
            .collect();
        let patterns = GlobSet::new(patterns).unwrap_or_default();
        let wanted = changes.iter().filter(|(path, _)| {
            patterns.is_match(path) || project::language(path, &self.server).is_some()
        });
        let events: Vec<_> = wanted
            .map(|(path, change)| json!({"uri": text::uri(path), "type": *change as u8}))
            .collect();
        if !events.is_empty() {
            self.clock += 1;
            self.connection.notify(
                "workspace/didChangeWatchedFiles",
                json!({"changes": events}),
            );
        }
    }

    /// The patterns of the files that the server has asked to hear of.
    pub(super) fn watchers(&self) -> Vec<Value> {
        let heard = self.connection.heard();
        heard
            .registered("workspace/didChangeWatchedFiles")
            .flat_map(|options| list(&options["watchers"]))
            .map(|watcher| watcher["globPattern"].clone())
            .collect()
    }

    /// Makes sure that the server has the file open with this text.
    pub(super) fn show(&mut self, path: &Path, text: Arc<Text>) {
        match self.documents.get_mut(path) {
            Some(document) if document.text == text => {}
            Some(document) => {
                self.clock += 1;
                let (named, changes) = (
                    json!({"uri": text::uri(path), "version": self.clock}),
                    json!([{"text": text.content}]),
                );
                self.connection.notify(
                    "textDocument/didChange",
                    json!({"textDocument": named, "contentChanges": changes}),
                );
                *document = Document {
                    text,
                    version: self.clock,
                    diagnosed: None,
                    is_checked: false,
                };
            }
            None => self.open(path, text),
        }
    }

    pub(super) fn open(&mut self, path: &Path, text: Arc<Text>) {
        if let Some((oldest, _)) = self
            .documents
            .iter()
            .min_by_key(|(_, document)| document.version)
            .filter(|_| self.documents.len() >= MAX_OPEN)
        {
            self.close(&oldest.clone());
        }
        self.clock += 1;
        let language = project::language(path, &self.server).unwrap_or(&self.server.name);
        let document = json!({"uri": text::uri(path), "languageId": language, "version": self.clock, "text": text.content});
        self.connection
            .notify("textDocument/didOpen", json!({"textDocument": document}));
        self.documents.insert(
            path.to_owned(),
            Document {
                text,
                version: self.clock,
                diagnosed: None,
                is_checked: false,
            },
        );
    }

    pub(super) fn close(&mut self, path: &Path) {
        if self.documents.remove(path).is_some() {
            self.connection.notify(
                "textDocument/didClose",
                json!({"textDocument": {"uri": text::uri(path)}}),
            );
        }
    }
}
