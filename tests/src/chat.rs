//! A stand-in for a chat completions API, which follows a script. It is as strict about a conversation as real ones are.

use serde_json::{Value, json};

use crate::{Service, loopback::Response};

/// The body of one chat request.
pub struct Chat(pub Value);

impl Chat {
    pub fn messages(&self) -> &[Value] {
        self.0["messages"].as_array().unwrap()
    }

    pub fn texts(&self, role: &str) -> Vec<&str> {
        self.messages()
            .iter()
            .filter(|message| message["role"] == role)
            .filter_map(|message| message["content"].as_str())
            .collect()
    }

    pub fn system(&self) -> &str {
        self.texts("system")[0]
    }

    /// Returns the user's last message.
    pub fn task(&self) -> &str {
        self.texts("user")
            .into_iter()
            .rfind(|text| !text.starts_with('['))
            .unwrap()
    }

    /// Returns how many times the model has replied since the user's last message.
    pub fn round(&self) -> usize {
        let since = self
            .messages()
            .iter()
            .rev()
            .take_while(|message| message["content"] != self.task());
        since
            .filter(|message| message["role"] == "assistant")
            .count()
    }

    /// Returns the results of the model's last tool calls.
    pub fn results(&self) -> Vec<&str> {
        let start = self
            .messages()
            .iter()
            .rposition(|message| message["role"] == "assistant")
            .unwrap_or_default();
        self.messages()[start..]
            .iter()
            .filter(|message| message["role"] == "tool")
            .filter_map(|message| message["content"].as_str())
            .collect()
    }

    pub fn tools(&self) -> Vec<&str> {
        self.0["tools"]
            .as_array()
            .unwrap()
            .iter()
            .map(|tool| tool["function"]["name"].as_str().unwrap())
            .collect()
    }

    fn is_well_formed(&self) -> bool {
        let mut open = Vec::new();
        for message in self.messages() {
            if message["role"] == "tool" {
                let Some(place) = open.iter().position(|id| *id == &message["tool_call_id"]) else {
                    return false;
                };
                open.remove(place);
            } else if !open.is_empty() {
                return false;
            }
            for call in message["tool_calls"].as_array().into_iter().flatten() {
                if !serde_json::from_str::<Value>(call["function"]["arguments"].as_str().unwrap())
                    .is_ok_and(|given| given.is_object())
                {
                    return false;
                }
                open.push(&call["id"]);
            }
        }
        let is_blank = |message: &Value| message["role"] == "assistant" && message["content"] == "";
        let follows_tool = |pair: &[Value]| {
            pair[0]["role"] == "tool" && pair[1]["role"] == "user" && pair[1]["content"].is_string()
        };
        !self.messages().iter().any(is_blank)
            && !self.messages().windows(2).any(follows_tool)
            && open.is_empty()
            && self.0["stream"] == true
            && self
                .messages()
                .last()
                .is_some_and(|last| last["role"] != "assistant")
    }

    /// Streams `reply`: an answer, or a list of calls. Each call is a name and its arguments, and string arguments are
    /// sent unchanged.
    /// The reply uses 10 input tokens and 3 output tokens.
    pub fn stream(reply: &Value) -> Response {
        let pieces = |text: &str| {
            Vec::from_iter(
                Vec::from_iter(text.chars())
                    .chunks(7)
                    .map(String::from_iter),
            )
        };
        let mut deltas = vec![json!({"role": "assistant", "content": null})];
        deltas.extend(
            pieces(reply.as_str().unwrap_or_default())
                .iter()
                .map(|piece| json!({"content": piece})),
        );
        for (index, call) in reply.as_array().into_iter().flatten().enumerate() {
            let arguments = call[1]
                .as_str()
                .map_or_else(|| call[1].to_string(), str::to_owned);
            deltas.push(json!({"tool_calls": [{"index": index, "id": format!("call_{index}"), "function": {"name": call[0], "arguments": ""}}]}));
            deltas.extend(pieces(&arguments).iter().map(
                |piece| json!({"tool_calls": [{"index": index, "function": {"arguments": piece}}]}),
            ));
        }
        let ends = [
            json!({"choices": [{"delta": {}, "finish_reason": if reply.is_array() { "tool_calls" } else { "stop" }}]}),
            json!({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}),
        ];
        let chunks = deltas
            .into_iter()
            .map(|delta| json!({"choices": [{"delta": delta, "finish_reason": null}]}))
            .chain(ends);
        let events: String = chunks
            .map(|chunk| format!("data: {chunk}\r\n\r\n"))
            .collect();
        Response::new(
            200,
            "text/event-stream",
            format!(": ping\n\n{events}data: [DONE]\n\n"),
        )
    }
}

impl Service {
    pub fn chat(script: impl Fn(&Chat) -> Value + Send + Sync + 'static) -> Self {
        Self::new(move |request, _| match Chat(request.json()) {
            chat if request.path == "/v1/chat/completions" && chat.is_well_formed() => {
                Chat::stream(&script(&chat))
            }
            _ => Response::json(
                400,
                &json!({"error": {"message": "the request is malformed"}}),
            ),
        })
    }

    pub fn chats(&self) -> Vec<Chat> {
        self.seen()
            .iter()
            .map(|request| Chat(request.json()))
            .collect()
    }

    /// Returns the profile line that makes this service the model.
    pub fn as_model(&self) -> String {
        format!(
            "model = {{ base_url = '{}/v1', name = 'scripted' }}",
            self.url
        )
    }
}
