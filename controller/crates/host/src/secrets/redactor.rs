//! Finds secrets in text, in any of the encodings in [`patterns`], and replaces them.

use std::{borrow::Cow, cmp::Reverse, ops::Range};

use regex::bytes::{Regex, RegexBuilder};
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value};

use super::patterns;

/// The text that replaces a secret.
pub const REDACTED: &str = "[redacted]";

/// No encoding takes more than this many bytes for each byte of a secret.
const MAX_ENCODED_GROWTH: usize = 8;

/// Matches a fixed set of secrets. The default matches nothing.
///
/// This type must not implement `Debug`, because its patterns spell out the secrets.
#[derive(Default)]
pub struct Redactor {
    /// Matches a whole secret, or a whole line of one.
    whole: Option<Regex>,
    /// Matches everything that is redacted: what `whole` matches, and the fragments of tokens.
    whole_or_fragment: Option<Regex>,
    lowercase_secrets: Vec<String>,
    max_secret_len: usize,
}

impl Redactor {
    pub(super) fn new(secrets: &[SecretString]) -> Result<Self> {
        let mut secrets: Vec<&str> = secrets.iter().map(ExposeSecret::expose_secret).collect();
        // Where one secret starts with another, the longer must be tried first.
        secrets.sort_by_key(|secret| Reverse(secret.len()));

        let mut alternatives = Vec::new();
        for secret in &secrets {
            alternatives.extend(patterns::whole_secret(secret));
        }
        for secret in &secrets {
            alternatives.extend(patterns::single_lines(secret));
        }
        let whole = compile(&alternatives)?;
        for secret in &secrets {
            alternatives.extend(patterns::token_fragments(secret));
        }
        let whole_or_fragment = compile(&alternatives)?;

        Ok(Self {
            whole: Some(whole),
            whole_or_fragment: Some(whole_or_fragment),
            lowercase_secrets: secrets.iter().map(|secret| secret.to_lowercase()).collect(),
            max_secret_len: secrets.first().map_or(0, |longest| longest.len()),
        })
    }

    /// Whether [`text`](Self::text) would hide any part of `text`.
    pub fn would_redact(&self, text: &str) -> bool {
        self.whole_or_fragment
            .as_ref()
            .is_some_and(|pattern| pattern.is_match(text.as_bytes()))
    }

