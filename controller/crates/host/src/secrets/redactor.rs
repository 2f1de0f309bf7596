//! Finds secrets in text and in streams: as they are, URL-encoded, escaped for JSON, in hex, in
//! UTF-16, and in base64 at any offset.

use std::{borrow::Cow, ops::Range, sync::Arc};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use regex::bytes::{Regex, RegexBuilder};
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

/// What is shown in place of a secret.
pub const REDACTED: &str = "[redacted]";
/// The base64 of anything shorter would turn up by chance.
const MIN_ENCODED: usize = 6;
/// A line this long of a secret of several lines is a secret by itself. `read` and `grep` put text between lines.
const MIN_LINE: usize = 8;

/// A token that was cut is known by pieces of this length: the one after its middle, and its last unless the two overlap.
/// If any piece would do, one that starts with known text would let an agent guess the rest a character at a time.
const PIECE: usize = 12;

/// It has no `Debug`, because its pattern spells the secrets out.
#[derive(Default)]
pub struct Redactor {
    pattern: Option<Regex>,
    /// Also matches the pieces of tokens.
    shown: Option<Regex>,
    lowered: Vec<String>,
    /// No match is longer.
    pub(super) reach: usize,
}

impl Redactor {
    pub(super) fn new(secrets: &[SecretString]) -> Result<Self> {
        let mut values: Vec<&str> = secrets.iter().map(ExposeSecret::expose_secret).collect();
        // Where one secret starts with another, the longer must be tried first.
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        let lines = values
            .iter()
            .filter(|value| value.contains('\n'))
            .flat_map(|value| value.lines().map(str::trim));
        let lines = lines
            .filter(|line| line.len() >= MIN_LINE && !line.starts_with("-----"))
            .map(spelt);
        let forms: Vec<_> = values
            .iter()
            .flat_map(|value| forms(value))
            .chain(lines)
            .collect();
        let is_token = |value: &&&str| {
            value.len() >= 2 * PIECE
                && value.bytes().all(|byte| byte.is_ascii_graphic())
                && !value.contains("://")
        };
        let pieces = values.iter().filter(is_token).flat_map(|token| {
            let last = (token.len() >= 4 * PIECE).then(|| token.len() - PIECE);
            [token.len() / 2]
                .into_iter()
                .chain(last)
                .map(|start| regex::escape(&token[start..][..PIECE]))
        });
        let too_many = || {
            Reason::LimitExceeded
                .because("the secrets are too many to watch for")
                .hint("remove some")
        };
        let build = |forms: &[String]| {
            let built = RegexBuilder::new(&forms.join("|"))
                .unicode(false)
                .size_limit(1 << 30)
                .dfa_size_limit(16 << 20)
                .build();
            built.map(Some).map_err(|_| too_many())
        };
        let (pattern, shown) = (build(&forms)?, build(&[forms, pieces.collect()].concat())?);
        Ok(Self {
            pattern,
            shown,
            lowered: values.iter().map(|value| value.to_lowercase()).collect(),
            reach: values.first().map_or(0, |longest| 8 * longest.len()),
        })
    }

    /// Whether [`text`](Self::text) would hide any part of `text`.
    pub fn would_redact(&self, text: &str) -> bool {
        self.shown
            .as_ref()
            .is_some_and(|shown| shown.is_match(text.as_bytes()))
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !self.would_redact(text) {
            return text.into();
        }
        let mut clean = String::new();
        self.emit_before(text, text.len(), &mut |piece| clean.push_str(piece));
        clean.into()
    }

