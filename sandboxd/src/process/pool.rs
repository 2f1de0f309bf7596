//! The daemon's side of its supervisors: starting them ahead of time, using one, and taking it back.

use std::{
    collections::BTreeSet,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::{Command, Stdio},
    sync::Mutex,
    time::Duration,
};

use nix::{sys::signal::Signal, unistd::Pid};
use prost::Message;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    time,
};

use super::{
    tree,
    wire::{Launch, MAX_DESCRIPTORS, Report},
};
use crate::lock;

/// How many may stay idle for long. More stay for `SURPLUS_LINGERS`, so that a burst of calls reuses them.
const SPARES: usize = 2;
const SURPLUS_LINGERS: Duration = Duration::from_secs(2);
/// How long a tree has to end on SIGTERM.
const GRACE: Duration = Duration::from_millis(500);
/// A process that sleeps in the kernel cannot be killed, and is not waited for beyond this.
const PATIENCE: Duration = Duration::from_secs(5);

static IDLE: Mutex<Vec<(Supervisor, time::Instant)>> = Mutex::new(Vec::new());
/// Every supervisor. Any other child of the daemon was left by one that was killed.
static KNOWN: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());

pub(super) struct Supervisor {
    pid: Pid,
    socket: UnixStream,
    /// The wait status of the command, once it has ended.
    pub status: Option<i32>,
    /// Nothing of the command is left.
    pub empty: bool,
    /// The supervisor itself was killed.
    pub lost: bool,
}

/// Has a supervisor ready for the next command, where one can be started.
pub(super) fn prepare() {
    let mut idle = lock(&IDLE);
    if idle.is_empty() {
        idle.extend(Supervisor::start().map(|spare| (spare, time::Instant::now())));
    }
}

pub(super) fn supervisors() -> BTreeSet<Pid> {
    lock(&KNOWN).clone()
}

/// For the daemon's own end. Commands have as long to end as they have after a timeout.
pub(crate) async fn end_all() {
    tree::terminate(Pid::this());
    let give_up = time::Instant::now() + GRACE;
    while lock(&IDLE).len() < lock(&KNOWN).len() && time::Instant::now() < give_up {
        time::sleep(Duration::from_millis(10)).await;
    }
    tree::kill(Pid::this(), &BTreeSet::new());
}

/// Starts a command. The report says how that went.
pub(super) async fn launch(
    launch: &Launch,
    descriptors: &[OwnedFd],
) -> io::Result<(Supervisor, Report)> {
    let message = launch.encode_to_vec();
    loop {
        let spare = lock(&IDLE).pop();
        let fresh = spare.is_none();
        let mut supervisor = spare.map_or_else(Supervisor::start, |(spare, _)| Ok(spare))?;
        match supervisor.send(&message, descriptors).await {
            Ok(()) => {
                // A command can kill its parent before the parent has reported. It ran, so it is not tried again.
                let report = supervisor.receive().await.unwrap_or(Report::Started(0));
                return Ok((supervisor, report));
            }
            Err(error) if fresh => return Err(error),
            // An earlier command killed this spare.
            Err(_) => {}
        }
    }
}

impl Supervisor {
    fn start() -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("sandboxd")
            .arg("supervise")
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null());
        let pid = Pid::from_raw(command.spawn()?.id() as i32);
        lock(&KNOWN).insert(pid);
        Ok(Self {
            pid,
            socket: UnixStream::from_std(ours)?,
            status: None,
            empty: false,
            lost: false,
        })
    }

    async fn send(&mut self, message: &[u8], descriptors: &[OwnedFd]) -> io::Result<()> {
        self.wake();
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let length = message.len().to_ne_bytes();
        let first_part = || {
            let mut space =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            let parts = [IoSlice::new(&length), IoSlice::new(message)];
            Ok(rustix::net::sendmsg(
                &self.socket,
                &parts,
                &mut control,
                SendFlags::NOSIGNAL,
            )?)
        };
        let sent = self.socket.async_io(Interest::WRITABLE, first_part).await?;
        self.socket
            .write_all(&message[sent.saturating_sub(length.len())..])
            .await
    }

    /// A report is written in one piece, so it is read in one, and dropping this future loses none.
    async fn receive(&mut self) -> Option<Report> {
        let mut report = [0; 5];
        loop {
            match time::timeout(Duration::from_secs(1), self.socket.read(&mut report)).await {
                Ok(length) => {
                    return (length.ok()? == report.len()).then(|| Report::decode(report));
                }
                Err(_) => self.wake(),
            }
        }
    }

    /// SIGSTOP cannot be blocked, and a command may have sent it.
    fn wake(&self) {
        let _ = nix::sys::signal::kill(self.pid, Signal::SIGCONT);
    }

    /// Waits for the next change to `status`, `empty` or `lost`.
    pub(super) async fn advance(&mut self) {
        match self.receive().await {
            Some(Report::Exited(status)) => (self.status, self.empty) = (Some(status), true),
            Some(Report::ExitedLeavingChildren(status)) => self.status = Some(status),
            Some(_) => self.empty = true,
            None => {
                (self.empty, self.lost) = (true, true);
                // Its sockets close a moment before its children pass to the daemon, so look under both.
                let mut known = lock(&KNOWN);
                known.remove(&self.pid);
                tree::kill(Pid::this(), &known);
            }
        }
    }

    /// Ends the command and all of its descendants.
    pub(super) async fn end_tree(&mut self) {
        tree::terminate(self.pid);
        let (mut pause, give_up) = (GRACE, time::Instant::now() + PATIENCE);
        loop {
            self.wake();
            let emptied = async {
                while !self.empty {
                    self.advance().await;
                }
            };
            if time::timeout(pause, emptied).await.is_ok() || time::Instant::now() > give_up {
                return;
            }
            tree::kill(self.pid, &BTreeSet::new());
            pause = Duration::from_millis(50);
        }
    }

    /// Takes back one whose command is gone.
    pub(super) fn release(mut self) {
        if self.lost {
            return;
        }
        (self.status, self.empty) = (None, false);
        let mut idle = lock(&IDLE);
        idle.push((self, time::Instant::now()));
        if idle.len() > SPARES {
            tokio::spawn(async {
                time::sleep(SURPLUS_LINGERS).await;
                let mut idle = lock(&IDLE);
                while idle.len() > SPARES && idle[0].1.elapsed() >= SURPLUS_LINGERS {
                    idle.remove(0);
                }
            });
        }
    }
}

impl Drop for Supervisor {
    /// The process ends when its socket closes.
    fn drop(&mut self) {
        lock(&KNOWN).remove(&self.pid);
    }
}
