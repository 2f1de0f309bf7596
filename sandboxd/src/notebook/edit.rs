//! Replaces, inserts or deletes one cell.

use std::{io::Write, ops::Range};

use sandboxd_proto::{
    Reason, Result,
    daemon::{
        Cell, CellChange, EditNotebookRequest, EditNotebookResponse, NotebookSummary,
        edit_notebook_request::Cell as CellSelector,
    },
};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{
    document::{self, Document, Object},
    layout::{CELL_DEPTH, Layout},
};
use crate::{
    files::{self, Draft, PathLock, Text},
    setup::DaemonContext,
};

const MAX_OLD_SOURCE: usize = 1 << 20;
const MAX_LISTED_IDS: usize = 20;

pub(super) fn edit(
    request: &EditNotebookRequest,
    context: &DaemonContext,
) -> Result<EditNotebookResponse> {
    let target = request.target.clone().unwrap_or_default();
    let path = files::locate(&target, context)?;
    let locked = PathLock::acquire(&path);
    let raw = files::load(&path)?;
    let old_sha256 = hex::encode(Sha256::digest(&raw));
    files::check_hash(&target, || Ok(old_sha256.clone()))?;
    let file = Text::decode(&raw, &path)?;
    let text = str::from_utf8(&file.content).map_err(|_| {
        document::invalid(&path, &"it is not UTF-8").hint("convert it, as with iconv")
    })?;
    let document = Document::parse(text, &path)?;
    let Splice {
        range,
        replacement,
        mut response,
    } = splice(&document, request)?;
    let edited = [&text[..range.start], &replacement, &text[range.end..]].concat();
    let content = file.encode(edited.into_bytes());
    if !request.dry_run {
        let mut draft = Draft::beside(&path)?;
        draft
            .file
            .write_all(&content)
            .map_err(files::io_failure("write", &path))?;
        response.split_links = draft.commit(&locked)?.split_links;
    }
    let cells = match request.change() {
        CellChange::Insert => document.cells.len() + 1,
        CellChange::Delete => document.cells.len() - 1,
        CellChange::Unspecified => document.cells.len(),
    };
    response.summary = Some(NotebookSummary {
        sha256: hex::encode(Sha256::digest(&content)),
        size: content.len() as u64,
        cells: cells as u64,
    });
    response
        .old_source
        .truncate(response.old_source.floor_char_boundary(MAX_OLD_SOURCE));
    Ok(EditNotebookResponse {
        old_sha256,
        ..response
    })
}

/// A range of the notebook's text, what replaces it, and the description of that change.
struct Splice {
    range: Range<usize>,
    replacement: String,
    response: EditNotebookResponse,
}

fn splice(document: &Document<'_>, request: &EditNotebookRequest) -> Result<Splice> {
    let index = find_index(document, request)?;
    match request.change() {
        CellChange::Insert => insert_cell(document, index, request),
        CellChange::Delete => Ok(delete_cell(document, index)),
        CellChange::Unspecified => {
            let (replacement, response) =
                render_cell(document, &document.cells[index], index, request)?;
            Ok(Splice {
                range: document.cell_range(index),
                replacement,
                response,
            })
        }
    }
}

fn insert_cell(
    document: &Document<'_>,
    index: usize,
    request: &EditNotebookRequest,
) -> Result<Splice> {
    let layout = Layout::of(document.text);
    let (cell, response) = render_cell(document, &Object::default(), index, request)?;
    let (range, replacement) = if index > 0 {
        let end = document.cell_range(index - 1).end;
        (end..end, layout.separator(CELL_DEPTH) + &cell)
    } else if document.cells.is_empty() {
        (
            document.range(document.list),
            layout.enclose(['[', ']'], &[cell], CELL_DEPTH - 1),
        )
    } else {
        let start = document.cell_range(0).start;
        (start..start, cell + &layout.separator(CELL_DEPTH))
    };
    Ok(Splice {
        range,
        replacement,
        response,
    })
}

fn delete_cell(document: &Document<'_>, index: usize) -> Splice {
    let old = &document.cells[index];
    let response = EditNotebookResponse {
        cell: Some(document.describe(index)),
        old_source: old.text_of("source"),
        removed_outputs: count_items(old, "outputs") + count_items(old, "attachments"),
        ..Default::default()
    };
    if document.cells.len() == 1 {
        return Splice {
            range: document.range(document.list),
            replacement: "[]".into(),
            response,
        };
    }
    // The range includes one separator: the one after the first cell, or the one before any other.
    let range = if index == 0 {
        document.cell_range(0).start..document.cell_range(1).start
    } else {
        document.cell_range(index - 1).end..document.cell_range(index).end
    };
    Splice {
        range,
        replacement: String::new(),
        response,
    }
}

