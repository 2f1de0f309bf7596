//! The `edit` tool: replaces exact text in a file.

use sandboxctl_host::secrets::REDACTED;
use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{EditRequest, Edited, NoMatch, SeveralMatches, Target, edit_response::Outcome},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{
    checked_path, diff, edit_intent,
    existing::ExistingFile,
    format, format_heading,
    placeholders::{self, Replacement},
    report_format_changes, report_split_links,
    settings::SettingsChange,
};
use crate::lsp::Baseline;

pub(crate) struct Edit;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// File path, absolute or relative to the working directory.
    path: String,
    /// The exact text to replace, with its indentation and without the line numbers that read shows.
    old_string: String,
    /// The replacement text. Empty to delete.
    new_string: String,
    /// Replace every match. Otherwise old_string must occur exactly once.
    #[serde(default)]
    replace_all: bool,
    /// Fail unless the file still has this hash, as returned by read, write or edit.
    expected_sha256: Option<String>,
}

pub(crate) struct Plan {
    request: EditRequest,
    /// Set once a change to a settings file of the host has been shown for approval, with the daemon's account of it.
    settings_change: Option<(SettingsChange, Edited)>,
}

impl Tool for Edit {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Replaces exact text in a file and leaves the rest unchanged. Use it to change part of a \
            file, after reading that part. Include enough surrounding lines to make old_string unique. Write line \
            breaks as \"\\n\"; the file keeps its line endings and encoding. Returns the diff. If the text is \
            missing or ambiguous, nothing changes and the result shows the closest match or lists the matches.";
        ToolMetadata::new("edit", description, Safety::Write)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if input.old_string.is_empty() {
            return Err(Reason::InvalidInput
                .because("old_string is empty")
                .hint("to make or replace a whole file, use write"));
        }
        if input.old_string == input.new_string {
            return Err(Reason::InvalidInput
                .because("old_string and new_string are the same")
                .hint("put the changed text in new_string"));
        }
        edit_intent(&input.path, input.expected_sha256.as_deref())
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let path = checked_path(intent);
        check_placeholders(&path, &input, context).await?;
        intent.summary = path.clone();
        let target = Target {
            path,
            resolved: true,
            expected_sha256: input.expected_sha256,
            ..Default::default()
        };
        let request = EditRequest {
            target: Some(target),
            old_text: input.old_string,
            new_text: input.new_string,
            replace_all: input.replace_all,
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
            file.check_size(request.new_text.len())?;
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
            shown += &format!(
                "# and in {} more, this:\n{}\n# becomes:\n{}\n",
                count(edited.not_shown, "place", "places"),
                request.old_text,
                request.new_text
            );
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

async fn check_placeholders(path: &str, input: &Input, context: &Context) -> Result<()> {
    if !placeholders::appear_in(&input.new_string) {
        return Ok(());
    }
    // The edit itself reports a missing file.
    let Some(file) = ExistingFile::load(path, context).await? else {
        return Ok(());
    };
    let replacement = Replacement {
        path,
        file: &file,
        old_text: &input.old_string,
        argument: "new_string",
        new_text: &input.new_string,
    };
    let hint = "edit only the text beside it; to move or copy what it stands for, use a command such as sed";
    replacement.check(&context.secrets.redactor(), hint)
}

fn target_path(request: &EditRequest) -> &str {
    request.target.as_ref().map_or("", |target| &target.path)
}

async fn apply(request: EditRequest, context: &Context) -> Result<Edited> {
    let path = target_path(&request).to_owned();
    let quotes_a_secret = request.old_text.contains(REDACTED);
    let daemon = context.daemon().await?;
    let response = daemon.files().edit(request).await?.into_inner();
    match response.outcome {
        Some(Outcome::Edited(edited)) => Ok(edited),
        Some(Outcome::NoMatch(missing)) if quotes_a_secret => Err(no_match(&path, missing).hint(
            "[redacted] stands for a secret, and is not in the file; match the text beside it",
        )),
        Some(Outcome::NoMatch(missing)) => Err(no_match(&path, missing)),
        Some(Outcome::SeveralMatches(several)) => Err(several_matches(&path, several)),
        None => Err(Reason::OutcomeUnknown
            .because("the sandbox did not say what became of the edit")
            .hint("read the file")),
    }
}

fn no_match(path: &str, NoMatch { closest, malformed }: NoMatch) -> Failure {
    let mut message = format!("old_string is not in {path}");
    if let Some(closest) = &closest {
        message += &format!(". The closest match is near line {}:", closest.line);
        for (index, line) in closest.text.lines().take(200).enumerate() {
            message += &format!("\n{:>6}\t{line}", closest.line.saturating_add(index as u64));
        }
    }
    let hint = if path.ends_with(".ipynb") {
        "edit sees a notebook as JSON; change a cell with notebook_edit"
    } else if malformed {
        "the file is not UTF-8, so only its ASCII parts can be matched; copy one of those exactly"
    } else if closest.is_some() {
        "copy the text exactly, with its tabs and spaces"
    } else {
        "nothing in the file is like it; read the file again"
    };
    Reason::NotFound.because(message).hint(hint)
}

fn several_matches(path: &str, SeveralMatches { count, matches }: SeveralMatches) -> Failure {
    let mut message = format!("old_string is in {path} {count} times:");
    for found in matches.iter().take(20) {
        message += &format!(
            "\n  line {}: {}",
            found.line,
            &found.text[..found.text.floor_char_boundary(200)]
        );
    }
    if count > matches.len() as u64 {
        message += &format!("\n  and {} more", count - matches.len() as u64);
    }
    Reason::AmbiguousMatch
        .because(message)
        .hint("add lines around it to pick one, or set replace_all to true")
}
