//! BM25 over texts that come and go. Each has the place at which it was added.

use std::collections::HashMap;

use super::terms::{query_terms, stem, words};

const SATURATION: f32 = 1.2;
const LENGTH: f32 = 0.75;

#[derive(Default)]
pub struct Keywords {
    /// The number of each word's term, so that a word is stemmed once.
    words: HashMap<String, usize>,
    terms: HashMap<String, usize>,
    /// For each term, the places of the texts that have it, and how much of it.
    postings: Vec<Vec<(u32, f32)>>,
    /// Zero for a text that is gone.
    lengths: Vec<f32>,
    total_length: f64,
    count: usize,
}

impl Keywords {
    /// A text comes in parts, with how much the words of each count.
    pub fn add<'a>(&mut self, parts: impl IntoIterator<Item = (&'a str, f32)>) {
        let (place, mut length) = (self.lengths.len() as u32, 1.0);
        for (part, weight) in parts {
            words(part, |word| {
                let term = self
                    .words
                    .get(word)
                    .copied()
                    .unwrap_or_else(|| self.learn(word));
                match self.postings[term].last_mut() {
                    Some((last, often)) if *last == place => *often += weight,
                    _ => self.postings[term].push((place, weight)),
                }
                length += weight;
            });
        }
        self.lengths.push(length);
        (self.total_length, self.count) = (self.total_length + f64::from(length), self.count + 1);
    }

    fn learn(&mut self, word: &str) -> usize {
        let term = *self.terms.entry(stem(word)).or_insert(self.postings.len());
        self.postings.resize_with(self.terms.len(), Vec::new);
        self.words.insert(word.into(), term);
        term
    }

    pub fn remove(&mut self, place: usize) {
        let length = std::mem::take(&mut self.lengths[place]);
        (self.total_length, self.count) = (
            self.total_length - f64::from(length),
            self.count - usize::from(length > 0.0),
        );
    }

    /// One for each place. It is 0 for a text that has none of the words, or is gone.
    pub fn scores(&self, query: &str) -> Vec<f32> {
        let (mut scores, usual) = (
            vec![0.0; self.lengths.len()],
            (self.total_length / self.count as f64) as f32,
        );
        for term in query_terms(query)
            .iter()
            .filter_map(|term| self.terms.get(term))
        {
            let texts = self.postings[*term]
                .iter()
                .map(|(place, often)| (*place as usize, often, self.lengths[*place as usize]));
            let texts = texts.filter(|(.., length)| *length > 0.0);
            let having = texts.clone().count() as f32;
            let rarity = (1.0 + (self.count as f32 - having + 0.5) / (having + 0.5)).ln();
            for (place, often, length) in texts {
                scores[place] += rarity * often
                    / (often + SATURATION * (1.0 - LENGTH + LENGTH * length / usual));
            }
        }
        scores
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_word_is_found_however_it_is_written() {
        for (text, queries) in [
            ("Café crème", "CAFE crème"),
            ("cafe\u{301}", "café"),
            ("Straße in Łódź", "strasse lodz"),
            ("refunded orders", "refund order"),
            ("getUserID", "user id getuserid"),
            ("公司的退款政策v2", "退款 V２"),
            ("환불정책은", "환불"),
        ] {
            let mut index = Keywords::default();
            [text, "something else"]
                .into_iter()
                .for_each(|text| index.add([(text, 1.0)]));
            queries.split(' ').for_each(|query| {
                assert!(
                    matches!(index.scores(query)[..], [found, 0.0] if found > 0.0),
                    "{query}"
                )
            });
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_removed_text_leaves_no_trace_in_the_scores(texts in prop::collection::vec(("[b-e ]{0,12}", any::<bool>()), 0..12), query in "[b-e ]{1,6}") {
            let (mut changed, mut fresh) = (Keywords::default(), Keywords::default());
            for (place, (text, stays)) in texts.iter().enumerate() {
                changed.add([(text.as_str(), 1.0)]);
                if *stays { fresh.add([(text.as_str(), 1.0)]) } else { changed.remove(place) }
            }
            let left = changed.scores(&query).into_iter().zip(&texts).filter(|(score, (_, stays))| *stays || *score > 0.0);
            prop_assert_eq!(Vec::from_iter(left.map(|(score, _)| score)), fresh.scores(&query));
        }
    }
}
