//! Keeps a server in sync with the files on disk.
//!
//! Servers read a changed file whenever they like, and never say when they have. So a changed source is also opened as
//! a document, which takes effect at once. For any other relevant change, only a restart is equally reliable.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use globset::{Glob, GlobSet};
use sandboxd_proto::Result;
use serde_json::{Value, json};

use super::{
    connection::list,
    dialect::Dialect,
    external::ExternalSources,
    project,
    session::{Document, Session},
    text::{self, Text},
    watch::{Change, Changes, Watch},
};
use crate::{blocking, lock};

/// The maximum number of open documents. If over half as many sources change at once, a restart is quicker.
const MAX_OPEN: usize = 200;
/// If more non-source files than this change at once, the server is restarted without checking each one.
const MAX_INPUTS: usize = 1000;

/// What has happened on disk since the last query.
struct DiskState {
    changes: Changes,
    /// Where the watched symlinks lead. Empty if nothing has changed.
    link_targets: Vec<PathBuf>,
    external: Option<ExternalSources>,
    external_changed: bool,
    library_mtimes: BTreeMap<PathBuf, (i64, i64)>,
}

impl DiskState {
    fn read(
        watch: &Mutex<Watch>,
        mut external: Option<ExternalSources>,
        libraries: &[PathBuf],
        quick: bool,
    ) -> Result<Self> {
        let changes = lock(watch).changes()?;
        let link_targets = if changes.is_empty() {
            Vec::new()
        } else {
            lock(watch).link_targets()
        };
        let links_changed = changes
            .iter()
            .any(|(path, change)| *change == Change::Deleted || path.is_symlink());
        let external_changed = match &mut external {
            Some(external) if !quick || external.is_watched() => {
                external.has_changed(&lock(watch), links_changed)
            }
            _ => false,
        };
        Ok(Self {
            changes,
            link_targets,
            external,
            external_changed,
            library_mtimes: project::library_mtimes(libraries),
        })
    }
}

impl Session {
    /// Tells the server what has changed, before a query about `subject`. Returns false if the server must be
    /// restarted.
    ///
    /// With `quick`, as for the check around an edit, installed packages that cannot be watched are not listed.
    pub(super) async fn sync_changes(&mut self, subject: &Path, quick: bool) -> Result<bool> {
        let watch = self.watch.clone();
        let libraries = self.libraries.clone();
        let external = self.external.take();
        let Ok(disk) =
            blocking::run(move || DiskState::read(&watch, external, &libraries, quick)).await
        else {
            return Ok(false);
        };
        if disk.external_changed || (self.is_warm && disk.library_mtimes != self.library_mtimes) {
            return Ok(false);
        }
        self.external = disk.external;
        let (mut sources, others): (Vec<_>, Vec<_>) = disk
            .changes
            .keys()
            .cloned()
            .partition(|path| project::language(path, &self.server).is_some());
        if self.needs_restart(&sources, &disk.changes, &disk.link_targets)
            || self.mentions_any(others, subject).await?
        {
            return Ok(false);
        }
        self.notify_watched_files(&disk.changes);
        // An open document that is not watched may have changed too.
        for path in self.documents.keys() {
            if !lock(&self.watch).follows(path) {
                sources.push(path.clone());
            }
        }
        self.reload_documents(sources).await?;
        Ok(true)
    }

    /// `sources` are those of the `changes` that are in the server's languages.
    fn needs_restart(
        &self,
        sources: &[PathBuf],
        changes: &Changes,
        link_targets: &[PathBuf],
    ) -> bool {
        if sources.len() > MAX_OPEN / 2 {
            return true;
        }
        for source in sources {
            let is_linked = link_targets.iter().any(|target| source.starts_with(target));
            if is_linked || self.would_miss(source, changes[source]) {
                return true;
            }
        }
        let mut settings_files = self
            .server
            .project_files
            .iter()
            .chain(self.server.hazards.keys());
        settings_files.any(|name| changes.keys().any(|path| path.ends_with(name)))
    }

