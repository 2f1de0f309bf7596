//! An index of the operator's files. Each search first looks at what has changed.

use std::{
    collections::{BTreeMap, HashMap},
    fs::Metadata,
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use sandboxctl_host::{blocking, stamp, store::Store};
use sandboxd_proto::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Corpora, Corpus, Text, folders,
    passages::{self, Passage},
    slot,
};
use crate::model::Model;

const MAX_FILE: u64 = 64 << 20;
const MAX_TOTAL: usize = 512 << 20;
/// How many files a note names.
const MAX_NAMED: usize = 5;
/// A file's times have a grain, so one that has changed this lately may change again and keep them.
const GRAIN_MS: i64 = 50;

#[derive(Default)]
pub(super) struct Knowledge {
    corpus: Corpus<Placed>,
    files: HashMap<PathBuf, Indexed>,
    bytes: usize,
    /// For each file that is not searched whole, why.
    flaws: BTreeMap<Arc<str>, String>,
    /// How many times it has looked.
    round: u64,
}

struct Indexed {
    /// Absent where it must be read again.
    stamp: Option<(u64, u64, i64, i64)>,
    seen_in: u64,
    name: Arc<str>,
    places: Range<usize>,
    bytes: usize,
}

struct Placed {
    name: Arc<str>,
    text: Arc<str>,
    passage: Passage,
}

impl Text for Placed {
    fn parts(&self) -> [&str; 2] {
        [&self.passage.title, &self.text[self.passage.bytes.clone()]]
    }
}

#[derive(Serialize)]
pub struct Hit {
    file: String,
    line: usize,
    end_line: usize,
    text: String,
}

pub struct Found {
    pub passages: Vec<Hit>,
    /// What was not searched, or not in every way.
    pub gaps: Vec<String>,
    files: usize,
}

impl Found {
    pub fn text(&self) -> String {
        let hits = self.passages.iter().map(
            |Hit {
                 file, line, text, ..
             }| format!("{file}:{line}\n{text}\n\n"),
        );
        let none = self.passages.is_empty().then(|| {
            format!(
                "No passage in {} files has those words. Try others",
                self.files
            )
        });
        hits.chain(
            none.iter()
                .chain(&self.gaps)
                .map(|note| format!("[{note}]\n")),
        )
        .collect::<String>()
        .trim_end()
        .into()
    }

    pub fn data(&self) -> Value {
        json!({"passages": self.passages, "complete": self.gaps.is_empty()})
    }
}

impl Corpora {
    pub async fn search(
        &self,
        roots: &[PathBuf],
        query: &str,
        most: usize,
        model: Option<(Model<'_>, &Store)>,
    ) -> Result<Found> {
        self.check(roots)?;
        let (mut knowledge, roots) = (
            slot(&self.knowledge, roots.to_vec()).lock_owned().await,
            roots.to_vec(),
        );
        let mut knowledge = blocking(move || knowledge.follow(&roots).map(|()| knowledge)).await?;
        let (files, flaws) = (knowledge.files.len(), &knowledge.flaws);
        let more = flaws
            .len()
            .checked_sub(MAX_NAMED + 1)
            .map(|more| format!("{} more files are not searched whole", more + 1));
        let mut gaps = Vec::from_iter(
            flaws
                .iter()
                .take(MAX_NAMED)
                .map(|(name, why)| format!("{name} {why}"))
                .chain(more),
        );
        let (hits, gap) = knowledge.corpus.search(query, most, |_| true, model).await;
        gaps.extend(gap);
        let hit = |placed: &Placed| Hit {
            file: placed.name.to_string(),
            line: placed.passage.lines.0,
            end_line: placed.passage.lines.1,
            text: placed.parts()[1].into(),
        };
        Ok(Found {
            passages: hits.into_iter().map(hit).collect(),
            gaps,
            files,
        })
    }
}

impl Knowledge {
    fn follow(&mut self, roots: &[PathBuf]) -> Result<()> {
        if self.corpus.is_worn() {
            *self = Self::default();
        }
        self.round += 1;
        let settled = stamp::now_ms() - GRAIN_MS;
        let stamp =
            |facts: &Metadata| (facts.ino(), facts.len(), facts.ctime(), facts.ctime_nsec());
        for root in roots {
            for (path, facts) in folders::walk(root)? {
                let stamp = facts.ok().as_ref().map(stamp);
                match self.files.get_mut(&path) {
                    Some(known)
                        if known.seen_in == self.round
                            || stamp.is_some() && known.stamp == stamp =>
                    {
                        known.seen_in = self.round
                    }
                    _ => {
                        let name = path
                            .strip_prefix(root.parent().unwrap_or(root))
                            .unwrap_or(&path)
                            .to_string_lossy();
                        let stamp = stamp.filter(|(.., seconds, nanoseconds)| {
                            seconds * 1000 + nanoseconds / 1_000_000 < settled
                        });
                        self.read(&path, name.replace(char::is_control, "?").into(), stamp);
                    }
                }
            }
        }
        let gone = Vec::from_iter(
            self.files
                .iter()
                .filter(|(_, file)| file.seen_in != self.round)
                .map(|(path, _)| path.clone()),
        );
        gone.iter().for_each(|path| self.forget(path));
        Ok(())
    }

    fn forget(&mut self, path: &Path) {
        if let Some(Indexed {
            name,
            places,
            bytes,
            ..
        }) = self.files.remove(path)
        {
            places.for_each(|place| self.corpus.remove(place));
            self.flaws.remove(&name);
            self.bytes -= bytes;
        }
    }

    fn read(&mut self, path: &Path, name: Arc<str>, mut stamp: Option<(u64, u64, i64, i64)>) {
        self.forget(path);
        let read = if self.bytes > MAX_TOTAL {
            stamp = None;
            Err("lies past the first 512 MiB".into())
        } else {
            folders::read(path, MAX_FILE)
        };
        let (text, flaw) = match read.map(|bytes| folders::text(&bytes)) {
            Err(why) => (String::new(), Some(format!("is not searched: it {why}"))),
            Ok((text, _)) if text.contains('\0') || text.starts_with("%PDF-") => (
                String::new(),
                Some("is not searched: it is not plain text".into()),
            ),
            Ok((text, malformed)) => (
                text,
                malformed.then(|| {
                    "is not UTF-8, so only its plain ASCII words are found. Save it as UTF-8".into()
                }),
            ),
        };
        let (text, first) = (Arc::<str>::from(text), self.corpus.texts.len());
        for passage in passages::cut(
            &path.file_stem().unwrap_or_default().to_string_lossy(),
            &text,
        ) {
            self.corpus.add(Placed {
                name: name.clone(),
                text: text.clone(),
                passage,
            });
        }
        self.flaws.extend(flaw.map(|flaw| (name.clone(), flaw)));
        self.bytes += text.len();
        self.files.insert(
            path.into(),
            Indexed {
                stamp,
                seen_in: self.round,
                name,
                places: first..self.corpus.texts.len(),
                bytes: text.len(),
            },
        );
    }
}
