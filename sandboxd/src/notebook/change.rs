//! Replaces, inserts or deletes one cell.

use std::{io::Write, ops::Range};

use sandboxd_proto::{
    Reason, Result,
    daemon::{
        Cell, CellChange, EditNotebookRequest, EditNotebookResponse, NotebookSummary,
        edit_notebook_request::Cell as Named,
    },
};
use serde_json::{Value, value::RawValue};
use sha2::{Digest, Sha256};

use super::{
    document::{self, Document, Object},
    layout::{CELL, Layout},
};
use crate::{
    files::{self, Draft, Locked, Text},
    setup::DaemonContext,
};

const MAX_OLD_SOURCE: usize = 1 << 20;
const MAX_LISTED: usize = 20;

pub(super) fn edit(
    request: &EditNotebookRequest,
    context: &DaemonContext,
) -> Result<EditNotebookResponse> {
    let target = request.target.clone().unwrap_or_default();
    let path = files::locate(&target, context)?;
    let locked = Locked::take(&path);
    let raw = files::load(&path)?;
    let old_sha256 = hex::encode(Sha256::digest(&raw));
    files::check_hash(&target, || Ok(old_sha256.clone()))?;
    let file = Text::decode(&raw, &path)?;
    let text = str::from_utf8(&file.content).map_err(|_| {
        document::invalid(&path, &"it is not UTF-8").hint("convert it, as with iconv")
    })?;
    let document = Document::parse(text, &path)?;
    let (range, new, mut response) = splice(&document, request)?;
    let content = file.encode(
        [&text[..range.start], &new, &text[range.end..]]
            .concat()
            .into_bytes(),
    );
    if !request.dry_run {
        let mut draft = Draft::beside(&path)?;
        draft
            .file
            .write_all(&content)
            .map_err(files::cannot("write", &path))?;
        response.split_links = draft.commit(&locked)?.split_links;
    }
    let change = request.change();
    let cells = (document.cells.len() + usize::from(change == CellChange::Insert)
        - usize::from(change == CellChange::Delete)) as u64;
    response.summary = Some(NotebookSummary {
        sha256: hex::encode(Sha256::digest(&content)),
        size: content.len() as u64,
        cells,
    });
    response
        .old_source
        .truncate(response.old_source.floor_char_boundary(MAX_OLD_SOURCE));
    Ok(EditNotebookResponse {
        old_sha256,
        ..response
    })
}

/// The part of the text to take out, and what to put there.
fn splice(
    document: &Document<'_>,
    request: &EditNotebookRequest,
) -> Result<(Range<usize>, String, EditNotebookResponse)> {
    let (index, layout, cells) = (
        find(document, request)?,
        Layout::of(document.text),
        &document.cells,
    );
    let range = |index: usize| document.range(cells[index].text);
    if request.change() == CellChange::Insert {
        let (cell, response) = rewrite(document, &Object::default(), index, request)?;
        return Ok(match index.checked_sub(1).map(range) {
            Some(before) => (
                before.end..before.end,
                layout.separator(CELL) + &cell,
                response,
            ),
            None if cells.is_empty() => (
                document.range(document.list),
                layout.enclose(['[', ']'], &[cell], CELL - 1),
                response,
            ),
            None => (
                range(0).start..range(0).start,
                cell + &layout.separator(CELL),
                response,
            ),
        });
    }
    let old = &cells[index];
    if request.change() == CellChange::Unspecified {
        return rewrite(document, old, index, request)
            .map(|(cell, response)| (range(index), cell, response));
    }
    let removed_outputs = count(old, "outputs") + count(old, "attachments");
    let response = EditNotebookResponse {
        cell: Some(document.describe(index)),
        old_source: old.joined("source"),
        removed_outputs,
        ..Default::default()
    };
    Ok(match index {
        _ if cells.len() == 1 => (document.range(document.list), "[]".into(), response),
        0 => (range(0).start..range(1).start, String::new(), response),
        _ => (
            range(index - 1).end..range(index).end,
            String::new(),
            response,
        ),
    })
}

/// The index of the cell, or that which a new one is to have.
fn find(document: &Document<'_>, request: &EditNotebookRequest) -> Result<usize> {
    let (total, inserts) = (document.cells.len(), request.change() == CellChange::Insert);
    match &request.cell {
        None if inserts => Ok(total),
        None => Err(Reason::InvalidInput
            .because("no cell is named")
            .hint("give its id or its index")),
        Some(Named::Index(index)) if *index < (total + usize::from(inserts)) as u64 => {
            Ok(*index as usize)
        }
        Some(Named::Index(index)) => Err(Reason::NotFound
            .because(format!("there is no cell {index}"))
            .hint(format!("cells count from 0, and the notebook has {total}"))),
        Some(Named::Id(wanted)) => {
            let ids: Vec<_> = document
                .cells
                .iter()
                .map(|cell| cell.joined("id"))
                .collect();
            match Vec::from_iter(
                (0..total).filter(|index| ids[*index] == *wanted && !wanted.is_empty()),
            )[..]
            {
                [only] => Ok(only + usize::from(inserts)),
                [one, other, ..] => Err(Reason::AmbiguousMatch
                    .because(format!("cells {one} and {other} both have that id"))
                    .hint("name the cell by its index")),
                [] => Err(Reason::NotFound
                    .because(format!("no cell has the id {wanted:?}"))
                    .hint(match ids.iter().all(String::is_empty) {
                        true => "this notebook's cells have no ids; name the cell by its index"
                            .to_owned(),
                        false => format!(
                            "the first ids are {}",
                            ids[..total.min(MAX_LISTED)].join(", ")
                        ),
                    })),
            }
        }
    }
}

