//! Keeps the placeholders that results show from being written over the data that they stand for.
//!
//! A result shows `[redacted]` for a secret, U+FFFD for an undecodable byte, and a marker for text that was left out.
//! The same characters can be ordinary text. So they are refused only where the file has something that a result would
//! have shown that way.

use std::{collections::HashSet, sync::LazyLock};

use regex::{Captures, Regex};
use sandboxctl_host::secrets::{REDACTED, Redactor};
use sandboxd_proto::{Reason, Result};

use super::existing::ExistingFile;

const REPLACEMENT_CHARACTER: char = '\u{fffd}';
/// `grep` shows a line of up to this many bytes whole.
const MAX_UNCUT_LINE: usize = 500;

/// The markers for text that was left out. `Output`, `read` and `grep` write them.
static OMISSION_MARKER: LazyLock<Regex> = LazyLock::new(|| {
    let markers = [
        r"^\[(?<bytes>[0-9]+) (?:of [0-9]+ )?bytes (?:are left out|were dropped)[^\]\n]*\]$",
        r"^\[(?<page>Lines) [0-9]+ to [0-9]+(?: of (?<lines>[0-9]+))?\. Read on with offset [0-9]+\]$",
        r"\[…(?<characters>[0-9]+) characters…\]",
    ];
    Regex::new(&format!("(?mR){}", markers.join("|"))).expect("the pattern is valid")
});

/// Whether `text` holds anything that looks like a placeholder. Most text does not, and needs no further check.
pub(super) fn appear_in(text: &str) -> bool {
    text.contains(REDACTED)
        || text.contains(REPLACEMENT_CHARACTER)
        || OMISSION_MARKER.is_match(text)
}

/// New text that is to take the place of a file's text, or of a part of it.
pub(super) struct Replacement<'a> {
    pub path: &'a str,
    pub file: &'a ExistingFile,
    pub old_text: &'a str,
    /// The name of the argument that holds `new_text`.
    pub argument: &'static str,
    pub new_text: &'a str,
}

impl Replacement<'_> {
    /// Refuses new text with a placeholder that stands for data in the file. `hint` says how to make the change.
    pub(super) fn check(&self, redactor: &Redactor, hint: &str) -> Result<()> {
        let (placeholder, meaning) = if self.stands_for_secret(redactor) {
            (REDACTED, "a secret")
        } else if self.stands_for_undecodable_bytes() {
            ("\u{fffd}", "bytes that are not valid text")
        } else if let Some(marker) = self.omission_marker() {
            (marker, "text that it left out")
        } else {
            return Ok(());
        };
        let Self { argument, path, .. } = self;
        let message = format!(
            "{argument} holds `{placeholder:.200}`, which a result shows in place of {meaning}. Writing it to {path} \
             would not put the real data there, so nothing was changed"
        );
        Err(Reason::InvalidInput.because(message).hint(hint))
    }

    fn stands_for_secret(&self, redactor: &Redactor) -> bool {
        let placeholders = self.new_text.matches(REDACTED).count();
        if placeholders == 0 {
            return false;
        }
        if redactor.would_redact(self.old_text) {
            return true;
        }
        let adds_placeholder = placeholders > self.old_text.matches(REDACTED).count();
        adds_placeholder && (!self.file.is_complete || redactor.would_redact(&self.file.text))
    }

    fn stands_for_undecodable_bytes(&self) -> bool {
        if !self.new_text.contains(REPLACEMENT_CHARACTER) {
            return false;
        }
        if self.file.summary.malformed || self.file.summary.binary {
            return true;
        }
        // A notebook's cell shows the character for half of a surrogate pair, which is valid in the file's JSON.
        let is_in_file =
            self.file.text.contains(REPLACEMENT_CHARACTER) || self.file.text.contains(r"\ufffd");
        self.file.is_complete && self.old_text.contains(REPLACEMENT_CHARACTER) && !is_in_file
    }

    /// The first marker in the new text that the old text does not hold, and that could stand for a part of it.
    fn omission_marker(&self) -> Option<&str> {
        let real_markers: HashSet<&str> = OMISSION_MARKER
            .find_iter(self.old_text)
            .map(|marker| marker.as_str())
            .collect();
        let extent = TextSize {
            bytes: self.old_text.len(),
            longest_line: self.old_text.lines().map(str::len).max().unwrap_or(0),
            // A notebook's pages count the lines of its outline, which are not those of the file.
            file_lines: if super::is_notebook(self.path) {
                None
            } else {
                self.file.summary.total_lines
            },
        };
        for marker in OMISSION_MARKER.captures_iter(self.new_text) {
            let text = marker.get_match().as_str();
            if !real_markers.contains(text) && (!self.file.is_complete || extent.fits(&marker)) {
                return Some(text);
            }
        }
        None
    }
}

/// The measures of the old text that a marker's figures are compared with.
struct TextSize {
    bytes: usize,
    longest_line: usize,
    /// `None` where any count could be right.
    file_lines: Option<u64>,
}

impl TextSize {
    fn fits(&self, marker: &Captures<'_>) -> bool {
        let figure = |name: &str| {
            marker
                .name(name)
                .and_then(|digits| digits.as_str().parse::<u64>().ok())
        };
        if marker.name("page").is_some() {
            return self.file_lines.is_none() || figure("lines") == self.file_lines;
        }
        if let Some(characters) = figure("characters") {
            return self.longest_line > MAX_UNCUT_LINE && characters <= self.longest_line as u64;
        }
        figure("bytes").is_some_and(|bytes| bytes <= self.bytes as u64)
    }
}
