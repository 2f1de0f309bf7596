//! The text of a result: redacted, stored whole, and shown as head and tail if it is long. It holds about a mebibyte at most.

use std::{fs::File, io::Write, path::PathBuf, sync::Arc};

use sandboxctl_host::{
    secrets::{Redacting, Redactor},
    store::leaves_room,
};

/// How many bytes of text a model gets.
pub const MAX_SHOWN: usize = 30_000;
/// How many are stored. Beyond it the middle is dropped.
const MAX_STORED: u64 = 1 << 30;
/// How much of the end is always kept.
const TAIL: usize = 256 * 1024;
const MAX_NOTES: usize = 12_000;
/// Room for the lines that stand in for what is left out.
const MARKERS: usize = 400;

pub struct Output {
    call_id: String,
    path: PathBuf,
    max_stored: u64,
    redacting: Redacting,
    /// The start of the text, once it has left `recent`.
    head: String,
    recent: String,
    file: Option<File>,
    stored: u64,
    dropped: u64,
    notes: String,
}

pub struct RenderedOutput {
    pub text: String,
    /// How much of `text` is the output. Absent if the output was trimmed, and is in the file.
    pub body_bytes: Option<usize>,
    /// How many bytes were not even stored.
    pub dropped: u64,
}

impl Output {
    /// The file at `path` is made only if the text is too long to show.
    pub fn new(call_id: &str, path: PathBuf, redactor: Arc<Redactor>) -> Self {
        let (head, recent, notes) = Default::default();
        Self {
            call_id: call_id.into(),
            path,
            max_stored: MAX_STORED,
            redacting: Redacting::new(redactor),
            head,
            recent,
            file: None,
            stored: 0,
            dropped: 0,
            notes,
        }
    }

