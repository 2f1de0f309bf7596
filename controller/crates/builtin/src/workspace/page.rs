//! Formats the text of one `read` call, and stops when the page is full.

use sandboxctl_tools::tool::{MAX_SHOWN, Output};

/// The space for the lines of one read. The rest of the result is reserved for notes.
pub(super) const MAX_PAGE_BYTES: usize = MAX_SHOWN - 600;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PageStyle {
    /// Each line follows its number and a tab.
    Numbered,
    /// Lines have no numbers. Used for a notebook's cells.
    Outline,
    /// The text is passed on unchanged, with no page limit. Used for calls from `run_code`.
    Raw,
}

/// Writes whole lines for as long as they fit. A first line that does not fit is written whole, and `Output` then
/// truncates and stores it.
pub(super) struct Page<'a> {
    pub output: &'a mut Output,
    pub style: PageStyle,
    first_line_number: u64,
    lines_written: u64,
    bytes_written: usize,
    /// The part of the current line that has not been written yet.
    line: String,
    /// Whether the start of the current line has already been written.
    line_is_open: bool,
    is_full: bool,
    /// Whether a line that was written has a CR that is not part of its ending.
    has_inner_cr: bool,
}

impl<'a> Page<'a> {
    pub(super) fn new(output: &'a mut Output, first_line_number: u64, style: PageStyle) -> Self {
        Self {
            output,
            style,
            first_line_number,
            lines_written: 0,
            bytes_written: 0,
            line: String::new(),
            line_is_open: false,
            is_full: false,
            has_inner_cr: false,
        }
    }

    pub(super) fn push(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        if self.style == PageStyle::Raw {
            self.lines_written += text.matches('\n').count() as u64;
            self.line_is_open = !text.ends_with('\n');
            self.output.push(text);
            return;
        }
        for piece in text.split_inclusive('\n') {
            if self.is_full {
                return;
            }
            if self.style == PageStyle::Numbered && self.line.is_empty() && !self.line_is_open {
                let number = self.first_line_number.saturating_add(self.lines_written);
                self.line = format!("{number:>6}\t");
            }
            self.line.push_str(piece);
            if self.bytes_written + self.line.len() > MAX_PAGE_BYTES && self.lines_written > 0 {
                self.is_full = true;
            } else if piece.ends_with('\n') {
                self.end_line();
            } else if self.line.len() > MAX_PAGE_BYTES {
                self.write_partial_line();
            }
        }
    }

    fn write_partial_line(&mut self) {
        // Hold back a final CR, which may be the first half of a CRLF.
        let length = self.line.strip_suffix('\r').unwrap_or(&self.line).len();
        self.has_inner_cr |= self.line[..length].contains('\r');
        self.output.push(self.line.drain(..length).as_str());
        self.bytes_written = MAX_PAGE_BYTES;
        self.line_is_open = true;
    }

    fn end_line(&mut self) {
        let text = self
            .line
            .strip_suffix("\r\n")
            .or(self.line.strip_suffix('\n'))
            .unwrap_or(&self.line);
        self.has_inner_cr |= text.contains('\r');
        self.output.push(text);
        self.output.push("\n");
        self.lines_written += 1;
        self.bytes_written += text.len() + 1;
        self.line_is_open = false;
        self.line.clear();
    }

    /// Ends the last line, and returns the number of lines written.
    pub(super) fn finish(mut self) -> u64 {
        if self.style == PageStyle::Raw {
            return self.lines_written + u64::from(self.line_is_open);
        }
        if !self.is_full && (self.line_is_open || !self.line.is_empty()) {
            self.end_line();
        }
        if self.has_inner_cr && self.style == PageStyle::Numbered {
            self.output
                .note("[Some lines hold a CR (\\r), which does not count as a line ending here]");
        }
        self.lines_written
    }
}
