//! Runs commands in a sandbox: as a stream of events, or as a program that the controller talks to on its standard
//! streams.

use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};
use sandboxctl_host::lock;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Exit, StartRequest, StartResponse, WriteInputRequest, start_response::Event},
    transport::CHUNK,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use crate::Daemon;

/// How much of the end of standard error is kept.
const MAX_STDERR_BYTES: usize = 4000;

/// What a started command does next.
pub enum CommandEvent {
    Stdout(Bytes),
    Stderr(Bytes),
    Exit(Exit),
}

/// The events of a started command. Dropping this only closes the stream.
pub struct CommandEvents {
    process_id: String,
    stream: Streaming<StartResponse>,
}

impl CommandEvents {
    /// The ID as the daemon sent it. The daemon is untrusted, so the ID may be of any length.
    pub fn process_id(&self) -> &str {
        &self.process_id
    }

    /// Waits for the next event. [`CommandEvent::Exit`] is the last, and a stream that ends before it is an error.
    pub async fn next(&mut self) -> Result<CommandEvent> {
        loop {
            match next_event(&mut self.stream).await? {
                Event::Stdout(data) => return Ok(CommandEvent::Stdout(data)),
                Event::Stderr(data) => return Ok(CommandEvent::Stderr(data)),
                Event::Exit(exit) => return Ok(CommandEvent::Exit(exit)),
                Event::Started(_) => {}
            }
        }
    }
}

/// Yields to the runtime, so that a flood of output cannot starve a timeout or a cancellation.
async fn next_event(stream: &mut Streaming<StartResponse>) -> Result<Event> {
    tokio::task::coop::consume_budget().await;
    let message = stream.message().await?;
    message
        .and_then(|message| message.event)
        .ok_or_else(no_exit_status)
}

fn no_exit_status() -> Failure {
    Reason::Unavailable.because("the sandbox did not say how the command ended")
}

/// A running program, which is killed when this is dropped.
pub struct RunningProgram {
    exit: AbortOnDropHandle<Result<Exit>>,
    stderr_tail: Arc<Mutex<Vec<u8>>>,
}

impl RunningProgram {
    /// The end of the program's standard error.
    pub fn stderr_tail(&self) -> String {
        String::from_utf8_lossy(&lock(&self.stderr_tail))
            .trim()
            .into()
    }
}

pub struct ProgramOutput {
    pub stdout: Vec<u8>,
    pub stderr_tail: String,
    pub exit: Exit,
}

impl Daemon {
    /// Starts a command, and returns once the daemon has reported its process ID.
    pub async fn spawn(&self, request: StartRequest) -> Result<CommandEvents> {
        let mut stream = self.processes().start(request).await?.into_inner();
        let Event::Started(process_id) = next_event(&mut stream).await? else {
            return Err(no_exit_status());
        };
        Ok(CommandEvents { process_id, stream })
    }

    /// Starts a program. The returned stream is its standard input and output.
    pub async fn start(&self, request: StartRequest) -> Result<(DuplexStream, RunningProgram)> {
        let request = StartRequest {
            stdin: true,
            ..request
        };
        let mut events = self.spawn(request).await?;
        let process_id = events.process_id().to_owned();
        let mut processes = self.processes();
        let (ours, theirs) = tokio::io::duplex(CHUNK);
        let (mut input, mut output) = tokio::io::split(ours);
        let stderr_tail = Arc::new(Mutex::new(Vec::new()));
        let stderr = stderr_tail.clone();
        let forward_input = async move {
            loop {
                let mut data = BytesMut::with_capacity(CHUNK);
                let close = !input
                    .read_buf(&mut data)
                    .await
                    .is_ok_and(|length| length > 0);
                let request = WriteInputRequest {
                    process_id: process_id.clone(),
                    data: data.freeze(),
                    close,
                };
                // A program may end without reading it all.
                if processes.write_input(request).await.is_err() || close {
                    return std::future::pending().await;
                }
            }
        };
        let forward_output = async move {
            loop {
                match events.next().await? {
                    CommandEvent::Stdout(data) => {
                        // The caller may have stopped reading, and still want the exit status.
                        let _ = output.write_all(&data).await;
                    }
                    CommandEvent::Stderr(data) => {
                        let mut stderr = lock(&stderr);
                        stderr.extend_from_slice(&data);
                        let excess = stderr.len().saturating_sub(MAX_STDERR_BYTES);
                        stderr.drain(..excess);
                    }
                    CommandEvent::Exit(exit) => return Ok(exit),
                }
            }
        };
        let exit = tokio::spawn(async {
            tokio::select! { exit = forward_output => exit, never = forward_input => never }
        });
        Ok((
            theirs,
            RunningProgram {
                exit: AbortOnDropHandle::new(exit),
                stderr_tail,
            },
        ))
    }

    /// Runs a program to its end. Fails if the program prints more than `limit` bytes.
    pub async fn run(
        &self,
        request: StartRequest,
        input: &[u8],
        limit: usize,
    ) -> Result<ProgramOutput> {
        let (stream, mut running) = self.start(request).await?;
        let (output, mut stdin) = tokio::io::split(stream);
        let mut stdout = Vec::new();
        let forward_input = async {
            let _ = stdin.write_all(input).await;
            let _ = stdin.shutdown().await;
            std::future::pending::<()>().await
        };
        let mut output = output.take(limit as u64 + 1);
        tokio::select! { _ = output.read_to_end(&mut stdout) => {}, () = forward_input => {} }
        if stdout.len() > limit {
            return Err(Reason::LimitExceeded
                .because(format!("the program printed more than {} MiB", limit >> 20))
                .hint("ask for less"));
        }
        let exit = (&mut running.exit)
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))??;
        Ok(ProgramOutput {
            stdout,
            stderr_tail: running.stderr_tail(),
            exit,
        })
    }
}

/// How a command ended, in a few words.
pub fn describe_exit(exit: &Exit) -> String {
    let ending = match (exit.code, exit.signal.unwrap_or_default()) {
        _ if exit.timed_out => "timed out".to_owned(),
        _ if exit.supervisor_killed => "killed, because its parent process was".to_owned(),
        (Some(code), _) => format!("exit code {code}"),
        (None, number) => match nix::sys::signal::Signal::try_from(number) {
            Ok(signal) => format!("killed by {signal}"),
            Err(_) => format!("killed by signal {number}"),
        },
    };
    if exit.oom_killed {
        format!("{ending}; the sandbox ran out of memory, and the kernel killed a process")
    } else {
        ending
    }
}

/// One of the helpers that share the daemon's binary.
pub fn helper_program(name: &'static str) -> StartRequest {
    StartRequest {
        argv: vec!["/proc/self/exe".into(), name.into()],
        cwd: "/".into(),
        ..Default::default()
    }
}
