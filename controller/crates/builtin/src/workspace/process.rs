//! The `process` tool: lists, reads from, writes to and kills the processes that `bash` left running.

use std::time::{Duration, Instant};

use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::{Clock, Daemon, Spec, describe_exit, with_timeout};
use sandboxctl_tools::tool::{
    Context, DEFAULT_STEP_TIMEOUT, Output, Safety, Tool, ToolMetadata, ToolOutcome, count,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{self, KillRequest, ReadOutputRequest, WriteInputRequest},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    bash::{exit_code, note_network_denials},
    process_wait::{self, Condition, OutputRead, WaitResult},
    quote_name,
};

const MAX_LISTED: usize = 1000;
/// How far back a read looks for denied connections. The gateway does not know which process made them.
const DENIAL_WINDOW: Duration = Duration::from_secs(60);
const MAX_WAIT_MS: u64 = 600_000;
const WAIT_AFTER_WRITE_MS: u64 = 1000;
const WAIT_FOR_CONDITION_MS: u64 = 30_000;
/// How long a process may take to accept its input.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Process;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// What to do.
    action: Action,
    /// The ID that bash returned. Required except for list.
    process_id: Option<String>,
    /// For write: the exact text to send. End a line with "\n". On a terminal, "\u0003" is Ctrl-C.
    input: Option<String>,
    /// For write: close stdin after the text.
    #[serde(default)]
    close_input: bool,
    /// Keep reading until the process and its children have exited.
    #[serde(default)]
    wait_for_exit: bool,
    /// Keep reading until the new output matches this regular expression, or the process has exited.
    wait_for_pattern: Option<String>,
    /// The longest wait. Defaults to 30000 with wait_for_exit or wait_for_pattern. Without them, the wait also ends when the process prints and goes idle, and defaults to 1000 for write, otherwise 0.
    #[schemars(range(max = 600_000))]
    wait_ms: Option<u64>,
    /// The byte offset to read from. Defaults to where the last read ended.
    cursor: Option<u64>,
}

impl Input {
    fn pattern(&self) -> Option<&str> {
        self.wait_for_pattern
            .as_deref()
            .filter(|pattern| !pattern.is_empty())
    }

    fn condition(&self) -> Result<Option<Condition>> {
        match self.pattern() {
            Some(pattern) => Condition::pattern(pattern).map(Some),
            None if self.wait_for_exit => Ok(Some(Condition::Exit)),
            None => Ok(None),
        }
    }

