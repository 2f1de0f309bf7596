//! `search_knowledge`: searches the operator's documents, which stay on the host.

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, plan_is_input,
};
use sandboxd_proto::Result;
use schemars::JsonSchema;
use serde::Deserialize;

pub(crate) struct SearchKnowledge;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// A question, or keywords to search for.
    query: String,
    /// The number of passages, from 1 to 20.
    #[serde(default = "default_count")]
    top_k: i64,
}

fn default_count() -> i64 {
    5
}

impl Tool for SearchKnowledge {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Searches the operator's documents, which no other tool can open. Use it before answering \
            from memory about the operator's product or rules. Returns the best-matching passages, each with its \
            file and line.";
        ToolMetadata::new("search_knowledge", description, Safety::Read)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Read, &input.query))
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let Input { query, top_k } = permit.into_plan();
        let paths = match &context.spec.tools.options.knowledge {
            Some(knowledge) => knowledge.paths.as_slice(),
            None => &[],
        };
        let limit = top_k.clamp(1, 20) as usize;
        let found = context.search_files(paths, &query, limit).await?;
        output.push(&found.text());
        Ok(ToolOutcome::new(
            count(found.passages.len() as u64, "passage", "passages"),
            found.data(),
        ))
    }
}
