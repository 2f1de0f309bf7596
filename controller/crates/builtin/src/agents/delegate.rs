//! `spawn_agent`, `send_message` and `handoff`. Each call that another agent makes is judged by itself, so these ask nobody.

use sandboxctl_config::{Peer, is_name};
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Report, Safety, SubagentRequest, Tool, ToolMetadata, ToolOutcome,
    WORKING_TIME, names, plan_is_input,
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const MAX_TEXT: usize = 64 << 10;

fn listed(peers: &[Peer]) -> String {
    let line = |Peer { name, description }: &Peer| {
        description.as_ref().map_or(format!("\n- {name}"), |about| {
            format!("\n- {name}: {about}")
        })
    };
    format!(
        "\n\nThe profiles are:{}",
        peers.iter().map(line).collect::<String>()
    )
}

/// Where there is only one, it need not be named.
fn chosen<'a>(peers: &'a [Peer], given: &Option<String>) -> Result<&'a str> {
    let peer = peers.iter().find(|peer| {
        given
            .as_ref()
            .map_or(peers.len() == 1, |given| *given == peer.name)
    });
    peer.map(|peer| peer.name.as_str()).ok_or_else(|| {
        let names = Vec::from_iter(peers.iter().map(|peer| peer.name.as_str()));
        Reason::InvalidInput
            .because("`profile` is none that you may use")
            .hint(format!("give one of: {}", names.join(", ")))
    })
}

fn intent(to: &str, field: &str, text: &str) -> Result<Intent> {
    if text.trim().is_empty() || text.len() > MAX_TEXT {
        return Err(Reason::InvalidInput
            .because(format!("{field} is empty, or longer than 64 KiB"))
            .hint("put long texts in a file, and name that"));
    }
    Ok(Intent::bare(Effect::Read, format!("{to}: {text}")))
}

/// Without a report, it says `otherwise`.
fn conclude(
    report: Option<Report>,
    otherwise: &str,
    context: &Context,
    output: &mut Output,
) -> ToolOutcome {
    output.push(&report.as_ref().map_or(otherwise.into(), Report::text));
    context
        .toolbox
        .take_messages()
        .into_iter()
        .for_each(|message| output.push(&format!("\n\n{message}")));
    report.map_or_else(
        || ToolOutcome::new("done", json!({})),
        |report| ToolOutcome::new(&report.end.reason, report.data()),
    )
}

pub(crate) struct SpawnAgent;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SpawnInput {
    /// All that it needs to know, and what to report. It sees nothing of your conversation.
    task: String,
    /// As this tool's description lists it. Where there is only one, leave it out.
    profile: Option<String>,
    /// For other agents to send it messages by.
    name: Option<String>,
    /// Gives it a copy of the sandbox, whose changes do not reach yours. By default it works in yours.
    #[serde(default)]
    fork: bool,
}

impl Tool for SpawnAgent {
    type Input = SpawnInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Starts another agent on a task, waits for it, and returns its answer. Use it for work that \
            stands apart from yours. To run several at once, make the calls together. It has no tool or right that you lack.";
        ToolMetadata {
            step_timeout: WORKING_TIME,
            ..ToolMetadata::new(names::SPAWN_AGENT, description, Safety::Execute)
        }
    }

    fn description_suffix(&self, spec: &Spec) -> String {
        listed(&spec.tools.options.subagents)
    }

    fn intent(&self, input: &SpawnInput, spec: &Spec) -> Result<Intent> {
        if input.name.as_ref().is_some_and(|name| !is_name(name)) {
            return Err(Reason::InvalidInput
                .because("an agent cannot have that name")
                .hint("use up to 64 ASCII letters, digits, `_` and `-`"));
        }
        intent(
            chosen(&spec.tools.options.subagents, &input.profile)?,
            "task",
            &input.task,
        )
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
        let profile = chosen(&context.spec.tools.options.subagents, &profile)?.into();
        let report = context
            .toolbox
            .spawn(SubagentRequest {
                profile,
                task,
                name,
                fork,
                ..Default::default()
            })
            .await?;
        Ok(conclude(Some(report), "", context, output))
    }
}

pub(crate) struct SendMessage;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MessageInput {
    /// An agent's name. The one that the user talks to is `lead`.
    to: String,
    /// What to say.
    message: String,
}

impl Tool for SendMessage {
    type Input = MessageInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Sends a message to another agent of your team, which reads it before its next step. An agent \
            that you started and that has ended goes on with all that it knew, and then this returns its new answer.";
        ToolMetadata {
            step_timeout: WORKING_TIME,
            ..ToolMetadata::new(names::SEND_MESSAGE, description, Safety::Execute)
        }
    }

    fn intent(&self, input: &MessageInput, _: &Spec) -> Result<Intent> {
        intent(&input.to, "message", &input.message)
    }

    async fn run(
        &self,
        permit: Permit<MessageInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let MessageInput { to, message } = permit.into_plan();
        Ok(conclude(
            context.toolbox.send(&to, &message).await?,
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
    /// What is done so far, and what the next agent is to do.
    note: String,
    /// As this tool's description lists it. Where there is only one, leave it out.
    profile: Option<String>,
}

impl Tool for Handoff {
    type Input = HandoffInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Passes the task and the sandbox to an agent that fits them better, which has its own \
            instructions and tools. That agent answers the user in your place.";
        ToolMetadata {
            step_timeout: WORKING_TIME,
            ..ToolMetadata::new("handoff", description, Safety::Execute)
        }
    }

    fn description_suffix(&self, spec: &Spec) -> String {
        listed(&spec.tools.options.handoffs)
    }

    fn intent(&self, input: &HandoffInput, spec: &Spec) -> Result<Intent> {
        intent(
            chosen(&spec.tools.options.handoffs, &input.profile)?,
            "note",
            &input.note,
        )
    }

    async fn run(
        &self,
        permit: Permit<HandoffInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let HandoffInput { note, profile } = permit.into_plan();
        let profile = chosen(&context.spec.tools.options.handoffs, &profile)?;
        let report = context.toolbox.hand_off(profile, &note).await?;
        Ok(conclude(
            report,
            &format!("Handed off. You are now the agent of {profile}: go on with the task"),
            context,
            output,
        ))
    }
}
