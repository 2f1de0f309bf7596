//! Shows a change as a unified diff.

use std::time::Duration;

use sandboxd_proto::daemon::{Excerpt, Hunk};
use similar::TextDiff;

use super::format::LineEndings;

pub(super) fn unified(path: &str, hunks: &[Hunk]) -> String {
    let (path, nothing) = (super::listed(path), Excerpt::default());
    let mut text = format!("--- {path}\n+++ {path}\n");
    let give_up = std::time::Instant::now() + Duration::from_millis(200);
    for hunk in hunks {
        let (before, after) = (
            hunk.before.as_ref().unwrap_or(&nothing),
            hunk.after.as_ref().unwrap_or(&nothing),
        );
        let [old, new] =
            [before, after].map(|excerpt| excerpt.text.split_inclusive('\n').collect::<Vec<_>>());
        // Line endings are shown only where they are what changes.
        let same_endings = match (LineEndings::of(&before.text), LineEndings::of(&after.text)) {
            (Some(old), Some(new)) => old == new && old != LineEndings::Mixed,
            _ => true,
        };
        let diff = TextDiff::configure()
            .deadline(give_up)
            .diff_slices(&old, &new);
        for group in diff.grouped_ops(3) {
            let (Some(first), Some(last)) = (group.first(), group.last()) else {
                continue;
            };
            let range = |line: u64, start: usize, end: usize| {
                format!("{},{}", line.saturating_add(start as u64), end - start)
            };
            let removed = range(before.line, first.old_range().start, last.old_range().end);
            let added = range(after.line, first.new_range().start, last.new_range().end);
            text += &format!("@@ -{removed} +{added} @@\n");
            for change in group
                .iter()
                .flat_map(|operation| diff.iter_changes(operation))
            {
                let line = change.value();
                text += &format!(
                    "{}{}\n",
                    change.tag(),
                    line.strip_suffix("\r\n")
                        .filter(|_| same_endings)
                        .or(line.strip_suffix('\n'))
                        .unwrap_or(line)
                );
            }
        }
    }
    text
}

/// The diff of a whole file. A new kind of line ending is left out, or it would bury the other changes.
pub(super) fn whole_file(path: &str, old: &str, new: &str) -> String {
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