    /// Replaces each secret in `text`, and each truncated token, with [`REDACTED`].
    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !self.would_redact(text) {
            return Cow::Borrowed(text);
        }
        let mut redacted = String::new();
        self.emit_before(text, text.len(), &mut |part| redacted.push_str(part));
        Cow::Owned(redacted)
    }

    /// Redacts every string in `value`, including the keys of objects.
    pub fn json(&self, value: &mut Value) {
        match value {
            Value::String(text) => {
                if let Cow::Owned(redacted) = self.text(text) {
                    *text = redacted;
                }
            }
            Value::Array(items) => {
                for item in items {
                    self.json(item);
                }
            }
            Value::Object(fields) => {
                self.redact_keys(fields);
                for field in fields.values_mut() {
                    self.json(field);
                }
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    fn redact_keys(&self, fields: &mut Map<String, Value>) {
        if !fields.keys().any(|key| self.would_redact(key)) {
            return;
        }
        for (key, value) in std::mem::take(fields) {
            fields.insert(self.text(&key).into_owned(), value);
        }
    }

    /// Redacts a failure's message and hint.
    pub fn failure(&self, failure: Failure) -> Failure {
        Failure {
            message: self.text(&failure.message).into_owned(),
            hint: failure.hint.map(|hint| self.text(&hint).into_owned()),
            ..failure
        }
    }

    /// Whether `bytes` hold a whole secret, or a whole line of one. A fragment of a token does not count.
    pub fn finds(&self, bytes: &[u8]) -> bool {
        self.whole
            .as_ref()
            .is_some_and(|pattern| pattern.is_match(bytes))
    }

    /// Whether text that was converted to lower case, such as the name of a header, holds a secret.
    pub fn contains_secret_lowercase(&self, text: &str) -> bool {
        self.lowercase_secrets
            .iter()
            .any(|secret| text.contains(secret))
    }

    pub(super) fn has_no_secrets(&self) -> bool {
        self.whole.is_none()
    }

    /// An upper bound on the length of a match, and so on how much of a stream must be held back.
    pub(super) fn max_match_len(&self) -> usize {
        MAX_ENCODED_GROWTH * self.max_secret_len
    }

    /// Returns the ranges to hide that start before `end`, in order. Overlapping matches are merged into one range.
    pub(super) fn ranges_to_hide(&self, bytes: &[u8], end: usize) -> Vec<Range<usize>> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        let Some(pattern) = &self.whole_or_fragment else {
            return ranges;
        };
        let mut search_from = 0;
        while let Some(found) = pattern.find_at(bytes, search_from) {
            // Another secret may start inside this match.
            search_from = found.start() + 1;
            let hidden_until = ranges.last().map_or(0, |last| last.end);
            if found.end() <= hidden_until {
                continue;
            }
            let is_whole = self.finds(found.as_bytes());
            let range = if is_whole {
                found.range()
            } else {
                self.widen_to_word(bytes, found.range())
            };
            match ranges.last_mut() {
                Some(last) if range.start < last.end => last.end = range.end,
                _ if range.start < end => ranges.push(range),
                _ => break,
            }
        }
        ranges
    }

    /// Widens the range of a token's fragment to the word around it. The word is hidden whether or not the rest of it
    /// matches the token, so that the result cannot confirm a guess.
    fn widen_to_word(&self, bytes: &[u8], fragment: Range<usize>) -> Range<usize> {
        let is_word_byte = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-+/.".contains(byte);
        let before = bytes[..fragment.start].iter().rev();
        let after = bytes[fragment.end..].iter();
        let max = self.max_secret_len;
        let start = fragment.start - before.take(max).take_while(is_word_byte).count();
        let end = fragment.end + after.take(max).take_while(is_word_byte).count();
        start..end
    }

    /// Emits `text` in redacted form up to `end`, or further if a match spans `end`. Returns the offset that it reached.
    pub(super) fn emit_before(&self, text: &str, end: usize, emit: &mut impl FnMut(&str)) -> usize {
        let mut position = 0;
        for range in self.ranges_to_hide(text.as_bytes(), end) {
            let start = text.floor_char_boundary(range.start).max(position);
            emit(&text[position..start]);
            emit(REDACTED);
            position = text.ceil_char_boundary(range.end);
        }
        let end = end.max(position);
        emit(&text[position..end]);
        end
    }
}

fn compile(alternatives: &[String]) -> Result<Regex> {
    RegexBuilder::new(&alternatives.join("|"))
        .unicode(false)
        .size_limit(1 << 30)
        .dfa_size_limit(16 << 20)
        .build()
        // The library's error is not passed on, because it may quote the pattern.
        .map_err(|_| {
            Reason::LimitExceeded
                .because("there are too many secrets to redact")
                .hint("remove some")
        })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::secrets::{SecretScanner, StreamRedactor, patterns::FRAGMENT_BYTES};

    const SECRET: &str = "made-up/\"tökén\" ~~~?+1";

    fn redactor() -> Arc<Redactor> {
        Arc::new(
            Redactor::new(&[
                SECRET[..8].into(),
                SECRET.into(),
                "-----BEGIN KEY-----\n0123456789abcdefgh\n-----END KEY-----".into(),
            ])
            .unwrap(),
        )
    }

    #[test]
    fn each_form_is_found() {
        let url = "made-up%2F%22t%C3%B6k%c3%a9n%22+~~%7E%3F%2B1";
        for form in [
            SECRET,
            url,
            r#"made-up\/\"t\u00f6k\u00E9n\" ~~~?+1"#,
            &hex::encode_upper(SECRET),
            "0123456789abcdefgh",
        ] {
            assert_eq!(redactor().text(&format!("é {form} é")), "é [redacted] é");
        }
        for before in ["", "a", "x-access-token:", "oauth2:", "ab"] {
            for mut form in [BASE64_STANDARD, BASE64_URL_SAFE]
                .map(|engine| engine.encode(format!("{before}{SECRET}\n")))
            {
                form.insert(24, '\n');
                assert!(
                    redactor().text(&form).replace(REDACTED, "").len() <= before.len() * 4 / 3 + 6,
                    "{form}"
                );
            }
        }
        assert_eq!(
            redactor().text("made-up and -----END KEY-----"),
            "made-up and -----END KEY-----"
        );
    }

    #[test]
    fn what_a_cut_leaves_of_a_token_is_not_shown_but_does_not_stop_a_push() {
        let redactor = Redactor::new(&["made-up-token-1234567890abcde".into()]).unwrap();
        for piece in ["made-up-token-1234567890abc", "1234567890abcde"] {
            assert!(
                redactor.text(&format!("…{piece}…")) == "…[redacted]…"
                    && !redactor.finds(piece.as_bytes())
            );
        }
    }

    #[test]
    fn a_known_start_of_a_token_does_not_tell_a_right_guess_at_more_from_a_wrong_one() {
        let token = "made_up_prefix_4kP9xQ2mZ7vB1nC8dF3gH6jL";
        let redactor = Redactor::new(&[token.into()]).unwrap();
        for end in 1..token.len() / 2 + FRAGMENT_BYTES {
            assert_eq!(redactor.text(&token[..end]), &token[..end]);
        }
        let known = &token[..token.len() / 2 + FRAGMENT_BYTES];
        assert_eq!(
            [
                redactor.text(&token[..known.len() + 1]),
                redactor.text(&format!("{known}0"))
            ],
            [REDACTED, REDACTED]
        );
    }

    #[test]
    fn the_longest_secret_that_may_be_set_can_be_watched_for() {
        let secret: String = (0..crate::secrets::MAX_BYTES)
            .map(|index| char::from(b'!' + (index * index % 89) as u8))
            .collect();
        assert_eq!(
            Redactor::new(&[secret.as_str().into()])
                .unwrap()
                .text(&format!("<{secret}>")),
            "<[redacted]>"
        );
    }

    #[test]
    fn fuzzed_text_keeps_no_secret_however_it_is_cut() {
        let redactor = redactor();
        let encoded = BASE64_STANDARD.encode(format!("a:{SECRET}"));
        sandboxd_fuzz::run(
            &[
                format!("a {SECRET}{SECRET} b"),
                format!("{encoded}\n"),
                format!("{SECRET:?}"),
                "made-up%2F%22t".into(),
            ],
            |input| {
                let text = String::from_utf8_lossy(input);
                let whole = redactor.text(&text);
                let mut stream = StreamRedactor::new(redactor.clone());
                let mut clean = String::new();
                for characters in text.chars().collect::<Vec<_>>().chunks(1 + input.len() % 9) {
                    stream.push(&String::from_iter(characters), &mut |piece| {
                        clean.push_str(piece)
                    });
                }
                stream.finish(&mut |piece| clean.push_str(piece));
                assert!(
                    clean == whole && !clean.contains(&SECRET[..8]) && !clean.contains(&encoded),
                    "{clean:?} {whole:?}"
                );
                clean != text
            },
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_secret_is_found_wherever_pieces_end(gaps in prop::collection::vec(0..900_usize, 1..6), piece in 1..700_usize) {
            let parts: Vec<_> = gaps.iter().map(|gap| "€".repeat(*gap)).collect();
            let text = parts.join(SECRET);
            let redactor = redactor();
            let mut stream = StreamRedactor::new(redactor.clone());
            let mut clean = String::new();
            for characters in text.chars().collect::<Vec<_>>().chunks(piece) {
                stream.push(&String::from_iter(characters), &mut |piece| clean.push_str(piece));
            }
            stream.finish(&mut |piece| clean.push_str(piece));
            prop_assert_eq!(clean, parts.join(REDACTED));
            let mut watch = SecretScanner::new(&redactor);
            prop_assert_eq!(text.as_bytes().chunks(piece).any(|piece| watch.finds(piece)), parts.len() > 1);
        }
    }
}
