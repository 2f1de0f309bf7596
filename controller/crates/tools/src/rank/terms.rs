//! The words of a text, without their case, accents or English endings.

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

const MAX_WORD: usize = 64;
/// In bytes.
const MAX_QUERY: usize = 4096;
const FILLERS: &str = "a about am an and any are as at be been but by can could did do does for from had has have how i if \
    in into is it its just me my of on or our please s should so some t that the their them then there these they this to us \
    was we were what when where which who why will with would you your";

pub(super) fn stem(word: &str) -> String {
    Stemmer::create(Algorithm::English).stem(word).into_owned()
}

/// Each once, and without the words that say nothing, unless it has no others.
pub(super) fn query_terms(query: &str) -> Vec<String> {
    let (mut all, mut seen) = (Vec::new(), std::collections::HashSet::new());
    words(&query[..query.floor_char_boundary(MAX_QUERY)], |word| {
        all.push(word.to_owned())
    });
    let is_filler = |word: &String| FILLERS.split(' ').any(|filler| filler == word);
    if !all.iter().all(is_filler) {
        all.retain(|word| !is_filler(word));
    }
    all.iter()
        .map(|word| stem(word))
        .filter(|term| seen.insert(term.clone()))
        .collect()
}

/// `getUserID` gives `get`, `user`, `id` and the whole. A script that has no spaces gives each character and each pair.
pub(super) fn words(text: &str, mut take: impl FnMut(&str)) {
    let plain: Vec<char> = if text.is_ascii() {
        text.chars().collect()
    } else {
        text.nfkd()
            .filter(|mark| !is_combining_mark(*mark))
            .nfc()
            .collect()
    };
    let (kind, mut word) = (
        |character: char| character.is_alphanumeric().then(|| is_unspaced(character)),
        String::new(),
    );
    let mut give = |letters: &[char]| take(fold(letters, &mut word));
    for run in plain.chunk_by(|one, other| kind(*one) == kind(*other)) {
        match kind(run[0]) {
            None => {}
            Some(true) => run.chunks(1).chain(run.windows(2)).for_each(&mut give),
            Some(false) => {
                let parts =
                    run.chunk_by(|one, other| !(one.is_lowercase() && other.is_uppercase()));
                let whole = Some(run).filter(|_| parts.clone().nth(1).is_some());
                parts.chain(whole).for_each(&mut give);
            }
        }
    }
}

fn fold<'a>(word: &[char], folded: &'a mut String) -> &'a str {
    folded.clear();
    for letter in word
        .iter()
        .take(MAX_WORD)
        .flat_map(|letter| letter.to_lowercase())
    {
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
