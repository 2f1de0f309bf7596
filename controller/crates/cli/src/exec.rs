//! `run`, `exec` and `shell`.

use std::{ffi::OsString, future::pending, io, os::unix::ffi::OsStringExt, time::Duration};

use futures_util::StreamExt;
use sandboxctl_server::client::{Client, warn_once};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        ControlRequest, CreateRequest, ExecRequest, ExecResponse, RemoveRequest,
        control_request::Action,
    },
    daemon::{
        Exit, ResizeRequest, SignalRequest, StartRequest, WriteInputRequest, start_response::Event,
    },
};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tonic::Streaming;

use super::{
    args::{Exec, SandboxOptions},
    bar::Bar,
    display, sandboxes,
    terminal::{self, Piece, Printer, RawMode},
};

const TIMED_OUT: u8 = 124;
pub(super) const OUR_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// How much of each stream `--json` holds.
const MAX_CAPTURED: usize = 64 << 20;

pub(super) async fn run(
    client: &Client,
    options: SandboxOptions,
    timeout: Option<Duration>,
    argv: Vec<OsString>,
) -> Result<u8> {
    let (created, interactive) = (
        sandboxes::create(
            client,
            options,
            CreateRequest {
                ephemeral: true,
                ..Default::default()
            },
            &Bar::reporter(),
        )
        .await?,
        !terminal::is_in_background(),
    );
    let options = Exec {
        id: created.id.clone(),
        interactive,
        tty: interactive && terminal::is_interactive(),
        timeout,
        argv,
        ..Exec::default()
    };
    let code = exec(Ok(client.clone()), options).await;
    match client
        .sandboxes()
        .remove(RemoveRequest {
            sandbox: created.id,
            force: false,
        })
        .await
        .map_err(Failure::from)
    {
        Err(failure) if code != Ok(OUR_FAILURE) => display::complain(&failure),
        _ => {}
    }
    code
}

pub(super) async fn shell(client: &Client, id: String, user: Option<String>) -> Result<u8> {
    exec(
        Ok(client.clone()),
        Exec {
            id,
            user,
            interactive: true,
            tty: terminal::is_interactive(),
            ..Exec::default()
        },
    )
    .await
}

/// Takes the failure to connect too, which `--json` reports like any other.
pub(super) async fn exec(client: Result<Client>, options: Exec) -> Result<u8> {
    let (json, mut captured) = (options.json, Captured::default());
    let ended = async { attend(&client?, options, json.then_some(&mut captured)).await }.await;
    if json {
        captured.print(&ended);
    } else if let Err(failure) = &ended {
        display::complain(failure);
    }
    Ok(match ended {
        Ok(exit) if exit.timed_out => {
            if !json {
                display::tell("error: the command timed out, and was killed");
            }
            TIMED_OUT
        }
        Ok(exit) => {
            if exit.oom_killed && !json {
                display::tell(
                    "note: the sandbox ran out of memory, and the kernel killed a process",
                );
            }
            exit.code
                .or(exit.signal.map(|signal| signal.saturating_add(128)))
                .map_or(OUR_FAILURE, |code| code as u8)
        }
        Err(failure) if failure.reason == Reason::CommandNotFound => NOT_FOUND,
        Err(failure) if failure.reason == Reason::NotExecutable => NOT_EXECUTABLE,
        Err(_) => OUR_FAILURE,
    })
}

async fn attend(client: &Client, options: Exec, captured: Option<&mut Captured>) -> Result<Exit> {
    let Exec {
        id: sandbox,
        interactive,
        tty,
        ..
    } = options;
    let terminal_type = std::env::var("TERM")
        .ok()
        .filter(|_| tty)
        .map(|name| ("TERM".to_owned(), name));
    let command = StartRequest {
        argv: options
            .argv
            .into_iter()
            .map(|word| word.into_vec().into())
            .collect(),
        cwd: options.cwd.unwrap_or_default(),
        env: terminal_type.into_iter().chain(options.env).collect(),
        user: options.user.unwrap_or_default(),
        timeout_ms: options.timeout.map_or(0, |timeout| {
            timeout.as_millis().try_into().unwrap_or(u64::MAX)
        }),
        stdin: interactive,
        terminal: tty.then(terminal::size),
        ..StartRequest::default()
    };
    let mut events = client
        .commands()
        .exec(ExecRequest {
            sandbox: sandbox.clone(),
            command: Some(command),
        })
        .await?
        .into_inner();
    let (Event::Started(process_id), _) = next(&mut events).await? else {
        return Err(
            Reason::OutcomeUnknown.because("the sandbox did not say that the command started")
        );
    };
    let remote = Remote {
        client,
        sandbox,
        process_id,
    };
    let _raw = (tty && interactive).then(RawMode::enter);
    tokio::select! {
        biased;
        signal = remote.pass_signals(tty) => Ok(Exit { signal: Some(signal?), ..Exit::default() }),
        ended = receive(&mut events, captured) => ended,
        never = remote.pass_input(), if interactive => match never {},
    }
}

