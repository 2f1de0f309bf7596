//! An in-memory search index that ranks by keywords and, given a model, also by embeddings.

use std::time::{Duration, Instant};

use sandboxctl_host::store::Store;
use sandboxctl_ranking::{self as ranking, KeywordIndex};
use sandboxd_proto::Result;

use crate::model::Model;

/// How long one search spends on missing embeddings. The next search continues with the rest.
const BACKFILL_TIME: Duration = Duration::from_secs(20);
const BACKFILL_BATCH_SIZE: usize = 64;

pub(super) trait Document {
    fn title(&self) -> &str;
    fn body(&self) -> &str;
}

/// Identifies each document by its position in the order of insertion.
pub(super) struct SearchIndex<T> {
    /// A removed document leaves `None`, so that positions stay valid.
    documents: Vec<Option<T>>,
    removed_count: usize,
    keywords: KeywordIndex,
    /// The embeddings of a prefix of `documents`. Empty for a document that was removed before it was embedded.
    embeddings: Vec<Vec<f32>>,
    /// The [`Model::identity`] of the model that made `embeddings`.
    model_identity: String,
}

pub(super) struct SearchResults<'a, T> {
    /// Best first.
    pub hits: Vec<&'a T>,
    /// Says why embeddings were not used, or not for every document.
    pub warning: Option<String>,
}

impl<T> Default for SearchIndex<T> {
    fn default() -> Self {
        Self {
            documents: Vec::new(),
            removed_count: 0,
            keywords: KeywordIndex::default(),
            embeddings: Vec::new(),
            model_identity: String::new(),
        }
    }
}

impl<T: Document> SearchIndex<T> {
    /// Returns the document's position.
    pub(super) fn add(&mut self, document: T) -> usize {
        let position = self.next_position();
        self.keywords
            .add([(document.title(), 1.0), (document.body(), 1.0)]);
        self.documents.push(Some(document));
        position
    }

    pub(super) fn next_position(&self) -> usize {
        self.documents.len()
    }

    pub(super) fn remove(&mut self, position: usize) {
        self.keywords.remove(position);
        if self.documents[position].take().is_some() {
            self.removed_count += 1;
        }
    }

    pub(super) fn last_added_first(&self) -> impl Iterator<Item = &T> {
        self.documents.iter().rev().flatten()
    }

    /// Whether so many documents were removed that a new index would be much smaller and faster.
    pub(super) fn needs_rebuild(&self) -> bool {
        self.removed_count > 1000 + self.documents.len() / 2
    }

    /// Returns the best matches that pass `filter`. Falls back to keywords alone if the embedding model fails.
    pub(super) async fn search(
        &mut self,
        query: &str,
        limit: usize,
        filter: impl Fn(&T) -> bool,
        embedder: Option<(Model<'_>, &Store)>,
    ) -> SearchResults<'_, T> {
        let mut scores = self.keywords.scores(query);
        // By keywords alone, a document must match at least one. With embeddings, every document is a candidate.
        let mut threshold = 0.0;
        let mut warning = None;
        let has_documents = self.documents.len() > self.removed_count;
        if has_documents && let Some((model, store)) = embedder {
            match model
                .with_search_timeout(self.semantic_scores(query, &model, store))
                .await
            {
                Ok(semantic_scores) => {
                    scores = ranking::blend(&scores, &semantic_scores);
                    threshold = f32::MIN;
                    let missing = self.documents.len() - self.embeddings.len();
                    if missing > 0 {
                        warning = Some(format!(
                            "{missing} have no embedding yet, and are found only by their words. Each search makes more"
                        ));
                    }
                }
                Err(failure) => {
                    warning = Some(format!("only keywords were used: {}", failure.message))
                }
            }
        }
        let candidates = scores.into_iter().enumerate().filter(|&(position, score)| {
            score > threshold && self.documents[position].as_ref().is_some_and(&filter)
        });
        let hits = ranking::best(candidates, limit)
            .into_iter()
            .filter_map(|position| self.documents[position].as_ref())
            .collect();
        SearchResults { hits, warning }
    }

    /// Scores every position. A document that has no embedding yet gets the average score.
    async fn semantic_scores(
        &mut self,
        query: &str,
        model: &Model<'_>,
        store: &Store,
    ) -> Result<Vec<f32>> {
        let identity = model.identity();
        if self.model_identity != identity {
            self.embeddings = Vec::new();
            self.model_identity = identity;
        }
        let query_embedding = model.embed(&[query]).await?.concat();
        let start = Instant::now();
        while self.embeddings.len() < self.documents.len() && start.elapsed() < BACKFILL_TIME {
            self.embed_next_batch(model, store).await?;
            tokio::task::yield_now().await;
        }
        let mut scores = model.compare(&query_embedding, &self.embeddings)?;
        let average = scores.iter().sum::<f32>() / scores.len().max(1) as f32;
        scores.resize(self.documents.len(), average);
        Ok(scores)
    }

    async fn embed_next_batch(&mut self, model: &Model<'_>, store: &Store) -> Result<()> {
        let start = self.embeddings.len();
        let end = self.documents.len().min(start + BACKFILL_BATCH_SIZE);
        let mut texts = Vec::new();
        for document in self.documents[start..end].iter().flatten() {
            texts.push(format!("{}\n{}", document.title(), document.body()));
        }
        let texts: Vec<_> = texts.iter().map(String::as_str).collect();
        let mut embeddings = model.embed_cached(&texts, store).await?.into_iter();
        for document in &self.documents[start..end] {
            let embedding = match document {
                Some(_) => embeddings.next().unwrap_or_default(),
                None => Vec::new(),
            };
            self.embeddings.push(embedding);
        }
        Ok(())
    }
}
