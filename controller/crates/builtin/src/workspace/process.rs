//! `process`.

use std::time::{Duration, Instant};

use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::{Daemon, Spec, describe_exit};
use sandboxctl_tools::tool::{
    Clock, Context, DEFAULT_STEP_TIMEOUT, Output, Safety, TerminalText, Tool, ToolMetadata,
    ToolOutcome, count, with_timeout,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{self, KillRequest, ReadOutputRequest, WriteInputRequest},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    bash::{exit_code, note_refusals},
    listed,
};

const MAX_LISTED: usize = 1000;
/// How far back a read looks for what the network refused. It is not known which process asked.
const LATELY: Duration = Duration::from_secs(60);
const MAX_WAIT_MS: u64 = 600_000;
const WAIT_AFTER_WRITE_MS: u64 = 1000;
/// How long a process has to take its input.
const WRITE: Duration = Duration::from_secs(30);

pub(crate) struct Process;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// What to do.
    action: Action,
    /// From the result of bash. Every action but list needs it.
    process_id: Option<String>,
    /// For write: the exact text to send. End a line with "\n". On a terminal, "\u0003" is Ctrl-C.
    input: Option<String>,
    /// For write: ends the input after the text.
    #[serde(default)]
    close_input: bool,
    /// Waits up to this long for the process to end, or to print and fall quiet. By default 1000 after write, else 0.
    #[schemars(range(max = 600_000))]
    wait_ms: Option<u64>,
    /// Reads from this byte of the output. By default, from where the last read ended.
    cursor: Option<u64>,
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
        let description = "Works with what bash left running: background commands, and children of commands that \
            have ended. `list` names them. `read` returns the output since the last read, and whether the process still \
            runs. `write` sends input and then reads. `kill` ends the process and all that it started. To wait for a server \
            or a long job, read with wait_ms in place of sleeping.";
        ToolMetadata::new("process", description, Safety::Execute)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        let wrong =
            |problem: &str, hint: &str| Err(Reason::InvalidInput.because(problem).hint(hint));
        let id = input.process_id.as_deref().unwrap_or_default();
        if input.action != Action::List && id.is_empty() {
            return wrong(
                "this action needs a process_id",
                "the action list names the processes",
            );
        }
        if (input.action == Action::Write) != (input.input.is_some() || input.close_input) {
            return wrong(
                "input and close_input belong to the action write, which needs one of them",
                "add or remove them",
            );
        }
        if input.wait_ms.is_some_and(|wait| wait > MAX_WAIT_MS) {
            return wrong("wait_ms is above 600000", "wait in several calls");
        }
        let (effect, action) = match input.action {
            Action::List => (Effect::Read, "list"),
            Action::Read => (Effect::Read, "read"),
            Action::Write => (Effect::Execute, "write"),
            Action::Kill => (Effect::Execute, "kill"),
        };
        let words: Vec<_> = [action, id]
            .into_iter()
            .filter(|word| !word.is_empty())
            .map(str::to_owned)
            .collect();
        let summary = words.join(" ")
            + &input
                .input
                .as_ref()
                .map(|text| format!(": {text}"))
                .unwrap_or_default();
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
        let all = context
            .daemon()
            .await?
            .list_processes()
            .await?
            .into_inner()
            .processes;
        let process = all
            .iter()
            .find(|process| Some(&process.process_id) == plan.process_id.as_ref())
            .ok_or_else(|| {
                Reason::NotFound
                    .because(format!(
                        "there is no process {:?}",
                        plan.process_id.as_deref().unwrap_or_default()
                    ))
                    .hint("list the processes")
            })?;
        let action = if plan.action == Action::Kill {
            "kill"
        } else {
            "input for"
        };
        Ok(format!(
            "# {action} {}\n{}",
            listed(&process.command),
            plan.input.as_deref().unwrap_or_default()
        ))
    }

    fn run_timeout(&self, plan: &Input) -> Duration {
        DEFAULT_STEP_TIMEOUT + Duration::from_millis(plan.wait_ms.unwrap_or(0))
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (input, daemon) = (permit.into_plan(), context.daemon().await?);
        let (process_id, mut processes) =
            (input.process_id.unwrap_or_default(), daemon.processes());
        match input.action {
            Action::List => return list(&daemon, output).await,
            Action::Read => {}
            Action::Kill => drop(
                processes
                    .kill(KillRequest {
                        process_id: process_id.clone(),
                    })
                    .await?,
            ),
            Action::Write => {
                let data = input.input.unwrap_or_default().into();
                let write = processes.write_input(WriteInputRequest {
                    process_id: process_id.clone(),
                    data,
                    close: input.close_input,
                });
                let timed_out = || {
                    Reason::OutcomeUnknown
                        .because("the process has stopped reading, and took only part of the input")
                        .hint("read its output")
                };
                let write = async { Ok(write.await?) };
                with_timeout(Clock::Sandbox(&context.sandbox), WRITE, write, timed_out).await?;
            }
        }
        let wait_ms = input.wait_ms.unwrap_or(if input.action == Action::Write {
            WAIT_AFTER_WRITE_MS
        } else {
            0
        });
        let read = processes
            .read_output(ReadOutputRequest {
                process_id,
                cursor: input.cursor,
                wait_ms,
            })
            .await?
            .into_inner();
        let gap = if read.dropped > 0 {
            format!("\n[{} bytes were dropped here]\n", read.dropped)
        } else {
            String::new()
        };
        for part in [&read.head[..], gap.as_bytes(), &read.tail] {
            let mut text = TerminalText::default();
            text.push(part, &mut |clean| output.push(clean));
            text.finish(&mut |clean| output.push(clean));
        }
        let process = read.process.unwrap_or_default();
        let news = match read.dropped {
            0 if output.is_empty() => "no new output; ".to_owned(),
            0 => String::new(),
            dropped => format!("{dropped} bytes of output were dropped; "),
        };
        output.note(format!("[{news}{}]", state(&process)));
        if let Some(lately) = Instant::now()
            .checked_sub(LATELY)
            .filter(|_| !read.tail.is_empty())
        {
            note_refusals(context, lately, output);
        }
        let mut data = facts(&process);
        (data["next_cursor"], data["dropped_bytes"]) =
            (read.next_cursor.into(), read.dropped.into());
        Ok(ToolOutcome::new(state(&process), data))
    }
}

