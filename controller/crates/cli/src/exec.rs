//! The `run`, `exec` and `shell` commands.

use std::{convert::Infallible, future::pending, io, os::unix::ffi::OsStringExt, time::Duration};

use futures_util::{
    StreamExt,
    stream::{self, SelectAll},
};
use sandboxctl_sandbox::Backends;
use sandboxctl_server::client::{Client, warn_once};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        ControlRequest, CreateRequest, ExecRequest, ExecResponse, control_request::Action,
    },
    daemon::{
        Exit, ResizeRequest, SignalRequest, StartRequest, WriteInputRequest, start_response::Event,
    },
};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tonic::Streaming;

use crate::{
    args::{Exec, Run},
    bar::Bar,
    display, sandboxes,
    terminal::{self, OutputChunk, Printer, RawMode},
};

const EXIT_TIMED_OUT: u8 = 124;
/// The exit code for a failure of `sandboxctl` itself, as opposed to the command that it runs.
pub(crate) const EXIT_CLI_FAILURE: u8 = 125;
const EXIT_NOT_EXECUTABLE: u8 = 126;
const EXIT_NOT_FOUND: u8 = 127;
/// How many bytes of each output stream `--json` keeps.
const MAX_CAPTURED: usize = 64 << 20;
/// How long to wait for the controller to accept a forwarded signal.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);
const TRIAL_TIMEOUT_MS: u64 = 30_000;

pub(crate) async fn run(client: &Client, backends: &Backends, args: Run) -> Result<u8> {
    let base = CreateRequest {
        ephemeral: true,
        ..Default::default()
    };
    let created = sandboxes::create(client, backends, args.options, base, &Bar::reporter()).await?;
    let interactive = !terminal::is_in_background();
    let command = Exec {
        id: created.id.clone(),
        interactive,
        tty: interactive && terminal::is_interactive(),
        timeout: args.timeout,
        argv: args.argv,
        ..Exec::default()
    };
    let code = exec(Ok(client.clone()), command).await;
    if let Err(failure) = sandboxes::remove(client, created.id).await
        && code != EXIT_CLI_FAILURE
    {
        display::error(&failure);
    }
    Ok(code)
}

pub(crate) async fn shell(client: &Client, id: String, user: Option<String>) -> u8 {
    let command = Exec {
        id,
        user,
        interactive: true,
        tty: terminal::is_interactive(),
        ..Exec::default()
    };
    exec(Ok(client.clone()), command).await
}

/// Runs a command, reports how it ended, and returns the exit code.
///
/// `client` is a `Result` so that `--json` reports a failure to connect like any other failure.
pub(crate) async fn exec(client: Result<Client>, args: Exec) -> u8 {
    let mut captured = args.json.then(CapturedOutput::default);
    let outcome = match client {
        Ok(client) => run_process(&client, args, captured.as_mut()).await,
        Err(failure) => Err(failure),
    };
    match captured {
        Some(captured) => captured.print_json(&outcome),
        None => report_outcome(&outcome),
    }
    exit_code(&outcome)
}

fn report_outcome(outcome: &Result<Exit>) {
    match outcome {
        Ok(exit) if exit.timed_out => {
            display::notice("error: the command timed out and was killed");
        }
        Ok(exit) if exit.oom_killed => {
            display::notice("note: the sandbox ran out of memory, and the kernel killed a process");
        }
        Ok(_) => {}
        Err(failure) => display::error(failure),
    }
}

fn exit_code(outcome: &Result<Exit>) -> u8 {
    match outcome {
        Ok(exit) if exit.timed_out => EXIT_TIMED_OUT,
        Ok(exit) => match (exit.code, exit.signal) {
            (Some(code), _) => code as u8,
            (None, Some(signal)) => signal.saturating_add(128) as u8,
            (None, None) => EXIT_CLI_FAILURE,
        },
        Err(failure) => match failure.reason {
            Reason::CommandNotFound => EXIT_NOT_FOUND,
            Reason::NotExecutable => EXIT_NOT_EXECUTABLE,
            _ => EXIT_CLI_FAILURE,
        },
    }
}

