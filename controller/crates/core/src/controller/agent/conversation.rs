//! What a model is shown.
//!
//! The current turn has its calls in full, until they grow large. An earlier turn has its task and its answer, and the
//! latest turn that used tools also has its calls, compacted. `read_tool_result` gives back what is cut.

use std::collections::HashSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxctl_config::is_valid_tool_name;
use sandboxctl_host::secrets::Redactor;
use sandboxctl_tools::{model::ToolCall, tool::is_wrapped};
use sandboxd_proto::{
    Reason, Result,
    controller::{Image, ToolResult},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// How much a compacted call keeps of its result, and of each string in its arguments.
const COMPACT_CHARS: usize = 400;
/// Past this many bytes of calls in full, all but the last round are compacted. That is seldom, so a prompt cache lasts.
const MAX_FULL_BYTES: usize = 256 << 10;
const MAX_TURNS: usize = 50;
/// How many of an earlier turn's last rounds are kept.
const MAX_EARLIER_ROUNDS: usize = 30;

/// A conversation is stored as JSON, so the serialized names here are a stored format.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Conversation {
    /// The profile whose agent has the conversation, if not the sandbox's own.
    pub handed_to: Option<String>,
    turns: Vec<Turn>,
    #[serde(rename = "calls")]
    call_count: u64,
}

/// A task, and the work on it.
#[derive(Clone, Deserialize, Serialize)]
struct Turn {
    task: String,
    rounds: Vec<Round>,
}

/// One reply of the model, with what came of it.
#[derive(Clone, Default, Deserialize, Serialize)]
struct Round {
    #[serde(rename = "said")]
    text: String,
    #[serde(skip)]
    reasoning: String,
    #[serde(rename = "pairs")]
    calls: Vec<CompletedCall>,
    /// The messages of other agents that came after the reply.
    #[serde(rename = "heard")]
    agent_messages: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
struct CompletedCall {
    call: ToolCall,
    /// The ID in the history. `call.id` is the model's.
    call_id: String,
    result: String,
    is_compact: bool,
    #[serde(skip)]
    images: Vec<Image>,
}

impl Conversation {
    pub(super) fn from_json(stored: &str) -> Result<Self> {
        serde_json::from_str(stored).map_err(|error| {
            Reason::Internal
                .because(format!("the stored conversation is damaged: {error}"))
                .hint("add --fresh")
        })
    }

    /// Serializes the conversation as the next turn will see it.
    pub(super) fn to_json(&self) -> String {
        let mut closed = self.clone();
        closed.close_turns();
        json!(closed).to_string()
    }

    pub(super) fn begin_turn(&mut self, task: String) {
        self.close_turns();
        self.turns.push(Turn {
            task,
            rounds: Vec::new(),
        });
    }

    /// Reduces every turn to what is kept of an earlier one.
    fn close_turns(&mut self) {
        keep_last(&mut self.turns, MAX_TURNS);
        let latest_with_calls = self.turns.iter().rposition(Turn::has_calls);
        for (index, turn) in self.turns.iter_mut().enumerate() {
            if Some(index) != latest_with_calls {
                turn.rounds.retain(|round| round.calls.is_empty());
            }
            keep_last(&mut turn.rounds, MAX_EARLIER_ROUNDS);
            compact(&mut turn.rounds);
        }
    }

    /// Also drops what only the previous model's API wants back, because another's may refuse it.
    pub(super) fn hand_to(&mut self, profile: &str) {
        self.handed_to = Some(profile.into());
        for round in self.turns.iter_mut().flat_map(|turn| &mut turn.rounds) {
            round.reasoning.clear();
            for completed in &mut round.calls {
                completed.call.extra = None;
            }
        }
    }

    pub(super) fn task(&self) -> &str {
        self.turns.last().map_or("", |turn| &turn.task)
    }

    /// Adds a message from another agent.
    pub(super) fn add_message(&mut self, message: String) {
        let Some(turn) = self.turns.last_mut() else {
            return;
        };
        match turn.rounds.last_mut() {
            Some(round) => round.agent_messages.push(message),
            None => turn.task += &format!("\n\n{message}"),
        }
    }

