//! Finds text in bytes and works out the smallest change that replaces it. Line endings follow the file.

use std::{borrow::Cow, ops::Range};

use memchr::memmem::Finder;

/// A range of the content, and the bytes that replace it.
pub(super) struct Splice {
    pub range: Range<usize>,
    pub bytes: Vec<u8>,
}

/// A search for `old` in `content`, in which CRLF matches LF.
pub(super) struct Search<'a> {
    content: &'a [u8],
    old: &'a [u8],
    /// The content with each CRLF replaced by LF.
    normalized: Cow<'a, [u8]>,
    /// The offset in `normalized` of each LF that was a CRLF.
    crlf_offsets: Vec<u32>,
    /// Whether the content's last line ending is CRLF. A final line without an ending follows that style.
    ends_in_crlf: bool,
}

impl<'a> Search<'a> {
    /// If `old` contains a CR, line endings are matched exactly.
    pub(super) fn new(content: &'a [u8], old: &'a str) -> Self {
        let mut normalized = Cow::Borrowed(content);
        let mut crlf_offsets = Vec::new();
        if !old.contains('\r') && content.contains(&b'\r') {
            let mut copy = Vec::with_capacity(content.len());
            let mut copied = 0;
            for ending in memchr::memmem::find_iter(content, b"\r\n") {
                copy.extend_from_slice(&content[copied..ending]);
                crlf_offsets.push(copy.len() as u32);
                copied = ending + 1;
            }
            copy.extend_from_slice(&content[copied..]);
            normalized = Cow::Owned(copy);
        }
        Self {
            content,
            old: old.as_bytes(),
            normalized,
            crlf_offsets,
            ends_in_crlf: ends_in_crlf(content),
        }
    }

    /// Yields the start of each non-overlapping match, as an offset in `normalized`.
    pub(super) fn matches(&self) -> impl Iterator<Item = usize> {
        memchr::memmem::find_iter(&self.normalized, self.old)
    }

    /// A second match that begins inside the one at `first`, as "aa" has in "aaa".
    pub(super) fn overlapping(&self, first: usize) -> Option<usize> {
        let nearby =
            &self.normalized[first + 1..self.normalized.len().min(first + 2 * self.old.len() - 1)];
        Finder::new(self.old)
            .find(nearby)
            .map(|offset| first + 1 + offset)
    }

    /// Converts an offset in `normalized` to one in `content`.
    pub(super) fn content_offset(&self, offset: usize) -> usize {
        offset
            + self
                .crlf_offsets
                .partition_point(|ending| (*ending as usize) < offset)
    }

    /// Yields a splice that replaces each match with `new`. The texts' common prefix and suffix are left untouched.
    pub(super) fn splices(&self, new: &'a str) -> impl Iterator<Item = Splice> {
        let old = self.old;
        let new = new.as_bytes();
        let exact = old.contains(&b'\r');
        let mut prefix = 0;
        let mut suffix = 0;
        if !new.contains(&b'\r') {
            prefix = common_length(old.iter(), new.iter());
            suffix = common_length(old[prefix..].iter().rev(), new[prefix..].iter().rev());
        }
        let middle = &new[prefix..new.len() - suffix];
        let mut next_ending = 0;
        self.matches().map(move |start| {
            let range = self.content_offset(start + prefix)
                ..self.content_offset(start + old.len() - suffix);
            if exact || self.crlf_offsets.is_empty() || !middle.contains(&b'\n') {
                return Splice {
                    range,
                    bytes: middle.to_vec(),
                };
            }
            if next_ending <= range.end {
                next_ending = memchr::memchr(b'\n', &self.content[range.end..])
                    .map_or(usize::MAX, |at| range.end + at);
            }
            Splice {
                bytes: self.with_local_endings(middle, &range, next_ending),
                range,
            }
        })
    }

    /// Gives each line of `text` the ending of the line that it replaces. Extra lines repeat the last ending.
    fn with_local_endings(&self, text: &[u8], range: &Range<usize>, next_ending: usize) -> Vec<u8> {
        let is_crlf = |ending: usize| self.content[..ending].ends_with(b"\r");
        let mut replaced = memchr::memchr_iter(b'\n', &self.content[range.clone()])
            .map(|at| is_crlf(range.start + at));
        let mut crlf = if next_ending == usize::MAX {
            self.ends_in_crlf
        } else {
            is_crlf(next_ending)
        };
        let mut bytes = Vec::with_capacity(text.len());
        for &byte in text {
            if byte == b'\n' {
                crlf = replaced.next().unwrap_or(crlf);
                if crlf && !bytes.ends_with(b"\r") {
                    bytes.push(b'\r');
                }
            }
            bytes.push(byte);
        }
        bytes
    }
}