/// Starts the command, and relays its input, output and signals until it exits.
async fn run_process(
    client: &Client,
    args: Exec,
    captured: Option<&mut CapturedOutput>,
) -> Result<Exit> {
    let sandbox = args.id.clone();
    let interactive = args.interactive;
    let tty = args.tty;
    let request = ExecRequest {
        sandbox: sandbox.clone(),
        command: Some(start_request(args)),
    };
    let mut events = client.commands().exec(request).await?.into_inner();
    let (Event::Started(process_id), _) = next_event(&mut events).await? else {
        return Err(
            Reason::OutcomeUnknown.because("the sandbox did not confirm that the command started")
        );
    };
    let process = RemoteProcess {
        client,
        sandbox,
        process_id,
    };
    let _raw_mode = if tty && interactive {
        RawMode::enter()
    } else {
        None
    };
    tokio::select! {
        biased;
        signal = process.forward_signals(tty) => Ok(Exit { signal: Some(signal?), ..Exit::default() }),
        outcome = receive_output(&mut events, captured) => outcome,
        never = process.forward_input(), if interactive => match never {},
    }
}

fn start_request(args: Exec) -> StartRequest {
    // `TERM` comes first, so that `--env` can override it.
    let mut env = Vec::new();
    if args.tty
        && let Ok(term) = std::env::var("TERM")
    {
        env.push(("TERM".to_owned(), term));
    }
    env.extend(args.env);
    let timeout = args.timeout.unwrap_or_default();
    let argv = args.argv.into_iter().map(|arg| arg.into_vec().into());
    StartRequest {
        argv: argv.collect(),
        cwd: args.cwd.unwrap_or_default(),
        env: env.into_iter().collect(),
        user: args.user.unwrap_or_default(),
        timeout_ms: timeout.as_millis().try_into().unwrap_or(u64::MAX),
        stdin: args.interactive,
        terminal: args.tty.then(terminal::size),
        ..StartRequest::default()
    }
}

/// Runs a script, and fails with its output unless it succeeds.
pub(crate) async fn try_script(client: &Client, sandbox: &str, script: &str) -> Result<()> {
    let command = StartRequest {
        script: Some(script.into()),
        merge_output: true,
        timeout_ms: TRIAL_TIMEOUT_MS,
        ..StartRequest::default()
    };
    let request = ExecRequest {
        sandbox: sandbox.into(),
        command: Some(command),
    };
    let mut events = client.commands().exec(request).await?.into_inner();
    let mut output = Vec::new();
    loop {
        match next_event(&mut events).await?.0 {
            Event::Started(_) => {}
            Event::Stdout(data) | Event::Stderr(data) => output.extend_from_slice(&data),
            Event::Exit(exit) if exit.code == Some(0) => return Ok(()),
            Event::Exit(exit) => {
                return Err(Reason::Setup.because(format!(
                    "`{script}` exited with {}: {}",
                    exit_code(&Ok(exit)),
                    String::from_utf8_lossy(&output).trim()
                )));
            }
        }
    }
}

/// Returns the next event, and the rest of the response that carried it.
async fn next_event(events: &mut Streaming<ExecResponse>) -> Result<(Event, ExecResponse)> {
    let mut response = events.message().await?.unwrap_or_default();
    match response.event.take().and_then(|wrapper| wrapper.event) {
        Some(event) => Ok((event, response)),
        None => Err(Reason::OutcomeUnknown
            .because("the controller did not report the command's exit status")),
    }
}

/// Prints or captures the command's output until it exits.
async fn receive_output(
    events: &mut Streaming<ExecResponse>,
    mut captured: Option<&mut CapturedOutput>,
) -> Result<Exit> {
    let printer = Printer::start();
    let mut history_warning = None;
    let outcome = loop {
        let event = tokio::select! {
            event = next_event(events) => event,
            // `finish` returns the write error below.
            () = printer.failed() => break Ok(Exit::default()),
        };
        let chunk = match event {
            Ok((Event::Stdout(data), _)) => OutputChunk::Stdout(data),
            Ok((Event::Stderr(data), _)) => OutputChunk::Stderr(data),
            Ok((Event::Started(_), _)) => continue,
            Ok((Event::Exit(exit), response)) => {
                history_warning = response.history_warning;
                if captured.is_none() && exit.code != Some(0) {
                    for refusal in response.refusals {
                        let note = format!("note: {refusal}\n");
                        printer.print(OutputChunk::Stderr(note.into())).await;
                    }
                }
                break Ok(exit);
            }
            Err(failure) => break Err(failure),
        };
        match &mut captured {
            Some(captured) => captured.push(chunk),
            None => printer.print(chunk).await,
        }
    };
    let printed = printer.finish().await;
    if let Some(warning) = history_warning {
        warn_once(&warning);
    }
    match printed {
        Ok(()) => outcome,
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Exit {
            signal: Some(libc::SIGPIPE),
            ..Exit::default()
        }),
        Err(error) => Err(Failure::io("write the output", error)),
    }
}