    /// Sends the server each file's current text, or closes the file if it cannot be read.
    async fn reload_documents(&mut self, paths: Vec<PathBuf>) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let read = move || {
            Ok(Vec::from_iter(
                paths.into_iter().map(|path| (Text::read(&path), path)),
            ))
        };
        for (text, path) in blocking::run(read).await? {
            match text {
                Ok(text) => self.sync_document(&path, Arc::new(text)),
                Err(_) => self.close(&path),
            }
        }
        Ok(())
    }

    /// Whether the server would miss this change even if the source were opened.
    fn would_miss(&self, source: &Path, change: Change) -> bool {
        let within = source.strip_prefix(&self.started.cwd);
        let is_target = |part: &std::ffi::OsStr| {
            ["lib.rs", "main.rs", "bin", "tests", "examples", "benches"]
                .iter()
                .any(|name| part == *name)
        };
        match self.dialect {
            _ if change == Change::Deleted => true,
            // Pyright would treat a file outside the root as part of another project.
            Dialect::Pyright => within.is_err(),
            Dialect::RustAnalyzer => {
                change == Change::Created && within.unwrap_or(source).iter().any(is_target)
            }
            _ => false,
        }
    }

    /// Whether the project's settings, the open documents or `subject` mention the name of one of `inputs`, as they
    /// would to extend, import or embed it.
    async fn mentions_any(&self, inputs: Vec<PathBuf>, subject: &Path) -> Result<bool> {
        // For Rust, the compiler tracks such inputs itself.
        if inputs.is_empty() || self.dialect == Dialect::RustAnalyzer {
            return Ok(false);
        }
        let mut files = Vec::new();
        // Python code cannot import or embed such files.
        if self.dialect != Dialect::Pyright {
            files.extend(self.documents.keys().cloned());
            files.push(subject.to_owned());
        }
        for name in &self.server.project_files {
            files.push(Path::new(&self.started.cwd).join(name));
        }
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

    fn notify_watched_files(&mut self, changes: &Changes) {
        if changes.is_empty() {
            return;
        }
        let mut globs = Vec::new();
        for watcher in self.watchers() {
            // A watcher's pattern is a string, or an object with a base URI and a pattern.
            if let Some(pattern) = watcher.as_str().or(watcher["pattern"].as_str())
                && let Ok(glob) = Glob::new(pattern)
            {
                globs.push(glob);
            }
        }
        let patterns = GlobSet::new(globs).unwrap_or_default();
        let relevant = changes.iter().filter(|(path, _)| {
            patterns.is_match(path) || project::language(path, &self.server).is_some()
        });
        let events: Vec<_> = relevant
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

    /// The patterns of the files that the server has asked to be notified about.
    pub(super) fn watchers(&self) -> Vec<Value> {
        let server_state = self.connection.server_state();
        server_state
            .registered("workspace/didChangeWatchedFiles")
            .flat_map(|options| list(&options["watchers"]))
            .map(|watcher| watcher["globPattern"].clone())
            .collect()
    }

    /// Makes sure that the server has the file open with this text.
    pub(super) fn sync_document(&mut self, path: &Path, text: Arc<Text>) {
        match self.documents.get_mut(path) {
            Some(document) if document.text == text => {}
            Some(document) => {
                self.clock += 1;
                let params = json!({
                    "textDocument": {"uri": text::uri(path), "version": self.clock},
                    "contentChanges": [{"text": text.content}],
                });
                self.connection.notify("textDocument/didChange", params);
                *document = Document::new(text, self.clock);
            }
            None => self.open(path, text),
        }
    }

    pub(super) fn open(&mut self, path: &Path, text: Arc<Text>) {
        if self.documents.len() >= MAX_OPEN
            && let Some((oldest, _)) = self
                .documents
                .iter()
                .min_by_key(|(_, document)| document.version)
        {
            self.close(&oldest.clone());
        }
        self.clock += 1;
        let language = project::language(path, &self.server).unwrap_or(&self.server.name);
        let document = json!({"uri": text::uri(path), "languageId": language, "version": self.clock, "text": text.content});
        self.connection
            .notify("textDocument/didOpen", json!({"textDocument": document}));
        self.documents
            .insert(path.to_owned(), Document::new(text, self.clock));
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
