//! Which calls of one reply may run at the same time.
//!
//! A model writes its calls in the order in which it means them to happen, such as an edit and then the test. So calls
//! overlap only where that order cannot show, or where the model asks for several sub-agents together.

use std::{cell::OnceCell, path::Path};

use sandboxctl_config::Declarations;
use sandboxctl_policy::is_built_in;
use sandboxctl_tools::{
    model::ToolCall,
    tool::{Safety, names},
};
use sandboxd_proto::controller;
use serde_json::Value;

/// The tools that count as reading for permissions, but change something that a later call can see.
const READS_WITH_EFFECTS: [&str; 4] = [
    names::ASK_USER,
    names::LOAD_SKILL,
    names::SEARCH_TOOLS,
    names::TODO_WRITE,
];

pub(super) struct Schedule<'a> {
    offered: &'a [controller::Tool],
    config: &'a Path,
    /// Read only if a reply calls a declared tool.
    declared_agents: OnceCell<Vec<String>>,
}

enum CallKind {
    Read,
    Subagent,
    /// A message may wake the agent that it is for, and then waits for that agent's answer.
    Message {
        to: Value,
    },
    Change,
}

impl CallKind {
    fn may_overlap(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Read, Self::Read) | (Self::Subagent, Self::Subagent) => true,
            (Self::Message { to }, Self::Message { to: other }) => to != other,
            _ => false,
        }
    }
}

impl<'a> Schedule<'a> {
    pub(super) fn new(offered: &'a [controller::Tool], config: &'a Path) -> Self {
        Self {
            offered,
            config,
            declared_agents: OnceCell::new(),
        }
    }

    /// Splits the calls into batches. The calls of one batch run together, once the batch before has ended.
    pub(super) fn batches(self, calls: &[ToolCall]) -> Vec<&[ToolCall]> {
        let kinds: Vec<_> = calls.iter().map(|call| self.kind(call)).collect();
        let mut batches = Vec::new();
        let mut start = 0;
        for end in 1..=calls.len() {
            let next_joins = kinds
                .get(end)
                .is_some_and(|next| kinds[start..end].iter().all(|kind| kind.may_overlap(next)));
            if !next_joins {
                batches.push(&calls[start..end]);
                start = end;
            }
        }
        batches
    }

    /// A tool that was not offered may still be bound, so it counts as a change.
    fn kind(&self, call: &ToolCall) -> CallKind {
        let name = call.name.as_str();
        let only_reads = self
            .offered
            .iter()
            .any(|tool| tool.name == name && tool.safety == Safety::Read.name());
        match name {
            names::SPAWN_AGENT => CallKind::Subagent,
            names::SEND_MESSAGE => {
                let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
                CallKind::Message {
                    to: arguments["to"].clone(),
                }
            }
            _ if !is_built_in(name) && self.is_declared_agent(name) => CallKind::Subagent,
            _ if only_reads && !READS_WITH_EFFECTS.contains(&name) => CallKind::Read,
            _ => CallKind::Change,
        }
    }

    fn is_declared_agent(&self, name: &str) -> bool {
        let agents = self.declared_agents.get_or_init(|| {
            // While the file has a mistake, no declared tool runs at all.
            let tools = Declarations::read(self.config)
                .map(|declarations| declarations.tools)
                .unwrap_or_default();
            tools
                .iter()
                .filter(|(_, tool)| tool.profile.is_some())
                .map(|(name, _)| name.clone())
                .collect()
        });
        agents.iter().any(|agent| agent == name)
    }
}
