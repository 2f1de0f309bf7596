//! Gets lines of any length through a terminal.
//!
//! In canonical mode the kernel holds 4,095 bytes of a line, and silently drops the rest. The end-of-file character
//! hands an unfinished line to the reader and is not itself delivered, so a long line can pass in pieces.

/// Ctrl-D, which ends the input only at the start of a line.
const END_OF_FILE: u8 = 0x04;
/// The length of a piece, safely below what the kernel holds.
const MAX_PIECE: usize = 4000;

/// Splits the long lines in one terminal's input.
#[derive(Default)]
pub(super) struct LineSplitter {
    /// How many bytes have been sent since the terminal last handed a line to its reader.
    pending: usize,
}

impl LineSplitter {
    /// The bytes to send so that the reader gets `data` and then, with `close`, the end of its input.
    pub(super) fn encode(&mut self, data: &[u8], is_canonical: bool, close: bool) -> Vec<u8> {
        let mut encoded = Vec::with_capacity(data.len() + 2);
        for &byte in data {
            encoded.push(byte);
            self.pending = if matches!(byte, b'\n' | b'\r' | END_OF_FILE) {
                0
            } else {
                self.pending + 1
            };
            // A control character may have erased the line, and the end-of-file character would then end the input.
            let is_text = byte == b'\t' || !byte.is_ascii_control();
            if is_canonical && is_text && self.pending >= MAX_PIECE {
                encoded.push(END_OF_FILE);
                self.pending = 0;
            }
        }
        if close {
            if self.pending > 0 {
                encoded.push(END_OF_FILE);
            }
            encoded.push(END_OF_FILE);
            self.pending = 0;
        }
        encoded
    }
}