/// Whether the last line ending in `content` is CRLF.
pub(super) fn ends_in_crlf(content: &[u8]) -> bool {
    memchr::memrchr(b'\n', content).is_some_and(|last| content[..last].ends_with(b"\r"))
}

fn common_length<'a>(
    left: impl Iterator<Item = &'a u8>,
    right: impl Iterator<Item = &'a u8>,
) -> usize {
    left.zip(right).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn replace(content: &str, old: &str, new: &str) -> String {
        let (mut result, mut copied) = (Vec::new(), 0);
        for splice in Search::new(content.as_bytes(), old).splices(new) {
            result.extend(
                [
                    &content.as_bytes()[copied..splice.range.start],
                    &splice.bytes,
                ]
                .concat(),
            );
            copied = splice.range.end;
        }
        String::from_utf8([&result, &content.as_bytes()[copied..]].concat()).unwrap()
    }

    #[test]
    fn a_mixed_file_keeps_the_ending_of_each_line() {
        assert_eq!(
            replace("a\r\nb\nc\r\nd\n", "a\nb\nc", "A\nB\nC"),
            "A\r\nB\nC\r\nd\n"
        );
        assert_eq!(replace("a\nb\r\nc\n", "b", "b1\nb2"), "a\nb1\r\nb2\r\nc\n");
        assert_eq!(replace("a\r\nb", "b", "b\nc"), "a\r\nb\r\nc");
    }

    #[test]
    fn endings_that_are_spelt_out_are_taken_as_written() {
        assert_eq!(replace("a\r\nb\r\n", "\r\n", "\n"), "a\nb\n");
        assert_eq!(replace("a\r\nb\n", "\n", "\r\n"), "a\r\nb\r\n");
    }

    #[test]
    fn a_match_inside_a_match_is_found() {
        assert_eq!(Search::new(b"xaaa", "aa").overlapping(1), Some(2));
        assert_eq!(Search::new(b"xaab", "aa").overlapping(1), None);
        assert_eq!(Search::new(b"a", "a").overlapping(0), None);
    }

    #[test]
    fn fuzzed_edits_change_what_a_plain_replacement_would_but_for_line_endings() {
        sandboxd_fuzz::run(
            &[
                "a\nb|x\ny\nz|a\r\nb\na\nb\r\n",
                "é\n|è\r\n|é\r\né\né",
                "\r\n|\n|a\r\r\nb\r",
            ],
            |input| {
                let input = String::from_utf8_lossy(input);
                let [old, new, content] = Vec::from_iter(input.splitn(3, '|'))[..] else {
                    return false;
                };
                if old.is_empty() {
                    return false;
                }
                let result = replace(content, old, new);
                if old.contains('\r') || !content.contains('\r') {
                    assert_eq!(result, content.replace(old, new));
                } else {
                    // What lies before the first match and after the last is at least this long.
                    let (normalized, bytes) = (content.replace("\r\n", "\n"), content.as_bytes());
                    let before = normalized.find(old).unwrap_or(normalized.len());
                    let after = normalized.rfind(old).map_or(normalized.len(), |start| {
                        normalized.len() - start - old.len()
                    });
                    assert!(
                        result.as_bytes().starts_with(&bytes[..before])
                            && result.as_bytes().ends_with(&bytes[bytes.len() - after..])
                    );
                    assert_eq!(
                        result.replace('\r', ""),
                        content
                            .replace("\r\n", "\n")
                            .replace(old, new)
                            .replace('\r', "")
                    );
                }
                result != content
            },
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_crlf_file_is_edited_as_its_lf_twin_is(content in "[aé\n]{0,12}\n", old in "[aé\n]{1,3}", new in "[aéè\n]{0,4}") {
            let expected = content.replace(&old, &new);
            prop_assert_eq!(&replace(&content, &old, &new), &expected);
            prop_assert_eq!(replace(&content.replace('\n', "\r\n"), &old, &new), expected.replace('\n', "\r\n"));
        }
    }
}
