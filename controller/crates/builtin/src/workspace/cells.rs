//! A notebook as the lines that `read` shows.

use sandboxctl_sandbox::Daemon;
use sandboxctl_tools::tool::{TerminalText, next};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Cell, CellOutput, ReadNotebookRequest, TextSummary, read_notebook_response::Event},
};

pub(super) fn name(
    Cell {
        index,
        id,
        cell_type,
    }: &Cell,
) -> String {
    let id = if id.is_empty() {
        String::new()
    } else {
        format!(", id {}", super::listed(id))
    };
    format!("cell {index} ({}{id})", super::listed(cell_type))
}

/// Whether `text` starts as a notebook's outline does, which no notebook can.
pub(super) fn is_outline(text: &str) -> bool {
    text.trim_start().starts_with("[cell ")
}

/// Gives `take` the lines from `skip_lines` on. The summary is that of all the lines.
pub(super) async fn read(
    daemon: &Daemon,
    path: String,
    skip_lines: u64,
    max_lines: u64,
    mut take: impl FnMut(&str),
) -> Result<TextSummary> {
    let mut events = daemon
        .notebooks()
        .read_notebook(ReadNotebookRequest { path })
        .await?
        .into_inner();
    let (mut lines, mut inside_line) = (0_u64, false);
    let mut add = |text: &str, on_new_line: bool| {
        let pieces = ["\n"]
            .into_iter()
            .filter(|_| on_new_line && inside_line)
            .chain(text.split_inclusive('\n'));
        for piece in Vec::from_iter(pieces) {
            if lines >= skip_lines && lines - skip_lines < max_lines {
                take(piece);
            }
            inside_line = !piece.ends_with('\n');
            lines += u64::from(!inside_line);
        }
    };
    loop {
        match next(&mut events).await?.and_then(|message| message.event) {
            Some(Event::Cell(cell)) => add(&format!("[{}]\n", name(&cell)), true),
            Some(Event::Source(piece)) => add(&piece, false),
            Some(Event::Output(output)) => add(&shown(output), true),
            Some(Event::Summary(summary)) => {
                add(
                    if summary.cells == 0 {
                        "[The notebook has no cells]\n"
                    } else {
                        ""
                    },
                    true,
                );
                let (sha256, size, encoding) = (summary.sha256, summary.size, "notebook".into());
                return Ok(TextSummary {
                    sha256,
                    size,
                    encoding,
                    total_lines: Some(lines),
                    ..Default::default()
                });
            }
            None => return Err(Reason::Unavailable.because("the sandbox did not finish the read")),
        }
    }
}

fn shown(
    CellOutput {
        kind,
        head,
        omitted,
        tail,
    }: CellOutput,
) -> String {
    let (mut cleaner, mut text) = (
        TerminalText::default(),
        format!("[output: {}]\n", super::listed(&kind)),
    );
    let gap = if omitted > 0 {
        format!("\n[{omitted} bytes are left out]\n")
    } else {
        String::new()
    };
    cleaner.push([head, gap, tail].concat().as_bytes(), &mut |clean| {
        text.push_str(clean)
    });
    cleaner.finish(&mut |clean| text.push_str(clean));
    text
}
