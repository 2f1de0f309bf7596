//! `artifact`: copies files from the sandbox to the store, where they outlive it.

use sandboxctl_host::store::Draft;
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, next, one_or_many,
};
use sandboxd_proto::{Reason, Result, controller::Artifact, daemon::ReadRequest};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const MAX_FILES: usize = 20;

pub(crate) struct KeepArtifact;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// Up to 20 files. To save a directory, archive it first, such as with tar.
    #[serde(deserialize_with = "one_or_many")]
    paths: Vec<String>,
}

pub(crate) struct SourceFile {
    /// The name of the artifact, with secrets redacted.
    name: String,
    resolved_path: String,
}

impl Tool for KeepArtifact {
    type Input = Input;
    type Plan = Vec<SourceFile>;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Saves copies of files for the user, who can download them even after the sandbox is \
            removed. Use it for a task's final results, such as a report. Returns each artifact's ID.";
        ToolMetadata::new("artifact", description, Safety::Change)
    }

    fn intent(&self, Input { paths }: &Input, _: &Spec) -> Result<Intent> {
        if !(1..=MAX_FILES).contains(&paths.len()) || paths.iter().any(String::is_empty) {
            return Err(Reason::InvalidInput
                .because("paths is empty, or has too many")
                .hint("give 1 to 20 files"));
        }
        Ok(Intent::bare(Effect::Remote, paths.join(", ")))
    }

    async fn prepare(&self, input: Input, _: &mut Intent, context: &Context) -> Result<Self::Plan> {
        let mut files = Vec::new();
        for path in input.paths {
            let file_name = sandboxd_archive::item_name(&path);
            let name = format!("{:.255}", context.secrets.redactor().text(file_name));
            let resolved_path = context.authorize_path("read", &path).await?;
            files.push(SourceFile {
                name,
                resolved_path,
            });
        }
        Ok(files)
    }

    async fn run(
        &self,
        permit: Permit<Self::Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let mut files = context.daemon().await?.files();
        let mut drafts = Vec::new();
        for file in permit.into_plan() {
            let mut draft = new_draft(&file.name, context)?;
            let request = ReadRequest {
                path: file.resolved_path,
                ..Default::default()
            };
            let mut chunks = files.read(request).await?.into_inner();
            while let Some(chunk) = next(&mut chunks).await? {
                draft.push(&chunk.data)?;
            }
            drafts.push(draft);
        }
        commit(drafts, context, output).await
    }
}

pub(super) fn new_draft(name: &str, context: &Context) -> Result<Draft> {
    context
        .store
        .draft(context.sandbox.team(), &context.sandbox.id, name)
}

/// Stores the drafts as artifacts, and reports the ID of each.
pub(super) async fn commit(
    drafts: Vec<Draft>,
    context: &Context,
    output: &mut Output,
) -> Result<ToolOutcome> {
    let store = context.store.clone();
    let artifacts = sandboxctl_host::blocking(move || store.commit_artifacts(drafts)).await?;
    let mut entries = Vec::new();
    for artifact in &artifacts {
        let Artifact {
            id,
            name,
            size,
            media_type,
            sha256,
            ..
        } = artifact;
        output.note(format!(
            "Kept {name:?} ({}) as artifact {id}. The user gets it with `sandboxctl artifacts get {id}`",
            count(*size, "byte", "bytes")
        ));
        entries.push(json!({"id": id, "name": name, "size": size, "media_type": media_type, "sha256": sha256}));
    }
    let summary = count(artifacts.len() as u64, "artifact", "artifacts");
    Ok(ToolOutcome::new(summary, json!({"artifacts": entries})))
}
