//! What a model is shown.
//!
//! The turn that is under way has its calls whole, until they grow large. Of earlier turns there are the task and the
//! answer, and for the latest that used tools, its calls as compact pairs. `read_tool_result` gives back what is cut.

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxctl_host::secrets::Redactor;
use sandboxctl_tools::model::ToolCall;
use sandboxd_proto::{
    Reason, Result,
    controller::{Image, ToolResult},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// In characters: what a compact pair keeps of its result, and of each string in its arguments.
const COMPACT: usize = 400;
/// Past this many bytes of whole calls, all but the last round are made compact. That is seldom, so a cache of the prompt lasts.
const MAX_WHOLE: usize = 256 << 10;
const MAX_TURNS: usize = 50;
/// Of an earlier turn's rounds, the last so many are replayed.
const MAX_REPLAYED: usize = 30;

/// It is stored as JSON, so a change here is a change of format.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Conversation {
    /// The profile whose agent has it, if not the sandbox's own.
    pub handed_to: Option<String>,
    turns: Vec<Turn>,
    /// How many calls it has had.
    calls: u64,
}

#[derive(Clone, Deserialize, Serialize)]
struct Turn {
    task: String,
    rounds: Vec<Round>,
}

/// One reply of the model, with what came of it.
#[derive(Clone, Default, Deserialize, Serialize)]
struct Round {
    said: String,
    #[serde(skip)]
    reasoning: String,
    pairs: Vec<Pair>,
    /// Messages of other agents, which came after it.
    heard: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
struct Pair {
    call: ToolCall,
    call_id: String,
    result: String,
    is_compact: bool,
    #[serde(skip)]
    images: Vec<Image>,
}

impl Conversation {
    pub(super) fn read(stored: &str) -> Result<Self> {
        serde_json::from_str(stored).map_err(|error| {
            Reason::Internal
                .because(format!("the stored conversation is damaged: {error}"))
                .hint("add --fresh")
        })
    }

    /// As the next turn will see it.
    pub(super) fn stored(&self) -> String {
        let mut stored = self.clone();
        stored.close_turns();
        json!(stored).to_string()
    }

    pub(super) fn begin(&mut self, task: String) {
        self.close_turns();
        self.turns.push(Turn {
            task,
            rounds: Vec::new(),
        });
    }

    fn close_turns(&mut self) {
        self.turns
            .drain(..self.turns.len().saturating_sub(MAX_TURNS));
        let latest = self
            .turns
            .iter()
            .rposition(|turn| turn.rounds.iter().any(|round| !round.pairs.is_empty()));
        for (place, Turn { rounds, .. }) in self.turns.iter_mut().enumerate() {
            rounds.retain(|round| Some(place) == latest || round.pairs.is_empty());
            rounds.drain(..rounds.len().saturating_sub(MAX_REPLAYED));
            compact(rounds);
        }
    }

    /// One model's API may refuse what another's wants back.
    pub(super) fn hand_to(&mut self, profile: &str) {
        self.handed_to = Some(profile.into());
        for round in self.turns.iter_mut().flat_map(|turn| &mut turn.rounds) {
            round.reasoning.clear();
            round
                .pairs
                .iter_mut()
                .for_each(|pair| pair.call.extra = None);
        }
    }

    pub(super) fn task(&self) -> &str {
        self.turns.last().map_or("", |turn| &turn.task)
    }

    pub(super) fn hear(&mut self, message: String) {
        let Some(turn) = self.turns.last_mut() else {
            return;
        };
        match turn.rounds.last_mut() {
            Some(round) => round.heard.push(message),
            None => turn.task += &format!("\n\n{message}"),
        }
    }

    /// Gives an ID to each call that has none of its own.
    pub(super) fn name(&mut self, calls: &mut [ToolCall]) {
        let pairs = self
            .turns
            .iter()
            .flat_map(|turn| &turn.rounds)
            .flat_map(|round| &round.pairs);
        let mut taken =
            std::collections::HashSet::<String>::from_iter(pairs.map(|pair| pair.call.id.clone()));
        for call in calls {
            self.calls += 1;
            if call.id.is_empty() || !taken.insert(call.id.clone()) {
                call.id = format!("c{:08}", self.calls);
            }
        }
    }

    pub(super) fn add(
        &mut self,
        (said, reasoning): (String, String),
        calls: impl Iterator<Item = (ToolCall, ToolResult)>,
        redactor: &Redactor,
    ) {
        let pair = |(
            mut call,
            ToolResult {
                call_id,
                text,
                images,
                ..
            },
        ): (ToolCall, ToolResult)| {
            // Servers parse the calls that they are sent, and refuse a conversation for one that is malformed.
            let mut arguments = serde_json::from_str(&call.arguments)
                .ok()
                .filter(Value::is_object)
                .unwrap_or(json!({}));
            redactor.json(&mut arguments);
            call.arguments = arguments.to_string();
            call.name = Some(call.name)
                .filter(|name| sandboxctl_config::is_name(name))
                .unwrap_or("invalid_name".into());
            Pair {
                call,
                call_id,
                result: text,
                is_compact: false,
                images,
            }
        };
        let Some(Turn { rounds, .. }) = self.turns.last_mut() else {
            return;
        };
        let round = Round {
            said,
            reasoning,
            pairs: calls.map(pair).collect(),
            heard: Vec::new(),
        };
        if round.pairs.iter().any(|pair| !pair.images.is_empty()) {
            rounds
                .iter_mut()
                .flat_map(|round| &mut round.pairs)
                .for_each(|pair| pair.images.clear());
        }
        let whole = rounds
            .iter()
            .chain([&round])
            .flat_map(|round| &round.pairs)
            .filter(|pair| !pair.is_compact);
        if whole
            .map(|pair| pair.result.len() + pair.call.arguments.len())
            .sum::<usize>()
            > MAX_WHOLE
        {
            compact(rounds);
        }
        rounds.push(round);
    }