    pub fn json(&self, value: &mut Value) {
        match value {
            Value::String(text) => {
                if let Cow::Owned(clean) = self.text(text) {
                    *text = clean
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.json(item)),
            Value::Object(fields) => {
                if fields
                    .keys()
                    .any(|name| matches!(self.text(name), Cow::Owned(_)))
                {
                    let named = std::mem::take(fields).into_iter();
                    *fields = named
                        .map(|(name, field)| (self.text(&name).into_owned(), field))
                        .collect();
                }
                fields.values_mut().for_each(|field| self.json(field))
            }
            _ => {}
        }
    }

    pub fn failure(
        &self,
        Failure {
            reason,
            message,
            hint,
        }: Failure,
    ) -> Failure {
        Failure {
            reason,
            message: self.text(&message).into_owned(),
            hint: hint.map(|hint| self.text(&hint).into_owned()),
        }
    }

    pub fn finds(&self, bytes: &[u8]) -> bool {
        self.pattern
            .as_ref()
            .is_some_and(|pattern| pattern.is_match(bytes))
    }

    /// For text that has lost its case, such as the name of a header.
    pub fn finds_in_any_case(&self, text: &str) -> bool {
        self.lowered.iter().any(|secret| text.contains(secret))
    }

    /// What must be hidden, of all that starts before `end`. Matches that overlap make one place.
    pub(super) fn places(&self, bytes: &[u8], end: usize) -> Vec<Range<usize>> {
        let (mut places, mut from) = (Vec::<Range<usize>>::new(), 0);
        while let Some(found) = self
            .shown
            .as_ref()
            .and_then(|shown| shown.find_at(bytes, from))
        {
            let (mut place, done) = (found.range(), places.last().map_or(0, |last| last.end));
            from = place.start + 1;
            if place.end <= done {
                continue;
            }
            if !self.finds(found.as_bytes()) {
                // The word around a piece goes with it, whether or not the rest of that is right.
                let in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-+/.".contains(byte);
                place.start -= bytes[..place.start]
                    .iter()
                    .rev()
                    .take(self.reach / 8)
                    .take_while(in_word)
                    .count();
                place.end += bytes[place.end..]
                    .iter()
                    .take(self.reach / 8)
                    .take_while(in_word)
                    .count();
            }
            match places.last_mut() {
                Some(last) if place.start < last.end => last.end = place.end,
                _ if place.start < end => places.push(place),
                _ => break,
            }
        }
        places
    }

    /// Emits `text` up to `end`, or up to the end of a match that starts before it. Returns how far that was.
    fn emit_before(&self, text: &str, end: usize, emit: &mut impl FnMut(&str)) -> usize {
        let mut done = 0;
        for place in self.places(text.as_bytes(), end) {
            emit(&text[done..text.floor_char_boundary(place.start).max(done)]);
            emit(REDACTED);
            done = text.ceil_char_boundary(place.end);
        }
        emit(&text[done..end.max(done)]);
        end.max(done)
    }
}

/// Redacts text that comes in pieces. It holds back what could be the start of a secret.
pub struct Redacting {
    pub redactor: Arc<Redactor>,
    held: String,
}

impl Redacting {
    pub fn new(redactor: Arc<Redactor>) -> Self {
        Self {
            redactor,
            held: String::new(),
        }
    }

    pub fn push(&mut self, text: &str, emit: &mut impl FnMut(&str)) {
        if self.redactor.pattern.is_none() {
            return emit(text);
        }
        self.held.push_str(text);
        if self.held.len() >= 4 * self.redactor.reach {
            let sure = self
                .held
                .floor_char_boundary(self.held.len() - self.redactor.reach);
            let done = self.redactor.emit_before(&self.held, sure, emit);
            self.held.drain(..done);
        }
    }

    pub fn finish(&mut self, emit: &mut impl FnMut(&str)) {
        let held = std::mem::take(&mut self.held);
        self.redactor.emit_before(&held, held.len(), emit);
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}

/// Looks for a secret in bytes that come in pieces.
pub struct Watch<'a> {
    redactor: &'a Redactor,
    recent: Vec<u8>,
}

impl<'a> Watch<'a> {
    pub fn new(redactor: &'a Redactor) -> Self {
        Self {
            redactor,
            recent: Vec::new(),
        }
    }

