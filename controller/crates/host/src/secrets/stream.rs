//! Finds secrets in data that arrives in chunks, where a secret may span two of them.

use std::sync::Arc;

use super::Redactor;

/// Redacts a stream of text. The end of the text is held back while it could be the start of a secret.
pub struct StreamRedactor {
    pub redactor: Arc<Redactor>,
    pending: String,
}

impl StreamRedactor {
    pub fn new(redactor: Arc<Redactor>) -> Self {
        Self {
            redactor,
            pending: String::new(),
        }
    }

    /// Adds a chunk, and passes the text that is now safe to `emit`.
    pub fn push(&mut self, text: &str, emit: &mut impl FnMut(&str)) {
        if self.redactor.has_no_secrets() {
            emit(text);
            return;
        }
        self.pending.push_str(text);
        let held_back = self.redactor.max_match_len();
        // The text that is held back is scanned again, so wait until it is a small part of the whole.
        if self.pending.len() < 4 * held_back {
            return;
        }
        let safe_end = self
            .pending
            .floor_char_boundary(self.pending.len() - held_back);
        let emitted = self.redactor.emit_before(&self.pending, safe_end, emit);
        self.pending.drain(..emitted);
    }

    /// Passes all of the remaining text to `emit`.
    pub fn finish(&mut self, emit: &mut impl FnMut(&str)) {
        let pending = std::mem::take(&mut self.pending);
        self.redactor.emit_before(&pending, pending.len(), emit);
    }

    /// Whether no text is held back.
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }
}

/// Detects a whole secret in a stream of bytes.
pub struct SecretScanner<'a> {
    redactor: &'a Redactor,
    window: Vec<u8>,
}

impl<'a> SecretScanner<'a> {
    pub fn new(redactor: &'a Redactor) -> Self {
        Self {
            redactor,
            window: Vec::new(),
        }
    }

    /// Adds a chunk, and returns whether it holds a secret or completes one.
    pub fn finds(&mut self, chunk: &[u8]) -> bool {
        let overlap = self.redactor.max_match_len();
        let expired = self.window.len().saturating_sub(overlap);
        self.window.drain(..expired);
        self.window.extend_from_slice(chunk);
        self.redactor.finds(&self.window)
    }
}
