//! Finds the part of a file that a text without a match was most likely meant to match.

use std::{collections::VecDeque, mem, ops::Range};

use unicode_normalization::char::{decompose_compatible, is_combining_mark};

/// How much of a file is searched for text that only looks the same.
const MAX_LOOKALIKE_BYTES: usize = 8 << 20;
/// A text of up to this many letters has too few trigrams to survive a typo, so it is aligned with the file itself.
const MAX_SHORT_LETTERS: usize = 24;
/// How much of a file a short text is aligned with.
const MAX_ALIGNED_BYTES: usize = 1 << 20;
/// Aligning a text with the place that its trigrams point to takes quadratic time.
const MAX_ALIGNED_LETTERS: usize = 4000;

pub(super) struct Closest {
    pub range: Range<usize>,
    /// Whether the range starts and ends where the text does, so that the two can be compared character by character.
    pub is_aligned: bool,
}

pub(super) fn find(content: &[u8], needle: &str) -> Option<Closest> {
    let aligned = |range| Closest {
        range,
        is_aligned: true,
    };
    if let Some(range) = find_lookalike(&content[..content.len().min(MAX_LOOKALIKE_BYTES)], needle)
    {
        return Some(aligned(range));
    }
    let wanted: Vec<char> = letters(needle.as_bytes())
        .map(|(letter, _)| letter)
        .take(MAX_ALIGNED_LETTERS + 1)
        .collect();
    if wanted.len() <= MAX_SHORT_LETTERS {
        let start = &content[..content.len().min(MAX_ALIGNED_BYTES)];
        if let Some(range) = align(start, &wanted, wanted.len() / 4) {
            return Some(aligned(with_outer_space(content, range, needle)));
        }
    }
    let window = find_by_trigrams(content, needle)?;
    if wanted.len() <= MAX_ALIGNED_LETTERS {
        let margin = needle.len().min(MAX_ALIGNED_LETTERS);
        let start = window.start.saturating_sub(margin);
        let end = content.len().min(window.end + margin);
        if let Some(range) = align(&content[start..end], &wanted, wanted.len() / 3) {
            let range = start + range.start..start + range.end;
            return Some(aligned(with_outer_space(content, range, needle)));
        }
    }
    Some(Closest {
        range: window,
        is_aligned: false,
    })
}

/// Yields each character of `text` and its span. Invalid bytes are skipped.
fn characters(text: &[u8]) -> impl Iterator<Item = (char, Range<usize>)> {
    let mut next_chunk = 0;
    text.utf8_chunks().flat_map(move |chunk| {
        let offset = next_chunk;
        next_chunk += chunk.valid().len() + chunk.invalid().len();
        chunk.valid().char_indices().map(move |(index, character)| {
            let start = offset + index;
            (character, start..start + character.len_utf8())
        })
    })
}

/// Appends the plain form of a character: decomposed, with ASCII punctuation and spaces, and empty if it is invisible.
fn push_plain(character: char, plain: &mut String) {
    match character {
        '\r' | '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{fe0f}' | '\u{feff}' => {}
        _ if character.is_ascii() => plain.push(character),
        '\u{2018}'..='\u{201b}' | '\u{2bc}' | '\u{2032}' => plain.push('\''),
        '\u{201c}'..='\u{201f}' | '\u{ab}' | '\u{bb}' | '\u{2033}' => plain.push('"'),
        '\u{2010}'..='\u{2015}' | '\u{2212}' => plain.push('-'),
        _ => decompose_compatible(character, |part| plain.push(part)),
    }
}

fn to_plain(text: &[u8]) -> String {
    let mut plain = String::with_capacity(text.len());
    for (character, _) in characters(text) {
        push_plain(character, &mut plain);
    }
    plain
}

/// Finds text whose plain form is that of `needle`.
fn find_lookalike(content: &[u8], needle: &str) -> Option<Range<usize>> {
    let wanted = to_plain(needle.as_bytes());
    if wanted.is_empty() {
        return None;
    }
    let plain_start = to_plain(content).find(&wanted)?;
    let mut plain = String::new();
    let mut start = 0;
    for (character, span) in characters(content) {
        if plain.len() <= plain_start {
            start = span.start;
        }
        push_plain(character, &mut plain);
        if plain.len() >= plain_start + wanted.len() {
            // The CR of a CRLF belongs to the line ending that the range starts with.
            if content[start] == b'\n' && content[..start].ends_with(b"\r") {
                start -= 1;
            }
            return Some(start..span.end);
        }
    }
    None
}