    fn wait_ms(&self) -> u64 {
        match self.wait_ms {
            Some(wait_ms) => wait_ms,
            None if self.wait_for_exit || self.pattern().is_some() => WAIT_FOR_CONDITION_MS,
            None if self.action == Action::Write => WAIT_AFTER_WRITE_MS,
            None => 0,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Action {
    List,
    Read,
    Write,
    Kill,
}

impl Tool for Process {
    type Input = Input;
    type Plan = Input;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Manages processes that bash left running: background commands and children of finished \
            commands. `list` lists them. `read` returns new output and whether the process is still running. `write` \
            sends input, then reads. `kill` kills the process tree. To wait for a server or a long job, read with \
            wait_for_pattern or wait_for_exit instead of sleeping.";
        ToolMetadata::new("process", description, Safety::Execute)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        let invalid =
            |problem: &str, hint: &str| Err(Reason::InvalidInput.because(problem).hint(hint));
        let id = input.process_id.as_deref().unwrap_or_default();
        if input.action != Action::List && id.is_empty() {
            return invalid(
                "this action needs a process_id",
                "the action list names the processes",
            );
        }
        if (input.action == Action::Write) != (input.input.is_some() || input.close_input) {
            return invalid(
                "input and close_input belong to the action write, which needs one of them",
                "add or remove them",
            );
        }
        if input.wait_ms.is_some_and(|wait| wait > MAX_WAIT_MS) {
            return invalid("wait_ms is above 600000", "wait in several calls");
        }
        input.condition()?;
        let (effect, action) = match input.action {
            Action::List => (Effect::Read, "list"),
            Action::Read => (Effect::Read, "read"),
            Action::Write => (Effect::Execute, "write"),
            Action::Kill => (Effect::Execute, "kill"),
        };
        let mut words = vec![action.to_owned()];
        if !id.is_empty() {
            words.push(id.to_owned());
        }
        let mut summary = words.join(" ");
        if let Some(text) = &input.input {
            summary += &format!(": {text}");
        }
        Ok(Intent {
            effect,
            subject: Subject::Words(words),
            summary,
        })
    }

    async fn prepare(&self, input: Input, _: &mut Intent, _: &Context) -> Result<Input> {
        Ok(input)
    }

    async fn preview(&self, plan: &mut Input, context: &Context) -> Result<String> {
        let daemon = context.daemon().await?;
        let processes = daemon.list_processes().await?.into_inner().processes;
        let id = plan.process_id.as_deref();
        let process = processes
            .iter()
            .find(|process| Some(process.process_id.as_str()) == id);
        let Some(process) = process else {
            let message = format!("there is no process {:?}", id.unwrap_or_default());
            return Err(Reason::NotFound.because(message).hint("list the processes"));
        };
        let action = if plan.action == Action::Kill {
            "kill"
        } else {
            "input for"
        };
        Ok(format!(
            "# {action} {}\n{}",
            quote_name(&process.command),
            plan.input.as_deref().unwrap_or_default()
        ))
    }

    fn run_timeout(&self, plan: &Input) -> Duration {
        DEFAULT_STEP_TIMEOUT + Duration::from_millis(plan.wait_ms())
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let input = permit.into_plan();
        let condition = input.condition()?;
        let wait_ms = input.wait_ms();
        let daemon = context.daemon().await?;
        let process_id = input.process_id.unwrap_or_default();
        match input.action {
            Action::List => return list(&daemon, output).await,
            Action::Read => {}
            Action::Kill => {
                let request = KillRequest {
                    process_id: process_id.clone(),
                };
                daemon.processes().kill(request).await?;
            }
            Action::Write => {
                let request = WriteInputRequest {
                    process_id: process_id.clone(),
                    data: input.input.unwrap_or_default().into(),
                    close: input.close_input,
                };
                write_input(&daemon, request, context).await?;
            }
        }

        // Every action on one process ends with a read.
        let request = ReadOutputRequest {
            process_id,
            cursor: input.cursor,
            wait_ms,
        };
        let read = process_wait::read(&daemon, request, condition, output).await?;
        Ok(report(&read, wait_ms, context, output))
    }
}

async fn write_input(daemon: &Daemon, request: WriteInputRequest, context: &Context) -> Result<()> {
    let write = async {
        daemon.processes().write_input(request).await?;
        Ok(())
    };
    let timed_out = || {
        Reason::OutcomeUnknown
            .because("the process has stopped reading, and took only part of the input")
            .hint("read its output")
    };
    with_timeout(
        Clock::Sandbox(&context.sandbox),
        WRITE_TIMEOUT,
        write,
        timed_out,
    )
    .await
}

/// Notes how a read ended, and the state of the process.
fn report(read: &OutputRead, wait_ms: u64, context: &Context, output: &mut Output) -> ToolOutcome {
    let state = describe_state(&read.process);
    let mut facts = Vec::new();
    if read.dropped > 0 {
        facts.push(format!("{} bytes of output were dropped", read.dropped));
    } else if output.is_empty() {
        facts.push("no new output".to_owned());
    }
    match read.wait_result {
        Some(WaitResult::Matched) => facts.push("the pattern matched".to_owned()),
        Some(WaitResult::ExitedWithoutMatch) => facts.push("the pattern did not match".to_owned()),
        Some(WaitResult::TimedOut) => facts.push(format!("the wait timed out after {wait_ms} ms")),
        Some(WaitResult::Exited) | None => {}
    }
    facts.push(state.clone());
    output.note(format!("[{}]", facts.join("; ")));
    if read.has_output
        && let Some(since) = Instant::now().checked_sub(DENIAL_WINDOW)
    {
        note_network_denials(context, since, output);
    }

    let mut data = to_json(&read.process);
    data["next_cursor"] = read.next_cursor.into();
    data["dropped_bytes"] = read.dropped.into();
    if let Some(result) = read.wait_result {
        data["wait_result"] = result.name().into();
    }
    ToolOutcome::new(state, data)
}

async fn list(daemon: &Daemon, output: &mut Output) -> Result<ToolOutcome> {
    let mut processes = daemon.list_processes().await?.into_inner().processes;
    if processes.len() > MAX_LISTED {
        let excess = processes.len() - MAX_LISTED;
        processes.drain(..excess);
        output.note(format!("[The {excess} oldest are left out]"));
    }
    for process in &processes {
        output.push(&format!(
            "{}  {}  {}\n",
            process.process_id,
            describe_state(process),
            quote_name(&process.command)
        ));
    }
    if processes.is_empty() {
        output.note("No background processes.");
    }
    let data = json!({"processes": processes.iter().map(to_json).collect::<Vec<_>>()});
    Ok(ToolOutcome::new(
        count(processes.len() as u64, "process", "processes"),
        data,
    ))
}

fn describe_state(process: &daemon::Process) -> String {
    match (&process.exit, process.running) {
        (None, _) => "running".to_owned(),
        (Some(exit), true) => format!(
            "its children are running; its shell ended with {}",
            describe_exit(exit)
        ),
        (Some(exit), false) => format!("ended: {}", describe_exit(exit)),
    }
}

fn to_json(process: &daemon::Process) -> Value {
    json!({
        "process_id": process.process_id,
        "command": process.command,
        "running": process.running,
        "exit_code": process.exit.as_ref().and_then(exit_code),
        "timed_out": process.exit.is_some_and(|exit| exit.timed_out),
        "cpu_time_ms": process.exit.and_then(|exit| exit.cpu_time_ms),
        "peak_memory_bytes": process.exit.and_then(|exit| exit.peak_memory_bytes),
    })
}