/// The text of `old` with the request's source and type. What need not change stays as it was written.
fn rewrite(
    document: &Document<'_>,
    old: &Object<'_>,
    index: usize,
    request: &EditNotebookRequest,
) -> Result<(String, EditNotebookResponse)> {
    let (layout, old_type, old_source) = (
        Layout::of(document.text),
        old.joined("cell_type"),
        old.joined("source"),
    );
    let cell_type = request.cell_type.clone().unwrap_or_else(|| {
        if old_type.is_empty() {
            "code".into()
        } else {
            old_type.clone()
        }
    });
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
    let mut id = old.joined("id");
    if document.has_ids && id.is_empty() {
        id = new_id(document)?;
        members.set("id", format!("\"{id}\""));
    }
    if *source != old_source || old.get("source").is_none() {
        let model = old
            .get("source")
            .or_else(|| document.cells.first()?.get("source"));
        let as_string = model.is_some_and(|model| model.starts_with('"'));
        members.set(
            "source",
            if as_string {
                Value::from(source.as_str()).to_string()
            } else {
                layout.lines(source)
            },
        );
    }
    let mut removed_outputs = 0;
    if cell_type != "code" {
        removed_outputs = count(old, "outputs");
        members
            .0
            .retain(|(name, _)| name != "outputs" && name != "execution_count");
    } else if old_type != "code" || *source != old_source {
        // They would pass for what the new code gives.
        removed_outputs = count(old, "outputs") + count(old, "attachments");
        members.0.retain(|(name, _)| name != "attachments");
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

struct Members(Vec<(String, String)>);

impl Members {
    /// A new member goes where Jupyter's sorted order has it.
    fn set(&mut self, key: &str, value: String) {
        match self.0.iter_mut().rfind(|(name, _)| name == key) {
            Some((_, old)) => *old = value,
            None => self.0.insert(
                self.0
                    .iter()
                    .take_while(|(name, _)| name.as_str() < key)
                    .count(),
                (key.into(), value),
            ),
        }
    }
}

fn count(cell: &Object<'_>, key: &str) -> u64 {
    let items = cell.value::<Vec<&RawValue>>(key).map(|items| items.len());
    items
        .or_else(|| Some(cell.value::<Object<'_>>(key)?.members.len()))
        .unwrap_or(0) as u64
}

fn new_id(document: &Document<'_>) -> Result<String> {
    loop {
        let id = format!(
            "{:08x}",
            getrandom::u32().map_err(|error| Reason::Internal.because(error.to_string()))?
        );
        if document.cells.iter().all(|cell| cell.joined("id") != id) {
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
                let (cell, cell_type) = (Some(Named::Index(index as u64)), Some("code".into()));
                let request = EditNotebookRequest {
                    change,
                    cell,
                    cell_type,
                    source: Some("new\n".into()),
                    ..Default::default()
                };
                let Ok((range, new, _)) = splice(&document, &request) else {
                    continue;
                };
                let changed = [&text[..range.start], &new, &text[range.end..]].concat();
                let mut cells = Document::parse(&changed, "a".as_ref()).unwrap().cells;
                let mut others = Vec::from_iter(document.cells.iter().map(|cell| cell.text));
                if request.change() != CellChange::Insert {
                    others.remove(index);
                }
                if request.change() != CellChange::Delete {
                    assert_eq!(cells.remove(index).joined("source"), "new\n");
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
                let (cell, cell_type) = (Some(Named::Index(index)), Some(cell_type));
                let request = EditNotebookRequest { change, cell, source: Some(source.clone()), cell_type, ..Default::default() };
                let Ok((range, new, _)) = splice(&Document::parse(&text, "a".as_ref()).unwrap(), &request) else { continue };
                text.replace_range(range, &new);
                match request.change() {
                    CellChange::Insert => sources.insert(index as usize, source),
                    CellChange::Delete => drop(sources.remove(index as usize)),
                    CellChange::Unspecified => sources[index as usize] = source,
                }
                prop_assert_eq!(&text, &write(&serde_json::from_str(&text).unwrap()));
                let cells = Document::parse(&text, "a".as_ref()).unwrap().cells;
                prop_assert_eq!(&Vec::from_iter(cells.iter().map(|cell| cell.joined("source"))), &sources);
            }
        }
    }
}
