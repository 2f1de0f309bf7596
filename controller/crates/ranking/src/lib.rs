//! Ranks texts by their relevance to a query, without any I/O.
//!
//! [`KeywordIndex`] scores texts with BM25, and [`cosine_similarity`] scores them by their embeddings. [`blend`] combines the two
//! scores, and [`best`] picks the highest.

mod keywords;
mod terms;

pub use self::keywords::KeywordIndex;

/// The share of a blended score that comes from embeddings.
const SEMANTIC_WEIGHT: f32 = 0.8;

/// Returns the cosine similarity of two unit vectors, which is their dot product.
pub fn cosine_similarity(left: &[f32], right: &[f32]) -> f32 {
    // Independent sums let the compiler use SIMD instructions.
    const LANES: usize = 8;
    let (left_chunks, left_rest) = left.as_chunks::<LANES>();
    let (right_chunks, right_rest) = right.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    let mut total: f32 = sums.into_iter().sum();
    for (left, right) in left_rest.iter().zip(right_rest) {
        total += left * right;
    }
    total
}

/// Combines two lists of scores for the same texts, after scaling each to its weight.
pub fn blend(keyword_scores: &[f32], semantic_scores: &[f32]) -> Vec<f32> {
    let keyword = rescale(keyword_scores, 1.0 - SEMANTIC_WEIGHT);
    let semantic = rescale(semantic_scores, SEMANTIC_WEIGHT);
    keyword
        .into_iter()
        .zip(semantic)
        .map(|(keyword, semantic)| keyword + semantic)
        .collect()
}

/// Maps the lowest score to 0 and the highest to `weight`.
fn rescale(scores: &[f32], weight: f32) -> Vec<f32> {
    let mut min = f32::MAX;
    let mut max = f32::MIN;
    for &score in scores {
        min = min.min(score);
        max = max.max(score);
    }
    let range = (max - min).max(f32::EPSILON);
    scores
        .iter()
        .map(|score| weight * (score - min) / range)
        .collect()
}

/// Takes `(index, score)` pairs, and returns the indexes of up to `limit` of them, highest score first. The lower index
/// wins a tie.
pub fn best(scores: impl IntoIterator<Item = (usize, f32)>, limit: usize) -> Vec<usize> {
    let mut scores = Vec::from_iter(scores);
    let highest_first = |(left_index, left_score): &(usize, f32),
                         (right_index, right_score): &(usize, f32)| {
        right_score
            .total_cmp(left_score)
            .then(left_index.cmp(right_index))
    };
    if limit < scores.len() {
        scores.select_nth_unstable_by(limit, highest_first);
        scores.truncate(limit);
    }
    scores.sort_unstable_by(highest_first);
    scores.into_iter().map(|(index, _)| index).collect()
}
