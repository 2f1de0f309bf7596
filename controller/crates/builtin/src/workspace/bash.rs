//! `bash`.

use std::time::{Duration, Instant};

use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::{Spec, describe_exit};
use sandboxctl_tools::tool::{
    Context, DEFAULT_STEP_TIMEOUT, Output, Safety, TerminalText, Tool, ToolMetadata, ToolOutcome,
    next,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Exit, StartRequest, TerminalSize, start_response::Event},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const DEFAULT_TIMEOUT_MS: u64 = 120_000;
const MAX_TIMEOUT_MS: u64 = 24 * 3600 * 1000;
/// How long after its timeout the daemon has to report a command's end.
const GRACE: Duration = Duration::from_secs(30);

pub(crate) struct Bash;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The script. It may have several lines.
    command: String,
    /// Kills the command and all that it started after this long. A background command has no timeout unless given one.
    #[schemars(range(min = 1, max = 86_400_000), extend("default" = DEFAULT_TIMEOUT_MS))]
    timeout_ms: Option<u64>,
    /// The folder to run in. By default, the working directory.
    cwd: Option<String>,
    /// Returns at once with a process_id for the process tool. For servers, long jobs and programs that take input.
    #[serde(default)]
    background: bool,
    /// Runs on a terminal. Together with background, this gives an interactive shell or REPL that keeps its state.
    #[serde(default)]
    tty: bool,
}

impl Tool for Bash {
    type Input = Input;
    type Plan = StartRequest;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Runs a shell script in the sandbox. Use it to build, test and run programs; to read, \
            change or find files, prefer read, edit, grep and glob. Each call is a fresh shell: files last, but `cd` and \
            variables do not. Standard input is empty. Returns standard output and error together, without colours or \
            redrawn lines, then the exit code unless it is 0. Long output is shown as its head and tail, and \
            read_tool_result has the rest.";
        ToolMetadata::new("bash", description, Safety::Execute)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if input
            .timeout_ms
            .is_some_and(|timeout| !(1..=MAX_TIMEOUT_MS).contains(&timeout))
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
            subject: Subject::Script(input.command.clone()),
            summary,
        })
    }

    async fn prepare(
        &self,
        input: Input,
        _: &mut Intent,
        context: &Context,
    ) -> Result<StartRequest> {
        Ok(StartRequest {
            script: Some(input.command),
            cwd: input.cwd.unwrap_or_default(),
            timeout_ms: input.timeout_ms.unwrap_or(if input.background {
                0
            } else {
                DEFAULT_TIMEOUT_MS
            }),
            stdin: input.background,
            terminal: input.tty.then_some(TerminalSize {
                rows: 50,
                columns: 200,
            }),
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
        let place = if plan.cwd.is_empty() {
            String::new()
        } else {
            format!("# in {:?}\n", plan.cwd)
        };
        Ok(format!(
            "{place}{}{}",
            if plan.background {
                "# in the background\n"
            } else {
                ""
            },
            plan.script()
        ))
    }

    fn run_timeout(&self, plan: &StartRequest) -> Duration {
        if plan.background {
            DEFAULT_STEP_TIMEOUT
        } else {
            Duration::from_millis(plan.timeout_ms) + GRACE
        }
    }

    async fn run(
        &self,
        permit: Permit<StartRequest>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (request, daemon) = (permit.into_plan(), context.daemon().await?);
        let (background, timeout_ms, start) =
            (request.background, request.timeout_ms, Instant::now());
        let mut events = daemon.processes().start(request).await?.into_inner();
        let (mut text, mut process_id, mut could_not_fork) =
            (TerminalText::default(), String::new(), false);
        let ended = loop {
            match next(&mut events).await.map(|message| message?.event) {
                Ok(Some(Event::Started(id))) => {
                    process_id = id.chars().take(32).collect();
                    if background {
                        break Ok(None);
                    }
                }
                Ok(Some(Event::Stdout(data) | Event::Stderr(data))) => {
                    could_not_fork = could_not_fork || says_it_cannot_fork(&data);
                    text.push(&data, &mut |clean| output.push(clean))
                }
                Ok(Some(Event::Exit(exit))) => break Ok(Some(exit)),
                Ok(None) => {
                    break Err(Reason::Unavailable
                        .because("the sandbox did not say how the command ended"));
                }
                Err(failure) => break Err(failure),
            }
        };
        text.finish(&mut |clean| output.push(clean));
        let ended = ended?;
        let done = match ended {
            Some(exit) => report(exit, &process_id, timeout_ms, output),
            None => {
                output.note(format!(
                    "Started process {process_id} in the background. The process tool reads, writes to and kills it."
                ));
                ToolOutcome::new(
                    format!("started {process_id}"),
                    json!({"exit_code": null, "timed_out": false, "process_id": process_id}),
                )
            }
        };
        note_refusals(context, start, output);
        // The command itself, and any that failed with it, had ended before the count.
        let is_near =
            |pids: &u64| ended.is_some_and(|exit| u64::from(exit.tasks) >= pids - pids / 8);
        if let Some(pids) = context
            .sandbox
            .spec
            .machine
            .pids
            .filter(|pids| could_not_fork || is_near(pids))
        {
            output.note(format!(
                "[The sandbox may have {pids} processes and threads at once. The process tool lists and kills commands]"
            ));
        }
        if context.sandbox.spec.machine.shell.is_none() && !daemon.facts.shell.ends_with("/bash") {
            output.note("[Ran with sh: the sandbox has no bash]");
        }
        Ok(done)
    }
}

/// In the words of bash, dash and BusyBox, none of which names the limit. Such a message comes in a short piece.
fn says_it_cannot_fork(piece: &[u8]) -> bool {
    let end = String::from_utf8_lossy(&piece[piece.len().saturating_sub(200)..]);
    ["fork: retry: ", "fork: Resource temporarily", "Cannot fork"]
        .iter()
        .any(|words| end.contains(words))
}

/// Says what the sandbox's way out has refused, since programs seldom do.
pub(super) fn note_refusals(context: &Context, since: Instant, output: &mut Output) {
    context
        .sandbox
        .gateway
        .refused_since(since)
        .iter()
        .for_each(|words| output.note(format!("[Network: {words}]")));
}

fn report(exit: Exit, process_id: &str, timeout_ms: u64, output: &mut Output) -> ToolOutcome {
    let ending = describe_exit(&exit);
    if exit.timed_out {
        output.note(format!(
            "[The command timed out after {timeout_ms} ms and was killed. Raise timeout_ms, or set background to true]"
        ));
    } else if exit.code != Some(0) || exit.oom_killed {
        output.note(format!("[{ending}]"));
    } else if output.is_empty() {
        output.note(format!("[no output; {ending}]"));
    }
    let mut data = json!({
        "exit_code": exit_code(&exit),
        "timed_out": exit.timed_out,
        "signal": exit.signal,
        "oom_killed": exit.oom_killed,
    });
    if exit.left_children {
        output.note(format!(
            "[What it started still runs, as process {process_id}]"
        ));
        data["process_id"] = process_id.into();
    }
    ToolOutcome::new(ending, data)
}

/// As a shell would report it. A command that timed out has none.
pub(super) fn exit_code(exit: &Exit) -> Option<i32> {
    exit.code
        .or(exit.signal.map(|signal| signal.saturating_add(128)))
        .filter(|_| !exit.timed_out)
}
