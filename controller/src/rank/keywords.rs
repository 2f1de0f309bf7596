//! BM25 over texts that fit in memory.

use std::collections::HashMap;

use super::{query_terms, terms};

const SATURATION: f32 = 1.2;
const LENGTH: f32 = 0.75;

pub(crate) struct Keywords {
    /// For each term, the texts that have it, and what it adds to their score.
    postings: HashMap<String, Vec<(usize, f32)>>,
    count: usize,
}

impl Keywords {
    /// Each text comes in parts, with how much the words of each count.
    pub(crate) fn new<'a, Parts: IntoIterator<Item = (&'a str, f32)>>(texts: impl Iterator<Item = Parts>) -> Self {
        let (mut postings, mut lengths) = (HashMap::<String, Vec<(usize, f32)>>::new(), Vec::new());
        for (place, parts) in texts.enumerate() {
            let mut own = HashMap::<String, f32>::new();
            for (part, weight) in parts {
                terms(part).into_iter().for_each(|term| *own.entry(term).or_default() += weight);
            }
            lengths.push(own.values().sum::<f32>());
            own.into_iter().for_each(|(term, often)| postings.entry(term).or_default().push((place, often)));
        }
        let count = lengths.len() as f32;
        let usual = lengths.iter().sum::<f32>() / count;
        for texts in postings.values_mut() {
            let rarity = (1.0 + (count - texts.len() as f32 + 0.5) / (texts.len() as f32 + 0.5)).ln();
            for (place, often) in texts {
                let damping = SATURATION * (1.0 - LENGTH + LENGTH * lengths[*place] / usual);
                *often = rarity * *often / (*often + damping);
            }
        }
        Self { postings, count: lengths.len() }
    }

    /// One for each text. It is 0 for a text that has none of the words.
    pub(crate) fn scores(&self, query: &str) -> Vec<f32> {
        let mut scores = vec![0.0; self.count];
        for (place, score) in query_terms(query).iter().filter_map(|term| self.postings.get(term)).flatten() {
            scores[*place] += score;
        }
        scores
    }
}
