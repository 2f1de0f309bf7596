//! Splits text into search terms, ignoring case, accents and English suffixes.

use std::collections::HashSet;

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

const MAX_WORD_CHARS: usize = 64;
const MAX_QUERY_BYTES: usize = 4096;
const STOP_WORDS: &str = "a about am an and any are as at be been but by can could did do does for from had has have how i if \
    in into is it its just me my of on or our please s should so some t that the their them then there these they this to us \
    was we were what when where which who why will with would you your";

pub(super) fn stem(word: &str) -> String {
    Stemmer::create(Algorithm::English).stem(word).into_owned()
}

/// Returns the distinct stems in `query`. Drops stop words, unless the query has nothing else.
pub(super) fn query_terms(query: &str) -> Vec<String> {
    let query = &query[..query.floor_char_boundary(MAX_QUERY_BYTES)];
    let mut words = Vec::new();
    tokenize(query, |word| words.push(word.to_owned()));
    if !words.iter().all(|word| is_stop_word(word)) {
        words.retain(|word| !is_stop_word(word));
    }
    let mut seen = HashSet::new();
    let mut terms = Vec::new();
    for word in &words {
        let term = stem(word);
        if seen.insert(term.clone()) {
            terms.push(term);
        }
    }
    terms
}

fn is_stop_word(word: &str) -> bool {
    STOP_WORDS.split(' ').any(|stop_word| stop_word == word)
}

#[derive(PartialEq)]
enum CharClass {
    Separator,
    /// A letter or digit of a script that puts spaces between words.
    Spaced,
    Unspaced,
}

fn classify(character: char) -> CharClass {
    if !character.is_alphanumeric() {
        CharClass::Separator
    } else if is_unspaced(character) {
        CharClass::Unspaced
    } else {
        CharClass::Spaced
    }
}

/// Calls `on_word` with each word of `text`, case-folded. `getUserID` yields `get`, `user`, `id` and `getuserid`. A
/// script without spaces yields each character and each pair of characters.
pub(super) fn tokenize(text: &str, mut on_word: impl FnMut(&str)) {
    let characters = strip_accents(text);
    let mut buffer = String::new();
    let mut emit = |word: &[char]| on_word(fold_case(word, &mut buffer));
    for run in characters.chunk_by(|left, right| classify(*left) == classify(*right)) {
        match classify(run[0]) {
            CharClass::Separator => {}
            CharClass::Unspaced => {
                for ngram in run.chunks(1).chain(run.windows(2)) {
                    emit(ngram);
                }
            }
            CharClass::Spaced => {
                let mut part_count = 0;
                for part in run.chunk_by(|left, right| !is_camel_case_boundary(*left, *right)) {
                    emit(part);
                    part_count += 1;
                }
                if part_count > 1 {
                    emit(run);
                }
            }
        }
    }
}

fn is_camel_case_boundary(left: char, right: char) -> bool {
    left.is_lowercase() && right.is_uppercase()
}

fn strip_accents(text: &str) -> Vec<char> {
    if text.is_ascii() {
        return text.chars().collect();
    }
    text.nfkd()
        .filter(|character| !is_combining_mark(*character))
        .nfc()
        .collect()
}

/// Writes `word` in lower case to `folded`, a buffer that is reused to save allocations.
fn fold_case<'a>(word: &[char], folded: &'a mut String) -> &'a str {
    folded.clear();
    let letters = word.iter().take(MAX_WORD_CHARS);
    for letter in letters.flat_map(|letter| letter.to_lowercase()) {
        // Unicode does not decompose these into a letter and an accent.
        match letter {
            'ß' => folded.push_str("ss"),
            'æ' => folded.push_str("ae"),
            'œ' => folded.push_str("oe"),
            'ø' => folded.push('o'),
            'ł' => folded.push('l'),
            'đ' => folded.push('d'),
            'ı' => folded.push('i'),
            'ς' => folded.push('σ'),
            other => folded.push(other),
        }
    }
    folded
}

/// Matches Thai, Lao, Burmese, Khmer, kana and Han. Also matches Hangul, which joins suffixes to its words.
fn is_unspaced(character: char) -> bool {
    matches!(u32::from(character),
        0xe00..=0xeff | 0x1000..=0x109f | 0x1780..=0x17ff | 0x3005 | 0x3040..=0x30ff | 0x3400..=0x9fff | 0xac00..=0xd7af | 0x20000..=0x3ffff)
}
