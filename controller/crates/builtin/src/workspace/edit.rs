//! The `edit` tool: replaces exact text in a file.

use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{EditRequest, Edited, Target, TextChange, edit_response::Outcome},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{
    checked_path, diff, edit_intent, edit_mismatch,
    existing::ExistingFile,
    format, format_heading, near_names,
    placeholders::{self, Replacement},
    report_format_changes, report_split_links,
    settings::SettingsChange,
};
use crate::lsp::Baseline;

const MAX_CHANGES: usize = 100;

pub(crate) struct Edit;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// File path, absolute or relative to the working directory.
    path: String,
    /// The exact text to replace, with its indentation and without the line numbers that read shows. Required without edits.
    old_string: Option<String>,
    /// The replacement text. Empty to delete. Required without edits.
    new_string: Option<String>,
    /// Replace every match. Otherwise old_string must occur exactly once.
    #[serde(default)]
    replace_all: bool,
    /// Several changes, instead of old_string and new_string. Each applies to the result of the one before. If one fails, none is made.
    #[schemars(length(max = 100))]
    edits: Option<Vec<Change>>,
    /// Fail unless the file still has this hash, as returned by read, write or edit.
    expected_sha256: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Change {
    /// The exact text to replace.
    old_string: String,
    /// The replacement text. Empty to delete.
    new_string: String,
    /// Replace every match.
    #[serde(default)]
    replace_all: bool,
}

impl Input {
    /// Validates and returns the changes, from either form of the input.
    fn changes(&self) -> Result<Vec<TextChange>> {
        let edits = self.edits.as_deref().unwrap_or_default();
        if edits.is_empty() {
            return Ok(vec![self.single_change()?]);
        }
        let has_text = |field: &Option<String>| field.as_ref().is_some_and(|text| !text.is_empty());
        if has_text(&self.old_string) || has_text(&self.new_string) || self.replace_all {
            return Err(Reason::InvalidInput
                .because("edits cannot be combined with old_string, new_string or replace_all")
                .hint("put every change in edits, each with its own replace_all"));
        }
        if edits.len() > MAX_CHANGES {
            return Err(Reason::InvalidInput
                .because(format!("edits has more than {MAX_CHANGES} changes"))
                .hint("split them over several calls"));
        }
        let mut changes = Vec::new();
        for (index, edit) in edits.iter().enumerate() {
            let change = checked_change(&edit.old_string, &edit.new_string, edit.replace_all);
            changes.push(change.map_err(|failure| name_change(failure, index, edits.len()))?);
        }
        Ok(changes)
    }

    fn single_change(&self) -> Result<TextChange> {
        let Some(old) = &self.old_string else {
            return Err(Reason::InvalidInput
                .because("old_string is empty or missing")
                .hint("give it, or a list of changes in edits; to make or replace a whole file, use write"));
        };
        let Some(new) = &self.new_string else {
            return Err(Reason::InvalidInput
                .because("new_string is missing")
                .hint("to delete old_string, give an empty one"));
        };
        checked_change(old, new, self.replace_all)
    }
}

fn checked_change(old: &str, new: &str, replace_all: bool) -> Result<TextChange> {
    if old.is_empty() {
        return Err(Reason::InvalidInput
            .because("old_string is empty")
            .hint("to make or replace a whole file, use write"));
    }
    if old == new {
        return Err(Reason::InvalidInput
            .because("old_string and new_string are the same")
            .hint("put the changed text in new_string"));
    }
    Ok(TextChange {
        old_text: old.to_owned(),
        new_text: new.to_owned(),
        replace_all,
    })
}

/// Says which of several changes a failure is about.
fn name_change(failure: Failure, index: usize, total: usize) -> Failure {
    if total == 1 {
        return failure;
    }
    Failure {
        message: format!("change {} of {total}: {}", index + 1, failure.message),
        ..failure
    }
}

pub(crate) struct Plan {
    /// The changes are always in `changes`, even if there is only one.
    request: EditRequest,
    /// Set once a change to a settings file of the host has been shown for approval, with the daemon's account of it.
    settings_change: Option<(SettingsChange, Edited)>,
}

