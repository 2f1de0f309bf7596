//! Converts positions and paths between the callers' form and the protocol's.
//!
//! Callers count lines from 1, end them at LF, and count characters. The protocol counts from 0, also ends a line at a
//! lone CR, and counts UTF-16 units.

use std::{
    ffi::OsString,
    io::Read,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use sandboxd_proto::{Reason, Result};
use serde_json::{Value, json};

use crate::files;

const MAX_BYTES: u64 = 16 << 20;
const MAX_SNIPPET_CHARS: usize = 240;

#[derive(PartialEq, Eq)]
pub(super) struct Text {
    pub content: String,
    /// Where each line starts, for callers and for the protocol.
    line_starts: Vec<usize>,
    lsp_line_starts: Vec<usize>,
}

impl Text {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        files::open(path)?
            .take(MAX_BYTES + 1)
            .read_to_end(&mut bytes)
            .map_err(files::io_failure("read", path))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(Reason::LimitExceeded
                .because(format!("{} is larger than 16 MiB", path.display()))
                .hint("use grep"));
        }
        Ok(Self::new(encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
    }

    pub(super) fn new(content: String) -> Self {
        let bytes = content.as_bytes();
        let ends = memchr::memchr2_iter(b'\n', b'\r', bytes)
            .filter(|end| !bytes[*end..].starts_with(b"\r\n"));
        let lsp_line_starts: Vec<_> = [0].into_iter().chain(ends.map(|end| end + 1)).collect();
        let line_starts = lsp_line_starts
            .iter()
            .copied()
            .filter(|start| *start == 0 || bytes[start - 1] == b'\n')
            .collect();
        Self {
            content,
            line_starts,
            lsp_line_starts,
        }
    }

    fn line<'a>(&'a self, starts: &[usize], index: usize) -> &'a str {
        self.content[starts[index]..starts.get(index + 1).copied().unwrap_or(self.content.len())]
            .trim_end_matches(['\r', '\n'])
    }

    /// Converts a caller's position to the protocol's. Column 0 stands for where `name` is on the line.
    pub(super) fn position(&self, line: u32, column: u32, name: &str) -> Result<Value> {
        if line == 0 || line as usize > self.line_starts.len() {
            let lines = self.content.lines().count();
            return Err(Reason::InvalidInput
                .because(format!("there is no line {line}"))
                .hint(format!("lines count from 1, and the file has {lines}")));
        }
        let index = line as usize - 1;
        let text = self.line(&self.line_starts, index);
        let within = if column == 0 {
            find_word(text, name)
        } else {
            let starts = text.char_indices().map(|(start, _)| start);
            starts.chain([text.len()]).nth(column as usize - 1)
        };
        let Some(within) = within else {
            let missing = if column == 0 {
                format!("name {name:?}")
            } else {
                format!("character {column}")
            };
            return Err(Reason::InvalidInput
                .because(format!("line {line} has no {missing}"))
                .hint(format!("it reads: {}", snippet(text, 0))));
        };
        let (line, character) = self.lsp_position(self.line_starts[index] + within);
        Ok(json!({"line": line, "character": character}))
    }

    /// Converts a byte offset to the protocol's line and column.
    pub(super) fn lsp_position(&self, offset: usize) -> (u64, u64) {
        let line = self
            .lsp_line_starts
            .partition_point(|start| *start <= offset)
            - 1;
        let character = self.content[self.lsp_line_starts[line]..offset]
            .encode_utf16()
            .count();
        (line as u64, character as u64)
    }

    pub(super) fn has_lsp_line(&self, line: u64) -> bool {
        line < self.lsp_line_starts.len() as u64
    }

    /// Converts a server's position to a byte offset. A position out of range is clamped.
    pub(super) fn offset(&self, line: u64, units: u64) -> usize {
        let index = (line as usize).min(self.lsp_line_starts.len() - 1);
        let text = self.line(&self.lsp_line_starts, index);
        let mut seen = 0;
        let within = text.char_indices().find(|(_, character)| {
            seen += character.len_utf16() as u64;
            seen > units
        });
        self.lsp_line_starts[index] + within.map_or(text.len(), |(start, _)| start)
    }

    /// Converts a server's position to the caller's line, column and source text.
    pub(super) fn locate(&self, line: u64, units: u64) -> (u32, u32, String) {
        let offset = self.offset(line, units);
        let line = self.line_starts.partition_point(|start| *start <= offset);
        let before = self.content[self.line_starts[line - 1]..offset]
            .chars()
            .count();
        (
            line as u32,
            before as u32 + 1,
            snippet(self.line(&self.line_starts, line - 1), before),
        )
    }
}

