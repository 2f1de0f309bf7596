//! The `bash` tool: runs a script in the sandbox, and streams its output into the result.

use std::time::{Duration, Instant};

use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::{CommandEvent, Daemon, Spec, describe_exit};
use sandboxctl_tools::{
    git::Forge,
    tool::{
        Context, DEFAULT_STEP_TIMEOUT, Output, Safety, TerminalText, Tool, ToolMetadata,
        ToolOutcome,
    },
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Exit, StartRequest, TerminalSize},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const DEFAULT_TIMEOUT_MS: u64 = 120_000;
const MAX_TIMEOUT_MS: u64 = 24 * 3600 * 1000;
/// The daemon reads a timeout of 0 as "no timeout".
const NO_TIMEOUT: u64 = 0;
/// How long after a command's timeout the daemon may take to report the exit.
const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(30);
const TERMINAL_SIZE: TerminalSize = TerminalSize {
    rows: 50,
    columns: 200,
};
/// The daemon is untrusted, so the process ID that it sends is truncated.
const MAX_PROCESS_ID_CHARS: usize = 32;

/// What bash, dash and BusyBox print when `fork` fails. None of them names the process limit.
const FORK_ERRORS: [&str; 3] = ["fork: retry: ", "fork: Resource temporarily", "Cannot fork"];
/// A fork error arrives in a short chunk, so only this many bytes at the end of each chunk are searched.
const FORK_ERROR_WINDOW: usize = 200;

const FORGE_NOTE: &str = "[The sandbox has no credential for the forge. Use the tools git_push, git_fetch and git_clone \
                          in place of git's own commands.]";

pub(crate) struct Bash;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The script, on one or more lines.
    command: String,
    /// Time limit, after which the whole process tree is killed. Background commands have none by default.
    #[schemars(range(min = 1, max = 86_400_000), extend("default" = DEFAULT_TIMEOUT_MS))]
    timeout_ms: Option<u64>,
    /// The directory to run in. Defaults to the working directory.
    cwd: Option<String>,
    /// Return immediately with a process_id for the process tool. For servers, long jobs and programs that take input.
    #[serde(default)]
    background: bool,
    /// Run in a terminal. With background, this gives an interactive shell or REPL that keeps its state.
    #[serde(default)]
    tty: bool,
}

impl Tool for Bash {
    type Input = Input;
    type Plan = StartRequest;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Runs a shell script in the sandbox. Use it to build, test and run programs. For files, \
            prefer read, edit, grep and glob. Each call starts a new shell: files persist, but `cd` and variables do \
            not. Stdin is empty. Returns stdout and stderr combined, without colours or redrawn lines, then the exit \
            code if it is not 0. Long output is cut to its start and end; read_tool_result returns the rest.";
        ToolMetadata::new("bash", description, Safety::Execute)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if let Some(timeout_ms) = input.timeout_ms
            && !(1..=MAX_TIMEOUT_MS).contains(&timeout_ms)
        {
            return Err(Reason::InvalidInput
                .because(format!("timeout_ms must be from 1 to {MAX_TIMEOUT_MS}"))
                .hint("for a command without a timeout, set background to true"));
        }
        let summary = match &input.cwd {
            Some(cwd) => format!("(in {cwd}) {}", input.command),
            None => input.command.clone(),
        };
        Ok(Intent {
            effect: Effect::Execute,
            subject: Subject::Script(input.command.clone(), input.cwd.clone()),
            summary,
        })
    }

    async fn prepare(
        &self,
        input: Input,
        _: &mut Intent,
        context: &Context,
    ) -> Result<StartRequest> {
        let default_timeout_ms = if input.background {
            NO_TIMEOUT
        } else {
            DEFAULT_TIMEOUT_MS
        };
        Ok(StartRequest {
            script: Some(input.command),
            cwd: input.cwd.unwrap_or_default(),
            timeout_ms: input.timeout_ms.unwrap_or(default_timeout_ms),
            stdin: input.background,
            terminal: input.tty.then_some(TERMINAL_SIZE),
            merge_output: true,
            background: input.background,
            init: context
                .sandbox
                .spec
                .machine
                .init
                .clone()
                .unwrap_or_default(),
            ..StartRequest::default()
        })
    }

    async fn preview(&self, plan: &mut StartRequest, _: &Context) -> Result<String> {
        let mut preview = String::new();
        if !plan.cwd.is_empty() {
            preview += &format!("# in {:?}\n", plan.cwd);
        }
        if plan.background {
            preview += "# in the background\n";
        }
        preview += plan.script();
        Ok(preview)
    }

    fn run_timeout(&self, plan: &StartRequest) -> Duration {
        if plan.background {
            DEFAULT_STEP_TIMEOUT
        } else {
            Duration::from_millis(plan.timeout_ms) + EXIT_GRACE_PERIOD
        }
    }

    async fn run(
        &self,
        permit: Permit<StartRequest>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let request = permit.into_plan();
        let timeout_ms = request.timeout_ms;
        let daemon = context.daemon().await?;

        let started_at = Instant::now();
        let command = run_command(&daemon, request, output).await?;

        let outcome = match &command.exit {
            Some(exit) => report_exit(exit, &command.process_id, timeout_ms, output),
            None => report_background_start(&command.process_id, output),
        };
        note_network_denials(context, started_at, output);
        note_process_limit(context, &command, output);
        note_shell_fallback(context, &daemon, output);
        Ok(outcome)
    }
}

