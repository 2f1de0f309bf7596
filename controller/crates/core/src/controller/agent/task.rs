//! Gives a sandbox's lead agent a task, and records it.

use std::sync::Arc;

use sandboxctl_host::{
    principal::Principal,
    store::{Entry, Notes, Store},
};
use sandboxctl_sandbox::Sandbox;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{AgentEnd, RunAgentRequest, RunAgentResponse},
};
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;

use super::{Agent, conversation::Conversation, profiles::model_of};
use crate::{
    catalog::ToolSession,
    controller::{Controller, parse_user_token},
};

const MAX_TASK_BYTES: usize = 1 << 20;

impl Controller {
    /// Dropping the future cancels the calls that run.
    pub(crate) async fn run_agent(
        self: &Arc<Self>,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
        request: RunAgentRequest,
        events: UnboundedSender<RunAgentResponse>,
    ) -> Result<AgentEnd> {
        if request.task.trim().is_empty() || request.task.len() > MAX_TASK_BYTES {
            return Err(Reason::InvalidInput
                .because("the task is empty, or longer than 1 MiB")
                .hint("say what is to be done, and put long texts in a file"));
        }
        model_of(&sandbox.current_spec())?;
        sandbox.refuse_if_lease_ended()?;
        sandbox.refuse_if_paused()?;

        let agent = Arc::new(Agent::lead(self.teams.of(sandbox), Some(events)));
        let mut origin = self.call_origin(principal, sandbox)?;
        let _lead = agent.team.take_lead()?;
        // Messages for the lead of an earlier task are dropped.
        agent.team.take_messages(&agent.name);
        if request.fresh {
            agent.team.remove_idle_members();
            self.store.set_notes(&sandbox.id, Notes::Board, "[]")?;
        }
        // What this tool session binds is not stored, so no later controller recovers a call whose agent is gone.
        origin.tool_session = Arc::new(ToolSession::new(origin.tool_session.catalog.clone()));
        origin.caller = agent.clone();
        origin.agent = Some(agent.clone());
        origin.user_token = parse_user_token(request.user_token.as_deref())?;

        let mut conversation = if request.fresh {
            Conversation::default()
        } else {
            Conversation::from_json(&self.store.notes(&sandbox.id, Notes::Conversation)?)?
        };
        if let Some(profile) = &conversation.handed_to {
            origin = self.handoff_origin(&origin, &agent, profile)?;
        }

        let secrets = &sandbox.recorder.secrets;
        let task = secrets.redactor().text(&request.task).into_owned();
        let entry = sandbox
            .recorder
            .command(principal, "agent", &task, &json!({"task": task}))?;
        let mut entry = TaskEntry {
            store: &self.store,
            entry: Some(entry),
        };
        conversation.begin_turn(task);
        let save = |conversation: &Conversation| {
            self.store
                .set_notes(&sandbox.id, Notes::Conversation, &conversation.to_json())
        };
        let max_iterations = request.max_iterations.filter(|max| *max > 0);
        let end = self
            .run_turn(origin, &mut conversation, max_iterations, &save)
            .await
            .map_err(|failure| secrets.redactor().failure(failure));
        entry.conclude(end.as_ref().map(|end| end.reason.as_str()));
        end
    }
}

/// A task's entry in the history. If it is dropped before it is concluded, it ends as cancelled.
struct TaskEntry<'a> {
    store: &'a Store,
    entry: Option<Entry>,
}

impl TaskEntry<'_> {
    fn conclude(&mut self, outcome: Result<&str, &Failure>) {
        if let Some(entry) = self.entry.take() {
            self.store.conclude(entry, outcome);
        }
    }
}

impl Drop for TaskEntry<'_> {
    fn drop(&mut self) {
        self.conclude(Err(
            &Reason::Cancelled.because("the caller cancelled the task")
        ));
    }
}
