//! The agent loop: ask the model, make its calls, and again until it answers.
//!
//! Its calls take the path of every other. [`standing`] says under which rules, [`team`] starts sub-agents and carries
//! their messages, a [`Schedule`] says which may overlap, and a [`Conversation`] is what a model is shown.

mod conversation;
mod schedule;
mod standing;
mod team;

use std::sync::{Arc, atomic::Ordering};

use futures_util::future::join_all;
use sandboxctl_host::{lock, principal::Principal, secrets::EphemeralSecret, store::Notes};
use sandboxctl_sandbox::{InUse, Sandbox};
use sandboxctl_tools::{
    model::{Finish, Reply, ToolCall},
    tool::{ProviderContext, ToolDefinition},
};
use sandboxd_proto::{
    Reason, Result,
    controller::{
        AgentEnd, AgentStep, RunAgentRequest, RunAgentResponse, Tool, ToolResult, View,
        run_agent_response::Event,
    },
};
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;

use self::{conversation::Conversation, schedule::Schedule};
pub(super) use self::{standing::Agent, team::Teams};
use super::{CallOrigin, Controller};
use crate::catalog::ToolSession;

const MAX_ITERATIONS: u32 = 50;
const MAX_TASK: usize = 1 << 20;

impl Controller {
    /// Dropping the future cancels the calls that run.
    pub async fn run_agent(
        self: &Arc<Self>,
        (principal, sandbox): (&Principal, &Arc<Sandbox>),
        RunAgentRequest {
            task,
            fresh,
            max_iterations,
            user_token,
            ..
        }: RunAgentRequest,
        events: UnboundedSender<RunAgentResponse>,
    ) -> Result<AgentEnd> {
        if task.trim().is_empty() || task.len() > MAX_TASK {
            return Err(Reason::InvalidInput
                .because("the task is empty, or longer than 1 MiB")
                .hint("say what is to be done, and put long texts in a file"));
        }
        standing::model_of(&sandbox.current_spec())?;
        sandbox.refuse_if_lease_ended()?;
        sandbox.refuse_if_paused()?;
        let (agent, mut call_origin) = (
            Arc::new(Agent::lead(self.teams.of(sandbox), Some(events))),
            self.call_origin(principal, sandbox)?,
        );
        let _sole = agent.team.take_lead()?;
        agent.team.take_messages(&agent.name);
        if fresh {
            agent.team.forget_those_that_have_ended();
            self.store.set_notes(&sandbox.id, Notes::Board, "[]")?;
        }
        // What this seat binds is not stored, and so no later controller takes over a call whose agent is gone.
        call_origin.tool_session =
            Arc::new(ToolSession::new(call_origin.tool_session.catalog.clone()));
        (call_origin.caller, call_origin.agent) = (agent.clone(), Some(agent.clone()));
        call_origin.user_token = user_token
            .as_deref()
            .map(EphemeralSecret::new)
            .transpose()?;
        let mut conversation = if fresh {
            Conversation::default()
        } else {
            Conversation::read(&self.store.notes(&sandbox.id, Notes::Conversation)?)?
        };
        if let Some(profile) = &conversation.handed_to {
            call_origin = self.successor(&call_origin, &agent, profile)?;
        }
        let task = sandbox.recorder.secrets.redactor().text(&task).into_owned();
        let entry = sandbox
            .recorder
            .command(principal, "agent", &task, &json!({"task": task}))?;
        let mut record = Record(self, Some(entry));
        conversation.begin(task);
        let keep = |conversation: &Conversation| {
            self.store
                .set_notes(&sandbox.id, Notes::Conversation, &conversation.stored())
        };
        let end = self
            .converse(
                call_origin,
                &mut conversation,
                max_iterations.filter(|most| *most > 0),
                &keep,
            )
            .await;
        let end = end.map_err(|failure| sandbox.recorder.secrets.redactor().failure(failure));
        record.1.take().into_iter().for_each(|entry| {
            self.store
                .conclude(entry, end.as_ref().map(|end| &*end.reason))
        });
        end
    }

