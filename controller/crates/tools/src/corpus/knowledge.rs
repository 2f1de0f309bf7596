//! Searches the operator's knowledge directories. Each search first reindexes the files that have changed.

use std::{
    collections::{BTreeMap, HashMap},
    fs::Metadata,
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use sandboxctl_host::{blocking, store::Store, time::now_ms};
use sandboxd_proto::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Corpora,
    directories::{self, DecodedText, WalkEntry},
    index::{Document, SearchIndex},
    passages::{self, Passage},
};
use crate::model::Model;

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_TOTAL_BYTES: usize = 512 << 20;
const MAX_FILE_WARNINGS: usize = 5;
/// File timestamps are coarse. A file that changed this recently may change again and keep the same timestamp.
const TIMESTAMP_GRANULARITY_MS: i64 = 50;

#[derive(Serialize)]
pub struct Hit {
    file: String,
    line: usize,
    end_line: usize,
    text: String,
}

/// The result of a knowledge search.
pub struct KnowledgeResults {
    pub passages: Vec<Hit>,
    /// Says which files were skipped, and whether embeddings were missing.
    warnings: Vec<String>,
    file_count: usize,
}

impl KnowledgeResults {
    /// Formats the result for a model.
    pub fn text(&self) -> String {
        let mut output = String::new();
        for hit in &self.passages {
            output += &format!("{}:{}\n{}\n\n", hit.file, hit.line, hit.text);
        }
        if self.passages.is_empty() {
            output += &format!(
                "[No passage in {} files has those words. Try others]\n",
                self.file_count
            );
        }
        for warning in &self.warnings {
            output += &format!("[{warning}]\n");
        }
        output.trim_end().into()
    }

    pub fn data(&self) -> Value {
        json!({"passages": self.passages, "complete": self.warnings.is_empty()})
    }
}

impl Corpora {
    /// Searches the files below `roots`. `embedder` is an embedding model, and the store that caches its results.
    pub async fn search(
        &self,
        roots: &[PathBuf],
        query: &str,
        limit: usize,
        embedder: Option<(Model<'_>, &Store)>,
    ) -> Result<KnowledgeResults> {
        self.check(roots)?;
        let index = self.knowledge.get_or_default(roots.to_vec());
        let mut index = index.lock_owned().await;
        let roots = roots.to_vec();
        let mut index = blocking(move || {
            index.refresh(&roots)?;
            Ok(index)
        })
        .await?;
        let file_count = index.files.len();
        let mut warnings = index.file_warnings();
        let results = index
            .passages
            .search(query, limit, |_| true, embedder)
            .await;
        if let Some(warning) = results.warning {
            warnings.push(warning);
        }
        Ok(KnowledgeResults {
            passages: results
                .hits
                .into_iter()
                .map(IndexedPassage::to_hit)
                .collect(),
            warnings,
            file_count,
        })
    }
}

#[derive(Default)]
pub(super) struct KnowledgeIndex {
    passages: SearchIndex<IndexedPassage>,
    files: HashMap<PathBuf, IndexedFile>,
    total_bytes: usize,
    /// For each file that is not fully indexed, by display name, the reason.
    problems: BTreeMap<Arc<str>, String>,
    /// Counts the calls of [`Self::refresh`].
    generation: u64,
}

struct IndexedFile {
    /// `None` if the file must be read again at the next refresh.
    fingerprint: Option<Fingerprint>,
    last_seen_generation: u64,
    display_name: Arc<str>,
    /// The positions of the file's passages in the index.
    positions: Range<usize>,
    bytes: usize,
}

/// The metadata that shows whether a file has changed.
#[derive(Clone, Copy, PartialEq)]
struct Fingerprint {
    inode: u64,
    size: u64,
    ctime_seconds: i64,
    ctime_nanoseconds: i64,
}

impl Fingerprint {
    fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            size: metadata.len(),
            ctime_seconds: metadata.ctime(),
            ctime_nanoseconds: metadata.ctime_nsec(),
        }
    }

    fn ctime_ms(&self) -> i64 {
        self.ctime_seconds * 1000 + self.ctime_nanoseconds / 1_000_000
    }
}

struct IndexedPassage {
    file_name: Arc<str>,
    file_text: Arc<str>,
    passage: Passage,
}

impl IndexedPassage {
    fn to_hit(&self) -> Hit {
        Hit {
            file: self.file_name.to_string(),
            line: self.passage.first_line,
            end_line: self.passage.last_line,
            text: self.body().into(),
        }
    }
}

