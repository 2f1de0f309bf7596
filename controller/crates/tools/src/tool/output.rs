//! The text of a result: redacted, stored whole, and shown as head and tail if it is long. About 1 MiB at most is
//! kept in memory.

use std::{fs::File, io::Write, path::PathBuf, sync::Arc};

use sandboxctl_host::secrets::{Redactor, StreamRedactor};

/// How many bytes of text a model gets.
pub const MAX_SHOWN: usize = 30_000;
/// How many bytes are stored. The middle of a longer text is dropped.
const MAX_STORED: u64 = 1 << 30;
/// How much of the end is always kept.
const TAIL: usize = 256 * 1024;
const MAX_NOTES: usize = 12_000;
/// How much text is buffered before the older part goes to the file.
const MAX_BUFFERED: usize = 4 * TAIL;
/// Room for the lines that say what is left out.
const MARKERS: usize = 400;

pub struct Output {
    call_id: String,
    path: PathBuf,
    max_stored: u64,
    redacting: StreamRedactor,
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
        Self {
            call_id: call_id.into(),
            path,
            max_stored: MAX_STORED,
            redacting: StreamRedactor::new(redactor),
            head: String::new(),
            recent: String::new(),
            file: None,
            stored: 0,
            dropped: 0,
            notes: String::new(),
        }
    }

    pub fn push(&mut self, mut text: &str) {
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.floor_char_boundary(MAX_BUFFERED));
            text = rest;
            self.redacting
                .push(piece, &mut |clean| self.recent.push_str(clean));
            if self.recent.len() >= MAX_BUFFERED {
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
        let room = MAX_NOTES.saturating_sub(self.notes.len());
        self.notes.push_str(prefix(&note, room));
    }

    /// The text that the model gets, of `limit` bytes at most.
    pub fn finish(mut self, limit: usize) -> RenderedOutput {
        self.redacting
            .finish(&mut |clean| self.recent.push_str(clean));
        let room = limit - self.notes.len() - usize::from(!self.notes.is_empty());
        let fits = self.head.is_empty() && self.recent.len() <= room;
        let body_bytes = fits.then_some(self.recent.len());
        let mut text = if fits {
            std::mem::take(&mut self.recent)
        } else {
            self.trim(room)
        };
        if !self.notes.is_empty() && !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        RenderedOutput {
            text: text + &self.notes,
            body_bytes,
            dropped: self.dropped,
        }
    }

    /// Stores the rest of the text, and returns its head and tail in at most `room` bytes.
    fn trim(&mut self, room: usize) -> String {
        self.store_all_but(TAIL);
        let total = self.stored + self.dropped + self.recent.len() as u64;
        let mut end = String::new();
        if self.dropped > 0 {
            end = format!("\n[{} bytes were dropped here]\n", self.dropped);
        }
        end += &self.recent;
        let end_is_stored = self.append(&end);

        let half = (room - MARKERS) / 2;
        let head = prefix(&self.head, half);
        let tail = suffix(&self.recent, half);
        let omitted = total - (head.len() + tail.len()) as u64;
        let read_on = format!(
            r#"Read on with read_tool_result {{"call_id": "{}", "offset": {}}}"#,
            self.call_id,
            head.len()
        );
        let advice = if !end_is_stored {
            "The controller's disk is full, so not all of them were stored".to_owned()
        } else if self.dropped > 0 {
            format!(
                "{} of them were dropped and not stored. {read_on}",
                self.dropped
            )
        } else {
            read_on
        };
        format!("{head}\n[{omitted} of {total} bytes are left out here. {advice}]\n{tail}")
    }

    /// Moves all but the last `keep` bytes of `recent` to the file. Once any text has been dropped, so is all later text
    /// but the tail, so that the file has a single gap.
    fn store_all_but(&mut self, keep: usize) {
        let mut recent = std::mem::take(&mut self.recent);
        if self.head.is_empty() {
            self.head = prefix(&recent, TAIL).to_owned();
        }
        let older = prefix(&recent, recent.len().saturating_sub(keep));
        let room = if self.dropped > 0 {
            0
        } else {
            self.max_stored
                .saturating_sub(self.stored + (TAIL + MARKERS) as u64)
        };
        let storable = prefix(older, room as usize);
        let stored = if self.append(storable) {
            storable.len()
        } else {
            0
        };
        self.stored += stored as u64;
        self.dropped += (older.len() - stored) as u64;
        recent.drain(..older.len());
        self.recent = recent;
    }

    /// Returns whether the text was written. A full disk loses the stored text, but must not fail the call.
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
        if !sandboxd_archive::has_disk_space(&*file, text.len()) {
            return false;
        }
        if file.write_all(text.as_bytes()).is_err() {
            // Undo a partial write.
            let _ = file.set_len(self.stored);
            return false;
        }
        true
    }
}

/// The start of `text`, of at most `max_bytes`.
fn prefix(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// The end of `text`, of at most `max_bytes`.
fn suffix(text: &str, max_bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(max_bytes))..]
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
        let directory = tempfile::tempdir().unwrap();
        let mut output = Output {
            max_stored,
            ..Output::new("id", directory.path().join("id"), Arc::default())
        };
        for piece in pieces {
            output.push(piece);
        }
        output.note(note);
        let shown = output.finish(MAX_SHOWN);
        let stored = shown
            .body_bytes
            .map(|length| shown.text[..length].to_owned());
        (
            shown,
            stored.unwrap_or_else(|| std::fs::read_to_string(directory.path().join("id")).unwrap()),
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
