//! Sends a notebook's cells, each with its whole source and a summary of its outputs.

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
const OUTPUT_EDGE_BYTES: usize = 400;

pub(super) fn send(path: &Path, replies: &Replies<ReadNotebookResponse>) -> Result<()> {
    let raw = files::load(path)?;
    let file = Text::decode(&raw, path)?;
    let text =
        str::from_utf8(&file.content).map_err(|_| document::invalid(path, &"it is not UTF-8"))?;
    let document = Document::parse(text, path)?;
    let send = |event| replies.send(ReadNotebookResponse { event: Some(event) });
    for (index, cell) in document.cells.iter().enumerate() {
        send(Event::Cell(document.describe(index)))?;
        let source = cell.text_of("source");
        let mut rest = source.as_str();
        while !rest.is_empty() {
            let (chunk, remainder) = rest.split_at(rest.floor_char_boundary(CHUNK));
            send(Event::Source(chunk.into()))?;
            rest = remainder;
        }
        let outputs = cell.get("outputs").and_then(document::parse_objects);
        for output in outputs.unwrap_or_default() {
            send(Event::Output(summarize(&output)))?;
        }
    }
    send(Event::Summary(NotebookSummary {
        sha256: hex::encode(Sha256::digest(&raw)),
        size: raw.len() as u64,
        cells: document.cells.len() as u64,
    }))
}

fn summarize(output: &Object<'_>) -> CellOutput {
    let (kind, text) = match output.text_of("output_type").as_str() {
        "stream" => (output.text_of("name"), output.text_of("text")),
        "error" => (
            "error".into(),
            format!("{}: {}", output.text_of("ename"), output.text_of("evalue")),
        ),
        _ => {
            let data = output.object("data").unwrap_or_default();
            (
                Vec::from_iter(data.members.iter().map(|(name, _)| name.as_str())).join(", "),
                data.text_of("text/plain"),
            )
        }
    };
    let (head, tail) = match text.len() {
        length if length <= 3 * OUTPUT_EDGE_BYTES => (text.as_str(), ""),
        length => (
            &text[..text.floor_char_boundary(OUTPUT_EDGE_BYTES)],
            &text[text.ceil_char_boundary(length - OUTPUT_EDGE_BYTES)..],
        ),
    };
    CellOutput {
        kind: format!("{kind:.200}"),
        head: head.into(),
        omitted: (text.len() - head.len() - tail.len()) as u64,
        tail: tail.into(),
    }
}
