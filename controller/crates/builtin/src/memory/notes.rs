//! `save_memory`, `forget_memory` and `search_memory`.

use sandboxctl_host::{stamp::now_ms, store::MemoryRow};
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

use super::{MAX_CONTENT, facts, find, kept, line, new_row, open, type_name};

pub(crate) struct SaveMemory;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SaveInput {
    /// One fact, in a sentence that makes sense by itself.
    content: String,
}

impl Tool for SaveMemory {
    type Input = SaveInput;
    type Plan = String;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Keeps a fact for later conversations. Use it for what will still matter then, such as a \
            preference or a decision, and not for the state of this task. Returns its ID.";
        ToolMetadata::new("save_memory", description, Safety::Change)
    }

    fn intent(&self, input: &SaveInput, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Remote, &input.content))
    }

    async fn prepare(&self, input: SaveInput, _: &mut Intent, context: &Context) -> Result<String> {
        kept("content", &input.content, MAX_CONTENT, context)
    }

    async fn run(
        &self,
        permit: Permit<String>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (content, mut memory) = (permit.into_plan(), open(context).await);
        let (row, outcome) = match context.store.same_memory(&memory.scope, None, &content)? {
            Some(same) => (
                MemoryRow {
                    updated_ms: now_ms(),
                    ..same
                },
                "Already known",
            ),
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
    /// As search_memory gives it. For an entity, its name will do.
    id: String,
}

impl Tool for ForgetMemory {
    type Input = ForgetInput;
    type Plan = MemoryRow;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Deletes a memory, or an entity with its relations, for good. Use it when one no longer \
            holds, or the user asks. Returns what was deleted.";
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
        find(&open(context).await, &input.id, context)
    }

    async fn preview(&self, row: &mut MemoryRow, _: &Context) -> Result<String> {
        Ok(line(row))
    }

    async fn run(
        &self,
        permit: Permit<MemoryRow>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        open(context).await.forget(&permit.plan().id)?;
        output.push(&format!("Forgot {}", line(permit.plan())));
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
    /// Words that the memory is likely to hold. With "", the latest are returned.
    query: String,
    /// How many to return, from 1 to 10.
    #[serde(default = "default_count")]
    top_k: i64,
    /// Only those that were saved or changed in this many days.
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
        let description = "Searches what was kept in earlier conversations, both plain memories and entities. Use it \
            before you ask the user what they may already have said. Returns the best matches, each with its ID and date.";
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
        let (
            SearchInput {
                query,
                top_k,
                time_window_days,
                entity_type,
            },
            client,
        ) = (permit.into_plan(), context.model_client()?);
        let since_ms = time_window_days.map_or(0, |days| {
            now_ms().saturating_sub((days * 86_400_000.0) as i64)
        });
        let (kind, model) = (
            entity_type
                .as_deref()
                .map(type_name)
                .filter(|kind| !kind.is_empty()),
            context
                .spec
                .tools
                .options
                .embeddings
                .as_ref()
                .map(|own| client.model(own)),
        );
        let (rows, gap) = open(context)
            .await
            .search(
                MemoryQuery {
                    text: &query,
                    limit: top_k.clamp(1, 10) as usize,
                    kind: kind.as_deref(),
                    since_ms,
                },
                model,
            )
            .await?;
        rows.iter().for_each(|row| output.push(&line(row)));
        let none = rows
            .is_empty()
            .then(|| r#"No memory matches. Try other words, or "" for the latest"#.to_owned());
        none.iter()
            .chain(&gap)
            .for_each(|note| output.note(format!("[{note}]")));
        Ok(ToolOutcome::new(
            count(rows.len() as u64, "memory", "memories"),
            json!({"memories": Value::from_iter(rows.iter().map(facts))}),
        ))
    }
}
