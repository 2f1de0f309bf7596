//! `tool_history`: lists a sandbox's earlier calls, or reads the result of one.

use std::{
    fs::File,
    io::{self, Read},
};

use sandboxctl_host::store::{Body, Scope};
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, MAX_SHOWN, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, names,
    plan_is_input,
};
use sandboxd_proto::{Failure, Reason, Result, controller::HistoryEntry};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::results::{push_excerpt, starts_character};

const DEFAULT_CALLS: u64 = 20;
const MAX_CALLS: u64 = 100;
const MAX_CHARACTERS: u64 = 20_000;

pub(crate) struct ToolHistory;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The call whose result to read. Omit it to list calls, newest first.
    call_id: Option<String>,
    /// List only calls to this tool.
    tool: Option<String>,
    /// How many characters or calls to skip.
    #[serde(default)]
    offset: u64,
    /// How many characters to read (up to 20000), or calls to list (default 20, up to 100).
    #[schemars(range(min = 1))]
    length: Option<u64>,
}

impl Tool for ToolHistory {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Lists your earlier tool calls in this sandbox, or reads a character range of one call's \
            result. Use it to recover a result that you no longer have, instead of repeating the call.";
        ToolMetadata {
            max_shown: 4 * MAX_CHARACTERS as usize + MAX_SHOWN,
            ..ToolMetadata::new(names::TOOL_HISTORY, description, Safety::Read)
        }
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if input.length == Some(0) {
            return Err(Reason::InvalidInput
                .because("length is 0")
                .hint("give 1 or more, or leave it out"));
        }
        let summary = input.call_id.as_deref().unwrap_or("list");
        Ok(Intent::bare(Effect::Read, summary))
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let input = permit.into_plan();
        match &input.call_id {
            Some(call_id) => read_result(call_id, &input, context, output).await,
            None => list_calls(&input, context, output),
        }
    }
}

fn list_calls(input: &Input, context: &Context, output: &mut Output) -> Result<ToolOutcome> {
    let limit = input.length.unwrap_or(DEFAULT_CALLS).min(MAX_CALLS);
    // One extra row shows whether there is another page.
    let mut entries = context.store.past_calls(
        &context.sandbox.id,
        input.tool.as_deref(),
        input.offset,
        limit + 1,
    )?;
    let next_offset = (entries.len() as u64 > limit).then(|| input.offset + limit);
    entries.truncate(limit as usize);
    let calls: Value = entries.into_iter().map(entry_json).collect();
    let data = json!({"calls": calls, "next_offset": next_offset});
    output.push(&data.to_string());
    Ok(ToolOutcome::new("listed", data))
}

fn entry_json(entry: HistoryEntry) -> Value {
    json!({
        "call_id": entry.call_id,
        "tool": entry.tool,
        "summary": entry.summary,
        "status": entry.status,
        "outcome": entry.outcome,
    })
}

async fn read_result(
    call_id: &str,
    input: &Input,
    context: &Context,
    output: &mut Output,
) -> Result<ToolOutcome> {
    let store = &context.store;
    let id = store
        .find_call(&Scope::Model(context.sandbox.id.clone()), call_id)
        .map_err(|failure| failure.hint("tool_history with no call_id lists the calls"))?;
    let Some(result) = store.result(&id)? else {
        return Err(Reason::InvalidInput
            .because(format!("call {id} has not ended"))
            .hint("read_tool_result waits for it"));
    };
    let offset = input.offset;
    let length = input.length.unwrap_or(MAX_CHARACTERS).min(MAX_CHARACTERS);
    let excerpt = match store.body(&result)? {
        Body::Text(_) => read_characters(result.text.as_bytes(), offset, length),
        Body::File(path) => {
            let read = move || read_characters(File::open(path)?, offset, length);
            tokio::task::spawn_blocking(read)
                .await
                .map_err(io::Error::other)
                .flatten()
        }
    };
    let (content, total) = excerpt.map_err(|error| Failure::io("read the stored output", error))?;
    if offset > total {
        return Err(Reason::InvalidInput
            .because(format!("offset {offset} is past the end"))
            .hint(format!("the result has {total} characters")));
    }
    let end = total.min(offset + length);
    push_excerpt(&content, &result.text, output)?;
    output.note(format!(
        "[Characters {offset} to {end} of {total}, from a call of {} whose status is {}]",
        result.tool, result.status
    ));
    let data = json!({
        "content": content,
        "next_offset": (end < total).then_some(end),
        "total_characters": total,
        "status": result.status,
    });
    Ok(ToolOutcome::new(
        count(end - offset, "character", "characters"),
        data,
    ))
}

/// Returns up to `length` characters of UTF-8 text from `offset`, and the number of characters in the whole text.
fn read_characters(mut text: impl Read, offset: u64, length: u64) -> io::Result<(String, u64)> {
    let mut buffer = vec![0; 256 << 10];
    let mut selected = Vec::new();
    let mut characters = 0;
    loop {
        let size = text.read(&mut buffer)?;
        if size == 0 {
            return Ok((String::from_utf8_lossy(&selected).into_owned(), characters));
        }
        for &byte in &buffer[..size] {
            characters += u64::from(starts_character(byte));
            if characters > offset && characters - offset <= length {
                selected.push(byte);
            }
        }
    }
}
