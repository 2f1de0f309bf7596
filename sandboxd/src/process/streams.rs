//! The pipes or the terminal between the daemon and a command.

use std::{
    fs::File,
    future::poll_fn,
    io,
    os::fd::OwnedFd,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use rustix::{
    buffer::spare_capacity,
    io::Errno,
    pipe::PipeFlags,
    pty::OpenptFlags,
    termios::{LocalModes, Winsize},
};
use sandboxd_proto::{
    daemon::{StartRequest, TerminalSize, start_response::Event},
    transport::CHUNK,
};
use tokio::io::{Interest, unix::AsyncFd};

/// More than a terminal can hold unread.
const TERMINAL_BACKLOG: u64 = 256 * 1024;

type End = Arc<AsyncFd<OwnedFd>>;

pub(super) struct Streams {
    /// The command's standard input, output and error.
    pub theirs: Vec<OwnedFd>,
    pub input: Option<Input>,
    pub outputs: Outputs,
}

impl Streams {
    /// They belong to `owner`, who could not otherwise open `/dev/stdout`.
    pub(super) fn open(request: &StartRequest, owner: Option<u32>) -> io::Result<Self> {
        let streams = request
            .terminal
            .map_or_else(|| Self::pipes(request), Self::terminal)?;
        if let Some(owner) = owner {
            for descriptor in &streams.theirs[usize::from(streams.input.is_none())..] {
                give(descriptor, owner);
            }
        }
        Ok(streams)
    }

    fn pipes(request: &StartRequest) -> io::Result<Self> {
        let pipe = || rustix::pipe::pipe_with(PipeFlags::CLOEXEC);
        let (stdin, input) = if request.stdin {
            let (theirs, ours) = pipe()?;
            (
                theirs,
                Some(Input {
                    end: watch(ours, Interest::WRITABLE)?,
                    terminal: false,
                }),
            )
        } else {
            (File::open("/dev/null")?.into(), None)
        };
        let (ours, stdout) = pipe()?;
        let mut ends = vec![Output {
            end: watch(ours, Interest::READABLE)?,
            event: Event::Stdout,
        }];
        let stderr = if request.merge_output {
            stdout.try_clone()?
        } else {
            let (ours, stderr) = pipe()?;
            ends.push(Output {
                end: watch(ours, Interest::READABLE)?,
                event: Event::Stderr,
            });
            stderr
        };
        Ok(Self {
            theirs: vec![stdin, stdout, stderr],
            input,
            outputs: Outputs {
                ends,
                terminal: false,
            },
        })
    }

    fn terminal(size: TerminalSize) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&ours)?;
        let theirs = rustix::pty::ioctl_tiocgptpeer(&ours, flags)?;
        let input = Input {
            end: watch(ours, Interest::READABLE | Interest::WRITABLE)?,
            terminal: true,
        };
        input.resize(size)?;
        Ok(Self {
            theirs: vec![theirs.try_clone()?, theirs.try_clone()?, theirs],
            outputs: Outputs {
                ends: vec![Output {
                    end: input.end.clone(),
                    event: Event::Stdout,
                }],
                terminal: true,
            },
            input: Some(input),
        })
    }
}

/// The daemon's file calls run as the sandbox's user, who may not give a file away. This thread is root for a moment.
fn give(descriptor: &OwnedFd, owner: u32) {
    let user = nix::unistd::setfsuid(nix::unistd::ROOT);
    if user.as_raw() != owner {
        let _ = std::os::unix::fs::fchown(descriptor, Some(owner), None);
    }
    nix::unistd::setfsuid(user);
}

#[allow(unsafe_code)]
fn watch(end: OwnedFd, interest: Interest) -> io::Result<End> {
    rustix::io::ioctl_fionbio(&end, true)?;
    // SAFETY: an `OwnedFd` stays open and keeps its number for as long as the `AsyncFd` owns it.
    Ok(Arc::new(unsafe {
        AsyncFd::register_with_interest(end, interest)
    }?))
}

#[derive(Clone)]
pub(super) struct Input {
    end: End,
    pub terminal: bool,
}

impl Input {
    pub(super) async fn write(&self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let mut ready = self.end.writable().await?;
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|end| Ok(rustix::io::write(end, data)?)) {
                data = &data[written?..];
            }
        }
        Ok(())
    }

    /// Whether this is a terminal in canonical mode, which holds input back until the end of each line.
    pub(super) fn buffers_lines(&self) -> bool {
        rustix::termios::tcgetattr(&self.end)
            .is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
    }

    pub(super) fn resize(&self, size: TerminalSize) -> io::Result<()> {
        let fit = |length: u32| length.try_into().unwrap_or(u16::MAX);
        let size = Winsize {
            ws_row: fit(size.rows),
            ws_col: fit(size.columns),
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        Ok(rustix::termios::tcsetwinsize(&self.end, size)?)
    }
}

struct Output {
    end: End,
    event: fn(Bytes) -> Event,
}

impl Output {
    /// Empty at the end of the stream, which a terminal reports as an error.
    fn read(&self) -> io::Result<Bytes> {
        let mut data = Vec::with_capacity(CHUNK);
        match rustix::io::read(&self.end, spare_capacity(&mut data)) {
            Err(Errno::AGAIN) => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(data.into()),
        }
    }

    fn poll_read(&self, context: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        loop {
            let mut ready = ready!(self.end.poll_read_ready(context))?;
            if let Ok(data) = ready.try_io(|_| self.read()) {
                return Poll::Ready(data);
            }
        }
    }
}

pub(super) struct Outputs {
    ends: Vec<Output>,
    terminal: bool,
}

impl Outputs {
    /// The next piece of output. It never comes once all have closed. Dropping the future loses nothing.
    pub(super) async fn next(&mut self) -> Event {
        poll_fn(|context| {
            for _ in 0..self.ends.len() {
                // They take turns, so that a flood on one does not starve the other.
                self.ends.rotate_left(1);
                match self.ends[0].poll_read(context) {
                    Poll::Ready(Ok(data)) if !data.is_empty() => {
                        return Poll::Ready((self.ends[0].event)(data));
                    }
                    Poll::Ready(_) => drop(self.ends.remove(0)),
                    Poll::Pending => {}
                }
            }
            Poll::Pending
        })
        .await
    }

    /// What has been written and not yet read, and no more, however fast a child goes on writing.
    pub(super) fn drain(&self) -> Vec<Event> {
        let mut events = Vec::new();
        for output in &self.ends {
            let mut left = if self.terminal {
                TERMINAL_BACKLOG
            } else {
                rustix::io::ioctl_fionread(&output.end).unwrap_or(0)
            };
            while left > 0 {
                let Some(data) = output.read().ok().filter(|data| !data.is_empty()) else {
                    break;
                };
                left = left.saturating_sub(data.len() as u64);
                events.push((output.event)(data));
            }
        }
        events
    }
}
