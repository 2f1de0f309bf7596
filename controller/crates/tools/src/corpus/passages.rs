//! Cuts a text into passages.

use std::{ops::Range, sync::Arc};

/// A passage ends at the next empty line once it has this many bytes.
const ENOUGH: usize = 400;
const MAX_BYTES: usize = 1200;

pub(super) struct Passage {
    /// Its file's name, and the heading that it is under.
    pub title: Arc<str>,
    /// The first and the last, from 1.
    pub lines: (usize, usize),
    pub bytes: Range<usize>,
}

pub(super) fn cut(name: &str, text: &str) -> Vec<Passage> {
    let (mut passages, mut title, mut offset, mut is_open) =
        (Vec::<Passage>::new(), Arc::<str>::from(name), 0, false);
    for (number, line) in (1..).zip(text.split_inclusive('\n')) {
        let (mut rest, size) = (line, passages.last().map_or(0, |last| last.bytes.len()));
        if let Some(heading) = line
            .trim_start_matches('#')
            .strip_prefix(' ')
            .filter(|_| line.starts_with('#'))
        {
            (title, is_open) = (format!("{name} {:.200}", heading.trim()).into(), false);
        }
        is_open &= size < ENOUGH || !line.trim().is_empty();
        while !rest.is_empty() {
            let most = &rest[..rest.floor_char_boundary(MAX_BYTES)];
            let pause = most
                .rmatch_indices([' ', '。'])
                .next()
                .filter(|_| most.len() < rest.len());
            let piece;
            (piece, rest) =
                rest.split_at(pause.map_or(most.len(), |(start, mark)| start + mark.len()));
            let bytes = offset..offset + piece.trim_end().len();
            offset += piece.len();
            match passages.last_mut() {
                _ if bytes.is_empty() => {}
                Some(last) if is_open && bytes.end - last.bytes.start <= MAX_BYTES => {
                    (last.bytes.end, last.lines.1) = (bytes.end, number)
                }
                _ => {
                    passages.push(Passage {
                        title: title.clone(),
                        lines: (number, number),
                        bytes,
                    });
                    is_open = true;
                }
            }
        }
    }
    passages
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn nothing_is_lost_or_repeated_and_the_lines_are_true(text in "(# |\n|\n\n| |é{1,700}|字。|[a-z]{1,90}){0,30}") {
            let passages = cut("a", &text);
            let inked = |text: &str| text.split_whitespace().collect::<String>();
            prop_assert_eq!(passages.iter().map(|passage| inked(&text[passage.bytes.clone()])).collect::<String>(), inked(&text));
            for Passage { lines, bytes, .. } in passages {
                let line_at = |offset: usize| 1 + text[..offset].matches('\n').count();
                prop_assert!(bytes.len() <= MAX_BYTES && lines == (line_at(bytes.start), line_at(bytes.end)));
            }
        }
    }
}