    /// Gives a new ID to each call whose own is empty or taken.
    pub(super) fn assign_ids(&mut self, calls: &mut [ToolCall]) {
        let mut taken = HashSet::new();
        for round in self.turns.iter().flat_map(|turn| &turn.rounds) {
            taken.extend(round.calls.iter().map(|earlier| earlier.call.id.clone()));
        }
        for call in calls {
            self.call_count += 1;
            if call.id.is_empty() || !taken.insert(call.id.clone()) {
                call.id = format!("c{:08}", self.call_count);
            }
        }
    }

    /// Adds a reply of the model. `results` has the result of each of `calls`.
    pub(super) fn add_round(
        &mut self,
        text: String,
        reasoning: String,
        calls: Vec<ToolCall>,
        results: Vec<ToolResult>,
        redactor: &Redactor,
    ) {
        let Some(Turn { rounds, .. }) = self.turns.last_mut() else {
            return;
        };
        let mut round = Round {
            text,
            reasoning,
            ..Round::default()
        };
        for (call, result) in calls.into_iter().zip(results) {
            round.calls.push(CompletedCall::new(call, result, redactor));
        }
        // Only the latest round that has images keeps them.
        if round.calls.iter().any(|call| !call.images.is_empty()) {
            for earlier in calls_mut(rounds) {
                earlier.images.clear();
            }
        }
        let earlier_bytes: usize = rounds.iter().map(Round::full_bytes).sum();
        if earlier_bytes + round.full_bytes() > MAX_FULL_BYTES {
            compact(rounds);
        }
        rounds.push(round);
    }

    /// Gives up the next thing that a model may have refused: images, older results, earlier turns, and then the last
    /// results. Returns false if nothing is left to give up.
    pub(super) fn shrink(&mut self) -> bool {
        let earlier_turns = self.turns.len().saturating_sub(1);
        let Some(Turn { rounds, .. }) = self.turns.last_mut() else {
            return false;
        };
        if remove_images(rounds) {
            return true;
        }
        let older_rounds = rounds.len().saturating_sub(1);
        if compact(&mut rounds[..older_rounds]) {
            return true;
        }
        if earlier_turns == 0 {
            return compact(rounds);
        }
        self.turns.drain(..earlier_turns.div_ceil(2));
        true
    }

    /// The messages of a chat completion request.
    pub(super) fn messages(&self, instructions: String) -> Vec<Value> {
        let mut messages = vec![json!({"role": "system", "content": instructions})];
        for (index, turn) in self.turns.iter().enumerate() {
            messages.push(json!({"role": "user", "content": turn.task}));
            for round in &turn.rounds {
                round.append_to(&mut messages);
            }
            // Some models refuse two messages of the user in a row.
            let is_earlier = index + 1 < self.turns.len();
            let lacks_answer = messages
                .last()
                .is_some_and(|last| last["role"] != "assistant");
            if is_earlier && lacks_answer {
                let notice = "[Stopped before an answer. Calls that are not shown may have run]";
                messages.push(json!({"role": "assistant", "content": notice}));
            }
        }
        messages
    }
}

impl Turn {
    fn has_calls(&self) -> bool {
        self.rounds.iter().any(|round| !round.calls.is_empty())
    }
}

impl Round {
    /// The size of the calls that are not compacted.
    fn full_bytes(&self) -> usize {
        let full = self.calls.iter().filter(|call| !call.is_compact);
        full.map(CompletedCall::size).sum()
    }

    fn append_to(&self, messages: &mut Vec<Value>) {
        messages.push(self.assistant_message());
        for CompletedCall { call, result, .. } in &self.calls {
            messages.push(json!({"role": "tool", "tool_call_id": call.id, "content": result}));
        }
        self.append_agent_messages(messages);
        self.append_images(messages);
    }

    fn assistant_message(&self) -> Value {
        let content = if !self.text.is_empty() {
            Some(self.text.as_str())
        } else if self.calls.is_empty() {
            Some("[No answer]")
        } else {
            None
        };
        let mut message = json!({"role": "assistant", "content": content});
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.iter().map(CompletedCall::to_tool_call).collect();
            if !self.reasoning.is_empty() {
                message["reasoning_content"] = self.reasoning.as_str().into();
            }
        }
        message
    }

