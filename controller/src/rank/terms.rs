//! The words of a text, without their case, accents or English endings. Stored indexes hold these, so a change here is a
//! change of format.

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

const MAX_WORD: usize = 64;
const MAX_QUERY: usize = 256;
const FILLERS: &str = "a about am an and any are as at be been but by can could did do does for from had has have how i if \
    in into is it its just me my of on or our please s should so some t that the their them then there these they this to us \
    was we were what when where which who why will with would you your";

/// `getUserID` gives `get`, `user`, `id` and the whole. A script that has no spaces gives each character and each pair.
pub(crate) fn terms(text: &str) -> Vec<String> {
    let stemmer = Stemmer::create(Algorithm::English);
    words(text).into_iter().map(|word| stemmer.stem(&word).into_owned()).collect()
}

/// Each once, and without the words that say nothing, unless it has no others.
pub(crate) fn query_terms(query: &str) -> Vec<String> {
    let (mut words, stemmer) = (words(query), Stemmer::create(Algorithm::English));
    let is_filler = |word: &String| FILLERS.split(' ').any(|filler| filler == word);
    if !words.iter().all(is_filler) {
        words.retain(|word| !is_filler(word));
    }
    let mut seen = std::collections::HashSet::new();
    let terms = words.iter().map(|word| stemmer.stem(word).into_owned());
    terms.filter(|term| seen.insert(term.clone())).take(MAX_QUERY).collect()
}

fn words(text: &str) -> Vec<String> {
    let (plain, mut words) = (text.nfkd().filter(|mark| !is_combining_mark(*mark)).nfc(), Vec::new());
    let plain = Vec::from_iter(plain);
    let kind = |character: char| character.is_alphanumeric().then(|| is_unspaced(character));
    for run in plain.chunk_by(|one, other| kind(*one) == kind(*other)) {
        match kind(run[0]) {
            None => {}
            Some(true) => words.extend(run.chunks(1).chain(run.windows(2)).map(String::from_iter)),
            Some(false) => {
                let parts = run.chunk_by(|one, other| !(one.is_lowercase() && other.is_uppercase()));
                let whole = Some(run).filter(|_| parts.clone().nth(1).is_some());
                words.extend(parts.chain(whole).map(folded));
            }
        }
    }
    words
}

fn folded(word: &[char]) -> String {
    let mut folded = String::with_capacity(word.len());
    for letter in word.iter().take(MAX_WORD).flat_map(|letter| letter.to_lowercase()) {
        // These do not come apart into a letter and an accent.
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

/// Thai, Lao, Burmese, Khmer, kana, Han, and Hangul, whose endings are joined to its words.
fn is_unspaced(character: char) -> bool {
    matches!(u32::from(character),
        0xe00..=0xeff | 0x1000..=0x109f | 0x1780..=0x17ff | 0x3005 | 0x3040..=0x30ff | 0x3400..=0x9fff | 0xac00..=0xd7af | 0x20000..=0x3ffff)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_found_however_it_is_written() {
        for (text, query) in [
            ("Café crème", "CAFE"),
            ("cafe\u{301}", "café"),
            ("Straße in Łódź", "strasse lodz"),
            ("refunded orders", "the refund of my order"),
            ("getUserID", "user id"),
            ("GitHub", "github"),
            ("公司的退款政策v2", "退款 V２"),
            ("환불정책은", "환불"),
        ] {
            let (own, asked) = (terms(text), query_terms(query));
            assert!(!asked.is_empty() && asked.iter().all(|term| own.contains(term)), "{own:?} lacks one of {asked:?}");
        }
    }
}
