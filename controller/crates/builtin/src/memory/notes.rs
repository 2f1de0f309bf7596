//! `save_memory`, `forget_memory` and `search_memory`.

use sandboxctl_host::{store::MemoryRow, time::now_ms};
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    corpus::MemoryQuery,
    tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, plan_is_input},
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    MAX_CONTENT_BYTES, find, new_row, normalize_type, open_memory, render_row, row_json,
    sanitize_text,
};

const MS_PER_DAY: f64 = 86_400_000.0;

pub(crate) struct SaveMemory;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SaveInput {
    /// One fact, as a self-contained sentence.
    content: String,
}

impl Tool for SaveMemory {
    type Input = SaveInput;
    type Plan = String;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Saves a fact for later conversations. Use it for lasting facts, such as a preference or a \
            decision, not for the state of this task. Returns the memory's ID.";
        ToolMetadata::new("save_memory", description, Safety::Change)
    }

    fn intent(&self, input: &SaveInput, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Remote, &input.content))
    }

    async fn prepare(&self, input: SaveInput, _: &mut Intent, context: &Context) -> Result<String> {
        sanitize_text("content", &input.content, MAX_CONTENT_BYTES, context)
    }

    async fn run(
        &self,
        permit: Permit<String>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let content = permit.into_plan();
        let mut memory = open_memory(context).await;
        let (row, outcome) =
            match context
                .store
                .find_duplicate_memory(&memory.scope, None, &content)?
            {
                Some(mut existing) => {
                    existing.updated_ms = now_ms();
                    (existing, "Already known")
                }
                None => (new_row(None, "memory".into(), content)?, "Saved"),
            };
        memory.put(&row)?;
        output.note(format!("{outcome} as memory {}", row.id));
        Ok(ToolOutcome::new(
            outcome.to_lowercase(),
            json!({"id": row.id}),
        ))
    }
}

pub(crate) struct ForgetMemory;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ForgetInput {
    /// An ID from search_memory, or an entity's name.
    id: String,
}

impl Tool for ForgetMemory {
    type Input = ForgetInput;
    type Plan = MemoryRow;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Permanently deletes a memory, or an entity and its relations. Use it when a fact is no \
            longer true or the user asks. Returns what was deleted.";
        ToolMetadata::new("forget_memory", description, Safety::Destroy)
    }

    fn intent(&self, input: &ForgetInput, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Remote, &input.id))
    }

    async fn prepare(
        &self,
        input: ForgetInput,
        _: &mut Intent,
        context: &Context,
    ) -> Result<MemoryRow> {
        find(&open_memory(context).await, &input.id, context)
    }

    async fn preview(&self, row: &mut MemoryRow, _: &Context) -> Result<String> {
        Ok(render_row(row))
    }

    async fn run(
        &self,
        permit: Permit<MemoryRow>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        open_memory(context).await.forget(&permit.plan().id)?;
        output.push(&format!("Forgot {}", render_row(permit.plan())));
        Ok(ToolOutcome::new(
            "forgotten",
            json!({"id": permit.plan().id}),
        ))
    }
}

pub(crate) struct SearchMemory;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SearchInput {
    /// Keywords to search for. "" returns the latest memories.
    query: String,
    /// The number of results, from 1 to 10.
    #[serde(default = "default_count")]
    top_k: i64,
    /// Only results saved or changed within this many days.
    time_window_days: Option<f64>,
    /// Only entities of this type, such as person. Plain memories have the type `memory`.
    entity_type: Option<String>,
}

fn default_count() -> i64 {
    5
}

impl Tool for SearchMemory {
    type Input = SearchInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Searches the memories and entities saved in earlier conversations. Use it before asking \
            the user something they may already have said. Returns the best matches, each with its ID and date.";
        ToolMetadata::new("search_memory", description, Safety::Read)
    }

    fn intent(&self, input: &SearchInput, _: &Spec) -> Result<Intent> {
        if input.time_window_days.is_some_and(|days| days <= 0.0) {
            return Err(Reason::InvalidInput
                .because("time_window_days is not above 0")
                .hint("leave it out to search all"));
        }
        Ok(Intent::bare(Effect::Read, &input.query))
    }

    async fn run(
        &self,
        permit: Permit<SearchInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let input = permit.into_plan();
        let client = context.model_client()?;
        let since_ms = match input.time_window_days {
            Some(days) => now_ms().saturating_sub((days * MS_PER_DAY) as i64),
            None => 0,
        };
        let entity_type = input.entity_type.as_deref().map(normalize_type);
        let query = MemoryQuery {
            text: &input.query,
            limit: input.top_k.clamp(1, 10) as usize,
            kind: entity_type.as_deref().filter(|name| !name.is_empty()),
            since_ms,
        };
        let embeddings = context.spec.tools.options.embeddings.as_ref();
        let model = embeddings.map(|endpoint| client.model(endpoint));
        let (rows, warning) = open_memory(context).await.search(query, model).await?;

        for row in &rows {
            output.push(&render_row(row));
        }
        if rows.is_empty() {
            output.note(r#"[No memory matches. Try other words, or "" for the latest]"#);
        }
        if let Some(warning) = warning {
            output.note(format!("[{warning}]"));
        }
        Ok(ToolOutcome::new(
            count(rows.len() as u64, "memory", "memories"),
            json!({"memories": Value::from_iter(rows.iter().map(row_json))}),
        ))
    }
}
