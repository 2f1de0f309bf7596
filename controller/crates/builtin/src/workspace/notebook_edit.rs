//! The `notebook_edit` tool: replaces, inserts or deletes one cell of a Jupyter notebook.

use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count};
use sandboxd_proto::{
    Reason, Result,
    daemon::{
        CellChange, EditNotebookRequest, EditNotebookResponse, Excerpt, Hunk, Target,
        edit_notebook_request::Cell,
    },
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    cells, checked_path, diff, edit_intent,
    existing::ExistingFile,
    non_empty,
    placeholders::{self, Replacement},
    report_split_links,
};

pub(crate) struct NotebookEdit;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Mode {
    #[default]
    Replace,
    Insert,
    Delete,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum CellType {
    Code,
    Markdown,
    Raw,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// Notebook path, absolute or relative to the working directory.
    path: String,
    /// The cell's full new source.
    new_source: Option<String>,
    /// The cell's id, as shown by read. insert adds the new cell after it.
    cell_id: Option<String>,
    /// The cell's index, from 0. insert puts the new cell at this index, or at the end if no index or id is given.
    cell_index: Option<u64>,
    /// Defaults to code for a new cell. A replaced cell keeps its type by default.
    cell_type: Option<CellType>,
    /// What to do with the cell.
    #[serde(default)]
    mode: Mode,
}

impl Tool for NotebookEdit {
    type Input = Input;
    type Plan = EditNotebookRequest;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Replaces, inserts or deletes one cell of a Jupyter notebook, and leaves the rest \
            unchanged. Use it instead of edit for .ipynb files, after viewing the cells with read. It runs nothing. \
            Changing a code cell clears its outputs. Returns the diff and the cell's id and index.";
        ToolMetadata::new("notebook_edit", description, Safety::Write)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        let invalid =
            |problem: &str, hint: &str| Err(Reason::InvalidInput.because(problem).hint(hint));
        if input.cell_id.is_some() && input.cell_index.is_some() {
            return invalid("cell_id and cell_index are both given", "give one of them");
        }
        if input.mode != Mode::Insert && input.cell_id.is_none() && input.cell_index.is_none() {
            return invalid("no cell is named", "give cell_id or cell_index");
        }
        let source = input.new_source.as_deref();
        match input.mode {
            Mode::Insert if source.is_none() => {
                invalid("new_source is missing", "give the text of the new cell")
            }
            Mode::Replace if source.is_none() && input.cell_type.is_none() => {
                invalid("new_source is missing", "give it, or set mode to delete")
            }
            Mode::Delete if source.is_some_and(|source| !source.is_empty()) => invalid(
                "delete takes no new_source",
                "leave it out, or set mode to replace",
            ),
            _ => edit_intent(&input.path, None),
        }
    }

    async fn prepare(
        &self,
        input: Input,
        intent: &mut Intent,
        context: &Context,
    ) -> Result<EditNotebookRequest> {
        intent.summary = checked_path(intent);
        let change = match input.mode {
            Mode::Replace => CellChange::Unspecified,
            Mode::Insert => CellChange::Insert,
            Mode::Delete => CellChange::Delete,
        };
        let mut request = EditNotebookRequest {
            target: Some(Target {
                path: checked_path(intent),
                resolved: true,
                expected_sha256: None,
                ..Default::default()
            }),
            change: change.into(),
            cell: input
                .cell_id
                .map(Cell::Id)
                .or(input.cell_index.map(Cell::Index)),
            source: input.new_source,
            cell_type: input
                .cell_type
                .and_then(|kind| json!(kind).as_str().map(str::to_owned)),
            dry_run: false,
        };
        check_placeholders(&mut request, context).await?;
        Ok(request)
    }

