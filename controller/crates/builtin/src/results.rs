//! `read_tool_result`: pages through the stored output of a call, after waiting for the call to end.

use std::{fs::File, io, os::unix::fs::FileExt, time::Duration};

use sandboxctl_host::store::{Body, Scope};
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, MAX_SHOWN, Output, Safety, Tool, ToolMetadata, ToolOutcome, Via, WRAPPER_BYTES,
    is_wrapped, names, plan_is_input, untrusted,
};
use sandboxd_proto::{Failure, Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const MAX_PAGE_BYTES: u64 = 65_536;
/// How long to wait for a call to end. Many MCP clients time out after a minute.
const WAIT_TIMEOUT: Duration = Duration::from_secs(45);
/// The maximum number of bytes after the first in a UTF-8 character.
const MARGIN: u64 = 3;

pub(crate) struct ReadToolResult;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The call's ID, as given in its result.
    call_id: String,
    /// The byte offset to start at.
    #[serde(default)]
    offset: u64,
    /// The number of bytes, up to 65536.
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
        let description = "Reads part of an earlier call's full output. When a result was truncated, use this \
            instead of repeating the call. Also use it to wait for a pending call. Returns one page and the next \
            offset. To find one thing in very long output, a narrower command or search is faster than paging.";
        ToolMetadata {
            max_shown: MAX_PAGE_BYTES as usize + WRAPPER_BYTES + MAX_SHOWN,
            ..ToolMetadata::new(names::READ_TOOL_RESULT, description, Safety::Read)
        }
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if input.length == 0 {
            return Err(Reason::InvalidInput
                .because("length is 0")
                .hint("give 1 or more, or leave it out"));
        }
        let summary = format!("{} from {}", input.call_id, input.offset);
        Ok(Intent::bare(Effect::Read, summary))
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
        let store = &context.store;
        let sandbox = &context.sandbox.id;
        let call_status = || {
            store.call_status(sandbox, &call_id)?.ok_or_else(|| {
                Reason::NotFound
                    .because(format!("there is no call {call_id:?} in this sandbox"))
                    .hint("copy call_id from the result")
            })
        };
        // The call must belong to this sandbox, and a model may read only the calls in its own scope.
        call_status()?;
        if context.via != Via::Host {
            store.find_call(&Scope::Model(sandbox.clone()), &call_id)?;
        }
        let Ok(result) = tokio::time::timeout(WAIT_TIMEOUT, store.await_result(&call_id)).await
        else {
            let (status, _) = call_status()?;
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
        let result = result?;
        let (_, outcome) = call_status()?;
        let body = store.body(&result)?;
        let Page {
            content,
            start,
            total,
        } = read_page(&body, offset, length.min(MAX_PAGE_BYTES))
            .map_err(|error| Failure::io("read the stored output", error))?;
        if offset > total {
            return Err(Reason::InvalidInput
                .because(format!("offset {offset} is past the end"))
                .hint(format!("the output has {total} bytes")));
        }
        let end = start + content.len() as u64;
        let next_offset = (end < total).then_some(end);
        if result.tool == names::READ_TOOL_RESULT {
            return Err(Reason::InvalidInput
                .because(format!("{call_id} is itself a page of another call"))
                .hint("give the call_id of that call"));
        }
        push_excerpt(&content, &result.text, output)?;
        output.note(match next_offset {
            Some(_) => format!(
                r#"[Bytes {start} to {end} of {total}. Read on with {{"call_id": "{call_id}", "offset": {end}}}]"#
            ),
            None => format!("[Bytes {start} to {end}, which is the end]"),
        });
        // The pages leave out the text that followed the output, such as an exit code or an error.
        let trailer = match body {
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
        if next_offset.is_none() && !trailer.is_empty() {
            output.note(trailer);
        }
        let data = json!({
            "content": content,
            "offset": start,
            "next_offset": next_offset,
            "total_bytes": total,
            "status": result.status,
        });
        let mut page_outcome = ToolOutcome::new(format!("{} bytes", end - start), data);
        if offset == 0 {
            page_outcome.images = result.images;
        }
        Ok(page_outcome)
    }
}

/// Shows part of a stored result. If the result was wrapped as untrusted, the excerpt is wrapped again, because one
/// from the middle has neither end of the original wrapper.
pub(crate) fn push_excerpt(excerpt: &str, result_text: &str, output: &mut Output) -> Result<()> {
    if is_wrapped(result_text) {
        output.push(&untrusted(excerpt)?);
    } else {
        output.push(excerpt);
    }
    Ok(())
}

/// Whether `byte` is the first of a UTF-8 character.
pub(crate) fn starts_character(byte: u8) -> bool {
    byte & 0xc0 != 0x80
}

struct Page {
    content: String,
    /// The byte offset of `content` in the output.
    start: u64,
    /// The size of the whole output, in bytes.
    total: u64,
}

/// Reads up to `length` bytes from `offset`, in whole characters. A page has at least one character, even if that
/// exceeds `length`, so that paging always advances.
fn read_page(body: &Body, offset: u64, length: u64) -> io::Result<Page> {
    let total = match body {
        Body::Text(text) => text.len() as u64,
        Body::File(path) => path.metadata()?.len(),
    };
    let offset = offset.min(total);

    // Read a margin on both sides, in which to find the character boundaries.
    let window_start = offset.saturating_sub(MARGIN);
    let window_end = total.min(offset + length + MARGIN + 1);
    let mut bytes = vec![0; (window_end - window_start) as usize];
    match body {
        Body::Text(text) => {
            bytes.copy_from_slice(&text.as_bytes()[window_start as usize..window_end as usize])
        }
        Body::File(path) => File::open(path)?.read_exact_at(&mut bytes, window_start)?,
    }

    let is_boundary = |index: &usize| bytes.get(*index).copied().is_none_or(starts_character);
    let start = (0..=(offset - window_start) as usize)
        .rfind(is_boundary)
        .unwrap_or(0);
    let max_end = bytes.len().min(start + length as usize);
    let end = match (start + 1..=max_end).rfind(is_boundary) {
        Some(end) => end,
        None => (start + 1..=bytes.len()).find(is_boundary).unwrap_or(start),
    };
    Ok(Page {
        content: String::from_utf8_lossy(&bytes[start..end]).into_owned(),
        start: window_start + start as u64,
        total,
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn pages_from_any_offset_join_to_the_rest(text in "[aé€😀]{0,12}", offset in 0..40_usize, length in 1..9_u64) {
            let body = Body::Text(text.clone());
            let mut joined = String::new();
            let mut next = offset as u64;
            while next < text.len() as u64 {
                let Page { content, start, .. } = read_page(&body, next, length).unwrap();
                prop_assert!(content.len() as u64 <= length || content.chars().count() == 1);
                next = start + content.len() as u64;
                joined += &content;
            }
            prop_assert_eq!(joined, &text[text.floor_char_boundary(offset)..]);
        }
    }
}