/// The next event, and the rest of the message that brought it.
async fn next(events: &mut Streaming<ExecResponse>) -> Result<(Event, ExecResponse)> {
    let event = events
        .message()
        .await?
        .and_then(|mut message| Some((message.event.take()?.event?, message)));
    event.ok_or_else(|| {
        Reason::OutcomeUnknown.because("the controller did not say how the command ended")
    })
}

async fn receive(
    events: &mut Streaming<ExecResponse>,
    mut captured: Option<&mut Captured>,
) -> Result<Exit> {
    let printer = Printer::start();
    let mut history_warning = None;
    let ended = loop {
        let piece = match tokio::select! { event = next(events) => event, () = printer.failed() => break Ok(Exit::default()) }
        {
            Ok((Event::Stdout(data), _)) => Piece::Stdout(data),
            Ok((Event::Stderr(data), _)) => Piece::Stderr(data),
            Ok((Event::Started(_), _)) => continue,
            Ok((Event::Exit(exit), message)) => {
                history_warning = message.history_warning;
                if captured.is_none() && exit.code != Some(0) {
                    let note = |words| Piece::Stderr(format!("note: {words}\n").into());
                    for words in message.refusals {
                        printer.print(note(words)).await;
                    }
                }
                break Ok(exit);
            }
            Err(failure) => break Err(failure),
        };
        match &mut captured {
            Some(captured) => captured.keep(piece),
            None => printer.print(piece).await,
        }
    };
    let printed = printer.finish().await;
    if let Some(warning) = history_warning {
        warn_once(&warning);
    }
    match printed {
        Ok(()) => ended,
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Exit {
            signal: Some(libc::SIGPIPE),
            ..Exit::default()
        }),
        Err(error) => Err(Failure::io("write the output", error)),
    }
}

/// A command that runs in a sandbox.
struct Remote<'a> {
    client: &'a Client,
    sandbox: String,
    process_id: String,
}

impl Remote<'_> {
    /// A command that has ended or closed its input takes no more, which is not a failure.
    async fn send(&self, action: Action) -> bool {
        self.client
            .commands()
            .control(ControlRequest {
                sandbox: self.sandbox.clone(),
                action: Some(action),
            })
            .await
            .is_ok()
    }

    async fn pass_input(&self) -> std::convert::Infallible {
        let mut pieces = terminal::input();
        loop {
            let data = pieces.recv().await;
            let (process_id, close) = (self.process_id.clone(), data.is_none());
            if !self
                .send(Action::Input(WriteInputRequest {
                    process_id,
                    data: data.unwrap_or_default(),
                    close,
                }))
                .await
                || close
            {
                return pending().await;
            }
        }
    }

    /// The first signal goes to the command. The second is returned, and ends the command whatever it makes of signals.
    async fn pass_signals(&self, tty: bool) -> Result<i32> {
        let numbers = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT]
            .into_iter()
            .chain(tty.then_some(libc::SIGWINCH));
        let listen = |number| {
            let mut signals = signal(SignalKind::from_raw(number))
                .map_err(|error| Failure::io("catch signals", error))?;
            Ok(
                futures_util::stream::poll_fn(move |context| signals.poll_recv(context))
                    .map(move |()| number),
            )
        };
        let (mut signals, mut warned) = (
            futures_util::stream::select_all(numbers.map(listen).collect::<Result<Vec<_>>>()?),
            false,
        );
        while let Some(signal) = signals.next().await {
            let process_id = self.process_id.clone();
            let action = match signal {
                libc::SIGWINCH => Action::Resize(ResizeRequest {
                    process_id,
                    size: Some(terminal::size()),
                }),
                _ if std::mem::replace(&mut warned, true) => return Ok(signal),
                _ => Action::Signal(SignalRequest { process_id, signal }),
            };
            let _ = tokio::time::timeout(Duration::from_secs(2), self.send(action)).await;
        }
        pending().await
    }
}

#[derive(Default)]
struct Captured {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    dropped: usize,
}

impl Captured {
    fn keep(&mut self, piece: Piece) {
        let (kept, data) = match piece {
            Piece::Stdout(data) => (&mut self.stdout, data),
            Piece::Stderr(data) => (&mut self.stderr, data),
        };
        let room = data.len().min(MAX_CAPTURED - kept.len());
        kept.extend_from_slice(&data[..room]);
        self.dropped += data.len() - room;
    }

    fn print(&self, ended: &Result<Exit>) {
        let exit = ended.as_ref().copied().unwrap_or_default();
        let error = ended.as_ref().err().map(display::failure_json);
        display::json(&json!({
            "stdout": String::from_utf8_lossy(&self.stdout),
            "stderr": String::from_utf8_lossy(&self.stderr),
            "exit_code": exit.code,
            "signal": exit.signal,
            "timed_out": exit.timed_out,
            "oom_killed": exit.oom_killed,
            "dropped_bytes": self.dropped,
            "error": error,
        }));
    }
}
