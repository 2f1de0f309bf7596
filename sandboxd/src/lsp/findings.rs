//! Converts a server's findings to the caller's lines and columns, adds their source, and limits them to one message.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use sandboxd_proto::daemon::{Finding, QueryResponse, RenamedFile};
use serde_json::Value;

use super::text::Text;

pub(super) const MAX_FINDINGS: usize = 500;
const MAX_MESSAGE: usize = 2000;
const MAX_HOVER: usize = 256 << 10;

/// An answer, in the server's positions.
#[derive(Default)]
pub(super) struct RawAnswer {
    pub findings: Vec<RawFinding>,
    pub text: String,
    pub uncompiled: bool,
    /// Nothing ties the list of problems to the content that was asked about.
    pub unversioned: bool,
    pub complaint: String,
    pub renamed_files: Vec<RenamedFile>,
    pub checked_files: u64,
    /// How many files were not checked, for each reason.
    pub unchecked_files: BTreeMap<String, u64>,
}

pub(super) struct RawFinding {
    /// The file, or `Err` with a URI that does not name a file.
    pub path: Result<PathBuf, String>,
    /// The zero-based line and UTF-16 column.
    pub position: (u64, u64),
    pub finding: Finding,
}

impl RawFinding {
    fn resolve(self, texts: &mut TextCache) -> Finding {
        let (line, utf16_column) = self.position;
        let text = match &self.path {
            Ok(path) => texts.get(path),
            Err(_) => None,
        };
        let (line, column, source) = match text {
            Some(text) => text.locate(line, utf16_column),
            None => (
                (line as u32).saturating_add(1),
                (utf16_column as u32).saturating_add(1),
                String::new(),
            ),
        };
        let path = match self.path {
            // Symlinks are resolved, because the controller's path rules apply to their targets.
            Ok(path) => path
                .canonicalize()
                .unwrap_or(path)
                .to_string_lossy()
                .into_owned(),
            Err(uri) => uri,
        };
        Finding {
            path: truncate(&path, 1024),
            line,
            column,
            source,
            text: truncate(&self.finding.text, MAX_MESSAGE),
            code: truncate(&self.finding.code, 100),
            ..self.finding
        }
    }

    pub(super) fn new(path: Result<PathBuf, String>, range: &Value, finding: Finding) -> Self {
        let line = range["start"]["line"].as_u64().unwrap_or(0);
        let utf16_column = range["start"]["character"].as_u64().unwrap_or(0);
        Self {
            path,
            position: (line, utf16_column),
            finding,
        }
    }
}

/// Provides the text of files, and remembers the last one, since findings in one file are usually adjacent.
struct TextCache {
    open: BTreeMap<PathBuf, Arc<Text>>,
    last: Option<(PathBuf, Option<Arc<Text>>)>,
}

impl TextCache {
    fn get(&mut self, path: &Path) -> Option<Arc<Text>> {
        if let Some((last_path, text)) = &self.last
            && last_path == path
        {
            return text.clone();
        }
        self.last = None;
        let text = match self.open.get(path) {
            Some(text) => Some(text.clone()),
            None => Text::read(path).ok().map(Arc::new),
        };
        self.last = Some((path.to_owned(), text.clone()));
        text
    }
}

fn truncate(text: &str, max_bytes: usize) -> String {
    text[..text.floor_char_boundary(max_bytes)].to_owned()
}

impl RawAnswer {
    pub(super) fn skip_files(&mut self, count: usize, reason: &str) {
        if count > 0 {
            *self.unchecked_files.entry(reason.into()).or_default() += count as u64;
        }
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.findings
            .iter()
            .take(MAX_FINDINGS)
            .filter_map(|found| found.path.as_deref().ok())
    }

    /// Builds the response. `open` holds the text that the server was sent for open files. Other files are read from
    /// disk.
    pub(super) fn into_response(self, open: BTreeMap<PathBuf, Arc<Text>>) -> QueryResponse {
        let omitted = self.findings.len().saturating_sub(MAX_FINDINGS) as u64;
        let mut texts = TextCache { open, last: None };
        let findings = self
            .findings
            .into_iter()
            .take(MAX_FINDINGS)
            .map(|finding| finding.resolve(&mut texts))
            .collect();
        QueryResponse {
            findings,
            omitted,
            text: truncate(&self.text, MAX_HOVER),
            uncompiled: self.uncompiled,
            unversioned: self.unversioned,
            complaint: truncate(self.complaint.trim(), MAX_MESSAGE),
            renamed_files: self.renamed_files,
            checked_files: self.checked_files,
            unchecked_files: self.unchecked_files,
            ..Default::default()
        }
    }
}
