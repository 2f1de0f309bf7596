//! A BM25 index to which texts can be added, and from which they can be removed.

use std::collections::HashMap;

use super::terms::{query_terms, stem, tokenize};

/// BM25's parameter for how quickly repeats of a term stop counting.
const K1: f32 = 1.2;
/// BM25's parameter for how much a text's length counts against it.
const B: f32 = 0.75;

/// Identifies each text by its index in the order of insertion. Removing a text does not change the other indexes.
#[derive(Default)]
pub struct KeywordIndex {
    /// The term ID of each word seen so far, so that a word is stemmed only once.
    term_id_by_word: HashMap<String, usize>,
    term_id_by_stem: HashMap<String, usize>,
    /// For each term ID, the texts that contain the term.
    postings: Vec<Vec<Posting>>,
    /// The weighted length of each text: at least 1, or 0 once the text is removed.
    lengths: Vec<f32>,
    total_length: f64,
    /// How many texts there are, not counting removed ones.
    text_count: usize,
}

struct Posting {
    text_index: u32,
    /// The sum of the weights of the term's occurrences.
    frequency: f32,
}

impl KeywordIndex {
    /// Adds one text, given as fields. Each field comes with the weight of its words.
    pub fn add<'a>(&mut self, fields: impl IntoIterator<Item = (&'a str, f32)>) {
        let text_index = self.lengths.len() as u32;
        let mut length = 1.0;
        for (field, weight) in fields {
            tokenize(field, |word| {
                let term_id = self.intern(word);
                let postings = &mut self.postings[term_id];
                match postings.last_mut() {
                    Some(last) if last.text_index == text_index => last.frequency += weight,
                    _ => postings.push(Posting {
                        text_index,
                        frequency: weight,
                    }),
                }
                length += weight;
            });
        }
        self.lengths.push(length);
        self.total_length += f64::from(length);
        self.text_count += 1;
    }

    /// Returns the term ID of `word`, and assigns one if its stem is new.
    fn intern(&mut self, word: &str) -> usize {
        if let Some(&term_id) = self.term_id_by_word.get(word) {
            return term_id;
        }
        let next_id = self.postings.len();
        let term_id = *self.term_id_by_stem.entry(stem(word)).or_insert(next_id);
        if term_id == next_id {
            self.postings.push(Vec::new());
        }
        self.term_id_by_word.insert(word.into(), term_id);
        term_id
    }

    pub fn remove(&mut self, text_index: usize) {
        let length = std::mem::take(&mut self.lengths[text_index]);
        self.total_length -= f64::from(length);
        if length > 0.0 {
            self.text_count -= 1;
        }
    }

    /// Returns each text's score, by index. A text that was removed or matches no term scores 0.
    pub fn scores(&self, query: &str) -> Vec<f32> {
        let mut scores = vec![0.0; self.lengths.len()];
        let average_length = (self.total_length / self.text_count as f64) as f32;
        let is_live = |posting: &&Posting| self.lengths[posting.text_index as usize] > 0.0;
        for term in query_terms(query) {
            let Some(&term_id) = self.term_id_by_stem.get(&term) else {
                continue;
            };
            let postings = &self.postings[term_id];
            let matching = postings.iter().filter(is_live).count() as f32;
            let idf = (1.0 + (self.text_count as f32 - matching + 0.5) / (matching + 0.5)).ln();
            for posting in postings.iter().filter(is_live) {
                let index = posting.text_index as usize;
                let length_norm = 1.0 - B + B * self.lengths[index] / average_length;
                scores[index] += idf * posting.frequency / (posting.frequency + K1 * length_norm);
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
            let mut index = KeywordIndex::default();
            index.add([(text, 1.0)]);
            index.add([("something else", 1.0)]);
            for query in queries.split(' ') {
                assert!(
                    matches!(index.scores(query)[..], [found, 0.0] if found > 0.0),
                    "{query}"
                );
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_removed_text_leaves_no_trace_in_the_scores(texts in prop::collection::vec(("[b-e ]{0,12}", any::<bool>()), 0..12), query in "[b-e ]{1,6}") {
            let mut changed = KeywordIndex::default();
            let mut fresh = KeywordIndex::default();
            for (index, (text, stays)) in texts.iter().enumerate() {
                changed.add([(text.as_str(), 1.0)]);
                if *stays {
                    fresh.add([(text.as_str(), 1.0)]);
                } else {
                    changed.remove(index);
                }
            }
            let left = changed.scores(&query).into_iter().zip(&texts).filter(|(score, (_, stays))| *stays || *score > 0.0);
            prop_assert_eq!(Vec::from_iter(left.map(|(score, _)| score)), fresh.scores(&query));
        }
    }
}
