//! One turn of a conversation: rounds of a model's reply and its calls, until the model answers.

use std::sync::{Arc, atomic::Ordering};

use futures_util::future::join_all;
use sandboxctl_host::lock;
use sandboxctl_sandbox::InUse;
use sandboxctl_tools::{
    model::{FinishReason, Reply, ToolCall},
    tool::{ToolDefinition, ToolServices},
};
use sandboxd_proto::{
    Reason, Result,
    controller::{AgentEnd, AgentStep, Tool, ToolResult, View, run_agent_response::Event},
};

use super::{Agent, conversation::Conversation, profiles::model_of, schedule::Schedule};
use crate::controller::{CallOrigin, Controller};

const DEFAULT_MAX_ITERATIONS: u32 = 50;
/// The `reason` of a turn that ran out of iterations.
pub(super) const OUT_OF_ITERATIONS: &str = "max_iterations";

impl Controller {
    /// Goes on from the conversation's last message. `save` is called at the start and after each round.
    pub(super) async fn run_turn(
        self: &Arc<Self>,
        mut origin: CallOrigin,
        conversation: &mut Conversation,
        max_iterations: Option<u32>,
        save: &(dyn Fn(&Conversation) -> Result<()> + Sync),
    ) -> Result<AgentEnd> {
        let _in_use = InUse::new(origin.sandbox.clone());
        let max_iterations = max_iterations
            .or(origin
                .tool_session
                .catalog
                .spec
                .tools
                .options
                .max_iterations)
            .unwrap_or(DEFAULT_MAX_ITERATIONS);
        save(conversation)?;
        // What the model has not seen yet. The tools to offer are selected by it.
        let mut new_message = Some(conversation.task().to_owned());
        let mut iterations = 0;
        loop {
            origin.check_still_valid()?;
            let Some(agent) = origin.agent.clone() else {
                return Err(Reason::Internal.because("no agent makes these calls"));
            };
            let mut context = self.tool_services(&origin.sandbox)?;
            context.user_token = origin.user_token.clone();
            for message in agent.team.take_messages(&agent.name) {
                new_message = Some(new_message.unwrap_or_default() + "\n" + &message);
                conversation.add_message(message);
            }

            let (reply, offered) = tokio::select! {
                biased;
                () = self.stopping.cancelled() => {
                    return Err(Reason::Unavailable
                        .because("the controller is stopping")
                        .hint("give the task again to go on"));
                }
                () = origin.sandbox.removed.cancelled() => return Err(origin.sandbox.removed_error()),
                reply = ask_model(&origin, &agent, conversation, new_message.take(), &context) => reply?,
            };
            let Reply {
                text,
                reasoning,
                mut calls,
                finish,
                tokens,
            } = reply;
            iterations += 1;
            agent.add_usage(tokens);
            let text = context.secrets.redactor().text(text.trim()).into_owned();
            fill_empty_arguments(&mut calls, &finish);
            // A reply without calls is the answer, unless the agent has messages to read first.
            let is_answer = calls.is_empty() && !agent.team.has_messages(&agent.name);
            if !is_answer && !text.is_empty() {
                agent.emit(Event::Said(text.clone()));
            }

            conversation.assign_ids(&mut calls);
            let mut results = Vec::new();
            for batch in Schedule::new(&offered, &self.home.config).batches(&calls) {
                let steps = batch
                    .iter()
                    .map(|call| self.run_step(&origin, &agent, call, &context));
                results.extend(join_all(steps).await);
            }
            conversation.add_round(
                text.clone(),
                reasoning,
                calls,
                results,
                &context.secrets.redactor(),
            );

            let handoff = lock(&agent.pending_handoff).take();
            if let Some(handoff) = handoff {
                let profile = &handoff.origin.tool_session.catalog.spec.profile;
                agent.emit(Event::HandedTo(profile.clone()));
                conversation.hand_to(profile);
                new_message = Some(format!("{}\n{}", conversation.task(), handoff.note));
                origin = CallOrigin {
                    lineage: origin.lineage,
                    ..handoff.origin
                };
            }
            save(conversation)?;

            let reason = if is_answer {
                end_reason(&finish)
            } else if iterations >= max_iterations {
                OUT_OF_ITERATIONS
            } else {
                continue;
            };
            let usage = agent.usage();
            return Ok(AgentEnd {
                reason: reason.into(),
                answer: text,
                iterations,
                input_tokens: usage.map(|usage| usage.input),
                output_tokens: usage.map(|usage| usage.output),
                profile: origin.tool_session.catalog.spec.profile.clone(),
            });
        }
    }