    fn append_agent_messages(&self, messages: &mut Vec<Value>) {
        if self.agent_messages.is_empty() {
            return;
        }
        let text = self.agent_messages.join("\n\n");
        // Some models refuse a message of the user right after a tool's.
        if let Some(last) = messages.last_mut()
            && last["role"] == "tool"
            && let Value::String(result) = &mut last["content"]
        {
            *result += &format!("\n\n{text}");
        } else {
            messages.push(json!({"role": "user", "content": text}));
        }
    }

    /// Images go in a message of the user, because a tool's message can hold only text.
    fn append_images(&self, messages: &mut Vec<Value>) {
        let mut parts = Vec::new();
        for image in self.calls.iter().flat_map(|call| &call.images) {
            let data = BASE64_STANDARD.encode(&image.data);
            let url = format!("data:{};base64,{data}", image.media_type);
            parts.push(json!({"type": "image_url", "image_url": {"url": url}}));
        }
        if parts.is_empty() {
            return;
        }
        let notice = "[The images of those results. They are not the user's words]";
        parts.insert(0, json!({"type": "text", "text": notice}));
        messages.push(json!({"role": "user", "content": parts}));
    }
}

impl CompletedCall {
    /// Repairs a malformed call, because servers parse the calls that they are sent and would refuse the conversation.
    fn new(mut call: ToolCall, result: ToolResult, redactor: &Redactor) -> Self {
        let mut arguments = match serde_json::from_str(&call.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ => json!({}),
        };
        redactor.json(&mut arguments);
        call.arguments = arguments.to_string();
        if !is_valid_tool_name(&call.name) {
            call.name = "invalid_name".into();
        }
        Self {
            call,
            call_id: result.call_id,
            result: result.text,
            is_compact: false,
            images: result.images,
        }
    }

    fn size(&self) -> usize {
        self.result.len() + self.call.arguments.len()
    }

    fn to_tool_call(&self) -> Value {
        let call = &self.call;
        let function = json!({"name": call.name, "arguments": call.arguments});
        let mut value = json!({"id": call.id, "type": "function", "function": function});
        if let Some(extra) = &call.extra {
            value["extra_content"] = extra.clone();
        }
        value
    }

    fn compact(&mut self) {
        let mut arguments = serde_json::from_str(&self.call.arguments).unwrap_or_default();
        shorten_strings(&mut arguments);
        self.call.arguments = arguments.to_string();
        if is_worth_cutting(&self.result) {
            // The start of untrusted content is not shown without the end of its wrapper.
            let start = if is_wrapped(&self.result) {
                String::new()
            } else {
                format!("{:.COMPACT_CHARS$}\n", self.result)
            };
            let call_id = &self.call_id;
            self.result =
                format!("{start}[Cut. read_tool_result has it all, under the call_id {call_id}]");
        }
        self.images = Vec::new();
        self.is_compact = true;
    }
}

fn calls_mut(rounds: &mut [Round]) -> impl Iterator<Item = &mut CompletedCall> {
    rounds.iter_mut().flat_map(|round| &mut round.calls)
}

fn keep_last<T>(items: &mut Vec<T>, max: usize) {
    items.drain(..items.len().saturating_sub(max));
}

/// Returns whether there were any images.
fn remove_images(rounds: &mut [Round]) -> bool {
    let mut had_images = false;
    for call in calls_mut(rounds) {
        if !call.images.is_empty() {
            call.images = Vec::new();
            call.result += "\n[Its image is left out: the model did not take it]";
            had_images = true;
        }
    }
    had_images
}

/// Returns whether any call became smaller.
fn compact(rounds: &mut [Round]) -> bool {
    let mut is_smaller = false;
    for call in calls_mut(rounds) {
        if !call.is_compact {
            let size_before = call.size();
            call.compact();
            is_smaller |= call.size() < size_before;
        }
    }
    is_smaller
}

fn is_worth_cutting(text: &str) -> bool {
    text.chars().nth(2 * COMPACT_CHARS).is_some()
}

fn shorten_strings(value: &mut Value) {
    match value {
        Value::String(text) if is_worth_cutting(text) => {
            *text = format!("{text:.COMPACT_CHARS$}[Cut here only]");
        }
        Value::Array(items) => {
            for item in items {
                shorten_strings(item);
            }
        }
        Value::Object(fields) => {
            for field in fields.values_mut() {
                shorten_strings(field);
            }
        }
        _ => {}
    }
}
