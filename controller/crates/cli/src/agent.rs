//! `agent`. The answer goes to standard output, and all else to standard error.

use sandboxctl_server::client::{Client, text::cell};
use sandboxctl_tools::tool::count;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        AgentEnd, AgentStep, CreateRequest, RemoveRequest, RunAgentRequest, RunAgentResponse,
        run_agent_response::Event,
    },
};
use serde_json::json;

use super::{approvals, args::Agent, bar::Bar, calls, display, sandboxes};

const UNFINISHED: u8 = 3;
const INTERRUPTED: u8 = 130;

pub(super) async fn agent(
    client: &Client,
    Agent {
        mut words,
        fresh,
        max_iterations,
        user_token_file,
        json,
        options,
    }: Agent,
) -> Result<u8> {
    let (task, id) = (words.pop().unwrap_or_default(), words.pop());
    if !words.is_empty() {
        return Err(Reason::InvalidInput
            .because("the task is given as several words")
            .hint("put it in quotes"));
    }
    if id.is_some() && options != Default::default() {
        return Err(sandboxes::options_with_id()
            .hint("give one or the other, and put a task of several words in quotes"));
    }
    let task = if task == "-" {
        calls::from_stdin()?
    } else {
        task
    };
    let (user_token, is_new) = (
        user_token_file
            .as_deref()
            .map(calls::user_token)
            .transpose()?,
        id.is_none(),
    );
    let sandbox = match id {
        Some(id) => id,
        None => {
            sandboxes::create(client, options, CreateRequest::default(), &Bar::reporter())
                .await?
                .id
        }
    };
    let (request, mut has_begun) = (
        RunAgentRequest {
            sandbox: sandbox.clone(),
            task,
            fresh,
            max_iterations,
            user_token,
        },
        false,
    );
    let outcome = tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => Ok(None),
        end = follow(client, request, &mut has_begun) => end.map(Some),
    };
    if is_new && !has_begun && outcome.is_err() {
        let _ = client
            .sandboxes()
            .remove(RemoveRequest {
                sandbox,
                force: false,
            })
            .await;
        return outcome.map(|_| 1);
    }
    let kept = format!("The sandbox {sandbox} is kept. To go on: sandboxctl agent {sandbox} TASK");
    let Some(AgentEnd {
        reason,
        answer,
        iterations,
        input_tokens,
        output_tokens,
        profile,
    }) = outcome.inspect_err(|_| {
        if has_begun {
            display::tell(&kept)
        }
    })?
    else {
        display::tell(&format!("\nCancelled. {kept}"));
        return Ok(INTERRUPTED);
    };
    if json {
        display::json(
            &json!({"answer": answer, "reason": reason, "iterations": iterations, "input_tokens": input_tokens, "output_tokens": output_tokens, "profile": profile, "sandbox": sandbox}),
        );
    } else if !answer.is_empty() {
        display::untrusted(&answer);
    }
    let how = match reason.as_str() {
        "answer" => "Answered".into(),
        "max_iterations" => "Stopped at max_iterations".into(),
        other => format!("The model's API cut the answer short ({other})"),
    };
    let tokens = input_tokens
        .zip(output_tokens)
        .map_or("tokens not reported".into(), |(input, output)| {
            format!("{input} tokens in, {output} out")
        });
    display::tell(&format!(
        "{how} after {}; {tokens}.\n{kept}",
        count(iterations.into(), "iteration", "iterations")
    ));
    Ok(if reason == "answer" { 0 } else { UNFINISHED })
}

async fn follow(
    client: &Client,
    request: RunAgentRequest,
    has_begun: &mut bool,
) -> Result<AgentEnd> {
    let mut events = client.agents().run_agent(request).await?.into_inner();
    while let Some(RunAgentResponse {
        agent,
        event: Some(event),
    }) = events.message().await.map_err(Failure::from)?
    {
        *has_begun = true;
        let line = match event {
            Event::End(end) => return Ok(end),
            Event::Asking(approval) => {
                approvals::ask_or_announce(client, &approval).await;
                continue;
            }
            Event::Said(text) => format!("# {text:.2000}"),
            Event::Note(note) => format!("note: {note}"),
            Event::HandedTo(profile) => format!("Handed off to {profile}"),
            Event::Step(AgentStep {
                tool,
                summary,
                result: None,
                ..
            }) => format!("> {tool} {summary}"),
            Event::Step(AgentStep {
                result: Some(result),
                ..
            }) if result.status == "ok" => continue,
            Event::Step(AgentStep {
                tool,
                result: Some(result),
                ..
            }) => {
                format!(
                    "! {tool}: {:.300}",
                    result.error.map_or(result.status, |error| error.message)
                )
            }
        };
        display::tell(&cell(&if agent.is_empty() {
            line
        } else {
            format!("  [{agent}] {line}")
        }));
    }
    Err(Reason::Unavailable
        .because("the controller stopped during the task")
        .hint("give the task again to go on"))
}
