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

type SharedFd = Arc<AsyncFd<OwnedFd>>;

pub(super) struct Streams {
    /// The command's standard input, output and error.
    pub child_fds: Vec<OwnedFd>,
    pub input: Option<Input>,
    pub outputs: Outputs,
}

impl Streams {
    /// Opens the streams and gives them to `owner`, who could not otherwise open `/dev/stdout`.
    pub(super) fn open(request: &StartRequest, owner: Option<u32>) -> io::Result<Self> {
        let streams = match request.terminal {
            Some(size) => Self::terminal(size)?,
            None => Self::pipes(request)?,
        };
        if let Some(owner) = owner {
            // Without input, the first descriptor is `/dev/null`, which must keep its owner.
            let first = if streams.input.is_some() { 0 } else { 1 };
            for descriptor in &streams.child_fds[first..] {
                chown_as_root(descriptor, owner);
            }
        }
        Ok(streams)
    }

    fn pipes(request: &StartRequest) -> io::Result<Self> {
        let pipe = || rustix::pipe::pipe_with(PipeFlags::CLOEXEC);
        let (stdin, input) = if request.stdin {
            let (reader, writer) = pipe()?;
            let input = Input {
                fd: register_nonblocking(writer, Interest::WRITABLE)?,
                terminal: false,
            };
            (reader, Some(input))
        } else {
            (File::open("/dev/null")?.into(), None)
        };
        let (ours, stdout) = pipe()?;
        let mut streams = vec![Output {
            fd: register_nonblocking(ours, Interest::READABLE)?,
            event: Event::Stdout,
        }];
        let stderr = if request.merge_output {
            stdout.try_clone()?
        } else {
            let (ours, stderr) = pipe()?;
            streams.push(Output {
                fd: register_nonblocking(ours, Interest::READABLE)?,
                event: Event::Stderr,
            });
            stderr
        };
        Ok(Self {
            child_fds: vec![stdin, stdout, stderr],
            input,
            outputs: Outputs {
                streams,
                terminal: false,
            },
        })
    }

    fn terminal(size: TerminalSize) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&ours)?;
        let peer = rustix::pty::ioctl_tiocgptpeer(&ours, flags)?;
        let input = Input {
            fd: register_nonblocking(ours, Interest::READABLE | Interest::WRITABLE)?,
            terminal: true,
        };
        input.resize(size)?;
        Ok(Self {
            child_fds: vec![peer.try_clone()?, peer.try_clone()?, peer],
            outputs: Outputs {
                streams: vec![Output {
                    fd: input.fd.clone(),
                    event: Event::Stdout,
                }],
                terminal: true,
            },
            input: Some(input),
        })
    }
}

/// Changes a descriptor's owner. File calls run as the sandbox's user, who may not, so this thread is briefly root.
fn chown_as_root(descriptor: &OwnedFd, owner: u32) {
    let user = nix::unistd::setfsuid(nix::unistd::ROOT);
    if user.as_raw() != owner {
        let _ = std::os::unix::fs::fchown(descriptor, Some(owner), None);
    }
    nix::unistd::setfsuid(user);
}

#[allow(unsafe_code)]
fn register_nonblocking(fd: OwnedFd, interest: Interest) -> io::Result<SharedFd> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: an `OwnedFd` stays open and keeps its number for as long as the `AsyncFd` owns it.
    Ok(Arc::new(unsafe {
        AsyncFd::register_with_interest(fd, interest)
    }?))
}

#[derive(Clone)]
pub(super) struct Input {
    fd: SharedFd,
    pub terminal: bool,
}

impl Input {
    pub(super) async fn write(&self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let mut ready = self.fd.writable().await?;
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|fd| Ok(rustix::io::write(fd, data)?)) {
                data = &data[written?..];
            }
        }
        Ok(())
    }

    /// Whether this is a terminal in canonical mode, which holds input back until the end of each line.
    pub(super) fn is_canonical(&self) -> bool {
        rustix::termios::tcgetattr(&self.fd)
            .is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
    }

    pub(super) fn resize(&self, size: TerminalSize) -> io::Result<()> {
        let clamp = |length: u32| length.try_into().unwrap_or(u16::MAX);
        let size = Winsize {
            ws_row: clamp(size.rows),
            ws_col: clamp(size.columns),
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        Ok(rustix::termios::tcsetwinsize(&self.fd, size)?)
    }
}

struct Output {
    fd: SharedFd,
    event: fn(Bytes) -> Event,
}

impl Output {
    /// Returns no bytes at the end of the stream, which a terminal reports as an error.
    fn read(&self) -> io::Result<Bytes> {
        let mut data = Vec::with_capacity(CHUNK);
        match rustix::io::read(&self.fd, spare_capacity(&mut data)) {
            Err(Errno::AGAIN) => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(data.into()),
        }
    }

    fn poll_read(&self, context: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        loop {
            let mut ready = ready!(self.fd.poll_read_ready(context))?;
            if let Ok(data) = ready.try_io(|_| self.read()) {
                return Poll::Ready(data);
            }
        }
    }
}

pub(super) struct Outputs {
    streams: Vec<Output>,
    terminal: bool,
}

impl Outputs {
    /// Returns the next chunk of output, and stays pending once all streams have closed. Cancel-safe.
    pub(super) async fn next(&mut self) -> Event {
        poll_fn(|context| {
            for _ in 0..self.streams.len() {
                // The streams take turns, so that a flood on one does not starve the other.
                self.streams.rotate_left(1);
                match self.streams[0].poll_read(context) {
                    Poll::Ready(Ok(data)) if !data.is_empty() => {
                        return Poll::Ready((self.streams[0].event)(data));
                    }
                    Poll::Ready(_) => {
                        self.streams.remove(0);
                    }
                    Poll::Pending => {}
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Reads the output that is buffered now and no more, however fast a child keeps writing.
    pub(super) fn drain(&self) -> Vec<Event> {
        let mut events = Vec::new();
        for output in &self.streams {
            let mut remaining = if self.terminal {
                TERMINAL_BACKLOG
            } else {
                rustix::io::ioctl_fionread(&output.fd).unwrap_or(0)
            };
            while remaining > 0 {
                let data = match output.read() {
                    Ok(data) if !data.is_empty() => data,
                    _ => break,
                };
                remaining = remaining.saturating_sub(data.len() as u64);
                events.push((output.event)(data));
            }
        }
        events
    }
}
