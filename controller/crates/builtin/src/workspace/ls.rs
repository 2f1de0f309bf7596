//! The `ls` tool: lists one directory.

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, next,
};
use sandboxd_proto::{
    Result,
    daemon::{EntryKind, ListRequest},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{checked_path, near_names::or_suggest, path_intent, path_or_workdir, quote_name};

pub(crate) struct Ls;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The directory. Defaults to the working directory.
    path: Option<String>,
}

impl Tool for Ls {
    type Input = Input;
    type Plan = ListRequest;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Lists one directory, sorted by name, including hidden and ignored entries. Use it to see \
            a project's layout. To find files at any depth, use glob. Returns one entry per line: directories end in \
            \"/\", files show their size and links their target.";
        ToolMetadata::new("ls", description, Safety::Read)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        path_intent(Effect::Read, path_or_workdir(input.path.as_deref()))
    }

    async fn prepare(&self, _: Input, intent: &mut Intent, _: &Context) -> Result<ListRequest> {
        Ok(ListRequest {
            path: checked_path(intent),
            ..Default::default()
        })
    }

    async fn run(
        &self,
        permit: Permit<ListRequest>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let path = permit.into_plan().path;
        let mut pages = context
            .daemon()
            .await?
            .list(path.clone())
            .await?
            .into_inner();
        let mut entries = 0;
        while let Some(page) = or_suggest(next(&mut pages), &path, context).await? {
            for entry in &page.entries {
                let name = quote_name(&entry.name);
                output.push(&match entry.kind() {
                    EntryKind::Folder => format!("{name}/\n"),
                    EntryKind::File => {
                        format!("{name}  ({})\n", count(entry.size, "byte", "bytes"))
                    }
                    EntryKind::Link => format!("{name} -> {}\n", quote_name(&entry.link_target)),
                    EntryKind::Unspecified => format!("{name}  (device, pipe or socket)\n"),
                });
            }
            entries += page.entries.len() as u64;
        }
        if entries == 0 {
            output.note("The directory is empty.");
        }
        Ok(ToolOutcome::new(
            count(entries, "entry", "entries"),
            json!({"entries": entries}),
        ))
    }
}
