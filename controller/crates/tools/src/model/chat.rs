//! Chat completions, as a stream.

use futures_util::{StreamExt, TryStreamExt};
use reqwest::{Response, header::CONTENT_TYPE};
use sandboxctl_host::net;
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sse_stream::SseStream;

use super::{FIRST_PAUSE, Finish, MAX_ANSWER, Model, RETRIES, TIMEOUT};

const MAX_CALLS: usize = 128;

#[derive(Default)]
pub struct Reply {
    pub text: String,
    /// Some APIs need it back along with the calls.
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    pub finish: Option<Finish>,
    /// Those that went in, and those that came out.
    pub tokens: Option<(u64, u64)>,
}

/// It is stored as JSON, so a change here is a change of format.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
    /// What the API wants back as it gave it.
    pub extra: Option<Value>,
    #[serde(skip)]
    index: Option<u64>,
}

impl Model<'_> {
    /// Nothing is done on half a reply, so one that breaks off, fails or is empty is asked for again.
    pub async fn chat(&self, messages: Vec<Value>, tools: &[Value]) -> Result<Reply> {
        let tools = Some(tools).filter(|tools| !tools.is_empty());
        let fields = json!({"messages": messages, "tools": tools, "stream": true, "stream_options": {"include_usage": true}});
        // A reply that is thrown away is paid for all the same.
        let mut wasted_tokens = (0, 0);
        let mut retries = 0;
        loop {
            let response = self.post(&["chat", "completions"], fields.clone()).await?;
            let failure = match self.gather(response).await {
                Ok(reply) => {
                    let tokens = reply.tokens.map(|tokens| add_tokens(tokens, wasted_tokens));
                    let Err(failure) = self.check_usable(&reply) else {
                        return Ok(Reply { tokens, ..reply });
                    };
                    wasted_tokens = tokens.unwrap_or(wasted_tokens);
                    failure
                }
                Err(failure) => failure,
            };
            if failure.reason != Reason::Unavailable || retries == RETRIES {
                return Err(failure);
            }
            tokio::time::sleep(FIRST_PAUSE * (1 << retries)).await;
            retries += 1;
        }
    }

    /// A reply that a limit or a filter cut short passes, even if it is empty: asking again would end the same way.
    fn check_usable(&self, reply: &Reply) -> Result<()> {
        let problem = match &reply.finish {
            Some(Finish::Length | Finish::Filtered) => return Ok(()),
            Some(Finish::Failed(reason)) => {
                format!(
                    "ended its reply with {:.100}",
                    self.secrets.redactor().text(reason)
                )
            }
            _ if !reply.calls.is_empty() => return Ok(()),
            Some(Finish::ToolCalls) => "announced tool calls and sent none".into(),
            _ if reply.text.trim().is_empty() => "sent an empty reply".into(),
            _ => return Ok(()),
        };
        Err(Reason::Unavailable
            .because(format!("the model {} {problem}", self.endpoint.name))
            .hint("try again, reword the task, or use another model"))
    }

    async fn gather(&self, response: Response) -> Result<Reply> {
        let (mut reply, name) = (Reply::default(), &self.endpoint.name);
        if !response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
        {
            let whole: Value = self.read(response).await?;
            self.check(&whole)?;
            return if whole["choices"][0]["message"].is_object() {
                reply.add(&whole).map(|()| reply)
            } else {
                Err(self.garbled())
            };
        }
        let mut bytes = 0;
        let pieces = response
            .bytes_stream()
            .map_err(net::failure)
            .map(move |piece| {
                bytes += piece.as_ref().map_or(0, |piece| piece.len());
                if bytes > MAX_ANSWER {
                    Err(Reason::LimitExceeded.because("it is longer than 64 MiB"))
                } else {
                    piece
                }
            });
        let broken = |why: &dyn std::fmt::Display| {
            Reason::Unavailable
                .because(format!("the answer of {name} broke off: {why}"))
                .hint("try again")
        };
        let (mut events, mut is_done) =
            (std::pin::pin!(SseStream::from_bytes_stream(pieces)), false);
        while !is_done
            && let Some(event) = tokio::time::timeout(TIMEOUT, events.next())
                .await
                .map_err(|late| broken(&late))?
        {
            match event
                .map_err(|error| broken(&error))?
                .data
                .as_deref()
                .map(str::trim)
            {
                None | Some("") => {}
                Some("[DONE]") => is_done = true,
                Some(data) => {
                    let chunk = serde_json::from_str(data).map_err(|_| self.garbled())?;
                    self.check(&chunk).and_then(|()| reply.add(&chunk))?;
                }
            }
        }
        if is_done || reply.finish.is_some() {
            Ok(reply)
        } else {
            Err(broken(&"the connection was closed"))
        }
    }

    /// An API that has begun to answer can report a failure only there.
    fn check(&self, chunk: &Value) -> Result<(), Failure> {
        let places = [&chunk["error"], &chunk["choices"][0]["error"]];
        let Some(error) = places.into_iter().find(|error| !error.is_null()) else {
            return Ok(());
        };
        let words = error["message"]
            .as_str()
            .map_or_else(|| error.to_string(), str::to_owned);
        let words = self.secrets.redactor().text(&words);
        if [json!(400), json!(413), json!("context_length_exceeded")].contains(&error["code"]) {
            return Err(Reason::Rejected
                .because(format!(
                    "the model {} refused: {words:.500}",
                    self.endpoint.name
                ))
                .hint("give a shorter task"));
        }
        Err(Reason::Unavailable
            .because(format!(
                "the model {} failed: {words:.500}",
                self.endpoint.name
            ))
            .hint("try again"))
    }
}