/// What the daemon's events have said about a command.
#[derive(Default)]
struct CommandStatus {
    process_id: String,
    /// `None` for a background command, which is still running.
    exit: Option<Exit>,
    /// Whether the output contains one of [`FORK_ERRORS`].
    fork_failed: bool,
}

/// Starts a command, and copies its output to `output` until it exits. For a background command, returns once it has
/// started.
async fn run_command(
    daemon: &Daemon,
    request: StartRequest,
    output: &mut Output,
) -> Result<CommandStatus> {
    let background = request.background;
    let mut events = daemon.spawn(request).await?;
    let mut status = CommandStatus {
        process_id: events
            .process_id()
            .chars()
            .take(MAX_PROCESS_ID_CHARS)
            .collect(),
        ..CommandStatus::default()
    };
    if background {
        return Ok(status);
    }
    let mut terminal = TerminalText::default();
    let result = loop {
        match events.next().await {
            Ok(CommandEvent::Stdout(chunk) | CommandEvent::Stderr(chunk)) => {
                status.fork_failed = status.fork_failed || has_fork_error(&chunk);
                terminal.push(&chunk, &mut |text| output.push(text));
            }
            Ok(CommandEvent::Exit(exit)) => {
                status.exit = Some(exit);
                break Ok(status);
            }
            Err(failure) => break Err(failure),
        }
    };
    // Flush after a failure too, so that the caller sees all that the command printed.
    terminal.finish(&mut |text| output.push(text));
    result
}

fn has_fork_error(chunk: &[u8]) -> bool {
    let start = chunk.len().saturating_sub(FORK_ERROR_WINDOW);
    let tail = String::from_utf8_lossy(&chunk[start..]);
    FORK_ERRORS.iter().any(|error| tail.contains(error))
}

fn report_exit(exit: &Exit, process_id: &str, timeout_ms: u64, output: &mut Output) -> ToolOutcome {
    let summary = describe_exit(exit);
    if exit.timed_out {
        output.note(format!(
            "[The command timed out after {timeout_ms} ms and was killed. Raise \
             timeout_ms, or set background to true]"
        ));
    } else if exit.code != Some(0) || exit.oom_killed {
        output.note(format!("[{summary}]"));
    } else if output.is_empty() {
        output.note(format!("[no output; {summary}]"));
    }
    let mut data = json!({
        "exit_code": exit_code(exit),
        "timed_out": exit.timed_out,
        "signal": exit.signal,
        "oom_killed": exit.oom_killed,
        "cpu_time_ms": exit.cpu_time_ms,
        "peak_memory_bytes": exit.peak_memory_bytes,
    });
    if exit.left_children {
        output.note(format!(
            "[What it started still runs, as process {process_id}]"
        ));
        data["process_id"] = process_id.into();
    }
    ToolOutcome {
        usage: exit.into(),
        ..ToolOutcome::new(summary, data)
    }
}

fn report_background_start(process_id: &str, output: &mut Output) -> ToolOutcome {
    output.note(format!(
        "Started process {process_id} in the background. The process tool reads, \
         writes to and kills it."
    ));
    let data = json!({"exit_code": null, "timed_out": false, "process_id": process_id});
    ToolOutcome::new(format!("started {process_id}"), data)
}

/// Notes the connections that the egress gateway has denied, because programs rarely report the cause.
pub(super) fn note_network_denials(context: &Context, since: Instant, output: &mut Output) {
    let refusals = context.sandbox.gateway.refused_since(since);
    for refusal in &refusals {
        output.note(format!("[Network: {}]", refusal.message));
    }
    let mut endpoints = refusals
        .iter()
        .filter_map(|refusal| refusal.endpoint.as_ref());
    if !refusals.is_empty()
        && let Some(Ok(forge)) = context.spec.tools.git.as_ref().map(Forge::new)
        && endpoints.any(|endpoint| forge.has_host(&endpoint.host))
    {
        output.note(FORGE_NOTE);
    }
}

/// Notes the sandbox's process limit if the command probably hit it.
fn note_process_limit(context: &Context, command: &CommandStatus, output: &mut Output) {
    let Some(limit) = context.sandbox.spec.machine.pids else {
        return;
    };
    // Tasks are counted after the command, and any that failed with it, have exited. So the count can be below the
    // limit.
    let near_limit = command
        .exit
        .is_some_and(|exit| u64::from(exit.tasks) >= limit - limit / 8);
    if command.fork_failed || near_limit {
        output.note(format!(
            "[The sandbox may have {limit} processes and threads at once. The process \
             tool lists and kills commands]"
        ));
    }
}

/// Notes that the script ran with `sh`, unless the profile chose the shell.
fn note_shell_fallback(context: &Context, daemon: &Daemon, output: &mut Output) {
    if context.sandbox.spec.machine.shell.is_none() && !daemon.facts.shell.ends_with("/bash") {
        output.note("[Ran with sh: the sandbox has no bash]");
    }
}

/// The exit code as a shell reports it: 128 plus the signal for a killed command. A command that timed out has none.
pub(super) fn exit_code(exit: &Exit) -> Option<i32> {
    if exit.timed_out {
        return None;
    }
    let signal_code = exit.signal.map(|signal| signal.saturating_add(128));
    exit.code.or(signal_code)
}
