//! A call's access to the other agents of its team.

use std::time::Duration;

use sandboxd_proto::{Result, controller::AgentEnd};
use serde_json::{Value, json};

/// How long a call may wait for another agent.
pub const AGENT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[tonic::async_trait]
pub trait AgentCoordinator: Send + Sync {
    /// The ID of the sandbox that has the team's tasks, and the name of the agent that makes this call.
    fn membership(&self) -> (String, String);

    /// Runs a sub-agent to its end.
    async fn spawn(&self, request: SubagentRequest) -> Result<AgentReport>;

    /// Sends a message. If the recipient is a finished sub-agent of the sender, it resumes, and its report is returned.
    async fn send(&self, to: &str, message: &str) -> Result<Option<AgentReport>>;

    /// The messages that have arrived for this agent since the last call.
    fn take_messages(&self) -> Vec<String>;

    /// Hands the task to an agent of another profile. The built-in agent loop passes its conversation on after this round.
    /// For any other caller, the next agent starts from `note`, and its report is returned.
    async fn hand_off(&self, profile: &str, note: &str) -> Result<Option<AgentReport>>;
}

/// What a sub-agent is started for.
#[derive(Clone, Default)]
pub struct SubagentRequest {
    pub profile: String,
    pub task: String,
    pub name: Option<String>,
    pub fork: bool,
    pub only_reads: bool,
    /// The sub-agent receives no messages, since they would bypass the limits of the tool that started it.
    pub is_private: bool,
}

pub struct AgentReport {
    pub name: String,
    pub end: AgentEnd,
    /// The ID of the agent's own sandbox, if it worked in a fork.
    pub fork: Option<String>,
}

impl AgentReport {
    pub fn text(&self) -> String {
        let Self { name, end, fork } = self;
        let ending = if end.reason == "answer" {
            "answered".into()
        } else {
            format!("stopped unfinished, at {},", end.reason)
        };
        let fork_note = match fork {
            Some(id) => format!(". Its changes are in the sandbox {id}, and not in yours"),
            None => String::new(),
        };
        let text = format!(
            "{}\n\n[The agent {name} {ending} in round {}{fork_note}]",
            end.answer, end.iterations
        );
        text.trim_start().into()
    }

    pub fn data(&self) -> Value {
        let Self { name, end, fork } = self;
        json!({
            "agent": name,
            "answer": end.answer,
            "reason": end.reason,
            "iterations": end.iterations,
            "sandbox": fork,
            "input_tokens": end.input_tokens,
            "output_tokens": end.output_tokens,
        })
    }
}