    pub fn push(&mut self, mut text: &str) {
        while !text.is_empty() {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(4 * TAIL));
            self.redacting
                .push(piece, &mut |clean| self.recent.push_str(clean));
            if self.recent.len() >= 4 * TAIL {
                self.store_all_but(TAIL);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.redacting.is_empty()
    }

    /// Adds a line that follows the output. It is always shown, and is not part of what is stored.
    pub fn note(&mut self, note: impl AsRef<str>) {
        let note = self.redacting.redactor.text(note.as_ref());
        if !self.notes.is_empty() {
            self.notes.push('\n');
        }
        self.notes.push_str(
            &note[..note.floor_char_boundary(MAX_NOTES.saturating_sub(self.notes.len()))],
        );
    }

    /// The text that the model gets, of `limit` bytes at most.
    pub fn finish(mut self, limit: usize) -> RenderedOutput {
        self.redacting
            .finish(&mut |clean| self.recent.push_str(clean));
        let room = limit - self.notes.len() - usize::from(!self.notes.is_empty());
        let body_bytes =
            Some(self.recent.len()).filter(|length| self.head.is_empty() && *length <= room);
        let mut text = if body_bytes.is_some() {
            std::mem::take(&mut self.recent)
        } else {
            self.trim(room)
        };
        if !(self.notes.is_empty() || text.is_empty() || text.ends_with('\n')) {
            text.push('\n');
        }
        RenderedOutput {
            text: text + &self.notes,
            body_bytes,
            dropped: self.dropped,
        }
    }

    fn trim(&mut self, room: usize) -> String {
        self.store_all_but(TAIL);
        let (total, half) = (
            self.stored + self.dropped + self.recent.len() as u64,
            (room - MARKERS) / 2,
        );
        let gap = if self.dropped > 0 {
            format!("\n[{} bytes were dropped here]\n", self.dropped)
        } else {
            String::new()
        };
        let end = gap + &self.recent;
        let kept = self.append(&end);
        let head = &self.head[..self.head.floor_char_boundary(half)];
        let tail = &self.recent[self
            .recent
            .ceil_char_boundary(self.recent.len().saturating_sub(half))..];
        let left_out = total - (head.len() + tail.len()) as u64;
        let read_on = format!(
            r#"Read on with read_tool_result {{"call_id": "{}", "offset": {}}}"#,
            self.call_id,
            head.len()
        );
        let fate = match (kept, self.dropped) {
            (false, _) => {
                "The controller's disk is full, so not all of them were stored".to_owned()
            }
            (true, 0) => read_on,
            (true, dropped) => format!("{dropped} of them were dropped and not stored. {read_on}"),
        };
        format!("{head}\n[{left_out} of {total} bytes are left out here. {fate}]\n{tail}")
    }

    fn store_all_but(&mut self, keep: usize) {
        let mut recent = std::mem::take(&mut self.recent);
        if self.head.is_empty() {
            self.head = recent[..recent.floor_char_boundary(TAIL)].to_owned();
        }
        let older = &recent[..recent.floor_char_boundary(recent.len().saturating_sub(keep))];
        let room = if self.dropped > 0 {
            0
        } else {
            self.max_stored
                .saturating_sub(self.stored + (TAIL + MARKERS) as u64)
        };
        let fits = &older[..older.floor_char_boundary(room as usize)];
        let stored = if self.append(fits) { fits.len() } else { 0 };
        self.stored += stored as u64;
        self.dropped += (older.len() - stored) as u64;
        recent.drain(..older.len());
        self.recent = recent;
    }

    /// A full disk costs the stored text, and not the result.
    fn append(&mut self, text: &str) -> bool {
        if self.file.is_none() {
            self.file = File::options()
                .append(true)
                .create(true)
                .open(&self.path)
                .ok();
        }
        let Some(file) = &mut self.file else {
            return false;
        };
        leaves_room(file, text.len())
            && file
                .write_all(text.as_bytes())
                .inspect_err(|_| drop(file.set_len(self.stored)))
                .is_ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn shown_and_stored(
        pieces: &[String],
        note: &str,
        max_stored: u64,
    ) -> (RenderedOutput, String) {
        let folder = tempfile::tempdir().unwrap();
        let mut output = Output {
            max_stored,
            ..Output::new("id", folder.path().join("id"), Arc::default())
        };
        pieces.iter().for_each(|piece| output.push(piece));
        output.note(note);
        let shown = output.finish(MAX_SHOWN);
        let stored = shown
            .body_bytes
            .map(|length| shown.text[..length].to_owned());
        (
            shown,
            stored.unwrap_or_else(|| std::fs::read_to_string(folder.path().join("id")).unwrap()),
        )
    }

    #[test]
    fn past_the_limit_the_true_head_and_tail_stay_and_the_rest_is_counted() {
        let pieces = [
            "first".to_owned(),
            "€".repeat(1 << 20),
            "€".repeat(1 << 20),
            "last".to_owned(),
        ];
        let (shown, stored) = shown_and_stored(&pieces, "", 1 << 20);
        let marker = format!("\n[{} bytes were dropped here]\n", shown.dropped);
        assert!(
            stored.len() <= 1 << 20 && stored.starts_with("first€") && stored.ends_with("€last")
        );
        assert_eq!(
            stored.replace(&marker, "").len() as u64 + shown.dropped,
            pieces.concat().len() as u64
        );
        assert!(shown.text.starts_with("first€") && shown.text.ends_with("€last"));
    }

    #[test]
    fn a_disk_that_takes_nothing_still_leaves_head_and_tail() {
        let mut output = Output::new("id", "/dev/full".into(), Arc::default());
        output.push(&format!("first{}last", "-".repeat(2 << 20)));
        let text = output.finish(MAX_SHOWN).text;
        assert!(
            text.starts_with("first") && text.ends_with("last") && text.contains("disk is full")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn all_is_stored_and_what_is_shown_fits(
            sizes in prop::collection::vec(prop_oneof![0..20_usize, 7000..7600_usize, 0..300_000_usize], 0..4),
            note in prop_oneof![0..3_usize, 0..20_000_usize],
        ) {
            let pieces: Vec<_> = sizes.iter().map(|size| "a€".repeat(*size)).collect();
            let (shown, stored) = shown_and_stored(&pieces, &"é".repeat(note), MAX_STORED);
            prop_assert!(shown.text.len() <= MAX_SHOWN);
            prop_assert!(stored == pieces.concat());
        }
    }
}