/// Returns the index of the cell to change, or the index that a new cell will have.
fn find_index(document: &Document<'_>, request: &EditNotebookRequest) -> Result<usize> {
    let total = document.cells.len();
    let inserts = request.change() == CellChange::Insert;
    match &request.cell {
        None if inserts => Ok(total),
        None => Err(Reason::InvalidInput
            .because("no cell is named")
            .hint("give its id or its index")),
        Some(CellSelector::Index(index)) if *index < (total + usize::from(inserts)) as u64 => {
            Ok(*index as usize)
        }
        Some(CellSelector::Index(index)) => Err(Reason::NotFound
            .because(format!("there is no cell {index}"))
            .hint(format!("cells count from 0, and the notebook has {total}"))),
        // A new cell goes after the one that is named.
        Some(CellSelector::Id(id)) => Ok(index_of_id(document, id)? + usize::from(inserts)),
    }
}

fn index_of_id(document: &Document<'_>, id: &str) -> Result<usize> {
    let ids: Vec<String> = document
        .cells
        .iter()
        .map(|cell| cell.text_of("id"))
        .collect();
    let mut matches = (0..ids.len()).filter(|index| !id.is_empty() && ids[*index] == id);
    let Some(first) = matches.next() else {
        let hint = if ids.iter().all(String::is_empty) {
            "this notebook's cells have no ids; name the cell by its index".to_owned()
        } else {
            format!(
                "the first ids are {}",
                ids[..ids.len().min(MAX_LISTED_IDS)].join(", ")
            )
        };
        return Err(Reason::NotFound
            .because(format!("no cell has the id {id:?}"))
            .hint(hint));
    };
    if let Some(second) = matches.next() {
        return Err(Reason::AmbiguousMatch
            .because(format!("cells {first} and {second} both have that id"))
            .hint("name the cell by its index"));
    }
    Ok(first)
}

/// Returns the JSON of `old` with the request's source and type. Unchanged members keep their original text.
fn render_cell(
    document: &Document<'_>,
    old: &Object<'_>,
    index: usize,
    request: &EditNotebookRequest,
) -> Result<(String, EditNotebookResponse)> {
    let layout = Layout::of(document.text);
    let old_type = old.text_of("cell_type");
    let old_source = old.text_of("source");
    let cell_type = match &request.cell_type {
        Some(cell_type) => cell_type.clone(),
        None if old_type.is_empty() => "code".into(),
        None => old_type.clone(),
    };
    if cell_type != old_type && !["code", "markdown", "raw"].contains(&cell_type.as_str()) {
        return Err(Reason::InvalidInput
            .because(format!("{cell_type:?} is not a type of cell"))
            .hint("give code, markdown or raw"));
    }
    let source = request.source.as_ref().unwrap_or(&old_source);
    let mut members = Members(
        old.members
            .iter()
            .map(|(name, value)| (name.clone(), (*value).to_owned()))
            .collect(),
    );
    members.set("cell_type", Value::from(cell_type.as_str()).to_string());
    if old.get("metadata").is_none() {
        members.set("metadata", "{}".into());
    }
    let mut id = old.text_of("id");
    if document.has_ids && id.is_empty() {
        id = new_id(document)?;
        members.set("id", format!("\"{id}\""));
    }
    if *source != old_source || old.get("source").is_none() {
        let example = old
            .get("source")
            .or_else(|| document.cells.first()?.get("source"));
        let as_string = example.is_some_and(|example| example.starts_with('"'));
        let json = if as_string {
            Value::from(source.as_str()).to_string()
        } else {
            layout.lines(source)
        };
        members.set("source", json);
    }
    let mut removed_outputs = 0;
    if cell_type != "code" {
        removed_outputs = count_items(old, "outputs");
        members.remove("outputs");
        members.remove("execution_count");
    } else if old_type != "code" || *source != old_source {
        // The old outputs would be mistaken for those of the new code.
        removed_outputs = count_items(old, "outputs") + count_items(old, "attachments");
        members.remove("attachments");
        members.set("execution_count", "null".into());
        members.set("outputs", "[]".into());
    }
    let cell = Some(Cell {
        index: index as u64,
        id,
        cell_type,
    });
    Ok((
        layout.cell(&members.0),
        EditNotebookResponse {
            cell,
            old_source,
            old_cell_type: old_type,
            removed_outputs,
            ..Default::default()
        },
    ))
}

/// The names and JSON values of a cell's members, in order.
struct Members(Vec<(String, String)>);

