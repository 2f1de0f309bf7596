//! Texts that are searched on the host: memories, and the operator's files.
//!
//! A [`Corpus`] is held in memory, and is made from the store or the files at its first search. [`Corpora`] keeps those that
//! were used last.

mod folders;
mod knowledge;
mod memories;
mod passages;
mod skills;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use sandboxctl_host::{
    home::Home,
    lock,
    store::{MemoryScope, Store},
};
use sandboxd_proto::Result;

pub use self::{knowledge::Found, memories::Memory, skills::Skill};
use self::{knowledge::Knowledge, memories::Recall};
use crate::{model::Model, rank, rank::Keywords};

const MAX_KEPT: usize = 32;
/// How long one search spends on embeddings that are missing. The next goes on with the rest.
const CATCHING_UP: Duration = Duration::from_secs(20);

type Slot<T> = Arc<tokio::sync::Mutex<T>>;

pub struct Corpora {
    /// What no model may read.
    private: Vec<(PathBuf, &'static str)>,
    knowledge: Mutex<Vec<(Vec<PathBuf>, Slot<Knowledge>)>>,
    memories: Mutex<Vec<(MemoryScope, Slot<Recall>)>>,
}

impl Corpora {
    pub fn new(home: &Home) -> Self {
        Self {
            private: home.private(),
            knowledge: Mutex::default(),
            memories: Mutex::default(),
        }
    }
}

/// The one of `key`. Of too many, that which was used longest ago goes, unless it is in use.
fn slot<Key: PartialEq, T: Default>(all: &Mutex<Vec<(Key, Slot<T>)>>, key: Key) -> Slot<T> {
    let mut all = lock(all);
    let slot = all
        .iter()
        .position(|(own, _)| *own == key)
        .map(|place| all.remove(place).1)
        .unwrap_or_default();
    if let Some(oldest) = all
        .iter()
        .position(|(_, other)| Arc::strong_count(other) == 1)
        .filter(|_| all.len() >= MAX_KEPT)
    {
        all.remove(oldest);
    }
    all.push((key, slot.clone()));
    slot
}

trait Text {
    /// What it is about, and what it says.
    fn parts(&self) -> [&str; 2];
}

struct Corpus<T> {
    /// One that is gone leaves its place empty.
    texts: Vec<Option<T>>,
    gone: usize,
    keywords: Keywords,
    /// For the first so many places, by `model`.
    vectors: Vec<Vec<f32>>,
    model: String,
}

impl<T> Default for Corpus<T> {
    fn default() -> Self {
        Self {
            texts: Vec::new(),
            gone: 0,
            keywords: Keywords::default(),
            vectors: Vec::new(),
            model: String::new(),
        }
    }
}

impl<T: Text> Corpus<T> {
    /// Returns its place.
    fn add(&mut self, text: T) -> usize {
        self.keywords.add(text.parts().map(|part| (part, 1.0)));
        self.texts.push(Some(text));
        self.texts.len() - 1
    }

    fn remove(&mut self, place: usize) {
        self.keywords.remove(place);
        self.gone += usize::from(self.texts[place].take().is_some());
    }

    /// It would be smaller and quicker if it were made anew.
    fn is_worn(&self) -> bool {
        self.gone > 1000 + self.texts.len() / 2
    }

    /// By words, and with a model also by meaning. With them comes what fell short, if anything did.
    async fn search(
        &mut self,
        query: &str,
        most: usize,
        wanted: impl Fn(&T) -> bool,
        model: Option<(Model<'_>, &Store)>,
    ) -> (Vec<&T>, Option<String>) {
        let (mut scores, mut least, mut gap) = (self.keywords.scores(query), 0.0, None);
        if let Some((model, store)) = model.filter(|_| self.texts.len() > self.gone) {
            match model.promptly(self.likeness(query, &model, store)).await {
                Ok(by_meaning) => {
                    let missing = self.texts.len() - self.vectors.len();
                    gap = (missing > 0).then(|| {
                        format!(
                            "{missing} have no embedding yet, and are found only by their words. Each search makes more"
                        )
                    });
                    (scores, least) = (rank::blend(&scores, &by_meaning), f32::MIN);
                }
                Err(failure) => gap = Some(format!("only keywords were used: {}", failure.message)),
            }
        }
        let fitting = scores.into_iter().enumerate().filter(|(place, score)| {
            *score > least && self.texts[*place].as_ref().is_some_and(&wanted)
        });
        (
            rank::best(fitting, most)
                .into_iter()
                .filter_map(|place| self.texts[place].as_ref())
                .collect(),
            gap,
        )
    }

    /// A text that has no embedding counts as average.
    async fn likeness(
        &mut self,
        query: &str,
        model: &Model<'_>,
        store: &Store,
    ) -> Result<Vec<f32>> {
        if self.model != model.identity() {
            (self.vectors, self.model) = (Vec::new(), model.identity());
        }
        let (asked, start) = (model.embed(&[query]).await?.concat(), Instant::now());
        while self.vectors.len() < self.texts.len() && start.elapsed() < CATCHING_UP {
            let batch = Vec::from_iter(
                self.texts[self.vectors.len()..]
                    .iter()
                    .take(64)
                    .map(|text| Some(text.as_ref()?.parts().join("\n"))),
            );
            let mut new = model
                .embed_once(
                    &Vec::from_iter(batch.iter().flatten().map(String::as_str)),
                    store,
                )
                .await?
                .into_iter();
            self.vectors.extend(
                batch
                    .iter()
                    .map(|text| text.as_ref().and_then(|_| new.next()).unwrap_or_default()),
            );
            tokio::task::yield_now().await;
        }
        let mut scores = model.compare(&asked, &self.vectors)?;
        scores.resize(
            self.texts.len(),
            scores.iter().sum::<f32>() / scores.len().max(1) as f32,
        );
        Ok(scores)
    }
}