    pub fn finds(&mut self, piece: &[u8]) -> bool {
        self.recent
            .drain(..self.recent.len().saturating_sub(self.redactor.reach));
        self.recent.extend_from_slice(piece);
        self.redactor.finds(&self.recent)
    }
}

fn forms(secret: &str) -> Vec<String> {
    let mut forms = vec![spelt(secret)];
    if secret.len() >= MIN_ENCODED {
        forms.extend((0..3).map(|offset| in_base64(secret, offset)));
        forms.push(format!("(?i:{})", hex::encode(secret)));
        // ASCII in UTF-16 or UTF-32, in either order.
        forms.push(
            Vec::from_iter(secret.bytes().map(|byte| format!(r"\x{byte:02x}"))).join(r"\x00{1,3}"),
        );
    }
    forms
}

/// Each character as itself, or in any of its escapes. Encoders differ in which characters they escape.
fn spelt(text: &str) -> String {
    let character = |character: char| {
        let bytes = character.to_string().into_bytes();
        let each = |prefix: &str| {
            bytes
                .iter()
                .map(|byte| format!("{prefix}{byte:02x}"))
                .collect::<String>()
        };
        let units: String = character
            .encode_utf16(&mut [0; 2])
            .iter()
            .map(|unit| format!(r"\\u{unit:04x}"))
            .collect();
        let other = match character {
            ' ' => r"|\+".to_owned(),
            '\n' => r"|\\n|\r\n".to_owned(),
            '\r' => r"|\\r".to_owned(),
            '\t' => r"|\\t".to_owned(),
            _ if character.is_ascii_punctuation() => format!(r"|\\{}", each(r"\x")),
            _ => String::new(),
        };
        let escaped = if character.is_ascii_alphanumeric() {
            each("%")
        } else {
            format!("{}|{units}", each("%"))
        };
        format!("(?:(?i:{escaped}){other}|{})", each(r"\x"))
    };
    text.chars().map(character).collect()
}

/// The characters that depend on the secret alone when `offset` bytes come before it. Lines may be wrapped anywhere.
fn in_base64(secret: &str, offset: usize) -> String {
    let encoded = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..offset], secret.as_bytes()].concat());
    let own = &encoded[(offset * 4).div_ceil(3)..(offset + secret.len()) * 4 / 3];
    let characters = own.chars().map(|character| match character {
        '+' => "(?:[-+]|%2[bB])".to_owned(),
        '/' => "(?:[_/]|%2[fF])".to_owned(),
        plain => plain.to_string(),
    });
    characters.collect::<Vec<_>>().join(r"(?:\r?\n)?")
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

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
        for end in 1..token.len() / 2 + PIECE {
            assert_eq!(redactor.text(&token[..end]), &token[..end]);
        }
        let known = &token[..token.len() / 2 + PIECE];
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
        let (redactor, encoded) = (redactor(), BASE64_STANDARD.encode(format!("a:{SECRET}")));
        sandboxd_fuzz::run(
            &[
                format!("a {SECRET}{SECRET} b"),
                format!("{encoded}\n"),
                format!("{SECRET:?}"),
                "made-up%2F%22t".into(),
            ],
            |input| {
                let text = String::from_utf8_lossy(input);
                let (whole, mut stream, mut clean) = (
                    redactor.text(&text),
                    Redacting::new(redactor.clone()),
                    String::new(),
                );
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
            let (text, redactor) = (parts.join(SECRET), redactor());
            let (mut stream, mut clean) = (Redacting::new(redactor.clone()), String::new());
            for characters in text.chars().collect::<Vec<_>>().chunks(piece) {
                stream.push(&String::from_iter(characters), &mut |piece| clean.push_str(piece));
            }
            stream.finish(&mut |piece| clean.push_str(piece));
            prop_assert_eq!(clean, parts.join(REDACTED));
            let mut watch = Watch::new(&redactor);
            prop_assert_eq!(text.as_bytes().chunks(piece).any(|piece| watch.finds(piece)), parts.len() > 1);
        }
    }
}