impl Members {
    /// A new member goes where Jupyter's sorted order has it.
    fn set(&mut self, key: &str, value: String) {
        if let Some((_, old)) = self.0.iter_mut().rfind(|(name, _)| name == key) {
            *old = value;
            return;
        }
        let position = self
            .0
            .iter()
            .take_while(|(name, _)| name.as_str() < key)
            .count();
        self.0.insert(position, (key.into(), value));
    }

    fn remove(&mut self, key: &str) {
        self.0.retain(|(name, _)| name != key);
    }
}

/// The length of the member `key` if it is a list or an object, and otherwise 0.
fn count_items(cell: &Object<'_>, key: &str) -> u64 {
    if let Some(items) = cell.get(key).and_then(document::parse_list) {
        return items.len() as u64;
    }
    cell.object(key)
        .map_or(0, |object| object.members.len() as u64)
}

fn new_id(document: &Document<'_>) -> Result<String> {
    loop {
        let random =
            getrandom::u32().map_err(|error| Reason::Internal.because(error.to_string()))?;
        let id = format!("{random:08x}");
        if document.cells.iter().all(|cell| cell.text_of("id") != id) {
            return Ok(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    #[test]
    fn fuzzed_notebooks_are_refused_or_changed_in_one_cell() {
        let code = json!({"cell_type": "code", "id": "a", "source": ["1\n", "2"], "outputs": [{"text": "é"}], "execution_count": 1});
        let notebook = json!({"cells": [code, {"cell_type": "markdown", "source": "b"}, {}], "nbformat": 4, "nbformat_minor": 5});
        sandboxd_fuzz::run(&[notebook.to_string(), format!("{notebook:#}")], |input| {
            let text = String::from_utf8_lossy(input);
            let Ok(document) = Document::parse(&text, "a".as_ref()) else {
                return false;
            };
            for (change, index) in
                (0..3).flat_map(|change| (0..3).map(move |index| (change, index)))
            {
                let (cell, cell_type) =
                    (Some(CellSelector::Index(index as u64)), Some("code".into()));
                let request = EditNotebookRequest {
                    change,
                    cell,
                    cell_type,
                    source: Some("new\n".into()),
                    ..Default::default()
                };
                let Ok(Splice {
                    range,
                    replacement: new,
                    ..
                }) = splice(&document, &request)
                else {
                    continue;
                };
                let changed = [&text[..range.start], &new, &text[range.end..]].concat();
                let mut cells = Document::parse(&changed, "a".as_ref()).unwrap().cells;
                let mut others = Vec::from_iter(document.cells.iter().map(|cell| cell.text));
                if request.change() != CellChange::Insert {
                    others.remove(index);
                }
                if request.change() != CellChange::Delete {
                    assert_eq!(cells.remove(index).text_of("source"), "new\n");
                }
                assert_eq!(Vec::from_iter(cells.iter().map(|cell| cell.text)), others);
            }
            true
        });
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// The file is always what the writer of its first form would have made of its content.
        #[test]
        fn any_series_of_changes_keeps_the_files_layout(
            changes in prop::collection::vec((0..3, 0..4_u64, "[a\"é\n\r\u{2028}]{0,5}", "code|markdown|raw"), 1..12), form in 0..3,
        ) {
            let write = |notebook: &Value| match form {
                0 => notebook.to_string(),
                1 => format!("{notebook:#}\n"),
                _ => format!("{notebook:#}").replace('\n', "\r\n").replace("  ", "\t"),
            };
            let (mut text, mut sources) = (write(&json!({"cells": [], "nbformat": 4, "nbformat_minor": 5})), Vec::new());
            for (change, index, source, cell_type) in changes {
                let (cell, cell_type) = (Some(CellSelector::Index(index)), Some(cell_type));
                let request = EditNotebookRequest { change, cell, source: Some(source.clone()), cell_type, ..Default::default() };
                let Ok(Splice { range, replacement: new, .. }) = splice(&Document::parse(&text, "a".as_ref()).unwrap(), &request) else { continue };
                text.replace_range(range, &new);
                match request.change() {
                    CellChange::Insert => sources.insert(index as usize, source),
                    CellChange::Delete => drop(sources.remove(index as usize)),
                    CellChange::Unspecified => sources[index as usize] = source,
                }
                prop_assert_eq!(&text, &write(&serde_json::from_str(&text).unwrap()));
                let cells = Document::parse(&text, "a".as_ref()).unwrap().cells;
                prop_assert_eq!(&Vec::from_iter(cells.iter().map(|cell| cell.text_of("source"))), &sources);
            }
        }
    }
}
