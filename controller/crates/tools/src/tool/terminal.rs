//! Turns what a program wrote for a terminal into plain text: no escapes, and of a redrawn line only the last frame.
//!
//! Escape sequences go through `anstyle_parse`'s state table. Plain text bypasses it, and is copied in whole runs.

use anstyle_parse::state::{Action, State, state_change};
use encoding_rs::{Decoder, UTF_8};

/// A longer line is passed on before its end, and can no longer be redrawn.
const MAX_HELD: usize = 64 * 1024;
/// An escape sequence that runs longer than this is abandoned, and what follows is text.
const MAX_SEQUENCE: usize = 4096;

const BELL: u8 = 0x07;
const BACKSPACE: u8 = 0x08;
const ESCAPE: u8 = 0x1b;

pub struct TerminalText {
    decoder: Decoder,
    decoded: String,
    state: State,
    sequence_length: usize,
    /// The line being written.
    line: String,
    /// Part of `line` was already emitted.
    overflowed: bool,
    /// A carriage return came, so the next text replaces the line.
    returned: bool,
}

impl Default for TerminalText {
    fn default() -> Self {
        Self {
            decoder: UTF_8.new_decoder_without_bom_handling(),
            decoded: String::new(),
            state: State::Ground,
            sequence_length: 0,
            line: String::new(),
            overflowed: false,
            returned: false,
        }
    }
}

impl TerminalText {
    /// Pieces may end anywhere. Bytes that are not UTF-8 become U+FFFD.
    pub fn push(&mut self, bytes: &[u8], emit: &mut impl FnMut(&str)) {
        self.feed(bytes, false, emit);
    }

    pub fn finish(mut self, emit: &mut impl FnMut(&str)) {
        self.feed(&[], true, emit);
        emit(&self.line);
    }

    fn feed(&mut self, bytes: &[u8], last: bool, emit: &mut impl FnMut(&str)) {
        let mut decoded = std::mem::take(&mut self.decoded);
        decoded.clear();
        let max_length = self.decoder.max_utf8_buffer_length(bytes.len());
        decoded.reserve(max_length.unwrap_or_default());
        let _ = self.decoder.decode_to_string(bytes, &mut decoded, last);
        let mut rest = decoded.as_str();
        while let Some(&first) = rest.as_bytes().first() {
            if self.state != State::Ground {
                if self.continue_sequence(first) {
                    rest = &rest[rest.ceil_char_boundary(1)..];
                }
                continue;
            }
            let plain =
                memchr::memchr3(ESCAPE, b'\r', BACKSPACE, rest.as_bytes()).unwrap_or(rest.len());
            match first {
                ESCAPE => {
                    self.state = State::Escape;
                    self.sequence_length = 0;
                }
                b'\r' => self.returned = true,
                BACKSPACE => {
                    self.line.pop();
                }
                _ => self.write(&rest[..plain], emit),
            }
            rest = &rest[plain.max(1)..];
        }
        self.decoded = decoded;
    }

    /// Advances the escape sequence. Returns whether the character that starts with `byte` belongs to it.
    ///
    /// Unlike a terminal, this abandons a malformed or unterminated sequence, so that it cannot hide the output after it.
    fn continue_sequence(&mut self, byte: u8) -> bool {
        self.sequence_length += 1;
        let (next, action) = state_change(self.state, byte);
        let in_string = matches!(
            self.state,
            State::OscString | State::DcsPassthrough | State::DcsIgnore | State::SosPmApcString
        );
        let malformed = action == Action::Execute || (!byte.is_ascii() && !in_string);
        if malformed || byte == b'\n' || self.sequence_length > MAX_SEQUENCE {
            self.state = State::Ground;
            return false;
        }
        if in_string && byte == BELL {
            self.state = State::Ground;
        } else if next != State::Anywhere {
            // `Anywhere` would mean that the state does not change.
            self.state = next;
        }
        true
    }

    fn write(&mut self, text: &str, emit: &mut impl FnMut(&str)) {
        if std::mem::take(&mut self.returned) && !text.starts_with('\n') {
            if std::mem::take(&mut self.overflowed) {
                emit(&self.line);
                emit("\n");
            }
            self.line.clear();
        }
        let last_line_start = memchr::memrchr(b'\n', text.as_bytes()).map_or(0, |end| end + 1);
        let (whole_lines, partial_line) = text.split_at(last_line_start);
        if !whole_lines.is_empty() {
            emit(&self.line);
            emit(whole_lines);
            self.line.clear();
            self.overflowed = false;
        }
        self.line.push_str(partial_line);
        if self.line.len() > MAX_HELD {
            emit(&self.line);
            self.line.clear();
            self.overflowed = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn clean(bytes: &[u8], piece: usize) -> String {
        let mut terminal = TerminalText::default();
        let mut text = String::new();
        for piece in bytes.chunks(piece) {
            terminal.push(piece, &mut |clean| text.push_str(clean));
        }
        terminal.finish(&mut |clean| text.push_str(clean));
        text
    }

    #[test]
    fn only_what_a_reader_would_see_is_left() {
        for (written, seen) in [
            (
                &b"\x1b[31m1%\x1b[0m\r\x1b[K100%\r\ndone\r\n"[..],
                "100%\ndone\n",
            ),
            (b"last frame\r", "last frame"),
            (
                b"\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x07 \x1b(Bx",
                "link x",
            ),
            (b"\x1b]never ended\nnext", "\nnext"),
            (b"\x1b_x\x07text", "text"),
            ("\x1b]0;é\x07a\x1bPqé\x1b\\b\x1b[3é".as_bytes(), "abé"),
            (b"1%\x1b[3\r2%", "2%"),
            (b"a\xff\0\xfeb", "a\u{fffd}\0\u{fffd}b"),
            (b"-\x08|\x08ok", "ok"),
        ] {
            assert_eq!(clean(written, 1000), seen);
        }
    }

    #[test]
    fn fuzzed_output_keeps_no_escape_however_it_is_cut() {
        sandboxd_fuzz::run(
            &[
                "\x1b[1;31mred\x1b[0m\r\n",
                "1%\r2%\x1b[2K\ré\x08€\n",
                "\x1b]0;title\x07a\x1bPq\x1b\\b\x1b(B\n",
            ],
            |written| {
                let whole = clean(written, usize::MAX);
                assert!(!whole.contains(['\x1b', '\r']));
                assert_eq!([1, 3].map(|piece| clean(written, piece)), [&*whole; 2]);
                !whole.is_empty()
            },
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_text_does_not_depend_on_where_pieces_end(written in "[\x1b\r\n\x08\x07\\[\\]m3€a]{0,24}", piece in 1..5_usize) {
            let whole = clean(written.as_bytes(), 1000);
            prop_assert!(!whole.contains(['\x1b', '\r']));
            prop_assert_eq!(clean(written.as_bytes(), piece), whole);
        }
    }
}
