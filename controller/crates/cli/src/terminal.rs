//! The user's terminal and standard streams, for commands that run in a sandbox.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read, Write},
    os::fd::AsFd,
    thread,
    time::Duration,
};

use bytes::Bytes;
use rustix::{
    io::ioctl_fionbio,
    termios::{self, OptionalActions, Termios},
};
use sandboxctl_server::client::text::sanitize_line;
use sandboxd_proto::{Failure, daemon::TerminalSize, transport::CHUNK};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

/// How often a prompt checks for input and for cancellation.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal()
}

/// Whether this process is a background job, which the kernel would stop if it read or changed its terminal.
pub(crate) fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// Returns the size of the user's terminal, or 80 by 24 if it is unknown.
pub(crate) fn size() -> TerminalSize {
    match termios::tcgetwinsize(io::stdout()).or_else(|_| termios::tcgetwinsize(io::stdin())) {
        Ok(size) if size.ws_row > 0 => TerminalSize {
            rows: size.ws_row.into(),
            columns: size.ws_col.into(),
        },
        _ => TerminalSize {
            rows: 24,
            columns: 80,
        },
    }
}

/// Keeps the terminal in raw mode until dropped: keys are neither echoed nor interpreted.
pub(crate) struct RawMode(Termios);

impl RawMode {
    /// Returns `None` if standard input is not a terminal.
    pub(crate) fn enter() -> Option<Self> {
        let original = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Reads standard input on a separate thread. The channel closes at the end of the input.
pub(crate) fn read_stdin() -> mpsc::Receiver<Bytes> {
    let (sender, receiver) = mpsc::channel(2);
    thread::spawn(move || {
        let mut buffer = vec![0; 4 * CHUNK];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            let chunk = Bytes::copy_from_slice(&buffer[..length]);
            if sender.blocking_send(chunk).is_err() {
                return;
            }
        }
    });
    receiver
}

pub(crate) enum OutputChunk {
    Stdout(Bytes),
    Stderr(Bytes),
}

/// Writes output on a separate thread, so that a slow reader cannot delay the forwarding of signals.
pub(crate) struct Printer {
    chunks: mpsc::Sender<OutputChunk>,
    result: oneshot::Receiver<io::Result<()>>,
}

impl Printer {
    pub(crate) fn start() -> Self {
        let (chunks, mut queue) = mpsc::channel(8);
        let (result_sender, result) = oneshot::channel();
        thread::spawn(move || {
            let _ = result_sender.send(write_chunks(&mut queue));
        });
        Self { chunks, result }
    }

    /// Queues a chunk. A write error is reported by `failed` and `finish`.
    pub(crate) async fn print(&self, chunk: OutputChunk) {
        let _ = self.chunks.send(chunk).await;
    }

    /// Completes when a write has failed.
    pub(crate) async fn failed(&self) {
        self.chunks.closed().await;
    }

    /// Waits until all queued chunks are written.
    pub(crate) async fn finish(self) -> io::Result<()> {
        drop(self.chunks);
        self.result.await.map_err(io::Error::other)?
    }
}

fn write_chunks(queue: &mut mpsc::Receiver<OutputChunk>) -> io::Result<()> {
    // `io::stdout()` is line-buffered, and would hold back an unfinished line.
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    while let Some(chunk) = queue.blocking_recv() {
        match chunk {
            OutputChunk::Stdout(data) => stdout.write_all(&data)?,
            OutputChunk::Stderr(data) => io::stderr().write_all(&data)?,
        }
    }
    Ok(())
}

/// Prompts the user on the controlling terminal.
pub(crate) struct Prompter {
    terminal: File,
    /// Cancel this to interrupt a prompt whose answer is no longer needed.
    pub cancel: CancellationToken,
}

impl Prompter {
    /// Returns `None` in a background job, or if another program runs this one through pipes. Neither may take over
    /// the user's terminal.
    pub(crate) fn open() -> Option<Self> {
        let terminal = File::options()
            .read(true)
            .write(true)
            .open("/dev/tty")
            .ok()?;
        let is_foreground = termios::tcgetpgrp(&terminal) == Ok(rustix::process::getpgrp());
        if !is_foreground || !io::stderr().is_terminal() {
            return None;
        }
        Some(Self {
            terminal,
            cancel: CancellationToken::new(),
        })
    }

    /// Asks a question whose answer is no, unless the user types yes.
    ///
    /// `details` are shown first, and must already be escaped.
    pub(crate) fn confirm(&self, details: &str, question: &str) -> sandboxd_proto::Result<bool> {
        let answer = self
            .prompt(&format!("{details}\n{} [y/N] ", sanitize_line(question)))
            .map_err(|error| Failure::io("prompt on the terminal", error))?;
        Ok(matches!(
            answer.unwrap_or_default().to_lowercase().as_str(),
            "y" | "yes"
        ))
    }

    /// Prints `question` and reads one line. Returns `None` at the end of input.
    pub(crate) fn prompt(&self, question: &str) -> io::Result<Option<String>> {
        let mut reader = BufReader::new(&self.terminal);
        let mut line = String::new();
        // Keys that were typed before the question are not an answer to it.
        termios::tcflush(&self.terminal, termios::QueueSelector::IFlush)?;
        ioctl_fionbio(&self.terminal, false)?;
        write!(&self.terminal, "{question}")?;
        ioctl_fionbio(&self.terminal, true)?;
        while !self.cancel.is_cancelled() {
            match reader.read_line(&mut line) {
                Ok(0) => return Ok(None),
                Ok(_) => return Ok(Some(line.trim().to_owned())),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    thread::sleep(POLL_INTERVAL)
                }
                Err(error) => return Err(error),
            }
        }
        Err(io::ErrorKind::Interrupted.into())
    }
}