    /// Goes on from the conversation's last message. `keep` is shown it after each round.
    async fn converse(
        self: &Arc<Self>,
        mut call_origin: CallOrigin,
        conversation: &mut Conversation,
        most: Option<u32>,
        keep: &(dyn Fn(&Conversation) -> Result<()> + Sync),
    ) -> Result<AgentEnd> {
        let (_using, most) = (
            InUse::new(call_origin.sandbox.clone()),
            most.or(call_origin.tool_session.catalog.spec.options.max_iterations),
        );
        keep(conversation)?;
        let (mut end, mut message) = (AgentEnd::default(), Some(conversation.task().to_owned()));
        loop {
            call_origin.check_still_valid()?;
            let agent = call_origin
                .agent
                .clone()
                .ok_or_else(|| Reason::Internal.because("no agent makes these calls"))?;
            let means = ProviderContext {
                user_token: call_origin.user_token.clone(),
                ..self.means_in(&call_origin.sandbox)?
            };
            for letter in agent.team.take_messages(&agent.name) {
                message = Some(message.unwrap_or_default() + "\n" + &letter);
                conversation.hear(letter);
            }
            let (
                Reply {
                    text,
                    reasoning,
                    mut calls,
                    finish,
                    tokens,
                },
                offered,
            ) = tokio::select! {
                biased;
                () = self.stopping.cancelled() => Err(Reason::Unavailable.because("the controller is stopping").hint("give the task again to go on")),
                () = call_origin.sandbox.removed.cancelled() => Err(call_origin.sandbox.gone()),
                reply = consult(&call_origin, &agent, conversation, message.take(), &means) => reply,
            }?;
            agent.spend(tokens);
            (end.iterations, end.answer) = (
                end.iterations + 1,
                means.secrets.redactor().text(text.trim()).into_owned(),
            );
            // A call that is cut off goes back as malformed. An answer waits until all messages are read.
            let is_cut_off = matches!(finish, Some(Finish::Length | Finish::Filtered));
            for call in calls
                .iter_mut()
                .filter(|call| call.arguments.trim().is_empty())
            {
                call.arguments = if is_cut_off { "{" } else { "{}" }.into();
            }
            if calls.is_empty() && !agent.team.has_messages(&agent.name) {
                end.reason = match finish {
                    Some(Finish::Length) => "length".into(),
                    Some(Finish::Filtered) => "content_filter".into(),
                    _ => "answer".into(),
                };
            } else if !end.answer.is_empty() {
                agent.tell(Event::Said(end.answer.clone()));
            }
            conversation.name(&mut calls);
            let mut results = Vec::new();
            for batch in Schedule::new(&offered, &self.home.config).batches(&calls) {
                results.extend(
                    join_all(
                        batch
                            .iter()
                            .map(|call| self.step(&call_origin, &agent, call, &means)),
                    )
                    .await,
                );
            }
            conversation.add(
                (end.answer.clone(), reasoning),
                calls.into_iter().zip(results),
                &means.secrets.redactor(),
            );
            let next = lock(&agent.next).take();
            if let Some((next, note)) = next {
                let profile = &next.tool_session.catalog.spec.profile;
                agent.tell(Event::HandedTo(profile.clone()));
                conversation.hand_to(profile);
                message = Some(format!("{}\n{note}", conversation.task()));
                call_origin = CallOrigin {
                    lineage: call_origin.lineage,
                    ..next
                };
            }
            keep(conversation)?;
            if end.reason.is_empty() && end.iterations >= most.unwrap_or(MAX_ITERATIONS) {
                end.reason = "max_iterations".into();
            }
            if !end.reason.is_empty() {
                let ((input_tokens, output_tokens), profile) = (
                    agent.spent().unzip(),
                    call_origin.tool_session.catalog.spec.profile.clone(),
                );
                return Ok(AgentEnd {
                    input_tokens,
                    output_tokens,
                    profile,
                    ..end
                });
            }
        }
    }

    /// Any failure is a result, for the model to read.
    async fn step(
        self: &Arc<Self>,
        call_origin: &CallOrigin,
        agent: &Agent,
        call: &ToolCall,
        means: &ProviderContext,
    ) -> ToolResult {
        let arguments = call.arguments.as_str();
        let (summary, redactor) = (
            call_origin
                .tool_session
                .summary(&call.name, arguments, means)
                .await,
            means.secrets.redactor(),
        );
        let (number, tool) = (
            agent.job.steps.fetch_add(1, Ordering::Relaxed),
            format!("{:.80}", redactor.text(&call.name)),
        );
        let step = AgentStep {
            number,
            tool,
            summary,
            result: None,
        };
        agent.tell(Event::Step(step.clone()));
        let result = self
            .call_apart(call_origin.clone(), call.name.clone(), arguments.into())
            .await
            .unwrap_or_else(|failure| ToolResult {
                status: "error".into(),
                text: redactor.failure(failure).to_string(),
                ..Default::default()
            });
        let ToolResult {
            call_id,
            status,
            error,
            ..
        } = result.clone();
        let outline = ToolResult {
            call_id,
            tool: step.tool.clone(),
            status,
            error,
            ..Default::default()
        };
        agent.tell(Event::Step(AgentStep {
            result: Some(outline),
            ..step
        }));
        result
    }
}

/// Offers the tools that fit a new `message`. A model that refuses the conversation is asked again with less of it.
///
/// Returns the reply, and the tools that were offered.
async fn consult(
    call_origin: &CallOrigin,
    agent: &Agent,
    conversation: &mut Conversation,
    message: Option<String>,
    means: &ProviderContext,
) -> Result<(Reply, Vec<Tool>)> {
    let (spec, listed) = (
        &call_origin.tool_session.catalog.spec,
        call_origin
            .tool_session
            .list(View::Unspecified, message.as_deref(), means)
            .await?,
    );
    listed
        .notes
        .into_iter()
        .filter(|_| message.is_some())
        .for_each(|note| agent.tell(Event::Note(note)));
    let function = |tool| ToolDefinition::new(tool).to_openai();
    let (tools, model) = (
        Vec::from_iter(listed.tools.iter().cloned().map(function)),
        means.model(standing::model_of(spec)?),
    );
    loop {
        match model
            .chat(conversation.messages(agent.instructions(spec)), &tools)
            .await
        {
            Err(failure) if failure.reason == Reason::Rejected && conversation.shrink() => agent
                .tell(Event::Note(format!(
                    "asking again with less of the conversation, since {}",
                    failure.message
                ))),
            reply => return Ok((reply?, listed.tools)),
        }
    }
}

/// A task's entry in the history, which ends as cancelled unless it is taken out.
struct Record<'a>(&'a Controller, Option<sandboxctl_host::store::Entry>);

impl Drop for Record<'_> {
    fn drop(&mut self) {
        let cancelled = Reason::Cancelled.because("the caller cancelled the task");
        self.1
            .take()
            .into_iter()
            .for_each(|entry| self.0.store.conclude(entry, Err(&cancelled)));
    }
}