    async fn preview(&self, plan: &mut EditNotebookRequest, context: &Context) -> Result<String> {
        let changed = dry_run(plan, context).await?;
        plan.target.get_or_insert_default().expected_sha256 = Some(changed.old_sha256.clone());
        let verb = match plan.change() {
            CellChange::Unspecified => "replaces",
            CellChange::Insert => "inserts",
            CellChange::Delete => "deletes",
        };
        let mut cell = changed.cell.clone().unwrap_or_default();
        if plan.change() == CellChange::Insert {
            // The real run gives the new cell a different ID.
            cell.id.clear();
        }
        let was = match changed.old_cell_type.as_str() {
            old if old.is_empty() || old == cell.cell_type => String::new(),
            old => format!(", which was {old:.20}"),
        };
        Ok(format!(
            "# {verb} {}{was}{}\n{}",
            cells::name(&cell),
            describe_removed_outputs(&changed, "removes"),
            source_diff(plan, &changed)
        ))
    }

    async fn run(
        &self,
        permit: Permit<EditNotebookRequest>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let request = permit.into_plan();
        let changed = apply(request.clone(), context).await?;
        output.push(&source_diff(&request, &changed));
        let removed = describe_removed_outputs(&changed, "removed");
        let cell = changed.cell.unwrap_or_default();
        let summary = changed.summary.unwrap_or_default();
        let verb = match request.change() {
            CellChange::Unspecified => "Replaced",
            CellChange::Insert => "Inserted",
            CellChange::Delete => "Deleted",
        };
        output.note(format!(
            "[{verb} {}{removed}. The notebook has {}]",
            cells::name(&cell),
            count(summary.cells, "cell", "cells")
        ));
        let data = json!({
            "path": request.target.map(|target| target.path),
            "cell_id": non_empty(cell.id),
            "cell_index": cell.index,
            "cells": summary.cells,
            "sha256": summary.sha256,
        });
        let mut outcome = ToolOutcome::new(verb.to_lowercase(), data);
        report_split_links(changed.split_links, output, &mut outcome);
        Ok(outcome)
    }
}

/// If the new source needs checking, this also pins the request to the notebook that it was checked against.
async fn check_placeholders(request: &mut EditNotebookRequest, context: &Context) -> Result<()> {
    let (Some(target), Some(new_text)) = (&request.target, &request.source) else {
        return Ok(());
    };
    if !placeholders::appear_in(new_text) {
        return Ok(());
    }
    let trial = dry_run(request, context).await?;
    let file = ExistingFile::load(&target.path, context)
        .await?
        .unwrap_or_default();
    let replacement = Replacement {
        path: &target.path,
        file: &file,
        old_text: &trial.old_source,
        argument: "new_source",
        new_text,
    };
    let hint =
        "use edit on the part of the cell that you want to change; it sees the notebook as JSON";
    replacement.check(&context.secrets.redactor(), hint)?;
    request.target.get_or_insert_default().expected_sha256 = Some(trial.old_sha256);
    Ok(())
}

async fn apply(request: EditNotebookRequest, context: &Context) -> Result<EditNotebookResponse> {
    let daemon = context.daemon().await?;
    let path = request.target.clone().unwrap_or_default().path;
    match daemon.notebooks().edit_notebook(request).await {
        Ok(response) => Ok(response.into_inner()),
        Err(status) => Err(super::near_names::suggest(status.into(), &path, context).await),
    }
}

async fn dry_run(request: &EditNotebookRequest, context: &Context) -> Result<EditNotebookResponse> {
    let request = EditNotebookRequest {
        dry_run: true,
        ..request.clone()
    };
    apply(request, context).await
}

fn describe_removed_outputs(changed: &EditNotebookResponse, verb: &str) -> String {
    match changed.removed_outputs {
        0 => String::new(),
        some => format!(
            ", and {verb} its {}",
            count(some, "output or attachment", "outputs and attachments")
        ),
    }
}

fn source_diff(request: &EditNotebookRequest, changed: &EditNotebookResponse) -> String {
    let new = if request.change() == CellChange::Delete {
        ""
    } else {
        request.source.as_ref().unwrap_or(&changed.old_source)
    };
    // A source seldom ends in a line break, and a last line must not differ for that.
    let excerpt = |text: &str| {
        Some(Excerpt {
            line: 1,
            text: text.lines().flat_map(|line| [line, "\n"]).collect(),
        })
    };
    diff::unified(
        request.target.as_ref().map_or("", |target| &target.path),
        &[Hunk {
            before: excerpt(&changed.old_source),
            after: excerpt(new),
        }],
    )
}
