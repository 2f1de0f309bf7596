//! `read_tool_result`.

use std::{fs::File, io, os::unix::fs::FileExt, time::Duration};

use sandboxctl_host::store::{Body, Scope};
use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, MAX_SHOWN, Output, Safety, Tool, ToolMetadata, ToolOutcome, Via, WRAPPER_BYTES,
    is_wrapped, names, plan_is_input, untrusted,
};
use sandboxd_proto::{Failure, Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const MAX_PAGE: u64 = 65_536;
/// For a call that has not ended. Many MCP clients give up on an answer after a minute.
const TIMEOUT: Duration = Duration::from_secs(45);
/// The longest character has this many bytes after its first.
const MARGIN: u64 = 3;

pub(crate) struct ReadToolResult;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The call whose output to read, as its result names it.
    call_id: String,
    /// Where to start, in bytes.
    #[serde(default)]
    offset: u64,
    /// How many bytes to read, 65536 at most.
    #[serde(default = "default_length")]
    #[schemars(range(min = 1))]
    length: u64,
}

fn default_length() -> u64 {
    29_000
}

impl Tool for ReadToolResult {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Reads part of the whole output of an earlier call. Use it when a result says that bytes \
            were left out, in place of running the call again, or to wait for a call that is pending. Returns one page, and the offset of the next. To find one \
            thing in a very long output, a narrower command or search is quicker than paging.";
        ToolMetadata {
            max_shown: MAX_PAGE as usize + WRAPPER_BYTES + MAX_SHOWN,
            ..ToolMetadata::new(names::READ_TOOL_RESULT, description, Safety::Read)
        }
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if input.length == 0 {
            return Err(Reason::InvalidInput
                .because("length is 0")
                .hint("give 1 or more, or leave it out"));
        }
        Ok(Intent {
            summary: format!("{} from {}", input.call_id, input.offset),
            effect: Effect::Read,
            subject: Subject::None,
        })
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let Input {
            call_id,
            offset,
            length,
        } = permit.into_plan();
        let (store, sandbox) = (&context.store, &context.sandbox.id);
        let standing = || {
            store.standing(sandbox, &call_id)?.ok_or_else(|| {
                Reason::NotFound
                    .because(format!("there is no call {call_id:?} in this sandbox"))
                    .hint("copy call_id from the result")
            })
        };
        standing()?;
        if context.via != Via::Host {
            store.find_call(&Scope::Model(sandbox.clone()), &call_id)?;
        }
        let Ok(result) = tokio::time::timeout(TIMEOUT, store.await_result(&call_id)).await else {
            let (status, _) = standing()?;
            let state = if status == "pending" {
                "still waits for an operator's approval"
            } else {
                "is still running"
            };
            output.note(format!(
                "[Call {call_id} {state}. Call read_tool_result again to go on waiting]"
            ));
            return Ok(ToolOutcome::new("not ended", json!({"status": status})));
        };
        let (result, (_, outcome)) = (result?, standing()?);
        let (tool, body) = (&result.tool, store.body(&result)?);
        let (content, start, total) = page(&body, offset, length.min(MAX_PAGE))
            .map_err(|error| Failure::io("read the stored output", error))?;
        if offset > total {
            return Err(Reason::InvalidInput
                .because(format!("offset {offset} is past the end"))
                .hint(format!("the output has {total} bytes")));
        }
        let end = start + content.len() as u64;
        let next_offset = Some(end).filter(|end| *end < total);
        if tool == names::READ_TOOL_RESULT {
            return Err(Reason::InvalidInput
                .because(format!("{call_id} is itself a page of another call"))
                .hint("give the call_id of that call"));
        }
        // A page from the middle has neither end of the wrapper.
        output.push(&if is_wrapped(&result.text) {
            untrusted(&content)?
        } else {
            content.clone()
        });
        output.note(match next_offset {
            Some(_) => format!(
                r#"[Bytes {start} to {end} of {total}. Read on with {{"call_id": "{call_id}", "offset": {end}}}]"#
            ),
            None => format!("[Bytes {start} to {end}, which is the end]"),
        });
        // What followed the output, such as an exit code or an error, is no part of the pages.
        let closing = match body {
            Body::Text(text) => result
                .text
                .get(text.len()..)
                .unwrap_or_default()
                .trim()
                .to_owned(),
            Body::File(_) => format!(
                "[The call's status is {}: {}]",
                result.status,
                outcome.unwrap_or_default()
            ),
        };
        if next_offset.is_none() && !closing.is_empty() {
            output.note(closing);
        }
        let data = json!({"content": content, "offset": start, "next_offset": next_offset, "total_bytes": total, "status": result.status});
        Ok(ToolOutcome {
            images: if offset == 0 {
                result.images
            } else {
                Vec::new()
            },
            ..ToolOutcome::new(format!("{} bytes", end - start), data)
        })
    }
}

/// Whole characters, and at least one. Also returns where they start, and the size of the whole.
fn page(body: &Body, offset: u64, length: u64) -> io::Result<(String, u64, u64)> {
    let total = match body {
        Body::Text(text) => text.len() as u64,
        Body::File(path) => path.metadata()?.len(),
    };
    let offset = offset.min(total);
    let first = offset.saturating_sub(MARGIN);
    let mut bytes = vec![0; (total.min(offset + length + MARGIN + 1) - first) as usize];
    match body {
        Body::Text(text) => bytes = text.as_bytes()[first as usize..][..bytes.len()].to_vec(),
        Body::File(path) => File::open(path)?.read_exact_at(&mut bytes, first)?,
    }
    let begins_character = |index: &usize| bytes.get(*index).is_none_or(|byte| byte & 0xc0 != 0x80);
    let start = (0..=(offset - first) as usize)
        .rfind(begins_character)
        .unwrap_or(0);
    let within = (start + 1..=bytes.len().min(start + length as usize)).rfind(begins_character);
    let end = within
        .or_else(|| (start + 1..=bytes.len()).find(begins_character))
        .unwrap_or(start);
    Ok((
        String::from_utf8_lossy(&bytes[start..end]).into_owned(),
        first + start as u64,
        total,
    ))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn pages_from_any_offset_join_to_the_rest(text in "[aé€😀]{0,12}", offset in 0..40_usize, length in 1..9_u64) {
            let (body, mut joined, mut next) = (Body::Text(text.clone()), String::new(), offset as u64);
            while next < text.len() as u64 {
                let (content, start, _) = page(&body, next, length).unwrap();
                prop_assert!(content.len() as u64 <= length || content.chars().count() == 1);
                next = start + content.len() as u64;
                joined += &content;
            }
            prop_assert_eq!(joined, &text[text.floor_char_boundary(offset)..]);
        }
    }
}
