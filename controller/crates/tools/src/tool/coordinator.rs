//! The other agents, as one call sees them.

use std::time::Duration;

use sandboxd_proto::{Result, controller::AgentEnd};
use serde_json::{Value, json};

/// How long a call may wait for another agent.
pub const WORKING_TIME: Duration = Duration::from_secs(24 * 3600);

#[tonic::async_trait]
pub trait AgentCoordinator: Send + Sync {
    /// The ID of the sandbox that has the team's tasks, and the name of the agent that makes this call.
    fn membership(&self) -> (String, String);

    /// Runs a sub-agent to its end.
    async fn spawn(&self, errand: SubagentRequest) -> Result<Report>;

    /// A sub-agent of the sender's that has ended goes on, and then there is a report.
    async fn send(&self, to: &str, message: &str) -> Result<Option<Report>>;

    /// The messages that have come since it last looked.
    fn take_messages(&self) -> Vec<String>;

    /// The loop passes its conversation on after this round. For any other caller, the next agent starts from `note` and
    /// there is a report.
    async fn hand_off(&self, profile: &str, note: &str) -> Result<Option<Report>>;
}

/// What a sub-agent is started for.
#[derive(Clone, Default)]
pub struct SubagentRequest {
    pub profile: String,
    pub task: String,
    pub name: Option<String>,
    pub fork: bool,
    pub only_reads: bool,
    /// No message reaches it. One that did would get round the terms of the tool that started it.
    pub is_private: bool,
}

pub struct Report {
    pub name: String,
    pub end: AgentEnd,
    /// The ID of its own sandbox.
    pub fork: Option<String>,
}

impl Report {
    pub fn text(&self) -> String {
        let Self { name, end, fork } = self;
        let how = if end.reason == "answer" {
            "answered".into()
        } else {
            format!("stopped unfinished, at {},", end.reason)
        };
        let place = fork
            .as_ref()
            .map(|id| format!(". Its changes are in the sandbox {id}, and not in yours"))
            .unwrap_or_default();
        format!(
            "{}\n\n[The agent {name} {how} in round {}{place}]",
            end.answer, end.iterations
        )
        .trim_start()
        .into()
    }

    pub fn data(&self) -> Value {
        let Self { name, end, fork } = self;
        json!({"agent": name, "answer": end.answer, "reason": end.reason, "iterations": end.iterations, "sandbox": fork, "input_tokens": end.input_tokens, "output_tokens": end.output_tokens})
    }
}
