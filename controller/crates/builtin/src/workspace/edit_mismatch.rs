//! Explains why an edit's text was not found, or was found more than once.

use sandboxctl_host::secrets::{REDACTED, Redactor};
use sandboxd_proto::{
    Failure, Reason,
    daemon::{Excerpt, NoMatch, SeveralMatches},
};

use super::differences;

const MAX_DIFFERENCES: usize = 5;
/// Longer texts are not compared character by character.
const MAX_COMPARED_BYTES: usize = 16 * 1024;

pub(super) fn no_match(
    path: &str,
    old_text: &str,
    missing: &NoMatch,
    redactor: &Redactor,
) -> Failure {
    let mut message = format!("old_string is not in {path}");
    if let Some(closest) = &missing.closest {
        message += &format!(". The closest match is near line {}:", closest.line);
        for (index, line) in closest.text.lines().take(200).enumerate() {
            message += &format!("\n{:>6}\t{line}", closest.line.saturating_add(index as u64));
        }
        // Redaction would not recognize a secret that is spelled out in code points.
        if let Some(counterpart) = &missing.counterpart
            && !redactor.would_redact(&closest.text)
        {
            message += &list_differences(old_text, counterpart);
        }
    }
    let hint = if old_text.contains(REDACTED) {
        "[redacted] stands for a secret, and is not in the file; match the text beside it"
    } else if path.ends_with(".ipynb") {
        "edit sees a notebook as JSON; change a cell with notebook_edit"
    } else if missing.binary {
        "the file holds NUL bytes: it is binary, or UTF-16 or UTF-32 without a byte-order mark; convert it, as with iconv"
    } else if missing.malformed {
        "the file is not UTF-8, so only its ASCII parts can be matched; copy one of those exactly"
    } else if missing.closest.is_some() {
        "copy the text exactly, with its tabs and spaces"
    } else {
        "nothing in the file is like it; read the file again"
    };
    Reason::NotFound.because(message).hint(hint)
}

/// Returns a line for each of the first differences between `old_text` and its counterpart in the file.
fn list_differences(old_text: &str, counterpart: &Excerpt) -> String {
    if old_text.len().max(counterpart.text.len()) > MAX_COMPARED_BYTES {
        return String::new();
    }
    let actual = if old_text.contains('\r') {
        counterpart.text.clone()
    } else {
        counterpart.text.replace("\r\n", "\n")
    };
    let mut found = differences::between(old_text, &actual);
    found.dedup();
    let mut text = String::new();
    for difference in found.iter().take(MAX_DIFFERENCES) {
        text += &format!(
            "\nLine {} has {} where old_string has {}",
            counterpart.line.saturating_add(difference.line_offset),
            difference.actual,
            difference.expected
        );
    }
    if found.len() > MAX_DIFFERENCES {
        text += &format!("\nand {} more", found.len() - MAX_DIFFERENCES);
    }
    text
}

pub(super) fn several_matches(path: &str, several: &SeveralMatches) -> Failure {
    let SeveralMatches { count, matches, .. } = several;
    let mut message = format!("old_string is in {path} {count} times:");
    for found in matches.iter().take(20) {
        message += &format!(
            "\n  line {}: {}",
            found.line,
            &found.text[..found.text.floor_char_boundary(200)]
        );
    }
    if *count > matches.len() as u64 {
        message += &format!("\n  and {} more", count - matches.len() as u64);
    }
    Reason::AmbiguousMatch
        .because(message)
        .hint("add lines around it to pick one, or set replace_all to true")
}
