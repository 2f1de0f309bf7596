//! `tool_history`.

use std::{
    fs::File,
    io::{self, Read},
};

use sandboxctl_host::store::{Body, Scope};
use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, MAX_SHOWN, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, is_wrapped, names,
    plan_is_input, untrusted,
};
use sandboxd_proto::{Failure, Reason, Result, controller::HistoryEntry};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_CALLS: u64 = 100;
const MAX_CHARACTERS: u64 = 20_000;

pub(crate) struct ToolHistory;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// Reads this call's result. Without it, the calls are listed, newest first.
    call_id: Option<String>,
    /// Lists only the calls of this tool.
    tool: Option<String>,
    /// How many characters of the result, or how many calls, to pass over.
    #[serde(default)]
    offset: u64,
    /// How many characters to read, 20000 at most. Or how many calls to list: 20 by default, and 100 at most.
    #[schemars(range(min = 1))]
    length: Option<u64>,
}

impl Tool for ToolHistory {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Lists your earlier tool calls in this sandbox, or reads any one's result by character \
            range. Use it to get back a result that you no longer have, in place of making the call again.";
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
        Ok(Intent {
            effect: Effect::Read,
            subject: Subject::None,
            summary: input.call_id.clone().unwrap_or("list".into()),
        })
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (
            Input {
                call_id,
                tool,
                offset,
                length,
            },
            store,
        ) = (permit.into_plan(), &context.store);
        let Some(call_id) = call_id else {
            let most = length.unwrap_or(20).min(MAX_CALLS);
            let calls = store.past_calls(&context.sandbox.id, tool.as_deref(), offset, most + 1)?;
            let next = (calls.len() as u64 > most).then(|| offset + most);
            let data = json!({"calls": Value::from_iter(calls.into_iter().take(most as usize).map(facts)), "next_offset": next});
            output.push(&data.to_string());
            return Ok(ToolOutcome::new("listed", data));
        };
        let hint = "tool_history with no call_id lists the calls";
        let id = store
            .find_call(&Scope::Model(context.sandbox.id.clone()), &call_id)
            .map_err(|failure| failure.hint(hint))?;
        let open = || {
            Reason::InvalidInput
                .because(format!("call {id} has not ended"))
                .hint("read_tool_result waits for it")
        };
        let (result, length) = (
            store.result(&id)?.ok_or_else(open)?,
            length.unwrap_or(MAX_CHARACTERS).min(MAX_CHARACTERS),
        );
        let (content, total) = match store.body(&result)? {
            Body::Text(_) => range(result.text.as_bytes(), offset, length),
            Body::File(path) => {
                tokio::task::spawn_blocking(move || range(File::open(path)?, offset, length))
                    .await
                    .map_err(io::Error::other)
                    .flatten()
            }
        }
        .map_err(|error| Failure::io("read the stored output", error))?;
        if offset > total {
            return Err(Reason::InvalidInput
                .because(format!("offset {offset} is past the end"))
                .hint(format!("the result has {total} characters")));
        }
        let end = total.min(offset + length);
        output.push(&if is_wrapped(&result.text) {
            untrusted(&content)?
        } else {
            content.clone()
        });
        output.note(format!(
            "[Characters {offset} to {end} of {total}, from a call of {} whose status is {}]",
            result.tool, result.status
        ));
        let data = json!({"content": content, "next_offset": (end < total).then_some(end), "total_characters": total, "status": result.status});
        Ok(ToolOutcome::new(
            count(end - offset, "character", "characters"),
            data,
        ))
    }
}

fn facts(entry: HistoryEntry) -> Value {
    json!({"call_id": entry.call_id, "tool": entry.tool, "summary": entry.summary, "status": entry.status, "outcome": entry.outcome})
}

/// Some characters of UTF-8 text, and how many it has in all.
fn range(mut text: impl Read, offset: u64, length: u64) -> io::Result<(String, u64)> {
    let (mut buffer, mut kept, mut begun) = (vec![0; 256 << 10], Vec::new(), 0);
    loop {
        let piece = match text.read(&mut buffer)? {
            0 => return Ok((String::from_utf8_lossy(&kept).into_owned(), begun)),
            size => &buffer[..size],
        };
        for byte in piece {
            begun += u64::from(byte & 0xc0 != 0x80);
            if begun > offset && begun - offset <= length {
                kept.push(*byte);
            }
        }
    }
}