/// Yields the first letter of each character's plain form in lower case, and skips white space and accents.
fn letters(text: &[u8]) -> impl Iterator<Item = (char, Range<usize>)> {
    let mut plain = String::new();
    characters(text).filter_map(move |(character, span)| {
        plain.clear();
        push_plain(character, &mut plain);
        let letter = plain.chars().next()?;
        if letter.is_whitespace() || is_combining_mark(letter) {
            return None;
        }
        Some((letter.to_lowercase().next()?, span))
    })
}

/// The cheapest way to match a prefix of the wanted letters with text that ends at the current letter.
#[derive(Clone, Copy)]
struct Alignment {
    typos: usize,
    /// The offset of the first letter that it covers, if it covers any.
    start: Option<usize>,
}

/// Finds the first range that has the fewest typos, by Sellers' algorithm. Two swapped letters are one typo.
fn align(content: &[u8], wanted: &[char], max_typos: usize) -> Option<Range<usize>> {
    if wanted.is_empty() {
        return None;
    }
    let mut previous: Vec<_> = (0..=wanted.len())
        .map(|typos| Alignment { typos, start: None })
        .collect();
    let mut before_previous = previous.clone();
    let mut current = previous.clone();
    let mut last_letter = None;
    let mut best: Option<Range<usize>> = None;
    let mut best_typos = max_typos + 1;
    for (letter, span) in letters(content) {
        for (index, &expected) in wanted.iter().enumerate() {
            let extend = |from: Alignment, typos: usize, start: usize| Alignment {
                typos: from.typos + typos,
                start: from.start.or(Some(start)),
            };
            let mut cheapest = extend(previous[index], usize::from(letter != expected), span.start);
            let mut consider = |other: Alignment| {
                if other.typos < cheapest.typos {
                    cheapest = other;
                }
            };
            if let Some((last, last_start)) = last_letter
                && index > 0
                && last == expected
                && letter == wanted[index - 1]
            {
                consider(extend(before_previous[index - 1], 1, last_start));
            }
            consider(extend(previous[index + 1], 1, span.start));
            consider(extend(current[index], 1, span.start));
            current[index + 1] = cheapest;
        }
        let whole = current[wanted.len()];
        let start = whole.start.unwrap_or(span.start);
        let extends_best = best.as_ref().is_some_and(|best| best.start == start);
        if whole.typos < best_typos || (whole.typos == best_typos && extends_best) {
            best_typos = whole.typos;
            best = Some(start..span.end);
        }
        last_letter = Some((letter, span.start));
        mem::swap(&mut before_previous, &mut previous);
        mem::swap(&mut previous, &mut current);
    }
    best
}

/// Grows a range of letters by the white space that corresponds to that at the ends of `needle`.
fn with_outer_space(content: &[u8], mut range: Range<usize>, needle: &str) -> Range<usize> {
    let leading = &needle.as_bytes()[..needle.len() - needle.trim_start().len()];
    let trailing = &needle.as_bytes()[needle.trim_end().len()..];
    let before = &content[..range.start];
    range.start -= if before.ends_with(leading) {
        leading.len()
    } else {
        space_length(before.iter().rev(), leading.iter().rev())
    };
    let after = &content[range.end..];
    range.end += if after.starts_with(trailing) {
        trailing.len()
    } else {
        space_length(after.iter(), trailing.iter())
    };
    range
}

/// How much white space at the start of `text` corresponds to `space`: as many line breaks, and any indentation.
fn space_length<'a>(
    text: impl Iterator<Item = &'a u8>,
    space: impl Iterator<Item = &'a u8>,
) -> usize {
    let space: Vec<u8> = space.copied().collect();
    let ends_in_line_break = space.last() == Some(&b'\n');
    let mut line_breaks = memchr::memchr_iter(b'\n', &space).count();
    let mut length = 0;
    for &byte in text {
        match byte {
            b'\n' if line_breaks > 0 => line_breaks -= 1,
            b'\r' if line_breaks > 0 => {}
            b' ' | b'\t' if line_breaks > 0 || !ends_in_line_break => {}
            _ => break,
        }
        length += 1;
    }
    length
}

