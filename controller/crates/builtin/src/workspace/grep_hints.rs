//! Points out what a `grep` pattern was probably meant to match, and does not.

use std::time::Duration;

use sandboxctl_tools::tool::{Context, Output, next};
use sandboxd_proto::{Result, daemon::GrepRequest};
use unicode_normalization::UnicodeNormalization;

use super::{differences::describe, grep::shown_path};

/// The time for the second search, which looks for the other normalization form.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PATTERN_BYTES: usize = 500;

pub(super) async fn note_near_misses(
    request: &GrepRequest,
    has_matches: bool,
    context: &Context,
    output: &mut Output,
) {
    if !has_matches && !request.literal && has_escaped_bar(&request.pattern) {
        output.note(r"[`\|` matches a literal bar. For alternatives, write `a|b` or `(a|b)` without backslashes]");
    }
    let Some(forms) = NormalizationForms::of(&request.pattern, request.literal) else {
        return;
    };
    // The pattern for both forms would find the existing matches again.
    let pattern = if has_matches {
        let others: Vec<_> = forms
            .letters
            .iter()
            .map(|letter| escape(&letter.other))
            .collect();
        others.join("|")
    } else {
        forms.pattern_for_both.clone()
    };
    let probe = GrepRequest {
        pattern,
        scope: request.scope.clone(),
        ignore_case: request.ignore_case,
        multiline: request.multiline,
        stop_after: 1,
        ..GrepRequest::default()
    };
    let Ok(Ok(Some(line))) = tokio::time::timeout(PROBE_TIMEOUT, first_match(probe, context)).await
    else {
        return;
    };
    let is_in_line = |letter: &&Letter| line.contains(&String::from_iter(&letter.other));
    let Some(letter) = forms
        .letters
        .iter()
        .find(is_in_line)
        .or(forms.letters.first())
    else {
        return;
    };
    output.note(format!(
        "[This line has {} where the pattern has {}. To match both forms, search for the regular expression `{}`]\n{line}",
        describe(&letter.other),
        describe(&letter.given),
        forms.pattern_for_both
    ));
}

fn has_escaped_bar(pattern: &str) -> bool {
    pattern.replace(r"\\", "").contains(r"\|")
}

/// Returns the first matching line, as `path:line:text`.
async fn first_match(request: GrepRequest, context: &Context) -> Result<Option<String>> {
    let daemon = context.daemon().await?;
    let mut pages = daemon.search().grep(request).await?.into_inner();
    while let Some(page) = next(&mut pages).await? {
        if let Some(file) = page.files.first()
            && let Some(line) = file.lines.first()
        {
            let path = shown_path(&file.path);
            return Ok(Some(format!("{path}:{}:{:.600}", line.number, line.text)));
        }
    }
    Ok(None)
}

/// A letter that Unicode can write composed or decomposed.
#[derive(PartialEq)]
struct Letter {
    /// The form in the pattern.
    given: Vec<char>,
    other: Vec<char>,
}

struct NormalizationForms {
    letters: Vec<Letter>,
    /// A regular expression like the pattern, in which each of the letters matches in either form.
    pattern_for_both: String,
}

impl NormalizationForms {
    /// Returns `None` if the pattern has no letter with two forms outside its character classes.
    fn of(pattern: &str, literal: bool) -> Option<Self> {
        // A pattern that spells out code points has chosen its forms.
        if pattern.is_ascii() || pattern.len() > MAX_PATTERN_BYTES || pattern.contains(r"\x{") {
            return None;
        }
        let expression = if literal {
            regex::escape(pattern)
        } else {
            pattern.to_owned()
        };
        let mut letters = Vec::new();
        let mut pattern_for_both = String::new();
        let mut class_depth = 0_usize;
        let mut escaped = false;
        for character in expression.nfc() {
            match character {
                _ if escaped => escaped = false,
                '\\' => escaped = true,
                '[' => class_depth += 1,
                ']' => class_depth = class_depth.saturating_sub(1),
                _ => {}
            }
            let composed = vec![character];
            let decomposed: Vec<char> = composed.iter().copied().nfd().collect();
            if class_depth > 0 || decomposed == composed {
                pattern_for_both.push(character);
                continue;
            }
            pattern_for_both += &format!("(?:{character}|{})", escape(&decomposed));
            let letter = if pattern.contains(character) {
                Letter {
                    given: composed,
                    other: decomposed,
                }
            } else {
                Letter {
                    given: decomposed,
                    other: composed,
                }
            };
            if !letters.contains(&letter) {
                letters.push(letter);
            }
        }
        if letters.is_empty() {
            return None;
        }
        Some(Self {
            letters,
            pattern_for_both,
        })
    }
}

/// Writes characters for a regular expression in ASCII, which survives being copied.
fn escape(characters: &[char]) -> String {
    let mut escaped = String::new();
    for &character in characters {
        if character.is_ascii_alphabetic() {
            escaped.push(character);
        } else {
            escaped += &format!(r"\x{{{:X}}}", u32::from(character));
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_letters_outside_classes_get_both_forms() {
        for (pattern, literal, expected) in [
            ("caf\u{e9}+", false, Some("caf(?:\u{e9}|e\\x{301})+")),
            ("[e\u{301}]", true, Some("\\[(?:\u{e9}|e\\x{301})\\]")),
            ("[\u{e9}]", false, None),
            ("日本", false, None),
            ("cafe", false, None),
        ] {
            let forms = NormalizationForms::of(pattern, literal);
            assert_eq!(
                forms.map(|forms| forms.pattern_for_both).as_deref(),
                expected
            );
        }
    }

    #[test]
    fn a_bar_after_an_escaped_backslash_is_an_alternation() {
        assert!(has_escaped_bar(r"a\|b") && has_escaped_bar(r"a\\\|b"));
        assert!(!has_escaped_bar(r"a\\|b") && !has_escaped_bar("a|b"));
    }
}
