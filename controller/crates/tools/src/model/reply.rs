//! A model's reply, assembled from the chunks of a chat completion.

use sandboxd_proto::{Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::FinishReason;

const MAX_TOOL_CALLS: usize = 128;

#[derive(Default)]
pub struct Reply {
    pub text: String,
    /// The model's reasoning. Some APIs require it to be sent back with the tool calls.
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    pub finish: Option<FinishReason>,
    /// The numbers of input tokens and output tokens.
    pub tokens: Option<(u64, u64)>,
}

/// Tool calls are stored as JSON, so renaming a field changes the format of the stored state.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
    /// The API's `extra_content`, which must be sent back unchanged.
    pub extra: Option<Value>,
    /// Matches later chunks of the stream to this call.
    #[serde(skip)]
    index: Option<u64>,
}

impl Reply {
    /// `content` is a string, a typed part, or a list of either.
    fn add_content(&mut self, content: &Value) {
        match content {
            Value::String(text) => self.text += text,
            Value::Array(parts) => {
                for part in parts {
                    self.add_content(part);
                }
            }
            Value::Object(_) => match content["type"].as_str() {
                None | Some("text" | "output_text") => self.add_content(&content["text"]),
                Some("refusal") => self.add_refusal(&content["refusal"]),
                // Such as the model's thinking, which is no part of its answer.
                Some(_) => {}
            },
            _ => {}
        }
    }

    fn add_refusal(&mut self, refusal: &Value) {
        if let Some(text) = refusal.as_str().filter(|text| !text.is_empty()) {
            self.text += text;
            self.finish_with(FinishReason::Filtered);
        }
    }

    /// A later `stop` does not undo an earlier failure.
    fn finish_with(&mut self, finish: FinishReason) {
        self.finish = self.finish.take().max(Some(finish));
    }

    /// Adds one chunk of a stream, or a whole response that was not streamed.
    pub(super) fn add_chunk(&mut self, chunk: &Value) -> Result<()> {
        let usage = &chunk["usage"];
        if let Some(input) = usage["prompt_tokens"].as_u64()
            && let Some(output) = usage["completion_tokens"].as_u64()
        {
            self.tokens = Some((input, output));
        }
        let choice = &chunk["choices"][0];
        // A gateway may say `stop`, and give the provider's own reason beside it.
        for field in ["finish_reason", "native_finish_reason"] {
            let reason = str_or_empty(&choice[field]);
            if !reason.is_empty() {
                self.finish_with(FinishReason::parse(reason));
            }
        }
        let delta = if choice["delta"].is_object() {
            &choice["delta"]
        } else {
            &choice["message"]
        };
        self.add_content(&delta["content"]);
        self.add_refusal(&delta["refusal"]);
        self.reasoning += str_or_empty(&delta["reasoning_content"]);
        if let Some(call_deltas) = delta["tool_calls"].as_array() {
            for call_delta in call_deltas {
                self.add_tool_call_delta(call_delta)?;
            }
        }
        Ok(())
    }

    fn add_tool_call_delta(&mut self, delta: &Value) -> Result<()> {
        let call = match self.find_continued_call(delta) {
            Some(position) => &mut self.calls[position],
            None => self.start_call(delta)?,
        };
        let function = &delta["function"];
        if call.name.is_empty() {
            call.name = str_or_empty(&function["name"]).to_owned();
        }
        let arguments = &function["arguments"];
        if arguments.is_object() {
            call.arguments += &arguments.to_string();
        } else {
            call.arguments += str_or_empty(arguments);
        }
        if let Some(extra) = delta.get("extra_content") {
            call.extra = Some(extra.clone());
        }
        Ok(())
    }

    /// Returns the position of the call that `delta` continues, or `None` if `delta` starts a new call.
    fn find_continued_call(&self, delta: &Value) -> Option<usize> {
        let index = delta["index"].as_u64();
        let position = self.calls.iter().rposition(|call| call.index == index)?;
        // Some servers give every call the same index, or none. Then a new ID or a name starts the next call.
        let starts_new_call = match str_or_empty(&delta["id"]) {
            "" => index.is_none() && delta["function"]["name"].is_string(),
            id => self.calls[position].id != id,
        };
        if starts_new_call {
            None
        } else {
            Some(position)
        }
    }

    fn start_call(&mut self, delta: &Value) -> Result<&mut ToolCall> {
        if self.calls.len() == MAX_TOOL_CALLS {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "the model made more than {MAX_TOOL_CALLS} calls at once"
                ))
                .hint("try again"));
        }
        Ok(self.calls.push_mut(ToolCall {
            id: str_or_empty(&delta["id"]).to_owned(),
            index: delta["index"].as_u64(),
            ..Default::default()
        }))
    }
}

fn str_or_empty(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn calls(deltas: Value) -> Vec<String> {
        let mut reply = Reply::default();
        for delta in deltas.as_array().unwrap() {
            reply
                .add_chunk(
                    &json!({"choices": [{"delta": {"content": null, "tool_calls": [delta]}}]}),
                )
                .unwrap();
        }
        reply
            .calls
            .into_iter()
            .map(|call| call.name + &call.arguments)
            .collect()
    }

    #[test]
    fn calls_are_put_together_however_a_server_numbers_their_deltas() {
        let delta = |index: Option<u8>, id: Option<&str>, name: Option<&str>, arguments: &str| json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
        let a = Some("a");
        let b = Some("b");
        let zero = Some(0);
        let one = Some(1);
        for deltas in [
            json!([
                delta(zero, a, a, "{"),
                delta(one, b, b, "{"),
                delta(zero, None, None, "}"),
                delta(one, Some(""), None, "}")
            ]),
            json!([
                delta(zero, a, a, "{"),
                delta(zero, a, a, "}"),
                delta(zero, b, b, "{}")
            ]),
            json!([
                delta(None, None, a, "{"),
                delta(None, None, None, "}"),
                delta(None, None, b, "{}")
            ]),
            json!([delta(zero, a, a, "{}"), {"index": 1, "id": "a", "function": {"name": "b", "arguments": {}}}]),
        ] {
            assert_eq!(calls(deltas), ["a{}", "b{}"]);
        }
    }
}