impl Tool for Edit {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Replaces exact text in a file and leaves the rest unchanged. Use it to change part of a \
            file, after reading that part. Include enough surrounding lines to make old_string unique. To change \
            several places in one file, give them all in edits. Write line \
            breaks as \"\\n\"; the file keeps its line endings and encoding. Returns the diff. If the text is \
            missing or ambiguous, nothing changes and the result shows the closest match or lists the matches.";
        ToolMetadata::new("edit", description, Safety::Write)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        input.changes()?;
        edit_intent(&input.path, input.expected_sha256.as_deref())
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let path = checked_path(intent);
        let changes = input.changes()?;
        check_placeholders(&path, &changes, context).await?;
        intent.summary = path.clone();
        let target = Target {
            path,
            resolved: true,
            expected_sha256: input.expected_sha256,
            ..Default::default()
        };
        let request = EditRequest {
            target: Some(target),
            changes,
            ..Default::default()
        };
        Ok(Plan {
            request,
            settings_change: None,
        })
    }

    async fn preview(&self, plan: &mut Plan, context: &Context) -> Result<String> {
        let request = &mut plan.request;
        if let Some(file) = context.sandbox.settings_file(target_path(request)).await? {
            for change in &request.changes {
                file.check_size(change.new_text.len())?;
            }
            let dry_run = EditRequest {
                dry_run: true,
                return_content: true,
                ..request.clone()
            };
            let edited = apply(dry_run, context).await?;
            let change =
                SettingsChange::new(target_path(request), file, edited.content.to_vec(), None)?;
            let shown = change.preview();
            plan.settings_change = Some((change, edited));
            return Ok(shown);
        }
        let dry_run = EditRequest {
            dry_run: true,
            ..request.clone()
        };
        let edited = apply(dry_run, context).await?;
        request.expected_places = Some(edited.places);
        let mut shown = format_heading(&format::changes_in_hunks(&edited.hunks));
        shown += &diff::unified(target_path(request), &edited.hunks);
        if edited.not_shown > 0 {
            let mut lead = format!(
                "and in {} more,",
                count(edited.not_shown, "place", "places")
            );
            for change in &request.changes {
                shown += &format!(
                    "# {lead} this:\n{}\n# becomes:\n{}\n",
                    change.old_text, change.new_text
                );
                lead = "and then".to_owned();
            }
        }
        Ok(shown)
    }

    async fn run(
        &self,
        permit: Permit<Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let Plan {
            request,
            settings_change,
        } = permit.into_plan();
        let path = target_path(&request).to_owned();
        let baseline = Baseline::take(&path, context).await;
        let Edited {
            replacements,
            sha256,
            hunks,
            not_shown,
            split_links,
            ..
        } = match settings_change {
            Some((change, edited)) => Edited {
                sha256: change.write(context).await?.sha256,
                ..edited
            },
            None => apply(request, context).await?,
        };
        let made = count(replacements, "replacement", "replacements");
        output.push(&diff::unified(&path, &hunks));
        let hidden = if not_shown > 0 {
            format!(", {not_shown} not shown")
        } else {
            String::new()
        };
        output.note(format!("[Made {made}{hidden}. sha256 {sha256}]"));
        let mut outcome = ToolOutcome::new(
            made,
            json!({"path": path, "replacements": replacements, "sha256": sha256}),
        );
        report_format_changes(format::changes_in_hunks(&hunks), output, &mut outcome);
        report_split_links(split_links, output, &mut outcome);
        if let Some(baseline) = baseline {
            baseline.report(context, output, &mut outcome).await;
        }
        Ok(outcome)
    }
}

async fn check_placeholders(path: &str, changes: &[TextChange], context: &Context) -> Result<()> {
    let has_placeholder = |change: &TextChange| placeholders::appear_in(&change.new_text);
    if !changes.iter().any(has_placeholder) {
        return Ok(());
    }
    // The edit itself reports a missing file.
    let Some(file) = ExistingFile::load(path, context).await? else {
        return Ok(());
    };
    let hint = "edit only the text beside it; to move or copy what it stands for, use a command such as sed";
    for (index, change) in changes.iter().enumerate() {
        let replacement = Replacement {
            path,
            file: &file,
            old_text: &change.old_text,
            argument: "new_string",
            new_text: &change.new_text,
        };
        replacement
            .check(&context.secrets.redactor(), hint)
            .map_err(|failure| name_change(failure, index, changes.len()))?;
    }
    Ok(())
}

fn target_path(request: &EditRequest) -> &str {
    request.target.as_ref().map_or("", |target| &target.path)
}

async fn apply(mut request: EditRequest, context: &Context) -> Result<Edited> {
    let path = target_path(&request).to_owned();
    let changes = request.changes.clone();
    let daemon = context.daemon().await?;
    if let [only] = &changes[..] {
        // A daemon of an earlier release knows only this form.
        request.changes.clear();
        request.old_text.clone_from(&only.old_text);
        request.new_text.clone_from(&only.new_text);
        request.replace_all = only.replace_all;
    } else if !daemon.facts.has_edit_changes {
        return Err(Reason::Setup
            .because("an earlier release started this sandbox, and its daemon makes one change at a time")
            .hint("make one call for each change"));
    }
    let response = match daemon.files().edit(request).await {
        Ok(response) => response.into_inner(),
        Err(status) => return Err(near_names::suggest(status.into(), &path, context).await),
    };
    let (index, mut failure) = match response.outcome {
        Some(Outcome::Edited(edited)) => return Ok(edited),
        Some(Outcome::NoMatch(missing)) => {
            let index = missing.change as usize;
            let old_text = changes.get(index).map_or("", |change| &change.old_text);
            let redactor = context.secrets.redactor();
            (
                index,
                edit_mismatch::no_match(&path, old_text, &missing, &redactor),
            )
        }
        Some(Outcome::SeveralMatches(several)) => (
            several.change as usize,
            edit_mismatch::several_matches(&path, &several),
        ),
        None => {
            return Err(Reason::OutcomeUnknown
                .because("the sandbox did not say what became of the edit")
                .hint("read the file"));
        }
    };
    if changes.len() > 1 {
        failure.message += "\nNone of the changes was made";
    }
    if index > 0 {
        failure.message += ". This describes the file as the earlier ones would have left it";
    }
    Err(name_change(failure, index, changes.len()))
}
