//! A notebook's cells with their whole sources and the gist of their outputs.

use std::path::Path;

use sandboxd_proto::{
    Result,
    daemon::{CellOutput, NotebookSummary, ReadNotebookResponse, read_notebook_response::Event},
    transport::CHUNK,
};
use sha2::{Digest, Sha256};

use super::document::{self, Document, Object};
use crate::{
    blocking::Replies,
    files::{self, Text},
};

/// How much of each end of an output is kept.
const END: usize = 400;

pub(super) fn send(path: &Path, replies: &Replies<ReadNotebookResponse>) -> Result<()> {
    let raw = files::load(path)?;
    let file = Text::decode(&raw, path)?;
    let text =
        str::from_utf8(&file.content).map_err(|_| document::invalid(path, &"it is not UTF-8"))?;
    let document = Document::parse(text, path)?;
    let send = |event| replies.send(ReadNotebookResponse { event: Some(event) });
    for (index, cell) in document.cells.iter().enumerate() {
        send(Event::Cell(document.describe(index)))?;
        let source = cell.joined("source");
        let mut rest = source.as_str();
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(CHUNK));
            send(Event::Source(piece.into()))?;
        }
        cell.get("outputs")
            .and_then(document::objects)
            .iter()
            .flatten()
            .try_for_each(|output| send(Event::Output(gist(output))))?;
    }
    send(Event::Summary(NotebookSummary {
        sha256: hex::encode(Sha256::digest(&raw)),
        size: raw.len() as u64,
        cells: document.cells.len() as u64,
    }))
}

fn gist(output: &Object<'_>) -> CellOutput {
    let (kind, text) = match output.joined("output_type").as_str() {
        "stream" => (output.joined("name"), output.joined("text")),
        "error" => (
            "error".into(),
            format!("{}: {}", output.joined("ename"), output.joined("evalue")),
        ),
        _ => {
            let data = output.value::<Object<'_>>("data").unwrap_or_default();
            (
                Vec::from_iter(data.members.iter().map(|(name, _)| name.as_str())).join(", "),
                data.joined("text/plain"),
            )
        }
    };
    let (head, tail) = match text.len() {
        length if length <= 3 * END => (text.as_str(), ""),
        length => (
            &text[..text.floor_char_boundary(END)],
            &text[text.ceil_char_boundary(length - END)..],
        ),
    };
    CellOutput {
        kind: format!("{kind:.200}"),
        head: head.into(),
        omitted: (text.len() - head.len() - tail.len()) as u64,
        tail: tail.into(),
    }
}
