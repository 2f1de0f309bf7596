//! Finds the texts that fit a query. It does no I/O.
//!
//! [`terms`] turns text into words that can be compared, [`Keywords`] scores by those, [`likeness`] by embeddings, and
//! [`blend`] joins the two.

mod keywords;
mod terms;

pub use self::keywords::Keywords;

/// The share of a blended score that embeddings decide.
const MEANING: f32 = 0.8;

/// The cosine of two vectors of length 1.
pub fn likeness(one: &[f32], other: &[f32]) -> f32 {
    // Sums that do not wait for each other can be made in one instruction.
    let (((one, rest), (other, other_rest)), mut sums) =
        ((one.as_chunks::<8>(), other.as_chunks::<8>()), [0.0; 8]);
    for (one, other) in one.iter().zip(other) {
        (0..8).for_each(|lane| sums[lane] += one[lane] * other[lane]);
    }
    sums.into_iter()
        .chain(rest.iter().zip(other_rest).map(|(one, other)| one * other))
        .sum()
}

/// Each list has a score for every text. They are brought to one scale first.
pub fn blend(by_words: &[f32], by_meaning: &[f32]) -> Vec<f32> {
    let scaled = |scores: &[f32], share: f32| {
        let (low, high) = scores.iter().fold((f32::MAX, f32::MIN), |(low, high), x| {
            (low.min(*x), high.max(*x))
        });
        Vec::from_iter(
            scores
                .iter()
                .map(|score| share * (score - low) / (high - low).max(f32::EPSILON)),
        )
    };
    scaled(by_words, 1.0 - MEANING)
        .into_iter()
        .zip(scaled(by_meaning, MEANING))
        .map(|(one, other)| one + other)
        .collect()
}

/// The places of the highest scores, best first. Of two that are equal, the earlier wins.
pub fn best(scores: impl IntoIterator<Item = (usize, f32)>, most: usize) -> Vec<usize> {
    let mut all = Vec::from_iter(scores);
    let order = |one: &(usize, f32), other: &(usize, f32)| {
        other.1.total_cmp(&one.1).then(one.0.cmp(&other.0))
    };
    if most < all.len() {
        all.select_nth_unstable_by(most, order);
        all.truncate(most);
    }
    all.sort_unstable_by(order);
    all.into_iter().map(|(place, _)| place).collect()
}
