//! Builds the regular expressions that match a secret: as it is, URL-encoded, escaped for JSON, in hex, in UTF-16 or
//! UTF-32, and in base64 at any offset.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

/// The base64 or hex of a shorter secret would occur by chance.
const MIN_ENCODED_BYTES: usize = 6;
/// In a secret of several lines, a line of this length counts as a secret by itself.
const MIN_LINE_BYTES: usize = 8;
/// The length of the fragments by which a truncated token is recognized.
pub(super) const FRAGMENT_BYTES: usize = 12;

/// Returns a pattern for each encoding of the whole secret.
pub(super) fn whole_secret(secret: &str) -> Vec<String> {
    let mut patterns = vec![literal_or_escaped(secret)];
    if secret.len() >= MIN_ENCODED_BYTES {
        for offset in 0..3 {
            patterns.push(in_base64(secret, offset));
        }
        patterns.push(format!("(?i:{})", hex::encode(secret)));
        patterns.push(in_wide_characters(secret));
    }
    patterns
}

/// Returns a pattern for each line of a secret of several lines, because `read` and `grep` put text between lines.
pub(super) fn single_lines(secret: &str) -> Vec<String> {
    let mut patterns = Vec::new();
    if !secret.contains('\n') {
        return patterns;
    }
    for line in secret.lines().map(str::trim) {
        let is_pem_boundary = line.starts_with("-----");
        if line.len() >= MIN_LINE_BYTES && !is_pem_boundary {
            patterns.push(literal_or_escaped(line));
        }
    }
    patterns
}

/// Returns patterns that recognize a truncated token: the fragment after its middle, and in a long token the last one.
///
/// If any fragment counted, then one that starts with known text, such as the token's prefix, would let an agent guess
/// the rest a character at a time.
pub(super) fn token_fragments(secret: &str) -> Vec<String> {
    let is_token = secret.len() >= 2 * FRAGMENT_BYTES
        && secret.bytes().all(|byte| byte.is_ascii_graphic())
        && !secret.contains("://");
    if !is_token {
        return Vec::new();
    }
    let fragment_at = |start: usize| regex::escape(&secret[start..start + FRAGMENT_BYTES]);
    let mut patterns = vec![fragment_at(secret.len() / 2)];
    // In a shorter token the two fragments would overlap.
    if secret.len() >= 4 * FRAGMENT_BYTES {
        patterns.push(fragment_at(secret.len() - FRAGMENT_BYTES));
    }
    patterns
}

/// Matches `text` with each character as itself or in any of its escapes, because encoders differ in what they escape.
fn literal_or_escaped(text: &str) -> String {
    text.chars().map(character_pattern).collect()
}

fn character_pattern(character: char) -> String {
    let literal = hex_bytes(character, r"\x");

    // Percent-encoding and JSON's `\uXXXX`, whose hex digits may be in either case.
    let mut hex_escapes = hex_bytes(character, "%");
    if !character.is_ascii_alphanumeric() {
        hex_escapes.push('|');
        for unit in character.encode_utf16(&mut [0; 2]) {
            hex_escapes.push_str(&format!(r"\\u{unit:04x}"));
        }
    }

    let other_escapes = match character {
        ' ' => r"|\+".to_owned(),
        '\n' => r"|\\n|\r\n".to_owned(),
        '\r' => r"|\\r".to_owned(),
        '\t' => r"|\\t".to_owned(),
        _ if character.is_ascii_punctuation() => format!(r"|\\{literal}"),
        _ => String::new(),
    };
    format!("(?:(?i:{hex_escapes}){other_escapes}|{literal})")
}

/// Each UTF-8 byte of `character` as `prefix` and two hex digits.
fn hex_bytes(character: char, prefix: &str) -> String {
    let mut text = String::new();
    for byte in character.encode_utf8(&mut [0; 4]).bytes() {
        text.push_str(&format!("{prefix}{byte:02x}"));
    }
    text
}

/// Matches an ASCII secret in UTF-16 or UTF-32, in either byte order.
fn in_wide_characters(secret: &str) -> String {
    let bytes: Vec<_> = secret
        .bytes()
        .map(|byte| format!(r"\x{byte:02x}"))
        .collect();
    bytes.join(r"\x00{1,3}")
}

/// Matches the base64 of the secret when `offset` bytes of a three-byte group come before it. The alphabet may be
/// standard, URL-safe or percent-encoded, and lines may be wrapped anywhere.
fn in_base64(secret: &str, offset: usize) -> String {
    let mut padded = vec![0; offset];
    padded.extend_from_slice(secret.as_bytes());
    let encoded = BASE64_STANDARD_NO_PAD.encode(&padded);

    // The characters at either end also depend on the neighbouring bytes, so they are left out.
    let start = (offset * 4).div_ceil(3);
    let end = padded.len() * 4 / 3;
    let mut characters = Vec::new();
    for character in encoded[start..end].chars() {
        characters.push(match character {
            '+' => "(?:[-+]|%2[bB])".to_owned(),
            '/' => "(?:[_/]|%2[fF])".to_owned(),
            _ => character.to_string(),
        });
    }
    characters.join(r"(?:\r?\n)?")
}
