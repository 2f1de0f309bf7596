//! `artifact`.

use sandboxctl_host::store::Draft;
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, next, one_or_many,
};
use sandboxd_proto::{Reason, Result, controller::Artifact, daemon::ReadRequest};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_FILES: usize = 20;

pub(crate) struct KeepArtifact;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// Up to 20 files. To keep a folder, pack it first, as with tar.
    #[serde(deserialize_with = "one_or_many")]
    paths: Vec<String>,
}

impl Tool for KeepArtifact {
    type Input = Input;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Keeps copies of files for the user, who can get them even after the sandbox is gone. Use it \
            for the finished results of a task, such as a report. Returns the ID of each.";
        ToolMetadata::new("artifact", description, Safety::Change)
    }
    /// Each file's name, and its resolved path.
    type Plan = Vec<(String, String)>;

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
            let name = format!(
                "{:.255}",
                context
                    .secrets
                    .redactor()
                    .text(sandboxd_archive::item_name(&path))
            );
            files.push((name, context.authorize_path("read", &path).await?));
        }
        Ok(files)
    }

    async fn run(
        &self,
        permit: Permit<Self::Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (mut files, mut drafts) = (context.daemon().await?.files(), Vec::new());
        for (name, path) in permit.into_plan() {
            let draft = drafts.push_mut(draft(&name, context)?);
            let mut pieces = files.read(ReadRequest { path }).await?.into_inner();
            while let Some(piece) = next(&mut pieces).await? {
                draft.push(&piece.data)?;
            }
        }
        keep(drafts, context, output).await
    }
}

pub(super) fn draft(name: &str, context: &Context) -> Result<Draft> {
    context
        .store
        .draft(context.sandbox.team(), &context.sandbox.id, name)
}

/// Keeps them all, and says so.
pub(super) async fn keep(
    drafts: Vec<Draft>,
    context: &Context,
    output: &mut Output,
) -> Result<ToolOutcome> {
    let store = context.store.clone();
    let kept = sandboxctl_host::blocking(move || store.keep_artifacts(drafts)).await?;
    let facts = kept.iter().map(|Artifact { id, name, size, media_type, sha256, .. }| {
        output.note(format!(
            "Kept {name:?} ({}) as artifact {id}. The user gets it with `sandboxctl artifacts get {id}`",
            count(*size, "byte", "bytes")
        ));
        json!({"id": id, "name": name, "size": size, "media_type": media_type, "sha256": sha256})
    });
    Ok(ToolOutcome::new(
        count(kept.len() as u64, "artifact", "artifacts"),
        json!({"artifacts": Value::from_iter(facts)}),
    ))
}