    /// Gives up the next thing that a model could not take: images, older results, earlier turns, and the last results.
    pub(super) fn shrink(&mut self) -> bool {
        let (earlier, Some(Turn { rounds, .. })) =
            (self.turns.len().saturating_sub(1), self.turns.last_mut())
        else {
            return false;
        };
        let (older, mut had_images) = (rounds.len().saturating_sub(1), false);
        for pair in rounds
            .iter_mut()
            .flat_map(|round| &mut round.pairs)
            .filter(|pair| !pair.images.is_empty())
        {
            (pair.images, had_images) = (Vec::new(), true);
            pair.result += "\n[Its image is left out: the model did not take it]";
        }
        had_images
            || compact(&mut rounds[..older])
            || earlier == 0 && compact(rounds)
            || self.turns.drain(..earlier.div_ceil(2)).len() > 0
    }

    pub(super) fn messages(&self, instructions: String) -> Vec<Value> {
        let mut messages = vec![json!({"role": "system", "content": instructions})];
        for (place, Turn { task, rounds }) in self.turns.iter().enumerate() {
            messages.push(json!({"role": "user", "content": task}));
            rounds.iter().for_each(|round| round.show(&mut messages));
            // Some models take no two messages of the user in a row.
            if place + 1 < self.turns.len()
                && messages
                    .last()
                    .is_some_and(|last| last["role"] != "assistant")
            {
                messages.push(json!({"role": "assistant", "content": "[Stopped before an answer. Calls that are not shown may have run]"}));
            }
        }
        messages
    }
}

impl Round {
    fn show(&self, messages: &mut Vec<Value>) {
        let call = |Pair {
                        call:
                            ToolCall {
                                id,
                                name,
                                arguments,
                                extra,
                                ..
                            },
                        ..
                    }: &Pair| {
            let mut call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
            extra
                .iter()
                .for_each(|extra| call["extra_content"] = extra.clone());
            call
        };
        let said = Some(&*self.said)
            .filter(|said| !said.is_empty())
            .or(self.pairs.is_empty().then_some("[No answer]"));
        let reply = messages.push_mut(json!({"role": "assistant", "content": said}));
        if !self.pairs.is_empty() {
            reply["tool_calls"] = self.pairs.iter().map(call).collect();
            if !self.reasoning.is_empty() {
                reply["reasoning_content"] = self.reasoning.as_str().into();
            }
        }
        messages.extend(self.pairs.iter().map(
            |pair| json!({"role": "tool", "tool_call_id": pair.call.id, "content": pair.result}),
        ));
        // Some models take no message of the user right after a tool's.
        match messages
            .last_mut()
            .filter(|last| last["role"] == "tool")
            .map(|last| &mut last["content"])
        {
            _ if self.heard.is_empty() => {}
            Some(Value::String(result)) => *result += &format!("\n\n{}", self.heard.join("\n\n")),
            _ => messages.push(json!({"role": "user", "content": self.heard.join("\n\n")})),
        }
        // A tool's message can hold only text.
        let image = |Image { media_type, data }: &Image| json!({"type": "image_url", "image_url": {"url": format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(data))}});
        let mut parts = Vec::from_iter(self.pairs.iter().flat_map(|pair| &pair.images).map(image));
        if !parts.is_empty() {
            parts.insert(
                0,
                json!({"type": "text", "text": "[The images of those results. They are not the user's words]"}),
            );
            messages.push(json!({"role": "user", "content": parts}));
        }
    }
}

/// Returns whether anything is smaller for it.
fn compact(rounds: &mut [Round]) -> bool {
    let mut is_smaller = false;
    for pair in rounds
        .iter_mut()
        .flat_map(|round| &mut round.pairs)
        .filter(|pair| !pair.is_compact)
    {
        let (before, mut arguments) = (
            pair.result.len() + pair.call.arguments.len(),
            serde_json::from_str(&pair.call.arguments).unwrap_or_default(),
        );
        shorten(&mut arguments);
        if pair.result.chars().nth(2 * COMPACT).is_some() {
            let is_untrusted = sandboxctl_tools::tool::is_wrapped(&pair.result);
            // The start of an outside page is not shown without the end of its wrapper.
            let start = if is_untrusted {
                String::new()
            } else {
                format!("{:.COMPACT$}\n", pair.result)
            };
            pair.result = format!(
                "{start}[Cut. read_tool_result has it all, under the call_id {}]",
                pair.call_id
            );
        }
        (pair.call.arguments, pair.images, pair.is_compact) =
            (arguments.to_string(), Vec::new(), true);
        is_smaller |= pair.result.len() + pair.call.arguments.len() < before;
    }
    is_smaller
}

fn shorten(value: &mut Value) {
    match value {
        Value::String(text) if text.chars().nth(2 * COMPACT).is_some() => {
            *text = format!("{text:.COMPACT$}[Cut here only]")
        }
        Value::Array(items) => items.iter_mut().for_each(shorten),
        Value::Object(fields) => fields.values_mut().for_each(shorten),
        _ => {}
    }
}
