//! Picks the parts of a file that explain an edit: what changed, what matched, or what came closest.

use std::ops::Range;

use sandboxd_proto::daemon::{Excerpt, Hunk};

use super::splice::Splice;

const CONTEXT_LINES: usize = 3;
/// The maximum context on each side, which matters on long lines.
const CONTEXT_BYTES: usize = 600;
/// The maximum size of all hunks together.
const MAX_HUNK_BYTES: usize = 1 << 20;
pub(super) const MAX_CLOSEST_BYTES: usize = 8000;

/// Collects splices, which must arrive in order, into hunks.
#[derive(Default)]
pub(super) struct Hunks {
    /// Each hunk's part of the old content, and the splices in it.
    groups: Vec<(Range<usize>, Vec<Splice>)>,
    bytes: usize,
    pub not_shown: u64,
}

impl Hunks {
    pub(super) fn add(&mut self, content: &[u8], splice: Splice) {
        if self.bytes > MAX_HUNK_BYTES {
            self.not_shown += 1;
            return;
        }
        let context = expand_to_lines(content, splice.range.clone(), CONTEXT_LINES);
        self.bytes += 2 * context.len() + splice.bytes.len() + 32;
        if self.bytes > MAX_HUNK_BYTES {
            self.not_shown += 1;
            return;
        }
        match self.groups.last_mut() {
            Some((range, splices)) if context.start <= range.end => {
                range.end = context.end;
                splices.push(splice);
            }
            _ => self.groups.push((context, vec![splice])),
        }
    }

    pub(super) fn finish(self, content: &[u8]) -> Vec<Hunk> {
        let mut hunks = Vec::with_capacity(self.groups.len());
        let mut counted = 0;
        let mut line = 1;
        // The lines that earlier hunks added, less those that they removed.
        let mut shift = 0;
        for (range, splices) in self.groups {
            line += count_newlines(&content[counted..range.start]);
            counted = range.start;
            let mut after = Vec::new();
            let mut copied = range.start;
            for splice in splices {
                after.extend_from_slice(&content[copied..splice.range.start]);
                after.extend_from_slice(&splice.bytes);
                copied = splice.range.end;
            }
            after.extend_from_slice(&content[copied..range.end]);
            let before = &content[range];
            hunks.push(Hunk {
                before: Some(excerpt(line, before)),
                after: Some(excerpt(line.saturating_add_signed(shift), &after)),
            });
            shift += count_newlines(&after) as i64 - count_newlines(before) as i64;
        }
        hunks
    }
}

/// Returns the line that holds each offset in `starts`, which must be in ascending order.
pub(super) fn lines_at(content: &[u8], starts: impl Iterator<Item = usize>) -> Vec<Excerpt> {
    let mut excerpts = Vec::new();
    let mut counted = 0;
    let mut line = 1;
    for start in starts {
        line += count_newlines(&content[counted..start]);
        counted = start;
        let text = &content[expand_to_lines(content, start..start + 1, 0)];
        excerpts.push(excerpt(line, text.trim_ascii_end()));
    }
    excerpts
}

/// Returns the lines of `range`, with one more on each side.
pub(super) fn lines_around(content: &[u8], range: &Range<usize>) -> Excerpt {
    let end = range.end.min(range.start + MAX_CLOSEST_BYTES);
    exactly(content, expand_to_lines(content, range.start..end, 1))
}

/// Returns the text of `range`, with the number of the line that it starts in.
pub(super) fn exactly(content: &[u8], range: Range<usize>) -> Excerpt {
    excerpt(1 + count_newlines(&content[..range.start]), &content[range])
}

/// Grows a range to whole lines, and by `lines` more on each side, as far as `CONTEXT_BYTES` allows.
fn expand_to_lines(content: &[u8], range: Range<usize>, lines: usize) -> Range<usize> {
    let low = range.start.saturating_sub(CONTEXT_BYTES);
    let high = content.len().min(range.end + CONTEXT_BYTES);
    let last = range.end.saturating_sub(1).max(range.start).min(high);
    let before = memchr::memrchr_iter(b'\n', &content[low..range.start]).take(lines + 1);
    let after = memchr::memchr_iter(b'\n', &content[last..high]).take(lines + 1);
    // With too few newlines, stop at the farthest one, unless the edge of the content is within reach.
    let start = match before.enumerate().last() {
        Some((count, at)) if count == lines || low > 0 => low + at + 1,
        _ => low,
    };
    let end = match after.enumerate().last() {
        Some((count, at)) if count == lines || high < content.len() => last + at + 1,
        _ => high,
    };
    start..end
}

fn count_newlines(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}

fn excerpt(line: u64, text: &[u8]) -> Excerpt {
    Excerpt {
        line,
        text: String::from_utf8_lossy(text).into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_hunks_count_the_lines_that_earlier_ones_added() {
        let content = format!("x\n{}x\n", "-\n".repeat(20));
        let mut hunks = Hunks::default();
        for (start, _) in content.match_indices('x') {
            hunks.add(
                content.as_bytes(),
                Splice {
                    range: start..start + 1,
                    bytes: b"y\ny".to_vec(),
                },
            );
        }
        let last = hunks.finish(content.as_bytes()).remove(1);
        assert_eq!(last.before, Some(excerpt(19, b"-\n-\n-\nx\n")));
        assert_eq!(last.after, Some(excerpt(20, b"-\n-\n-\ny\ny\n")));
    }
}
