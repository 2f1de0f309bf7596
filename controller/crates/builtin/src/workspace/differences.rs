//! Names the characters in which two similar texts differ, since many such differences cannot be seen.

use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp, capture_diff_slices_deadline};

const DIFF_TIMEOUT: Duration = Duration::from_millis(200);
/// How many characters of one difference are named.
const MAX_NAMED: usize = 6;

/// One place where the texts differ. Each side is described as by [`describe`].
#[derive(Debug, PartialEq)]
pub(super) struct Difference {
    /// The number of line breaks before it in the actual text.
    pub line_offset: u64,
    pub actual: String,
    pub expected: String,
}

pub(super) fn between(expected: &str, actual: &str) -> Vec<Difference> {
    let expected: Vec<char> = expected.chars().collect();
    let actual: Vec<char> = actual.chars().collect();
    let deadline = Some(Instant::now() + DIFF_TIMEOUT);
    let operations = capture_diff_slices_deadline(Algorithm::Myers, &expected, &actual, deadline);
    let mut differences = Vec::new();
    let mut line_offset = 0;
    for operation in operations {
        let in_actual = &actual[operation.new_range()];
        if !matches!(operation, DiffOp::Equal { .. }) {
            differences.push(Difference {
                line_offset,
                actual: describe(in_actual),
                expected: describe(&expected[operation.old_range()]),
            });
        }
        line_offset += in_actual
            .iter()
            .filter(|character| **character == '\n')
            .count() as u64;
    }
    differences
}

/// Shows characters with their code points, as in `"’" (U+2019)`.
pub(super) fn describe(characters: &[char]) -> String {
    if characters.is_empty() {
        return "nothing".to_owned();
    }
    let named = &characters[..characters.len().min(MAX_NAMED)];
    let text = serde_json::json!(String::from_iter(named));
    let code_points: Vec<_> = named
        .iter()
        .map(|character| format!("U+{:04X}", u32::from(*character)))
        .collect();
    let more = match characters.len() - named.len() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    format!("{text} ({}){more}", code_points.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_difference_has_its_line_and_code_points() {
        let difference = |line_offset, actual: &str, expected: &str| Difference {
            line_offset,
            actual: actual.into(),
            expected: expected.into(),
        };
        assert_eq!(
            between("it's\nxy", "it\u{2019}s\nx\u{200b}y"),
            [
                difference(0, "\"\u{2019}\" (U+2019)", "\"'\" (U+0027)"),
                difference(1, "\"\u{200b}\" (U+200B)", "nothing"),
            ]
        );
    }
}