async fn list(daemon: &Daemon, output: &mut Output) -> Result<ToolOutcome> {
    let mut processes = daemon.list_processes().await?.into_inner().processes;
    if processes.len() > MAX_LISTED {
        output.note(format!(
            "[The {} oldest are left out]",
            processes.drain(..processes.len() - MAX_LISTED).count()
        ));
    }
    for process in &processes {
        output.push(&format!(
            "{}  {}  {}\n",
            process.process_id,
            state(process),
            listed(&process.command)
        ));
    }
    if processes.is_empty() {
        output.note("No background processes.");
    }
    let data = json!({"processes": processes.iter().map(facts).collect::<Vec<_>>()});
    Ok(ToolOutcome::new(
        count(processes.len() as u64, "process", "processes"),
        data,
    ))
}

fn state(process: &daemon::Process) -> String {
    match (&process.exit, process.running) {
        (None, _) => "running".to_owned(),
        (Some(exit), true) => format!(
            "its children are running; its shell ended with {}",
            describe_exit(exit)
        ),
        (Some(exit), false) => format!("ended: {}", describe_exit(exit)),
    }
}

fn facts(process: &daemon::Process) -> Value {
    json!({
        "process_id": process.process_id,
        "command": process.command,
        "running": process.running,
        "exit_code": process.exit.as_ref().and_then(exit_code),
        "timed_out": process.exit.is_some_and(|exit| exit.timed_out),
    })
}