impl Document for IndexedPassage {
    fn title(&self) -> &str {
        &self.passage.title
    }

    fn body(&self) -> &str {
        &self.file_text[self.passage.bytes.clone()]
    }
}

impl KnowledgeIndex {
    /// Indexes new and changed files, and removes deleted ones.
    fn refresh(&mut self, roots: &[PathBuf]) -> Result<()> {
        if self.passages.needs_rebuild() {
            *self = Self::default();
        }
        self.generation += 1;
        let stable_before_ms = now_ms() - TIMESTAMP_GRANULARITY_MS;
        for root in roots {
            for WalkEntry { path, metadata } in directories::walk(root)? {
                let fingerprint = metadata.as_ref().ok().map(Fingerprint::of);
                if let Some(file) = self.files.get_mut(&path) {
                    let is_in_earlier_root = file.last_seen_generation == self.generation;
                    let is_unchanged = fingerprint.is_some() && file.fingerprint == fingerprint;
                    if is_in_earlier_root || is_unchanged {
                        file.last_seen_generation = self.generation;
                        continue;
                    }
                }
                let stable_fingerprint =
                    fingerprint.filter(|fingerprint| fingerprint.ctime_ms() < stable_before_ms);
                self.index_file(&path, display_name(root, &path), stable_fingerprint);
            }
        }
        let mut deleted = Vec::new();
        for (path, file) in &self.files {
            if file.last_seen_generation != self.generation {
                deleted.push(path.clone());
            }
        }
        for path in &deleted {
            self.remove_file(path);
        }
        Ok(())
    }

    fn remove_file(&mut self, path: &Path) {
        let Some(file) = self.files.remove(path) else {
            return;
        };
        for position in file.positions {
            self.passages.remove(position);
        }
        self.problems.remove(&file.display_name);
        self.total_bytes -= file.bytes;
    }

    fn index_file(
        &mut self,
        path: &Path,
        display_name: Arc<str>,
        mut fingerprint: Option<Fingerprint>,
    ) {
        self.remove_file(path);
        let content = if self.total_bytes > MAX_TOTAL_BYTES {
            // There may be room at the next refresh.
            fingerprint = None;
            Err("lies past the first 512 MiB".into())
        } else {
            read_plain_text(path)
        };
        let text: Arc<str> = match content {
            Ok(DecodedText { text, is_malformed }) => {
                if is_malformed {
                    let problem =
                        "is not UTF-8, so only its plain ASCII words are found. Save it as UTF-8";
                    self.problems.insert(display_name.clone(), problem.into());
                }
                text.into()
            }
            Err(problem) => {
                let problem = format!("is not searched: it {problem}");
                self.problems.insert(display_name.clone(), problem);
                Arc::default()
            }
        };
        let first_position = self.passages.next_position();
        let file_stem = path.file_stem().unwrap_or_default().to_string_lossy();
        for passage in passages::split(&file_stem, &text) {
            self.passages.add(IndexedPassage {
                file_name: display_name.clone(),
                file_text: text.clone(),
                passage,
            });
        }
        self.total_bytes += text.len();
        let file = IndexedFile {
            fingerprint,
            last_seen_generation: self.generation,
            display_name,
            positions: first_position..self.passages.next_position(),
            bytes: text.len(),
        };
        self.files.insert(path.into(), file);
    }

    fn file_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (name, problem) in self.problems.iter().take(MAX_FILE_WARNINGS) {
            warnings.push(format!("{name} {problem}"));
        }
        if self.problems.len() > MAX_FILE_WARNINGS {
            let unlisted = self.problems.len() - MAX_FILE_WARNINGS;
            warnings.push(format!("{unlisted} more files are not searched whole"));
        }
        warnings
    }
}

/// Returns `path` from the root's own name onward, without control characters.
fn display_name(root: &Path, path: &Path) -> Arc<str> {
    let base = root.parent().unwrap_or(root);
    let relative = path.strip_prefix(base).unwrap_or(path);
    relative
        .to_string_lossy()
        .replace(char::is_control, "?")
        .into()
}

/// An error is a phrase, as from [`directories::read_file`].
fn read_plain_text(path: &Path) -> Result<DecodedText, String> {
    let decoded = directories::decode_text(&directories::read_file(path, MAX_FILE_BYTES)?);
    if decoded.text.contains('\0') || decoded.text.starts_with("%PDF-") {
        return Err("is not plain text".into());
    }
    Ok(decoded)
}