/// A command that is running in a sandbox.
struct RemoteProcess<'a> {
    client: &'a Client,
    sandbox: String,
    process_id: String,
}

impl RemoteProcess<'_> {
    /// Returns whether the action was accepted. A command that has exited or closed its input accepts no more, which
    /// is not a failure.
    async fn send(&self, action: Action) -> bool {
        let request = ControlRequest {
            sandbox: self.sandbox.clone(),
            action: Some(action),
        };
        self.client.commands().control(request).await.is_ok()
    }

    async fn forward_input(&self) -> Infallible {
        let mut chunks = terminal::read_stdin();
        loop {
            let data = chunks.recv().await;
            let close = data.is_none();
            let input = WriteInputRequest {
                process_id: self.process_id.clone(),
                data: data.unwrap_or_default(),
                close,
            };
            let accepted = self.send(Action::Input(input)).await;
            if close || !accepted {
                return pending().await;
            }
        }
    }

    /// Forwards window size changes and the first termination signal. Returns the second one, so that the user can
    /// end a command that ignores signals.
    async fn forward_signals(&self, tty: bool) -> Result<i32> {
        let mut numbers = vec![libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
        if tty {
            numbers.push(libc::SIGWINCH);
        }
        let mut signals = SelectAll::new();
        for number in numbers {
            let mut listener = signal(SignalKind::from_raw(number))
                .map_err(|error| Failure::io("install signal handlers", error))?;
            let deliveries = stream::poll_fn(move |context| listener.poll_recv(context));
            signals.push(deliveries.map(move |()| number));
        }
        let mut already_signalled = false;
        while let Some(signal) = signals.next().await {
            let process_id = self.process_id.clone();
            let action = if signal == libc::SIGWINCH {
                let size = Some(terminal::size());
                Action::Resize(ResizeRequest { process_id, size })
            } else if already_signalled {
                return Ok(signal);
            } else {
                already_signalled = true;
                Action::Signal(SignalRequest { process_id, signal })
            };
            let _ = tokio::time::timeout(SIGNAL_TIMEOUT, self.send(action)).await;
        }
        pending().await
    }
}

/// The output that `--json` collects.
#[derive(Default)]
struct CapturedOutput {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    dropped_bytes: usize,
}

impl CapturedOutput {
    fn push(&mut self, chunk: OutputChunk) {
        let (buffer, data) = match chunk {
            OutputChunk::Stdout(data) => (&mut self.stdout, data),
            OutputChunk::Stderr(data) => (&mut self.stderr, data),
        };
        let length = data.len().min(MAX_CAPTURED - buffer.len());
        buffer.extend_from_slice(&data[..length]);
        self.dropped_bytes += data.len() - length;
    }

    fn print_json(&self, outcome: &Result<Exit>) {
        let exit = outcome.as_ref().copied().unwrap_or_default();
        let error = outcome.as_ref().err().map(display::failure_json);
        display::json(&json!({
            "stdout": String::from_utf8_lossy(&self.stdout),
            "stderr": String::from_utf8_lossy(&self.stderr),
            "exit_code": exit.code,
            "signal": exit.signal,
            "timed_out": exit.timed_out,
            "oom_killed": exit.oom_killed,
            "cpu_time_ms": exit.cpu_time_ms,
            "peak_memory_bytes": exit.peak_memory_bytes,
            "dropped_bytes": self.dropped_bytes,
            "error": error,
        }));
    }
}
