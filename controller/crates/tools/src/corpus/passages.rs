//! Splits a text into passages that are short enough to index and return.

use std::{ops::Range, sync::Arc};

/// A passage ends at the next blank line once it has this many bytes.
const TARGET_BYTES: usize = 400;
const MAX_BYTES: usize = 1200;

pub(super) struct Passage {
    /// The file's name, and the Markdown heading that the passage is under.
    pub title: Arc<str>,
    /// Line numbers start at 1.
    pub first_line: usize,
    pub last_line: usize,
    pub bytes: Range<usize>,
}

pub(super) fn split(file_name: &str, text: &str) -> Vec<Passage> {
    let mut passages: Vec<Passage> = Vec::new();
    let mut title = Arc::<str>::from(file_name);
    let mut offset = 0;
    let mut may_extend_last = false;
    for (line_number, line) in (1..).zip(text.split_inclusive('\n')) {
        if let Some(heading) = markdown_heading(line) {
            title = format!("{file_name} {heading:.200}").into();
            may_extend_last = false;
        }
        let last_size = passages.last().map_or(0, |last| last.bytes.len());
        if last_size >= TARGET_BYTES && line.trim().is_empty() {
            may_extend_last = false;
        }
        let mut rest = line;
        while !rest.is_empty() {
            let segment = first_segment(rest);
            rest = &rest[segment.len()..];
            let bytes = offset..offset + segment.trim_end().len();
            offset += segment.len();
            if bytes.is_empty() {
                continue;
            }
            if may_extend_last
                && let Some(last) = passages.last_mut()
                && bytes.end - last.bytes.start <= MAX_BYTES
            {
                last.bytes.end = bytes.end;
                last.last_line = line_number;
            } else {
                passages.push(Passage {
                    title: title.clone(),
                    first_line: line_number,
                    last_line: line_number,
                    bytes,
                });
                may_extend_last = true;
            }
        }
    }
    passages
}

fn markdown_heading(line: &str) -> Option<&str> {
    let after_hashes = line.strip_prefix('#')?.trim_start_matches('#');
    Some(after_hashes.strip_prefix(' ')?.trim())
}

/// Returns as much of `line` as fits in a passage. Cuts after a space or a CJK full stop if there is one.
fn first_segment(line: &str) -> &str {
    if line.len() <= MAX_BYTES {
        return line;
    }
    let prefix = &line[..line.floor_char_boundary(MAX_BYTES)];
    match prefix.rmatch_indices([' ', '。']).next() {
        Some((start, separator)) => &prefix[..start + separator.len()],
        None => prefix,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn nothing_is_lost_or_repeated_and_the_lines_are_true(text in "(# |\n|\n\n| |é{1,700}|字。|[a-z]{1,90}){0,30}") {
            let passages = split("a", &text);
            let without_whitespace = |text: &str| text.split_whitespace().collect::<String>();
            prop_assert_eq!(passages.iter().map(|passage| without_whitespace(&text[passage.bytes.clone()])).collect::<String>(), without_whitespace(&text));
            for Passage { first_line, last_line, bytes, .. } in passages {
                let line_at = |offset: usize| 1 + text[..offset].matches('\n').count();
                prop_assert!(bytes.len() <= MAX_BYTES);
                prop_assert_eq!(first_line, line_at(bytes.start));
                prop_assert_eq!(last_line, line_at(bytes.end));
            }
        }
    }
}
