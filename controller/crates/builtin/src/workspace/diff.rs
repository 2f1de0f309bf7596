//! Shows a change as a unified diff.

use std::time::{Duration, Instant};

use sandboxd_proto::daemon::{Excerpt, Hunk};
use similar::TextDiff;

use super::format::LineEndings;

/// After this long, the diff algorithm settles for a diff that is not minimal.
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);
const CONTEXT_LINES: usize = 3;

pub(crate) fn unified(path: &str, hunks: &[Hunk]) -> String {
    let path = super::quote_name(path);
    let mut text = format!("--- {path}\n+++ {path}\n");
    let deadline = Instant::now() + DIFF_TIMEOUT;
    let empty = Excerpt::default();
    for hunk in hunks {
        let before = hunk.before.as_ref().unwrap_or(&empty);
        let after = hunk.after.as_ref().unwrap_or(&empty);
        append_hunk(&mut text, before, after, deadline);
    }
    text
}

fn append_hunk(text: &mut String, before: &Excerpt, after: &Excerpt, deadline: Instant) {
    let old_lines: Vec<_> = before.text.split_inclusive('\n').collect();
    let new_lines: Vec<_> = after.text.split_inclusive('\n').collect();
    // A carriage return is shown only where the line endings are what changes.
    let same_endings = match (LineEndings::of(&before.text), LineEndings::of(&after.text)) {
        (Some(old), Some(new)) => old == new && old != LineEndings::Mixed,
        _ => true,
    };
    let diff = TextDiff::configure()
        .deadline(deadline)
        .diff_slices(&old_lines, &new_lines);
    for group in diff.grouped_ops(CONTEXT_LINES) {
        let (Some(first), Some(last)) = (group.first(), group.last()) else {
            continue;
        };
        let removed = line_range(before.line, first.old_range().start, last.old_range().end);
        let added = line_range(after.line, first.new_range().start, last.new_range().end);
        *text += &format!("@@ -{removed} +{added} @@\n");
        for operation in &group {
            for change in diff.iter_changes(operation) {
                let line = change.value();
                let content = match line.strip_suffix("\r\n") {
                    Some(content) if same_endings => content,
                    _ => line.strip_suffix('\n').unwrap_or(line),
                };
                *text += &format!("{}{content}\n", change.tag());
            }
        }
    }
}

/// Formats `LINE,COUNT` for a hunk header. `start` and `end` are offsets from `first_line`.
fn line_range(first_line: u64, start: usize, end: usize) -> String {
    format!(
        "{},{}",
        first_line.saturating_add(start as u64),
        end - start
    )
}

/// The diff of a whole file. A new kind of line ending is left out, or it would bury the other changes.
pub(crate) fn whole_file(path: &str, old: &str, new: &str) -> String {
    let endings_differ = LineEndings::of(old) != LineEndings::of(new);
    let excerpt = |text: &str| {
        let text = if endings_differ {
            text.replace("\r\n", "\n")
        } else {
            text.to_owned()
        };
        Some(Excerpt { line: 1, text })
    };
    unified(
        path,
        &[Hunk {
            before: excerpt(old),
            after: excerpt(new),
        }],
    )
}