/// Returns the offset of `word` as a whole word in `line`, preferring an occurrence outside quotes.
fn find_word(line: &str, word: &str) -> Option<usize> {
    let open_quotes =
        |start: &usize| ['"', '\''].map(|quote| line[..*start].matches(quote).count() % 2);
    occurrences(line, word).min_by_key(open_quotes)
}

pub(super) fn in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// The offsets at which `text` has `word` as a whole word.
pub(super) fn occurrences<'a>(text: &'a str, word: &'a str) -> impl Iterator<Item = usize> + 'a {
    memchr::memmem::find_iter(text.as_bytes(), word.as_bytes()).filter(move |start| {
        !word.is_empty()
            && !text[..*start].ends_with(in_word)
            && !text[start + word.len()..].starts_with(in_word)
    })
}

/// Returns `line`, or the part around `column` if it is long.
fn snippet(line: &str, column: usize) -> String {
    if line.chars().nth(MAX_SNIPPET_CHARS).is_none() {
        return line.trim().to_owned();
    }
    let skipped = column.saturating_sub(MAX_SNIPPET_CHARS / 2);
    format!(
        "{}{}…",
        if skipped > 0 { "…" } else { "" },
        String::from_iter(line.chars().skip(skipped).take(MAX_SNIPPET_CHARS))
    )
}

pub(super) fn uri(path: &Path) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'/')
        .remove(b'.')
        .remove(b'-')
        .remove(b'_')
        .remove(b'~');
    format!(
        "file://{}",
        percent_encode(path.as_os_str().as_bytes(), ESCAPED)
    )
}

/// Servers differ in what they escape, so paths are compared and never URIs.
pub(super) fn path_of(uri: &Value) -> Option<PathBuf> {
    Some(
        OsString::from_vec(percent_decode_str(uri.as_str()?.strip_prefix("file://")?).collect())
            .into(),
    )
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_name_is_looked_for_outside_quotes_first() {
        let text = Text::new(r#"print("parse", 'parse', parse(1))"#.into());
        assert_eq!(text.position(1, 0, "parse").unwrap()["character"], 24);
    }

    #[test]
    fn an_emoji_is_one_character_and_two_units() {
        let text = Text::new("first\r\n😀😀 names name\n".into());
        assert_eq!(
            text.position(2, 4, "").unwrap(),
            json!({"line": 1, "character": 5})
        );
        assert_eq!(
            text.position(2, 0, "name").unwrap(),
            json!({"line": 1, "character": 11})
        );
        assert_eq!(text.locate(1, 5), (2, 4, "😀😀 names name".into()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_position_comes_back_as_it_went(content in "(a|é|😀|\n|\r\n|\ra){0,12}", line in 1..5_u32, column in 1..6_u32) {
            let text = Text::new(content);
            if let Ok(position) = text.position(line, column, "") {
                let [lsp_line, units] = ["line", "character"].map(|field| position[field].as_u64().unwrap());
                let (same_line, same_column, _) = text.locate(lsp_line, units);
                prop_assert_eq!((same_line, same_column), (line, column));
            }
        }

        #[test]
        fn a_path_comes_back_as_it_went(path in "/[a /%#?é+]{0,12}") {
            prop_assert_eq!(path_of(&uri(path.as_ref()).into()), Some(path.into()));
        }
    }
}
