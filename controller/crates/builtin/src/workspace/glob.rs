//! The `glob` tool: finds files by name.

use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, next,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{GlobRequest, Scope},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{
    near_names::or_suggest,
    quote_name,
    search::{glob_advice, search_intent, with_omissions},
};

pub(crate) struct Glob;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GlobInput {
    /// A glob, such as `*.rs`, `src/**/test_*.py` or `*.{yml,yaml}`. Without a slash it matches names at any depth.
    pattern: String,
    /// The directory to search. Defaults to the working directory.
    path: Option<String>,
    /// Include files excluded by .gitignore and .ignore.
    #[serde(default)]
    include_ignored: bool,
}

impl Tool for Glob {
    type Input = GlobInput;
    type Plan = GlobRequest;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Finds files (not directories) by name. Use it when you know part of a name or an \
            extension. To search file contents, use grep. Returns one path per line, sorted by name. Includes hidden \
            files. Skips files that .gitignore excludes, unless you name their directory. The result says if \
            anything was skipped.";
        ToolMetadata::new("glob", description, Safety::Read)
    }

    fn intent(&self, input: &GlobInput, _: &Spec) -> Result<Intent> {
        if input.pattern.is_empty() {
            return Err(Reason::InvalidInput
                .because("the pattern is empty")
                .hint("`*` matches every file"));
        }
        search_intent(&input.pattern, input.path.as_deref())
    }

    async fn prepare(&self, input: GlobInput, _: &mut Intent, _: &Context) -> Result<GlobRequest> {
        let GlobInput {
            pattern: glob,
            path,
            include_ignored,
        } = input;
        Ok(GlobRequest {
            scope: Some(Scope {
                path: path.unwrap_or_default(),
                glob,
                include_ignored,
                withheld: Vec::new(),
            }),
        })
    }

    async fn run(
        &self,
        permit: Permit<GlobRequest>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let request = permit.into_plan();
        let advice = glob_advice(request.scope.as_ref());
        let path = request.scope.clone().unwrap_or_default().path;
        let mut pages = context
            .daemon()
            .await?
            .search()
            .glob(request)
            .await?
            .into_inner();
        let mut files = 0;
        let mut omissions = None;
        while let Some(page) = or_suggest(next(&mut pages), &path, context).await? {
            let mut text = String::new();
            for path in &page.paths {
                text += &quote_name(path);
                text.push('\n');
            }
            output.push(&text);
            files += page.paths.len() as u64;
            omissions = page.omissions;
        }
        if files == 0 {
            output.note(format!("No files match.{advice}"));
        }
        let data = with_omissions(json!({"files": files}), omissions, files > 0, output)?;
        Ok(ToolOutcome::new(count(files, "file", "files"), data))
    }
}
