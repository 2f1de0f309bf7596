//! Requests a chat completion, and reads the streamed response.

use std::fmt::Display;

use futures_util::StreamExt;
use reqwest::{Response, header::CONTENT_TYPE};
use sandboxctl_host::net;
use sandboxd_proto::{Reason, Result};
use serde_json::{Value, json};
use sse_stream::SseStream;

use super::{FinishReason, IDLE_TIMEOUT, MAX_RESPONSE_BYTES, MAX_RETRIES, Model, Reply, backoff};

impl Model<'_> {
    /// Returns a complete reply. Retries one that breaks off, fails or is empty, which is safe because nothing acts on
    /// a partial reply.
    pub async fn chat(&self, messages: Vec<Value>, tools: &[Value]) -> Result<Reply> {
        let tools = if tools.is_empty() { None } else { Some(tools) };
        let body = json!({
            "messages": messages,
            "tools": tools,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        // A reply that is thrown away is paid for all the same.
        let mut wasted_tokens = (0, 0);
        let mut retries = 0;
        loop {
            let response = self.post(&["chat", "completions"], body.clone()).await?;
            let failure = match self.read_reply(response).await {
                Ok(mut reply) => {
                    reply.tokens = reply.tokens.map(|tokens| add_tokens(tokens, wasted_tokens));
                    let Err(failure) = self.check_usable(&reply) else {
                        return Ok(reply);
                    };
                    wasted_tokens = reply.tokens.unwrap_or(wasted_tokens);
                    failure
                }
                Err(failure) => failure,
            };
            if failure.reason != Reason::Unavailable || retries == MAX_RETRIES {
                return Err(failure);
            }
            tokio::time::sleep(backoff(retries)).await;
            retries += 1;
        }
    }

    /// A reply that a limit or a filter cut short passes, even if it is empty: asking again would end the same way.
    fn check_usable(&self, reply: &Reply) -> Result<()> {
        let problem = match &reply.finish {
            Some(FinishReason::Length | FinishReason::Filtered) => return Ok(()),
            Some(FinishReason::Failed(reason)) => {
                format!(
                    "ended its reply with {:.100}",
                    self.secrets.redactor().text(reason)
                )
            }
            _ if !reply.calls.is_empty() => return Ok(()),
            Some(FinishReason::ToolCalls) => "announced tool calls and sent none".into(),
            _ if reply.text.trim().is_empty() => "sent an empty reply".into(),
            _ => return Ok(()),
        };
        Err(Reason::Unavailable
            .because(format!("the model {} {problem}", self.endpoint.name))
            .hint("try again, reword the task, or use another model"))
    }

    async fn read_reply(&self, response: Response) -> Result<Reply> {
        let content_type = response.headers().get(CONTENT_TYPE);
        if content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream")) {
            return self.read_event_stream(response).await;
        }
        // Some servers ignore `stream`, and send the whole reply as JSON.
        let body: Value = self.read_json(response).await?;
        self.check_inline_error(&body)?;
        if !body["choices"][0]["message"].is_object() {
            return Err(self.malformed_response());
        }
        let mut reply = Reply::default();
        reply.add_chunk(&body)?;
        Ok(reply)
    }

    async fn read_event_stream(&self, response: Response) -> Result<Reply> {
        let name = &self.endpoint.name;
        let interrupted = |cause: &dyn Display| {
            Reason::Unavailable
                .because(format!("the answer of {name} broke off: {cause}"))
                .hint("try again")
        };
        let mut total_bytes = 0;
        let body = response.bytes_stream().map(move |bytes| {
            let bytes = bytes.map_err(net::failure)?;
            total_bytes += bytes.len();
            if total_bytes > MAX_RESPONSE_BYTES {
                return Err(Reason::LimitExceeded.because("it is longer than 64 MiB"));
            }
            Ok(bytes)
        });
        let mut events = std::pin::pin!(SseStream::from_bytes_stream(body));
        let mut reply = Reply::default();
        loop {
            let event = match tokio::time::timeout(IDLE_TIMEOUT, events.next()).await {
                Ok(Some(Ok(event))) => event,
                Ok(Some(Err(error))) => return Err(interrupted(&error)),
                // Some servers close the connection without sending `[DONE]`.
                Ok(None) if reply.finish.is_some() => return Ok(reply),
                Ok(None) => return Err(interrupted(&"the connection was closed")),
                Err(elapsed) => return Err(interrupted(&elapsed)),
            };
            match event.data.as_deref().unwrap_or_default().trim() {
                "" => {}
                "[DONE]" => return Ok(reply),
                data => {
                    let chunk =
                        serde_json::from_str(data).map_err(|_| self.malformed_response())?;
                    self.check_inline_error(&chunk)?;
                    reply.add_chunk(&chunk)?;
                }
            }
        }
    }

    /// Once an API has sent a successful status, it can report an error only inside the body.
    fn check_inline_error(&self, chunk: &Value) -> Result<()> {
        let candidates = [&chunk["error"], &chunk["choices"][0]["error"]];
        let Some(error) = candidates.into_iter().find(|error| !error.is_null()) else {
            return Ok(());
        };
        let message = match error["message"].as_str() {
            Some(message) => message.to_owned(),
            None => error.to_string(),
        };
        let message = self.secrets.redactor().text(&message);
        let name = &self.endpoint.name;
        let code = &error["code"];
        if code == 400 || code == 413 || code == "context_length_exceeded" {
            return Err(Reason::Rejected
                .because(format!("the model {name} refused: {message:.500}"))
                .hint("give a shorter task"));
        }
        Err(Reason::Unavailable
            .because(format!("the model {name} failed: {message:.500}"))
            .hint("try again"))
    }
}

fn add_tokens(left: (u64, u64), right: (u64, u64)) -> (u64, u64) {
    (
        left.0.saturating_add(right.0),
        left.1.saturating_add(right.1),
    )
}
