//! Replaces the two here-documents in which models write commit messages with plain words, which allow rules can match.
//!
//! ```sh
//! git commit -m "$(cat <<'EOF'
//! Fix a typo
//! EOF
//! )"
//! git commit -F - <<'EOF'
//! Fix a typo
//! EOF
//! ```
//!
//! The delimiter must be quoted, so that the shell expands nothing in the text.

use std::sync::LazyLock;

use regex::Regex;

use crate::words::Word;

/// Matches the start of a here-document up to its text, and captures the delimiter.
static OPENING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"^<< ?(?:'([A-Za-z_]+)'|"([A-Za-z_]+)") *\n"#).expect("the pattern is fixed")
});

/// Returns a script that runs the same commands with the same arguments. `None` if it has no such here-document, or if
/// anything else in it is not plain.
pub(super) fn inline(source: &str) -> Option<String> {
    if !source.contains("<<") {
        return None;
    }
    let mut inlined = String::new();
    // The words of the current command.
    let mut words = Vec::new();
    let mut rest = source;
    while let Some(first) = rest.chars().next() {
        if let Some(substitution) = rest.strip_prefix("\"$(cat ") {
            let (text, after) = read_document(substitution)?;
            rest = after.trim_start_matches([' ', '\t']).strip_prefix(")\"")?;
            if !rest.is_empty() && !rest.starts_with([' ', '\t', '\n', ';', '&', '|', ')']) {
                return None;
            }
            inlined += &format!("'{}'", text.trim_end_matches('\n').replace('\'', r"'\''"));
            words.push(String::new());
        } else if first == '<' {
            if !inlined.ends_with(' ') || !reads_message_from_input(&words) {
                return None;
            }
            (_, rest) = read_document(rest)?;
            inlined.push('\n');
            words.clear();
        } else {
            let length = token_length(rest, &mut words)?;
            inlined += &rest[..length];
            rest = &rest[length..];
        }
    }
    (inlined != source).then_some(inlined)
}

/// Reads one comment, word, space or operator character, and keeps `words` up to date.
fn token_length(source: &str, words: &mut Vec<String>) -> Option<usize> {
    if source.starts_with('#') {
        return Some(source.find('\n').unwrap_or(source.len()));
    }
    let (word, after) = Word::parse(source).ok()?;
    if after.len() < source.len() {
        words.push(word.text);
        return Some(source.len() - after.len());
    }
    if !source.starts_with([' ', '\t']) {
        words.clear();
    }
    Some(1)
}

/// Any other program could take its input as code, which the rule that allows the program has not allowed.
fn reads_message_from_input(words: &[String]) -> bool {
    let words = Vec::from_iter(words.iter().map(String::as_str));
    let has_option = words.contains(&"--file=-")
        || words
            .windows(2)
            .any(|pair| matches!(pair, ["-F" | "--file", "-"]));
    matches!(words[..], ["git", "commit" | "tag", ..]) && has_option
}

/// Returns the text of the here-document at the start of `source`, and what follows its last line.
fn read_document(source: &str) -> Option<(&str, &str)> {
    let opening = OPENING.captures(source)?;
    let delimiter = opening.get(1).or(opening.get(2))?.as_str();
    let body = &source[opening.get_match().end()..];
    let mut length = 0;
    for line in body.split_inclusive('\n') {
        let content = line.strip_suffix('\n').unwrap_or(line);
        if content == delimiter {
            return Some((&body[..length], &body[length + line.len()..]));
        }
        // Inside `$(...)`, some shells end the text at `EOF)`, join lines at a backslash, or give control characters a meaning.
        let may_end_early = content.starts_with(delimiter) || content.ends_with('\\');
        if may_end_early || content.contains(|c: char| c.is_control() && c != '\t') {
            return None;
        }
        length += line.len();
    }
    None
}
