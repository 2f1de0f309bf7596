//! One agent: its name, the rules that it works under, and the tokens that it has used.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, AtomicUsize},
};

use sandboxctl_host::lock;
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::{Sandbox, Spec};
use sandboxctl_tools::instructions::describe_sandbox;
use sandboxd_proto::controller::{Approval, RunAgentResponse, run_agent_response::Event};
use tokio::sync::mpsc::UnboundedSender;

use super::team::{LEAD, Team};
use crate::{catalog::Caller, controller::CallOrigin};

const DEFAULT_INSTRUCTIONS: &str = "Do the task with the tools that you are given, and check your work. Then answer in a few \
    sentences, and say what you could not do.";

pub(crate) struct Agent {
    pub(crate) name: String,
    pub(super) team: Arc<Team>,
    pub(super) task: Arc<TaskState>,
    /// One for each agent from the lead down to this one. What an agent uses is added to them all.
    usage_counters: Vec<UsageCounter>,
    /// After a handoff, the rules that replace the sandbox's.
    handoff_policy: Option<Policy>,
    /// The rules that each sub-agent down to this one adds.
    subagent_policies: Vec<Policy>,
    /// Takes effect once this round is over.
    pub(super) pending_handoff: Mutex<Option<Handoff>>,
}

pub(super) struct Handoff {
    pub origin: CallOrigin,
    pub note: String,
}

/// What the agents of one task share.
#[derive(Default)]
pub(super) struct TaskState {
    /// Absent where the lead is a model that the controller does not run.
    pub events: Option<UnboundedSender<RunAgentResponse>>,
    pub steps: AtomicU64,
    /// How often a sub-agent was started or woken.
    pub subagent_runs: AtomicUsize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct TokenUsage {
    pub input: u64,
    pub output: u64,
}

/// Holds `None` once a model has not reported its usage, since the total is then unknown.
type UsageCounter = Arc<Mutex<Option<TokenUsage>>>;

fn new_usage_counter() -> UsageCounter {
    Arc::new(Mutex::new(Some(TokenUsage::default())))
}

impl Agent {
    pub(super) fn lead(team: Arc<Team>, events: Option<UnboundedSender<RunAgentResponse>>) -> Self {
        Self {
            name: LEAD.into(),
            team,
            task: Arc::new(TaskState {
                events,
                ..TaskState::default()
            }),
            usage_counters: vec![new_usage_counter()],
            handoff_policy: None,
            subagent_policies: Vec::new(),
            pending_handoff: Mutex::default(),
        }
    }

    /// The same agent, under the rules of the profile that it hands off to.
    pub(super) fn after_handoff(&self, policy: Policy) -> Self {
        Self {
            handoff_policy: Some(policy),
            ..self.duplicate()
        }
    }

    /// A sub-agent, whose calls must pass `policies` as well as this agent's rules.
    pub(super) fn subagent(&self, name: &str, policies: Vec<Policy>) -> Self {
        let mut subagent = self.duplicate();
        subagent.name = name.into();
        subagent.usage_counters.push(new_usage_counter());
        subagent.subagent_policies.extend(policies);
        subagent
    }

    fn duplicate(&self) -> Self {
        Self {
            name: self.name.clone(),
            team: self.team.clone(),
            task: self.task.clone(),
            usage_counters: self.usage_counters.clone(),
            handoff_policy: self.handoff_policy.clone(),
            subagent_policies: self.subagent_policies.clone(),
            pending_handoff: Mutex::default(),
        }
    }

    /// How far below the lead the agent is. The lead's depth is 0.
    pub(super) fn depth(&self) -> usize {
        self.usage_counters.len() - 1
    }

    /// The current rules. They follow the lead's sandbox, even for an agent in a fork.
    pub(crate) fn policy(&self) -> Arc<Policy> {
        let sandbox = &self.team.sandbox;
        let mut policy = sandbox.policy();
        if let Some(handoff_policy) = &self.handoff_policy {
            let mut replacement = handoff_policy.nested_in(None);
            // A mode that the operator gave the sandbox outlasts a handoff.
            if policy.permissions.mode != sandbox.current_spec().tools.options.mode {
                replacement.permissions.mode = policy.permissions.mode;
            }
            policy = Arc::new(replacement);
        }
        for narrower in &self.subagent_policies {
            policy = Arc::new(narrower.nested_in(Some(policy)));
        }
        policy
    }

    /// The system prompt.
    pub(super) fn instructions(&self, spec: &Spec, sandbox: &Sandbox) -> String {
        let options = &spec.tools.options;
        let mut text = options
            .instructions
            .as_deref()
            .unwrap_or(DEFAULT_INSTRUCTIONS)
            .to_owned();
        if spec.has_files() && !options.no_workspace {
            text += &format!("\n\n{}", describe_sandbox(sandbox, &self.policy()));
        }
        if options.is_subagent {
            let name = &self.name;
            text += &format!(
                "\n\nYou are the sub-agent {name}. Your answer goes to the agent that started you."
            );
        }
        text
    }

    /// Sends an event to the client of the task, if there is one.
    pub(super) fn emit(&self, event: Event) {
        let Some(events) = &self.task.events else {
            return;
        };
        let agent = if self.name == LEAD {
            String::new()
        } else {
            self.name.clone()
        };
        let _ = events.send(RunAgentResponse {
            agent,
            event: Some(event),
        });
    }

    /// `reported` has the input and output tokens of one reply.
    pub(super) fn add_usage(&self, reported: Option<(u64, u64)>) {
        for counter in &self.usage_counters {
            let mut total = lock(counter);
            *total = match (*total, reported) {
                (Some(total), Some((input, output))) => Some(TokenUsage {
                    input: total.input.saturating_add(input),
                    output: total.output.saturating_add(output),
                }),
                _ => None,
            };
        }
    }

    /// Includes what the agent's sub-agents used.
    pub(super) fn usage(&self) -> Option<TokenUsage> {
        *lock(self.usage_counters.last()?)
    }
}

impl Caller for Agent {
    fn asking(&self, approval: Approval) {
        self.emit(Event::Asking(approval));
    }
}