    /// Makes one of the model's calls, and reports its start and its end. Any failure is a result, for the model to read.
    async fn run_step(
        self: &Arc<Self>,
        origin: &CallOrigin,
        agent: &Agent,
        call: &ToolCall,
        context: &ToolServices,
    ) -> ToolResult {
        let summary = origin
            .tool_session
            .summary(&call.name, &call.arguments, context)
            .await;
        let redactor = context.secrets.redactor();
        let mut step = AgentStep {
            number: agent.task.steps.fetch_add(1, Ordering::Relaxed),
            tool: format!("{:.80}", redactor.text(&call.name)),
            summary,
            result: None,
        };
        agent.emit(Event::Step(step.clone()));
        let result = self
            .spawn_call(origin.clone(), call.name.clone(), call.arguments.clone())
            .await
            .unwrap_or_else(|failure| ToolResult {
                status: "error".into(),
                text: redactor.failure(failure).to_string(),
                ..Default::default()
            });
        step.result = Some(ToolResult {
            call_id: result.call_id.clone(),
            tool: step.tool.clone(),
            status: result.status.clone(),
            error: result.error.clone(),
            ..Default::default()
        });
        agent.emit(Event::Step(step));
        result
    }
}

/// Returns the model's reply, and the tools that it was offered: those that fit `new_message`.
///
/// A model that refuses the conversation is asked again with less of it.
async fn ask_model(
    origin: &CallOrigin,
    agent: &Agent,
    conversation: &mut Conversation,
    new_message: Option<String>,
    context: &ToolServices,
) -> Result<(Reply, Vec<Tool>)> {
    let spec = &origin.tool_session.catalog.spec;
    let list = origin
        .tool_session
        .list(View::Unspecified, new_message.as_deref(), context)
        .await?;
    if new_message.is_some() {
        for note in list.notes {
            agent.emit(Event::Note(note));
        }
    }
    let functions: Vec<_> = list
        .tools
        .iter()
        .map(|tool| ToolDefinition::new(tool.clone()).to_openai())
        .collect();
    let client = context.model_client()?;
    let model = client.model(model_of(spec)?);
    loop {
        let messages = conversation.messages(agent.instructions(spec, &origin.sandbox));
        let failure = match model.chat(messages, &functions).await {
            Ok(reply) => return Ok((reply, list.tools)),
            Err(failure) => failure,
        };
        if failure.reason != Reason::Rejected || !conversation.shrink() {
            return Err(failure);
        }
        let note = format!(
            "asking again with less of the conversation, since {}",
            failure.message
        );
        agent.emit(Event::Note(note));
    }
}

/// Empty arguments mean none, unless the reply was cut off. The call must then fail as malformed.
fn fill_empty_arguments(calls: &mut [ToolCall], finish: &Option<FinishReason>) {
    let is_cut_off = matches!(finish, Some(FinishReason::Length | FinishReason::Filtered));
    let replacement = if is_cut_off { "{" } else { "{}" };
    for call in calls {
        if call.arguments.trim().is_empty() {
            call.arguments = replacement.into();
        }
    }
}

fn end_reason(finish: &Option<FinishReason>) -> &'static str {
    match finish {
        Some(FinishReason::Length) => "length",
        Some(FinishReason::Filtered) => "content_filter",
        _ => "answer",
    }
}
