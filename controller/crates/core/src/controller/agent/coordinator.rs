//! What a tool can do with agents: start a sub-agent, send a message, and hand off.

use std::sync::{Arc, atomic::Ordering};

use sandboxctl_host::{id::new_id, lock};
use sandboxctl_sandbox::{InUse, Sandbox};
use sandboxctl_tools::tool::{AgentCoordinator, AgentReport, SubagentRequest};
use sandboxd_proto::{Reason, Result, controller::AgentEnd};
use tokio::sync::Mutex as AsyncMutex;

use super::{
    Agent,
    state::Handoff,
    team::{AgentIdentity, LEAD, Member, MemberState, Team},
    turn::OUT_OF_ITERATIONS,
};
use crate::controller::{CallOrigin, Controller, call_origin::CallToolbox, run_to_completion};

/// How often one task may start or wake a sub-agent.
const MAX_SUBAGENT_RUNS: usize = 64;

#[tonic::async_trait]
impl AgentCoordinator for CallToolbox {
    fn membership(&self) -> (String, String) {
        let agent = self.calling_agent();
        (agent.team.sandbox.id.clone(), agent.name.clone())
    }

    async fn spawn(&self, mut request: SubagentRequest) -> Result<AgentReport> {
        let parent = self.calling_agent();
        let task = std::mem::take(&mut request.task);
        request.is_private |= self.origin().is_for_host;
        let name = match &request.name {
            Some(name) => name.clone(),
            None => format!("{}-{}", request.profile, new_id(3)?),
        };
        let origin = self.start_subagent_run(&parent, &name, &request)?;
        let needs_fork = request.fork;
        let shared_state = Arc::new(AsyncMutex::new(MemberState::default()));
        let mut state = shared_state.clone().lock_owned().await;
        parent.team.add_member(Member {
            name: name.clone(),
            parent: self.identity(&parent),
            request,
            state: shared_state,
        })?;
        if needs_fork {
            let forked = self.fork_sandbox(&parent.team).await;
            if forked.is_err() {
                parent.team.remove_member(&name);
            }
            state.fork = forked?;
        }
        self.run_member(origin, &name, &mut state, task).await
    }

    /// A message wakes an idle agent, whose report is returned. For an agent that is at work, the message is queued.
    async fn send(&self, to: &str, message: &str) -> Result<Option<AgentReport>> {
        let sender = self.calling_agent();
        let message = self
            .origin()
            .sandbox
            .recorder
            .secrets
            .redactor()
            .text(message);
        let Some(mut member) = sender.team.lock_if_idle(to)? else {
            let from = &sender.name;
            let labelled =
                format!("[A message from the agent {from}, and not from the user]\n{message}");
            sender.team.queue_message(to, labelled)?;
            return Ok(None);
        };
        if member.request.fork && member.state.fork.is_none() {
            return Err(Reason::NotFound
                .because(format!("the agent {to} never began"))
                .hint("start another"));
        }
        if member.parent != self.identity(&sender) || self.origin().is_for_host {
            return Err(Reason::PermissionDenied
                .because(format!(
                    "the agent {to} has ended, and only the one that started it can wake it"
                ))
                .hint("tell lead"));
        }
        let origin = self.start_subagent_run(&sender, to, &member.request)?;
        let report = self
            .run_member(origin, to, &mut member.state, message.into_owned())
            .await?;
        Ok(Some(report))
    }

    fn take_messages(&self) -> Vec<String> {
        // The agent loop delivers its agents' messages by itself.
        if self.origin().agent.is_some() {
            return Vec::new();
        }
        self.calling_agent().team.take_messages(LEAD)
    }

