//! The `write` tool: creates or replaces a whole file.

use bytes::Bytes;
use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Target, WriteResponse},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{
    cells, checked_path, diff, edit_intent,
    existing::ExistingFile,
    format::TextFormat,
    format_heading, is_notebook,
    placeholders::{self, Replacement},
    quote_name, report_format_changes, report_split_links,
    settings::SettingsChange,
};
use crate::lsp::Baseline;

/// A larger file is not compared with its new content.
const MAX_COMPARED: usize = 1 << 20;

pub(crate) struct Write;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// File path, absolute or relative to the working directory.
    path: String,
    /// The file's full content, written exactly as given, in UTF-8.
    content: String,
    /// Fail unless the file still has this hash, as returned by read, write or edit. "" requires that the file does not exist.
    expected_sha256: Option<String>,
}

pub(crate) struct Plan {
    target: Target,
    content: String,
    /// How the content's format differs from that of the file that it replaces.
    format_changes: Vec<String>,
    /// Set once a change to a settings file of the host has been shown for approval.
    settings_change: Option<SettingsChange>,
}

impl Plan {
    /// Refuses content that would put a placeholder over the file's data, and notes how the format changes.
    fn compare_with(&mut self, file: &ExistingFile, context: &Context) -> Result<()> {
        let path = &self.target.path;
        if is_notebook(path) && cells::is_outline(&self.content) {
            return Err(Reason::InvalidInput
                .because(format!(
                    "content is the outline that read shows of {path}, and not a notebook"
                ))
                .hint("change a cell with notebook_edit"));
        }
        if placeholders::appear_in(&self.content) {
            let replacement = Replacement {
                path,
                file,
                old_text: &file.text,
                argument: "content",
                new_text: &self.content,
            };
            let hint = "use edit on the parts that you want to change; it leaves the rest of the file as it is";
            replacement.check(&context.secrets.redactor(), hint)?;
            self.pin(file.sha256());
        }
        self.format_changes =
            TextFormat::of_file(file).changes_to(TextFormat::of_text(&self.content));
        Ok(())
    }

    /// Makes the write fail if the file no longer has this hash. Does not replace a hash that is already expected.
    fn pin(&mut self, sha256: Option<String>) {
        if self.target.expected_sha256.is_none() {
            self.target.expected_sha256 = sha256;
        }
    }
}

impl Tool for Write {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Creates or overwrites a file, and creates missing parent directories. To change part of a \
            file, use edit instead. An overwritten file keeps its mode and owner. Returns the size and hash.";
        ToolMetadata::new("write", description, Safety::Write)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        edit_intent(&input.path, input.expected_sha256.as_deref())
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let target = Target {
            path: checked_path(intent),
            resolved: true,
            expected_sha256: input.expected_sha256,
            ..Default::default()
        };
        intent.summary = format!(
            "{} ({})",
            target.path,
            count(input.content.len() as u64, "byte", "bytes")
        );
        let mut plan = Plan {
            target,
            content: input.content,
            format_changes: Vec::new(),
            settings_change: None,
        };
        match ExistingFile::load(&plan.target.path, context).await {
            Ok(Some(file)) => plan.compare_with(&file, context)?,
            Ok(None) => {}
            // No placeholder came from a file that cannot be read, and the write itself reports a bad path.
            Err(failure)
                if matches!(
                    failure.reason,
                    Reason::PermissionDenied | Reason::InvalidInput
                ) => {}
            Err(failure) => return Err(failure),
        }
        Ok(plan)
    }

    async fn preview(&self, plan: &mut Plan, context: &Context) -> Result<String> {
        let path = plan.target.path.clone();
        if let Some(file) = context.sandbox.settings_file(&path).await? {
            let content = plan.content.clone().into_bytes();
            let change =
                SettingsChange::new(&path, file, content, plan.target.expected_sha256.as_deref())?;
            let preview = format_heading(&plan.format_changes) + &change.preview();
            plan.settings_change = Some(change);
            return Ok(preview);
        }
        // The operator approves a change to what is there now, and to nothing else.
        let Some(file) = ExistingFile::load(&path, context).await? else {
            plan.pin(Some(String::new()));
            return Ok(format!(
                "# makes {}\n{}",
                quote_name(&path),
                diff::whole_file(&path, "", &plan.content)
            ));
        };
        plan.compare_with(&file, context)?;
        plan.pin(file.sha256());
        let mut heading = format_heading(&plan.format_changes);
        let mut old = file.text.as_str();
        if !file.is_complete || old.len() >= MAX_COMPARED {
            heading.insert_str(
                0,
                &format!(
                    "# replaces all {} bytes of {}\n",
                    file.summary.size,
                    quote_name(&path)
                ),
            );
            old = "";
        }
        Ok(heading + &diff::whole_file(&path, old, &plan.content))
    }

    async fn run(
        &self,
        permit: Permit<Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let Plan {
            target,
            content,
            format_changes,
            settings_change,
        } = permit.into_plan();
        let path = target.path.clone();
        let size = content.len();
        let content = Bytes::from(content);
        let baseline = Baseline::take(&path, context).await;
        let WriteResponse {
            sha256,
            created,
            split_links,
        } = match settings_change {
            Some(change) => change.write(context).await?,
            None => context.daemon().await?.write_file(target, content).await?,
        };
        let verb = if created { "Created" } else { "Replaced" };
        output.note(format!(
            "{verb} {path}: {}, sha256 {sha256}",
            count(size as u64, "byte", "bytes")
        ));
        let mut outcome = ToolOutcome::new(
            verb.to_lowercase(),
            json!({"path": path, "sha256": sha256, "created": created, "size": size}),
        );
        report_format_changes(format_changes, output, &mut outcome);
        report_split_links(split_links, output, &mut outcome);
        if let Some(baseline) = baseline {
            baseline.report(context, output, &mut outcome).await;
        }
        Ok(outcome)
    }
}