fn add_tokens(one: (u64, u64), other: (u64, u64)) -> (u64, u64) {
    (one.0.saturating_add(other.0), one.1.saturating_add(other.1))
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
            self.finish_with(Finish::Filtered);
        }
    }

    /// A later `stop` does not undo an earlier failure.
    fn finish_with(&mut self, finish: Finish) {
        self.finish = self.finish.take().max(Some(finish));
    }

    fn add(&mut self, chunk: &Value) -> Result<()> {
        let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
        let delta = if choice["delta"].is_object() {
            &choice["delta"]
        } else {
            &choice["message"]
        };
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        self.tokens = usage["prompt_tokens"]
            .as_u64()
            .zip(usage["completion_tokens"].as_u64())
            .or(self.tokens);
        // A gateway may say `stop`, and give the provider's own reason beside it.
        for field in ["finish_reason", "native_finish_reason"] {
            if let Some(reason) = choice[field].as_str().filter(|reason| !reason.is_empty()) {
                self.finish_with(Finish::parse(reason));
            }
        }
        self.add_content(&delta["content"]);
        self.add_refusal(&delta["refusal"]);
        self.reasoning += &text(&delta["reasoning_content"]);
        for piece in delta["tool_calls"].as_array().into_iter().flatten() {
            let (index, id, function) = (
                piece["index"].as_u64(),
                text(&piece["id"]),
                &piece["function"],
            );
            // Some servers give every call the same index, or none. Then an ID or a name starts the next.
            let is_next = |call: &ToolCall| {
                if id.is_empty() {
                    index.is_none() && function["name"].is_string()
                } else {
                    call.id != id
                }
            };
            let place = self
                .calls
                .iter()
                .rposition(|call| call.index == index)
                .filter(|place| !is_next(&self.calls[*place]));
            let call = match place {
                Some(place) => &mut self.calls[place],
                None if self.calls.len() == MAX_CALLS => {
                    return Err(Reason::LimitExceeded
                        .because(format!(
                            "the model made more than {MAX_CALLS} calls at once"
                        ))
                        .hint("try again"));
                }
                None => self.calls.push_mut(ToolCall {
                    id,
                    index,
                    ..Default::default()
                }),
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
            reply
                .add(&json!({"choices": [{"delta": {"content": null, "tool_calls": [piece]}}]}))
                .unwrap();
        }
        reply
            .calls
            .into_iter()
            .map(|call| call.name + &call.arguments)
            .collect()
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
            json!([
                piece(zero, a, a, "{"),
                piece(zero, a, a, "}"),
                piece(zero, b, b, "{}")
            ]),
            json!([
                piece(None, None, a, "{"),
                piece(None, None, None, "}"),
                piece(None, None, b, "{}")
            ]),
            json!([piece(zero, a, a, "{}"), {"index": 1, "id": "a", "function": {"name": "b", "arguments": {}}}]),
        ] {
            assert_eq!(calls(pieces), ["a{}", "b{}"]);
        }
    }
}
