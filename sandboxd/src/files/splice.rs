//! Finds text in bytes and works out the smallest change that replaces it. Line endings follow the file.

use std::{borrow::Cow, ops::Range};

use memchr::memmem::Finder;

/// Some bytes and what takes their place.
pub(super) struct Splice {
    pub range: Range<usize>,
    pub bytes: Vec<u8>,
}

/// Text that is searched for, in content in which CRLF counts as LF.
pub(super) struct Search<'a> {
    content: &'a [u8],
    old: &'a [u8],
    plain: Cow<'a, [u8]>,
    /// Where in `plain` each LF stands that lost its CR.
    shortened: Vec<u32>,
    /// The content's last line ending is CRLF, which a line without an ending of its own then follows.
    ends_in_crlf: bool,
}

impl<'a> Search<'a> {
    /// Text that spells out a CR is matched exactly.
    pub(super) fn new(content: &'a [u8], old: &'a str) -> Self {
        let (mut plain, mut shortened) = (Cow::Borrowed(content), Vec::new());
        if !old.contains('\r') && content.contains(&b'\r') {
            let (mut copy, mut copied) = (Vec::with_capacity(content.len()), 0);
            for ending in memchr::memmem::find_iter(content, b"\r\n") {
                copy.extend_from_slice(&content[copied..ending]);
                shortened.push(copy.len() as u32);
                copied = ending + 1;
            }
            copy.extend_from_slice(&content[copied..]);
            plain = Cow::Owned(copy);
        }
        let ends_in_crlf =
            memchr::memrchr(b'\n', content).is_some_and(|last| content[..last].ends_with(b"\r"));
        Self {
            content,
            old: old.as_bytes(),
            plain,
            shortened,
            ends_in_crlf,
        }
    }

    /// Where each match starts in the plain text. No two overlap.
    pub(super) fn matches(&self) -> impl Iterator<Item = usize> {
        memchr::memmem::find_iter(&self.plain, self.old)
    }

    /// A second match that begins inside the one at `first`, as "aa" has in "aaa".
    pub(super) fn overlapping(&self, first: usize) -> Option<usize> {
        let nearby = &self.plain[first + 1..self.plain.len().min(first + 2 * self.old.len() - 1)];
        Finder::new(self.old)
            .find(nearby)
            .map(|offset| first + 1 + offset)
    }

    /// The offset in the content of an offset in the plain text.
    pub(super) fn original(&self, offset: usize) -> usize {
        offset
            + self
                .shortened
                .partition_point(|ending| (*ending as usize) < offset)
    }

    /// The change that puts `new` in place of each match. What the two texts share at either end is left alone.
    pub(super) fn splices(&self, new: &'a str) -> impl Iterator<Item = Splice> {
        let (old, new) = (self.old, new.as_bytes());
        let (exact, spelt_out) = (old.contains(&b'\r'), new.contains(&b'\r'));
        let shared = |pairs: &mut dyn Iterator<Item = (&u8, &u8)>| {
            if spelt_out {
                0
            } else {
                pairs.take_while(|(a, b)| a == b).count()
            }
        };
        let prefix = shared(&mut old.iter().zip(new));
        let suffix = shared(&mut old[prefix..].iter().rev().zip(new[prefix..].iter().rev()));
        let middle = &new[prefix..new.len() - suffix];
        let mut next_ending = 0;
        self.matches().map(move |start| {
            let range = self.original(start + prefix)..self.original(start + old.len() - suffix);
            if exact || self.shortened.is_empty() || !middle.contains(&b'\n') {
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

    /// Each new line gets the ending of the line that it replaces. Further ones get that of the last.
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
                    let (plain, bytes) = (content.replace("\r\n", "\n"), content.as_bytes());
                    let before = plain.find(old).unwrap_or(plain.len());
                    let after = plain
                        .rfind(old)
                        .map_or(plain.len(), |start| plain.len() - start - old.len());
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
