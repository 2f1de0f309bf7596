//! Chat completions, as a stream.

use futures_util::{StreamExt, TryStreamExt};
use reqwest::{Response, header::CONTENT_TYPE};
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sse_stream::SseStream;

use super::{FIRST_PAUSE, MAX_ANSWER, Model, PATIENCE, RETRIES};
use crate::net;

const MAX_CALLS: usize = 128;

#[derive(Default)]
pub(crate) struct Reply {
    pub text: String,
    /// Some APIs need it back along with the calls.
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    pub finish_reason: Option<String>,
    /// Those that went in, and those that came out.
    pub tokens: Option<(u64, u64)>,
}

/// It is stored as JSON, so a change here is a change of format.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
    /// What the API wants back as it gave it.
    pub extra: Option<Value>,
    #[serde(skip)]
    index: Option<u64>,
}

impl Model<'_> {
    /// Nothing is done on half a reply, so one that breaks off is asked for again.
    pub(crate) async fn chat(&self, messages: Vec<Value>, tools: &[Value]) -> Result<Reply> {
        let (tools, mut tries) = (Some(tools).filter(|tools| !tools.is_empty()), 0);
        let fields =
            json!({"messages": messages, "tools": tools, "stream": true, "stream_options": {"include_usage": true}});
        loop {
            match self.gather(self.post(&["chat", "completions"], fields.clone()).await?).await {
                Err(failure) if failure.reason == Reason::Unavailable && tries < RETRIES => {
                    tokio::time::sleep(FIRST_PAUSE * (1 << tries)).await
                }
                reply => return reply,
            }
            tries += 1;
        }
    }

    async fn gather(&self, response: Response) -> Result<Reply> {
        let (mut reply, name) = (Reply::default(), &self.endpoint.name);
        if !response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
            let whole: Value = self.read(response).await?;
            self.check(&whole)?;
            return if whole["choices"][0]["message"].is_object() {
                reply.add(&whole).map(|()| reply)
            } else {
                Err(self.garbled())
            };
        }
        let mut bytes = 0;
        let pieces = response.bytes_stream().map_err(net::failure).map(move |piece| {
            bytes += piece.as_ref().map_or(0, |piece| piece.len());
            if bytes > MAX_ANSWER { Err(Reason::LimitExceeded.because("it is longer than 64 MiB")) } else { piece }
        });
        let broken = |why: &dyn std::fmt::Display| {
            Reason::Unavailable.because(format!("the answer of {name} broke off: {why}")).hint("try again")
        };
        let (mut events, mut is_done) = (std::pin::pin!(SseStream::from_bytes_stream(pieces)), false);
        while !is_done
            && let Some(event) = tokio::time::timeout(PATIENCE, events.next()).await.map_err(|late| broken(&late))?
        {
            match event.map_err(|error| broken(&error))?.data.as_deref().map(str::trim) {
                None | Some("") => {}
                Some("[DONE]") => is_done = true,
                Some(data) => {
                    let chunk = serde_json::from_str(data).map_err(|_| self.garbled())?;
                    self.check(&chunk).and_then(|()| reply.add(&chunk))?;
                }
            }
        }
        if is_done || reply.finish_reason.is_some() { Ok(reply) } else { Err(broken(&"the connection was closed")) }
    }

    /// An API that has begun to answer can report a failure only there.
    fn check(&self, chunk: &Value) -> Result<(), Failure> {
        let Some(error) = chunk.get("error").filter(|error| !error.is_null()) else { return Ok(()) };
        let words = error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned);
        let words = self.secrets.redactor().text(&words);
        if [json!(400), json!(413), json!("context_length_exceeded")].contains(&error["code"]) {
            return Err(Reason::Rejected
                .because(format!("the model {} refused: {words:.500}", self.endpoint.name))
                .hint("give a shorter task"));
        }
        Err(Reason::Unavailable
            .because(format!("the model {} failed: {words:.500}", self.endpoint.name))
            .hint("try again"))
    }
}

impl Reply {
    fn add(&mut self, chunk: &Value) -> Result<()> {
        let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
        let delta = choice.get("delta").unwrap_or(&choice["message"]);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        self.tokens = usage["prompt_tokens"].as_u64().zip(usage["completion_tokens"].as_u64()).or(self.tokens);
        self.finish_reason = choice["finish_reason"]
            .as_str()
            .filter(|why| !why.is_empty())
            .map(Into::into)
            .or(self.finish_reason.take());
        self.text += &(text(&delta["content"]) + &text(&delta["refusal"]));
        self.reasoning += &text(&delta["reasoning_content"]);
        for piece in delta["tool_calls"].as_array().into_iter().flatten() {
            let (index, id, function) = (piece["index"].as_u64(), text(&piece["id"]), &piece["function"]);
            // Some servers give every call the same index, or none. Then an ID or a name starts the next.
            let is_next = |call: &ToolCall| {
                if id.is_empty() { index.is_none() && function["name"].is_string() } else { call.id != id }
            };
            let place =
                self.calls.iter().rposition(|call| call.index == index).filter(|place| !is_next(&self.calls[*place]));
            let call = match place {
                Some(place) => &mut self.calls[place],
                None if self.calls.len() == MAX_CALLS => {
                    return Err(Reason::LimitExceeded
                        .because(format!("the model made more than {MAX_CALLS} calls at once"))
                        .hint("try again"));
                }
                None => self.calls.push_mut(ToolCall { id, index, ..Default::default() }),
            };
            if call.name.is_empty() {
                call.name = text(&function["name"]);
            }
            call.arguments += &if function["arguments"].is_object() {
                function["arguments"].to_string()
            } else {
                text(&function["arguments"])
            };
            call.extra = piece.get("extra_content").cloned().or(call.extra.take());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(pieces: Value) -> Vec<String> {
        let mut reply = Reply::default();
        for piece in pieces.as_array().unwrap() {
            reply.add(&json!({"choices": [{"delta": {"content": null, "tool_calls": [piece]}}]})).unwrap();
        }
        reply.calls.into_iter().map(|call| call.name + &call.arguments).collect()
    }

    #[test]
    fn calls_are_put_together_however_a_server_numbers_their_pieces() {
        let piece = |index: Option<u8>, id: Option<&str>, name: Option<&str>, arguments: &str| json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
        let (a, b, zero, one) = (Some("a"), Some("b"), Some(0), Some(1));
        for pieces in [
            json!([
                piece(zero, a, a, "{"),
                piece(one, b, b, "{"),
                piece(zero, None, None, "}"),
                piece(one, Some(""), None, "}")
            ]),
            json!([piece(zero, a, a, "{"), piece(zero, a, a, "}"), piece(zero, b, b, "{}")]),
            json!([piece(None, None, a, "{"), piece(None, None, None, "}"), piece(None, None, b, "{}")]),
            json!([piece(zero, a, a, "{}"), {"index": 1, "id": "a", "function": {"name": "b", "arguments": {}}}]),
        ] {
            assert_eq!(calls(pieces), ["a{}", "b{}"]);
        }
    }
}
