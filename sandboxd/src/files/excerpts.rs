//! Picks the parts of a file that explain an edit: what changed, what matched, or what came closest.

use std::{collections::VecDeque, ops::Range};

use sandboxd_proto::daemon::{Excerpt, Hunk};

use super::splice::Splice;

const CONTEXT_LINES: usize = 3;
/// How far context reaches on long lines.
const CONTEXT_BYTES: usize = 600;
/// What all hunks together may take.
const MAX_HUNK_BYTES: usize = 1 << 20;
const MAX_CLOSEST_BYTES: usize = 8000;

/// Gathers hunks from splices that come in order.
#[derive(Default)]
pub(super) struct Hunks {
    /// Each hunk's part of the old content, and the splices in it.
    groups: Vec<(Range<usize>, Vec<Splice>)>,
    bytes: usize,
    pub not_shown: u64,
}

impl Hunks {
    pub(super) fn add(&mut self, content: &[u8], splice: Splice) {
        if self.bytes <= MAX_HUNK_BYTES {
            let context = widen(content, splice.range.clone(), CONTEXT_LINES);
            self.bytes += 2 * context.len() + splice.bytes.len() + 32;
            if self.bytes <= MAX_HUNK_BYTES {
                match self.groups.last_mut() {
                    Some((range, splices)) if context.start <= range.end => {
                        range.end = context.end;
                        splices.push(splice);
                    }
                    _ => self.groups.push((context, vec![splice])),
                }
                return;
            }
        }
        self.not_shown += 1;
    }

    pub(super) fn finish(self, content: &[u8]) -> Vec<Hunk> {
        let (mut counted, mut line, mut shift) = (0, 1, 0);
        let hunk = |(range, splices): (Range<usize>, Vec<Splice>)| {
            line += line_ends(&content[counted..range.start]);
            counted = range.start;
            let (mut after, mut copied) = (Vec::new(), range.start);
            for splice in splices {
                after.extend([&content[copied..splice.range.start], &splice.bytes].concat());
                copied = splice.range.end;
            }
            after.extend_from_slice(&content[copied..range.end]);
            let hunk = Hunk {
                before: Some(excerpt(line, &content[range.clone()])),
                after: Some(excerpt(line.saturating_add_signed(shift), &after)),
            };
            shift += line_ends(&after) as i64 - line_ends(&content[range]) as i64;
            hunk
        };
        self.groups.into_iter().map(hunk).collect()
    }
}

/// The lines on which `starts`, which come in order, lie.
pub(super) fn lines_at(content: &[u8], starts: impl Iterator<Item = usize>) -> Vec<Excerpt> {
    let (mut counted, mut line) = (0, 1);
    let at = |start: usize| {
        line += line_ends(&content[counted..start]);
        counted = start;
        excerpt(
            line,
            content[widen(content, start..start + 1, 0)].trim_ascii_end(),
        )
    };
    starts.map(at).collect()
}

/// The lines most like `wanted`, if any share half of its runs of three characters. Case and white space do not count.
pub(super) fn closest(content: &[u8], wanted: &str) -> Option<Excerpt> {
    // For each run, how many more of it the window could use.
    let mut missing = vec![0_i32; 1 << 16];
    let size = trigrams(wanted.as_bytes())
        .inspect(|(run, _)| missing[*run] += 1)
        .count();
    let mut window: VecDeque<(usize, Range<usize>)> = VecDeque::new();
    let (mut shared, mut best) = (0, (0, 0..0));
    for (run, place) in trigrams(content) {
        let end = place.end;
        shared += usize::from(missing[run] > 0);
        missing[run] -= 1;
        window.push_back((run, place));
        if window.len() > size {
            let (run, _) = window.pop_front()?;
            missing[run] += 1;
            shared -= usize::from(missing[run] > 0);
        }
        if shared > best.0 {
            best = (shared, window.front()?.1.start..end);
        }
    }
    let (shared, place) = best;
    if shared == 0 || shared * 2 < size {
        return None;
    }
    let place = widen(
        content,
        place.start..place.end.min(place.start + MAX_CLOSEST_BYTES),
        1,
    );
    Some(excerpt(
        1 + line_ends(&content[..place.start]),
        &content[place],
    ))
}

/// A 16-bit hash of each run of three bytes that are not white space, and where the run lies.
fn trigrams(text: &[u8]) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (mut run, mut starts) = (0_u32, [0; 2]);
    let visible = text
        .iter()
        .enumerate()
        .filter(|(_, byte)| !byte.is_ascii_whitespace());
    let runs = visible.map(move |(index, byte)| {
        run = (run << 8 | u32::from(byte.to_ascii_lowercase())) & 0x00ff_ffff;
        let start = starts[0];
        starts = [starts[1], index];
        (
            (run.wrapping_mul(0x9e37_79b1) >> 16) as usize,
            start..index + 1,
        )
    });
    runs.skip(2)
}

/// Grows a range to whole lines, and by `lines` more on each side, as far as `CONTEXT_BYTES` allows.
fn widen(content: &[u8], range: Range<usize>, lines: usize) -> Range<usize> {
    let (low, high) = (
        range.start.saturating_sub(CONTEXT_BYTES),
        content.len().min(range.end + CONTEXT_BYTES),
    );
    let last = range.end.saturating_sub(1).max(range.start).min(high);
    let before = memchr::memrchr_iter(b'\n', &content[low..range.start]).take(lines + 1);
    let after = memchr::memchr_iter(b'\n', &content[last..high]).take(lines + 1);
    let (before, after) = (before.enumerate().last(), after.enumerate().last());
    let start = before
        .filter(|(count, _)| *count == lines || low > 0)
        .map_or(low, |(_, at)| low + at + 1);
    let end = after
        .filter(|(count, _)| *count == lines || high < content.len())
        .map_or(high, |(_, at)| last + at + 1);
    start..end
}

fn line_ends(text: &[u8]) -> u64 {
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
    fn the_closest_place_is_found_despite_indentation_and_a_typo() {
        let content = "use a;\n\n\nfn first() {}\n\nfn second() {\n\tlet total = price * count;\n}\n\nfn third() {}\n";
        let found = closest(content.as_bytes(), "    let totl = price * count;").unwrap();
        assert_eq!(
            (found.line, found.text.as_str()),
            (6, "fn second() {\n\tlet total = price * count;\n}\n")
        );
        assert_eq!(closest(content.as_bytes(), "nothing like it at all"), None);
        assert_eq!(closest(content.as_bytes(), "?"), None);
    }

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
