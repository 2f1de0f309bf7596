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
use sandboxd_proto::{daemon::TerminalSize, transport::CHUNK};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

pub(super) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal()
}

/// A job in the background would be stopped for touching its terminal.
pub(super) fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

pub(super) fn size() -> TerminalSize {
    let size = termios::tcgetwinsize(io::stdout())
        .or_else(|_| termios::tcgetwinsize(io::stdin()))
        .ok()
        .filter(|size| size.ws_row > 0);
    size.map_or(
        TerminalSize {
            rows: 24,
            columns: 80,
        },
        |size| TerminalSize {
            rows: size.ws_row.into(),
            columns: size.ws_col.into(),
        },
    )
}

/// While this lives, every key goes to the sandbox's terminal unread.
pub(super) struct RawMode(Termios);

impl RawMode {
    pub(super) fn enter() -> Option<Self> {
        let before = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)
            .ok()
            .map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// The pieces of standard input, until its end.
pub(super) fn input() -> mpsc::Receiver<Bytes> {
    let (sender, receiver) = mpsc::channel(2);
    thread::spawn(move || {
        let mut buffer = vec![0; 4 * CHUNK];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            if sender
                .blocking_send(Bytes::copy_from_slice(&buffer[..length]))
                .is_err()
            {
                return;
            }
        }
    });
    receiver
}

pub(super) enum Piece {
    Stdout(Bytes),
    Stderr(Bytes),
}

/// Writes on a thread of its own, so that a slow reader keeps no signal from being passed on.
pub(super) struct Printer {
    pieces: mpsc::Sender<Piece>,
    ended: oneshot::Receiver<io::Result<()>>,
}

impl Printer {
    pub(super) fn start() -> Self {
        let ((pieces, mut queue), (end, ended)) = (mpsc::channel(8), oneshot::channel());
        let mut print = move || {
            // Standard output's own buffer would hold back a line that is not finished.
            let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            while let Some(piece) = queue.blocking_recv() {
                match piece {
                    Piece::Stdout(data) => stdout.write_all(&data)?,
                    Piece::Stderr(data) => io::stderr().write_all(&data)?,
                }
            }
            Ok(())
        };
        thread::spawn(move || end.send(print()));
        Self { pieces, ended }
    }

    /// A failure shows in `failed` and `finish`.
    pub(super) async fn print(&self, piece: Piece) {
        let _ = self.pieces.send(piece).await;
    }

    pub(super) async fn failed(&self) {
        self.pieces.closed().await;
    }

    pub(super) async fn finish(self) -> io::Result<()> {
        drop(self.pieces);
        self.ended.await.map_err(io::Error::other)?
    }
}

/// Where this command's user can be asked.
pub(super) struct Prompter {
    terminal: File,
    /// Cancelled once no answer is wanted.
    pub abandoned: CancellationToken,
}

impl Prompter {
    /// A program that runs this command through pipes, or a job in the background, must not take over the user's terminal.
    pub(super) fn open() -> Option<Self> {
        let terminal = File::options()
            .read(true)
            .write(true)
            .open("/dev/tty")
            .ok()?;
        let is_ours = termios::tcgetpgrp(&terminal) == Ok(rustix::process::getpgrp());
        (is_ours && io::stderr().is_terminal()).then(|| Self {
            terminal,
            abandoned: CancellationToken::new(),
        })
    }

    /// One line, or `None` at the end of input.
    pub(super) fn prompt(&self, question: &str) -> io::Result<Option<String>> {
        let (mut reader, mut line) = (BufReader::new(&self.terminal), String::new());
        // Keys that were typed before the question are not an answer to it.
        termios::tcflush(&self.terminal, termios::QueueSelector::IFlush)?;
        ioctl_fionbio(&self.terminal, false)?;
        write!(&self.terminal, "{question}")?;
        ioctl_fionbio(&self.terminal, true)?;
        while !self.abandoned.is_cancelled() {
            match reader.read_line(&mut line) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    thread::sleep(Duration::from_millis(20))
                }
                length => return Ok((length? > 0).then(|| line.trim().to_owned())),
            }
        }
        Err(io::ErrorKind::Interrupted.into())
    }
}
