//! The `agent` command. The model's answer goes to standard output, and everything else to standard error.

use sandboxctl_sandbox::Backends;
use sandboxctl_server::client::{Client, text::sanitize_line};
use sandboxctl_tools::tool::count;
use sandboxd_proto::{
    Reason, Result,
    controller::{AgentEnd, AgentStep, CreateRequest, RunAgentRequest, run_agent_response::Event},
};
use serde_json::json;

use crate::{approvals, args::Agent, bar::Bar, display, input, sandboxes};

/// The exit code for a task that stopped without a complete answer.
const EXIT_UNFINISHED: u8 = 3;
const EXIT_INTERRUPTED: u8 = 130;

pub(crate) async fn run(client: &Client, backends: &Backends, mut args: Agent) -> Result<u8> {
    let mut task = args.words.pop().unwrap_or_default();
    let id = args.words.pop();
    if !args.words.is_empty() {
        return Err(Reason::InvalidInput
            .because("the task must be a single argument")
            .hint("put it in quotes"));
    }
    if id.is_some() && args.options != Default::default() {
        return Err(sandboxes::options_conflict_with_id().hint(
            "remove either the options or the ID; if the task has several words, put it in quotes",
        ));
    }
    if task == "-" {
        task = input::read_stdin()?;
    }
    let user_token = input::read_user_token(args.user_token_file.as_deref())?;
    let is_new_sandbox = id.is_none();
    let sandbox = match id {
        Some(id) => id,
        None => {
            let base = CreateRequest::default();
            let created =
                sandboxes::create(client, backends, args.options, base, &Bar::reporter()).await?;
            created.id
        }
    };
    let request = RunAgentRequest {
        sandbox: sandbox.clone(),
        task,
        fresh: args.fresh,
        max_iterations: args.max_iterations,
        user_token,
    };
    let how_to_continue =
        format!("The sandbox {sandbox} is kept. To continue, run: sandboxctl agent {sandbox} TASK");
    let mut has_started = false;
    let outcome = tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => {
            display::notice(&format!("\nCancelled. {how_to_continue}"));
            return Ok(EXIT_INTERRUPTED);
        }
        outcome = run_task(client, request, &mut has_started) => outcome,
    };
    let end = match outcome {
        Ok(end) => end,
        Err(failure) => {
            if has_started {
                display::notice(&how_to_continue);
            } else if is_new_sandbox {
                let _ = sandboxes::remove(client, sandbox).await;
            }
            return Err(failure);
        }
    };
    print_answer(&end, &sandbox, args.json);
    display::notice(&format!("{}\n{how_to_continue}", summarize(&end)));
    Ok(if end.reason == "answer" {
        0
    } else {
        EXIT_UNFINISHED
    })
}

/// Runs the task and prints its progress. Sets `has_started` at the first event.
async fn run_task(
    client: &Client,
    request: RunAgentRequest,
    has_started: &mut bool,
) -> Result<AgentEnd> {
    let mut events = client.agents().run_agent(request).await?.into_inner();
    while let Some(response) = events.message().await?
        && let Some(event) = response.event
    {
        *has_started = true;
        let agent = &response.agent;
        match event {
            Event::End(end) => return Ok(end),
            Event::Asking(approval) => approvals::prompt_or_notify(client, &approval).await,
            Event::Said(text) => print_progress(agent, &format!("# {text:.2000}")),
            Event::Note(note) => print_progress(agent, &format!("note: {note}")),
            Event::HandedTo(profile) => print_progress(agent, &format!("Handed off to {profile}")),
            Event::Step(step) => print_step(agent, step),
        }
    }
    Err(Reason::Unavailable
        .because("the controller stopped during the task")
        .hint("run the task again to continue"))
}

/// Prints a tool call when it starts, and again if it fails.
fn print_step(agent: &str, step: AgentStep) {
    let tool = &step.tool;
    match step.result {
        None => print_progress(agent, &format!("> {tool} {}", step.summary)),
        Some(result) if result.status == "ok" => {}
        Some(result) => {
            let cause = result.error.map_or(result.status, |error| error.message);
            print_progress(agent, &format!("! {tool}: {cause:.300}"));
        }
    }
}

/// `agent` is the name of a sub-agent, or empty for the main agent.
fn print_progress(agent: &str, line: &str) {
    if agent.is_empty() {
        display::notice(&sanitize_line(line));
    } else {
        display::notice(&sanitize_line(&format!("  [{agent}] {line}")));
    }
}

fn print_answer(end: &AgentEnd, sandbox: &str, json: bool) {
    if json {
        display::json(&json!({
            "answer": end.answer,
            "reason": end.reason,
            "iterations": end.iterations,
            "input_tokens": end.input_tokens,
            "output_tokens": end.output_tokens,
            "profile": end.profile,
            "sandbox": sandbox,
        }));
    } else if !end.answer.is_empty() {
        display::untrusted(&end.answer);
    }
}

/// Says why the task stopped, and what it used.
fn summarize(end: &AgentEnd) -> String {
    let outcome = match end.reason.as_str() {
        "answer" => "Answered".into(),
        "max_iterations" => "Stopped at max_iterations".into(),
        other => format!("The model's API cut the answer short ({other})"),
    };
    let iterations = count(end.iterations.into(), "iteration", "iterations");
    let tokens = match (end.input_tokens, end.output_tokens) {
        (Some(input), Some(output)) => format!("{input} tokens in, {output} out"),
        _ => "tokens not reported".into(),
    };
    format!("{outcome} after {iterations}; {tokens}.")
}