    async fn hand_off(&self, profile: &str, note: &str) -> Result<Option<AgentReport>> {
        let agent = self.calling_agent();
        let origin = self
            .controller()
            .handoff_origin(self.origin(), &agent, profile)?;
        if self.origin().agent.is_none() {
            // There is no loop to take the handoff up, so the other profile's agent runs within this call.
            let _lead = agent.team.take_lead()?;
            let report = self
                .run_member(origin, profile, &mut MemberState::default(), note.into())
                .await?;
            return Ok(Some(report));
        }
        let mut pending = lock(&agent.pending_handoff);
        if pending.is_some() {
            return Err(Reason::AlreadyExists
                .because("the task is already handed off")
                .hint("make one handoff at a time"));
        }
        *pending = Some(Handoff {
            origin,
            note: note.into(),
        });
        Ok(None)
    }
}

impl CallToolbox {
    fn controller(&self) -> &Arc<Controller> {
        &self.0
    }

    fn origin(&self) -> &CallOrigin {
        &self.1
    }

    /// A model that the controller does not run counts as the lead of its sandbox's team.
    fn calling_agent(&self) -> Arc<Agent> {
        if let Some(agent) = &self.origin().agent {
            return agent.clone();
        }
        let team = self.controller().teams.of(&self.origin().sandbox);
        Arc::new(Agent::lead(team, None))
    }

    fn identity(&self, agent: &Agent) -> AgentIdentity {
        AgentIdentity {
            name: agent.name.clone(),
            profile: self.origin().tool_session.catalog.spec.profile.clone(),
        }
    }

    /// Counts a run toward the task's limit, and returns the origin of the sub-agent's calls.
    fn start_subagent_run(
        &self,
        parent: &Agent,
        name: &str,
        request: &SubagentRequest,
    ) -> Result<CallOrigin> {
        let earlier_runs = parent.task.subagent_runs.fetch_add(1, Ordering::Relaxed);
        if earlier_runs >= MAX_SUBAGENT_RUNS {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "this task has had {MAX_SUBAGENT_RUNS} runs of sub-agents"
                ))
                .hint("do the rest yourself"));
        }
        self.controller()
            .subagent_origin(self.origin(), parent, name, request)
    }

    /// Runs one turn of a member's conversation, in its fork if it has one.
    async fn run_member(
        &self,
        mut origin: CallOrigin,
        name: &str,
        state: &mut MemberState,
        task: String,
    ) -> Result<AgentReport> {
        let mut fork_id = None;
        if let Some(fork) = &state.fork {
            origin.sandbox = fork.clone();
            fork_id = Some(fork.id.clone());
        }
        state.conversation.begin_turn(task);
        let end = self
            .controller()
            .run_turn(origin, &mut state.conversation, None, &|_| Ok(()))
            .await;
        match end.and_then(require_answer) {
            Ok(end) => Ok(AgentReport {
                name: name.into(),
                end,
                fork: fork_id,
            }),
            Err(mut failure) => {
                let place = match fork_id {
                    Some(id) => format!(" in the sandbox {id}"),
                    None => String::new(),
                };
                failure.message = format!(
                    "the agent {name} failed{place}, perhaps with part of its work done: {}",
                    failure.message
                );
                Err(failure)
            }
        }
    }

    /// The fork is completed even if the call is cancelled, so that no half of a sandbox is left.
    async fn fork_sandbox(&self, team: &Arc<Team>) -> Result<Option<Arc<Sandbox>>> {
        let team = team.clone();
        let controller = self.controller().clone();
        let principal = self.origin().principal.clone();
        let original = InUse::new(self.origin().sandbox.clone());
        run_to_completion(async move {
            team.fork(&controller.sandboxes, &principal, &original)
                .await
        })
        .await
    }
}

/// A last reply that was cut off before its first word leaves the parent nothing to work with.
fn require_answer(end: AgentEnd) -> Result<AgentEnd> {
    if end.answer.is_empty() && end.reason != OUT_OF_ITERATIONS {
        return Err(Reason::Rejected
            .because(format!(
                "the model's API ended its reply before any text ({})",
                end.reason
            ))
            .hint("reword the task, or divide it"));
    }
    Ok(end)
}
