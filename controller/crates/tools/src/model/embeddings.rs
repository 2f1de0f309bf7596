//! Embeddings, each of length 1.

use sandboxctl_host::store::Store;
use sandboxd_proto::{Reason, Result};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Model;
use crate::rank;

/// Small servers refuse more at once.
const BATCH: usize = 32;
/// In bytes. Most small models read no further.
const MAX_TEXT: usize = 2000;

#[derive(Deserialize)]
struct Answer {
    data: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl Model<'_> {
    /// Differs between any two whose vectors cannot be compared.
    pub fn identity(&self) -> String {
        json!([
            self.endpoint.base_url,
            self.endpoint.name,
            self.endpoint.parameters
        ])
        .to_string()
    }

    /// Gives a step of a search a minute, so that it can go on by words.
    pub async fn promptly<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| {
            Reason::TimedOut.because(format!(
                "the embeddings of {} took more than a minute",
                self.endpoint.name
            ))
        };
        let done = tokio::time::timeout(std::time::Duration::from_secs(60), step).await;
        done.map_err(|elapsed| late(elapsed).hint("try again: those that have come are kept"))?
    }

    /// One for each text, in order.
    pub async fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let (mut vectors, redactor) = (Vec::with_capacity(texts.len()), self.secrets.redactor());
        let fit = |text: &&str| {
            let text = redactor.text(if text.trim().is_empty() { "-" } else { text });
            text[..text.floor_char_boundary(MAX_TEXT)].to_owned()
        };
        for batch in texts.chunks(BATCH) {
            let request =
                json!({"input": Vec::from_iter(batch.iter().map(fit)), "encoding_format": "float"});
            let Answer { mut data } = self
                .read(self.post(&["embeddings"], request).await?)
                .await?;
            data.sort_by_key(|item| item.index);
            if data.len() != batch.len() || data.iter().any(|item| item.embedding.is_empty()) {
                return Err(self.garbled());
            }
            vectors.extend(data.into_iter().map(|Item { embedding, .. }| {
                let length = embedding
                    .iter()
                    .map(|part| part * part)
                    .sum::<f32>()
                    .sqrt()
                    .max(f32::EPSILON);
                Vec::from_iter(embedding.into_iter().map(|part| part / length))
            }));
        }
        Ok(vectors)
    }

    /// How like `asked` each is. An empty one stands for no text.
    pub fn compare(&self, asked: &[f32], vectors: &[Vec<f32>]) -> Result<Vec<f32>> {
        if vectors
            .iter()
            .any(|vector| ![0, asked.len()].contains(&vector.len()))
        {
            return Err(Reason::Rejected
                .because(format!(
                    "the model {} now gives embeddings of another size",
                    self.endpoint.name
                ))
                .hint("give the new model a name of its own in the profile"));
        }
        Ok(vectors
            .iter()
            .map(|vector| rank::likeness(vector, asked))
            .collect())
    }

    /// Asks only for those that the store lacks, and keeps each batch as it comes.
    pub async fn embed_once(&self, texts: &[&str], store: &Store) -> Result<Vec<Vec<f32>>> {
        let start = Sha256::new().chain_update(self.identity());
        let hashes: Vec<[u8; 32]> = texts
            .iter()
            .map(|text| start.clone().chain_update(text).finalize().into())
            .collect();
        let mut vectors = store.embeddings(&hashes)?;
        let missing = Vec::from_iter((0..texts.len()).filter(|place| vectors[*place].is_none()));
        for places in missing.chunks(BATCH) {
            let new = self
                .embed(&Vec::from_iter(places.iter().map(|place| texts[*place])))
                .await?;
            store.put_embeddings(places.iter().map(|place| hashes[*place]).zip(&new))?;
            places
                .iter()
                .zip(new)
                .for_each(|(place, vector)| vectors[*place] = Some(vector));
        }
        Ok(vectors.into_iter().flatten().collect())
    }
}
