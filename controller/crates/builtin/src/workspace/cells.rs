//! Renders a notebook as the outline that `read` shows: each cell's heading, source and outputs.

use sandboxctl_sandbox::Daemon;
use sandboxctl_tools::tool::{TerminalText, next};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Cell, CellOutput, ReadNotebookRequest, TextSummary, read_notebook_response::Event},
};

/// Describes a cell, as in "cell 3 (code, id a1b2)".
pub(super) fn name(cell: &Cell) -> String {
    let Cell {
        index,
        id,
        cell_type,
    } = cell;
    let id = if id.is_empty() {
        String::new()
    } else {
        format!(", id {}", super::quote_name(id))
    };
    format!("cell {index} ({}{id})", super::quote_name(cell_type))
}

/// Whether `text` starts as a notebook's outline does, which no notebook can.
pub(super) fn is_outline(text: &str) -> bool {
    text.trim_start().starts_with("[cell ")
}

/// Streams up to `max_lines` lines of the outline to `on_text`, after skipping `skip_lines`. The summary counts all
/// lines.
pub(super) async fn read(
    daemon: &Daemon,
    path: String,
    skip_lines: u64,
    max_lines: u64,
    on_text: impl FnMut(&str),
) -> Result<TextSummary> {
    let mut events = daemon
        .notebooks()
        .read_notebook(ReadNotebookRequest { path })
        .await?
        .into_inner();
    let mut window = LineWindow {
        skip_lines,
        max_lines,
        on_text,
        lines: 0,
        inside_line: false,
    };
    loop {
        match next(&mut events).await?.and_then(|message| message.event) {
            Some(Event::Cell(cell)) => {
                window.end_line();
                window.push(&format!("[{}]\n", name(&cell)));
            }
            Some(Event::Source(source)) => window.push(&source),
            Some(Event::Output(output)) => {
                window.end_line();
                window.push(&render_output(output));
            }
            Some(Event::Summary(summary)) => {
                window.end_line();
                if summary.cells == 0 {
                    window.push("[The notebook has no cells]\n");
                }
                return Ok(TextSummary {
                    sha256: summary.sha256,
                    size: summary.size,
                    encoding: "notebook".into(),
                    total_lines: Some(window.lines),
                    ..Default::default()
                });
            }
            None => return Err(Reason::Unavailable.because("the sandbox did not finish the read")),
        }
    }
}

/// Counts all lines, and passes on those in the requested range.
struct LineWindow<F> {
    skip_lines: u64,
    max_lines: u64,
    on_text: F,
    /// The number of complete lines so far.
    lines: u64,
    inside_line: bool,
}

impl<F: FnMut(&str)> LineWindow<F> {
    fn push(&mut self, text: &str) {
        for piece in text.split_inclusive('\n') {
            if self.lines >= self.skip_lines && self.lines - self.skip_lines < self.max_lines {
                (self.on_text)(piece);
            }
            self.inside_line = !piece.ends_with('\n');
            if !self.inside_line {
                self.lines += 1;
            }
        }
    }

    /// Ends the current line, if one is open.
    fn end_line(&mut self) {
        if self.inside_line {
            self.push("\n");
        }
    }
}

fn render_output(output: CellOutput) -> String {
    let CellOutput {
        kind,
        head,
        omitted,
        tail,
    } = output;
    let gap = if omitted > 0 {
        format!("\n[{omitted} bytes are left out]\n")
    } else {
        String::new()
    };
    let raw = [head, gap, tail].concat();
    let mut text = format!("[output: {}]\n", super::quote_name(&kind));
    let mut terminal = TerminalText::default();
    terminal.push(raw.as_bytes(), &mut |clean| text.push_str(clean));
    terminal.finish(&mut |clean| text.push_str(clean));
    text
}
