//! `spawn_agent`, `send_message` and `handoff`.
//!
//! These tools need no approval, because the policy checks each call that the other agent makes.

use sandboxctl_config::{Peer, is_valid_tool_name};
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    AGENT_TIMEOUT, AgentReport, Context, Output, Safety, SubagentRequest, Tool, ToolMetadata,
    ToolOutcome, names, plan_is_input,
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const MAX_TEXT_BYTES: usize = 64 << 10;

/// Lists the available profiles, for the end of a tool's description.
fn describe_profiles(peers: &[Peer]) -> String {
    let mut text = "\n\nThe profiles are:".to_owned();
    for peer in peers {
        text += &format!("\n- {}", peer.name);
        if let Some(description) = &peer.description {
            text += &format!(": {description}");
        }
    }
    text
}

/// Finds the requested profile among `peers`. If there is only one, it is the default.
fn resolve_profile<'a>(peers: &'a [Peer], requested: &Option<String>) -> Result<&'a str> {
    let peer = match requested {
        Some(name) => peers.iter().find(|peer| peer.name == *name),
        None if peers.len() == 1 => peers.first(),
        None => None,
    };
    if let Some(peer) = peer {
        return Ok(&peer.name);
    }
    let names: Vec<_> = peers.iter().map(|peer| peer.name.as_str()).collect();
    Err(Reason::InvalidInput
        .because("`profile` must name a profile that you may use")
        .hint(format!("give one of: {}", names.join(", "))))
}

/// Validates the text in the input field `field`, and returns the intent of sending it to the agent `to`.
fn message_intent(to: &str, field: &str, text: &str) -> Result<Intent> {
    if text.trim().is_empty() || text.len() > MAX_TEXT_BYTES {
        return Err(Reason::InvalidInput
            .because(format!("{field} is empty, or longer than 64 KiB"))
            .hint("put long texts in a file, and name that"));
    }
    Ok(Intent::bare(Effect::Read, format!("{to}: {text}")))
}

/// Shows the other agent's report, or `fallback` if there is none, and then the caller's unread messages.
fn render_report(
    report: Option<AgentReport>,
    fallback: &str,
    context: &Context,
    output: &mut Output,
) -> ToolOutcome {
    match &report {
        Some(report) => output.push(&report.text()),
        None => output.push(fallback),
    }
    for message in context.toolbox.take_messages() {
        output.push(&format!("\n\n{message}"));
    }
    match report {
        Some(report) => ToolOutcome::new(&report.end.reason, report.data()),
        None => ToolOutcome::new("done", json!({})),
    }
}

pub(crate) struct SpawnAgent;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SpawnInput {
    /// Everything the agent needs to know, and what to report. It cannot see your conversation.
    task: String,
    /// A profile listed in this tool's description. Omit it if there is only one.
    profile: Option<String>,
    /// The name that other agents use to message it.
    name: Option<String>,
    /// Run it in a copy of the sandbox, so its changes do not affect yours. By default it shares yours.
    #[serde(default)]
    fork: bool,
}

impl Tool for SpawnAgent {
    type Input = SpawnInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Starts a sub-agent on a task, waits for it, and returns its answer. Use it for \
            independent work. To run several in parallel, make the calls together. It has no tools or permissions \
            beyond yours.";
        ToolMetadata {
            step_timeout: AGENT_TIMEOUT,
            ..ToolMetadata::new(names::SPAWN_AGENT, description, Safety::Execute)
        }
    }

    fn description_suffix(&self, spec: &Spec) -> String {
        describe_profiles(&spec.tools.options.subagents)
    }

    fn intent(&self, input: &SpawnInput, spec: &Spec) -> Result<Intent> {
        if input
            .name
            .as_ref()
            .is_some_and(|name| !is_valid_tool_name(name))
        {
            return Err(Reason::InvalidInput
                .because("an agent cannot have that name")
                .hint("use up to 64 ASCII letters, digits, `_` and `-`"));
        }
        let profile = resolve_profile(&spec.tools.options.subagents, &input.profile)?;
        message_intent(profile, "task", &input.task)
    }

    async fn run(
        &self,
        permit: Permit<SpawnInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let SpawnInput {
            task,
            profile,
            name,
            fork,
        } = permit.into_plan();
        let profile = resolve_profile(&context.spec.tools.options.subagents, &profile)?.into();
        let request = SubagentRequest {
            profile,
            task,
            name,
            fork,
            ..Default::default()
        };
        let report = context.toolbox.spawn(request).await?;
        Ok(render_report(Some(report), "", context, output))
    }
}

pub(crate) struct SendMessage;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MessageInput {
    /// An agent's name. The agent that talks to the user is `lead`.
    to: String,
    /// The message.
    message: String,
}

impl Tool for SendMessage {
    type Input = MessageInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Sends a message to another agent on your team, which reads it before its next step. If \
            you started that agent and it has finished, it resumes with its full context, and this call returns its \
            new answer.";
        ToolMetadata {
            step_timeout: AGENT_TIMEOUT,
            ..ToolMetadata::new(names::SEND_MESSAGE, description, Safety::Execute)
        }
    }

    fn intent(&self, input: &MessageInput, _: &Spec) -> Result<Intent> {
        message_intent(&input.to, "message", &input.message)
    }

    async fn run(
        &self,
        permit: Permit<MessageInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let MessageInput { to, message } = permit.into_plan();
        let report = context.toolbox.send(&to, &message).await?;
        Ok(render_report(
            report,
            &format!("Sent to {to}"),
            context,
            output,
        ))
    }
}

pub(crate) struct Handoff;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct HandoffInput {
    /// What has been done, and what the next agent should do.
    note: String,
    /// A profile listed in this tool's description. Omit it if there is only one.
    profile: Option<String>,
}

impl Tool for Handoff {
    type Input = HandoffInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Hands the task and the sandbox to a better-suited agent, which has its own instructions \
            and tools. That agent then answers the user instead of you.";
        ToolMetadata {
            step_timeout: AGENT_TIMEOUT,
            ..ToolMetadata::new("handoff", description, Safety::Execute)
        }
    }

    fn description_suffix(&self, spec: &Spec) -> String {
        describe_profiles(&spec.tools.options.handoffs)
    }

    fn intent(&self, input: &HandoffInput, spec: &Spec) -> Result<Intent> {
        let profile = resolve_profile(&spec.tools.options.handoffs, &input.profile)?;
        message_intent(profile, "note", &input.note)
    }

    async fn run(
        &self,
        permit: Permit<HandoffInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let HandoffInput { note, profile } = permit.into_plan();
        let profile = resolve_profile(&context.spec.tools.options.handoffs, &profile)?;
        let report = context.toolbox.hand_off(profile, &note).await?;
        Ok(render_report(
            report,
            &format!("Handed off. You are now the agent of {profile}: go on with the task"),
            context,
            output,
        ))
    }
}
