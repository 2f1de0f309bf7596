//! Requests, caches and compares embeddings. Every vector is normalized to unit length.

use std::time::Duration;

use sandboxctl_host::{secrets::Redactor, store::Store};
use sandboxd_proto::{Reason, Result};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Model;

/// Small servers refuse larger batches.
const BATCH_SIZE: usize = 32;
/// Most small models ignore any text past this.
const MAX_INPUT_BYTES: usize = 2000;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct EmbeddingsResponse {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl Model<'_> {
    /// Returns a cache key that differs between any two models whose embeddings cannot be compared.
    pub fn identity(&self) -> String {
        let endpoint = self.endpoint;
        json!([endpoint.base_url, endpoint.name, endpoint.parameters]).to_string()
    }

    /// Limits the embedding step of a search to a minute, so that the search can fall back to keywords.
    pub async fn with_search_timeout<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        match tokio::time::timeout(SEARCH_TIMEOUT, step).await {
            Ok(result) => result,
            Err(_) => Err(Reason::TimedOut
                .because(format!(
                    "the embeddings of {} took more than a minute",
                    self.endpoint.name
                ))
                .hint("try again: the embeddings received so far are cached")),
        }
    }

    /// Returns one embedding for each text, in order.
    pub async fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let redactor = self.secrets.redactor();
        let mut vectors = Vec::with_capacity(texts.len());
        for batch in texts.chunks(BATCH_SIZE) {
            let input: Vec<_> = batch
                .iter()
                .map(|text| prepare_input(text, &redactor))
                .collect();
            let body = json!({"input": input, "encoding_format": "float"});
            let response = self.post(&["embeddings"], body).await?;
            let EmbeddingsResponse { mut data } = self.read_json(response).await?;
            data.sort_by_key(|item| item.index);
            if data.len() != batch.len() || data.iter().any(|item| item.embedding.is_empty()) {
                return Err(self.malformed_response());
            }
            for item in data {
                vectors.push(normalize(item.embedding));
            }
        }
        Ok(vectors)
    }

    /// Returns the cosine similarity of each vector to `query`. An empty vector, which stands for no text, scores 0.
    pub fn compare(&self, query: &[f32], vectors: &[Vec<f32>]) -> Result<Vec<f32>> {
        let has_other_size = |vector: &Vec<f32>| !vector.is_empty() && vector.len() != query.len();
        if vectors.iter().any(has_other_size) {
            return Err(Reason::Rejected
                .because(format!(
                    "the model {} now gives embeddings of another size",
                    self.endpoint.name
                ))
                .hint("give the new model a name of its own in the profile"));
        }
        Ok(vectors
            .iter()
            .map(|vector| sandboxctl_ranking::cosine_similarity(vector, query))
            .collect())
    }

    /// Like [`Self::embed`], with `store` as a cache. Stores each batch as it arrives, so a timeout loses little.
    pub async fn embed_cached(&self, texts: &[&str], store: &Store) -> Result<Vec<Vec<f32>>> {
        let model_hasher = Sha256::new().chain_update(self.identity());
        let keys: Vec<[u8; 32]> = texts
            .iter()
            .map(|text| model_hasher.clone().chain_update(text).finalize().into())
            .collect();
        let mut vectors = store.embeddings(&keys)?;
        let missing: Vec<_> = (0..texts.len())
            .filter(|index| vectors[*index].is_none())
            .collect();
        for indexes in missing.chunks(BATCH_SIZE) {
            let batch: Vec<_> = indexes.iter().map(|index| texts[*index]).collect();
            let embedded = self.embed(&batch).await?;
            store.put_embeddings(indexes.iter().map(|index| keys[*index]).zip(&embedded))?;
            for (index, vector) in indexes.iter().zip(embedded) {
                vectors[*index] = Some(vector);
            }
        }
        Ok(vectors.into_iter().flatten().collect())
    }
}

/// Replaces a blank text with a placeholder. Redacts before it truncates, since half a secret would not be recognized.
fn prepare_input(text: &str, redactor: &Redactor) -> String {
    let text = if text.trim().is_empty() { "-" } else { text };
    let text = redactor.text(text);
    text[..text.floor_char_boundary(MAX_INPUT_BYTES)].to_owned()
}

fn normalize(mut vector: Vec<f32>) -> Vec<f32> {
    let sum_of_squares: f32 = vector.iter().map(|value| value * value).sum();
    let norm = sum_of_squares.sqrt().max(f32::EPSILON);
    for value in &mut vector {
        *value /= norm;
    }
    vector
}