/// Finds the range most similar to `needle`, if any shares half of its trigrams. Ignores case and white space.
fn find_by_trigrams(content: &[u8], needle: &str) -> Option<Range<usize>> {
    // A window as long as `needle` slides over the content. For each trigram, this counts how many the window lacks.
    let mut missing = vec![0_i32; 1 << 16];
    let mut size = 0;
    for (trigram, _) in trigrams(needle.as_bytes()) {
        missing[trigram] += 1;
        size += 1;
    }
    let mut window: VecDeque<(usize, Range<usize>)> = VecDeque::new();
    let mut shared = 0;
    let mut best_shared = 0;
    let mut best = 0..0;
    for (trigram, span) in trigrams(content) {
        let end = span.end;
        shared += usize::from(missing[trigram] > 0);
        missing[trigram] -= 1;
        window.push_back((trigram, span));
        if window.len() > size {
            let (oldest, _) = window.pop_front()?;
            missing[oldest] += 1;
            shared -= usize::from(missing[oldest] > 0);
        }
        if shared > best_shared {
            let (_, first) = window.front()?;
            best_shared = shared;
            best = first.start..end;
        }
    }
    if best_shared == 0 || best_shared * 2 < size {
        return None;
    }
    Some(best)
}

/// Yields a 16-bit hash and the span of every three consecutive bytes, skipping white space.
fn trigrams(text: &[u8]) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut trigram = 0_u32;
    let mut starts = [0; 2];
    let visible = text
        .iter()
        .enumerate()
        .filter(|(_, byte)| !byte.is_ascii_whitespace());
    let hashed = visible.map(move |(index, byte)| {
        trigram = (trigram << 8 | u32::from(byte.to_ascii_lowercase())) & 0x00ff_ffff;
        let start = starts[0];
        starts = [starts[1], index];
        (
            (trigram.wrapping_mul(0x9e37_79b1) >> 16) as usize,
            start..index + 1,
        )
    });
    hashed.skip(2)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn counterpart<'a>(content: &'a str, needle: &str) -> Option<&'a str> {
        find(content.as_bytes(), needle).map(|closest| &content[closest.range])
    }

    #[test]
    fn the_closest_place_is_found_despite_indentation_and_a_typo() {
        let content = "use a;\n\n\nfn first() {}\n\nfn second() {\n\tlet total = price * count;\n}\n\nfn third() {}\n";
        for (needle, expected) in [
            (
                "    let totl = price * count;",
                Some("\tlet total = price * count;"),
            ),
            (
                "fn second() {\n  let total = cost * count;\n}\n",
                Some("fn second() {\n\tlet total = price * count;\n}\n"),
            ),
            ("cuont", Some("count")),
            ("Price", Some("price")),
            ("nothing like it at all", None),
            ("?", None),
        ] {
            assert_eq!(counterpart(content, needle), expected, "{needle:?}");
        }
    }

    #[test]
    fn text_that_looks_the_same_comes_before_text_with_the_same_letters() {
        let content = "table cafe\na\u{a0}b cafe\u{301} it\u{2019}s x\u{200b}y\n";
        for (needle, expected) in [
            ("a b", "a\u{a0}b"),
            ("caf\u{e9}", "cafe\u{301}"),
            ("'", "\u{2019}"),
            ("xy", "x\u{200b}y"),
        ] {
            assert_eq!(counterpart(content, needle), Some(expected));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_range_found_is_whole_characters_of_the_content(
            content in "[abé\u{301}’\u{a0}\u{200b}ﬁ \t\r\n]{0,40}", needle in "[abe'fi \t\r\n]{1,30}",
        ) {
            if let Some(closest) = find(content.as_bytes(), &needle) && closest.is_aligned {
                prop_assert!(content.get(closest.range).is_some_and(|found| !found.is_empty()));
            }
        }
    }
}
