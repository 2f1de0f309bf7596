//! The pool of supervisor processes: starts them ahead of time, sends them commands, and reuses them.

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
use sandboxd_proto::usage::ResourceUsage;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    time,
};

use super::{
    protocol::{Launch, MAX_DESCRIPTORS, Report, Rusage},
    tree, usage,
};
use crate::lock;

/// How many supervisors stay idle indefinitely. More stay for `SURPLUS_IDLE_TIMEOUT`, so that a burst of calls reuses
/// them.
const MAX_IDLE: usize = 2;
const SURPLUS_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a process tree has to exit after SIGTERM.
pub(crate) const GRACE_PERIOD: Duration = Duration::from_millis(500);
/// How long to wait for a killed tree. A process in uninterruptible sleep cannot be killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// A supervisor is not reused after a larger launch. A command's peak memory starts at its supervisor's, so each later
/// command would report the memory that this launch took.
const MAX_REUSABLE_LAUNCH: usize = 256 * 1024;

/// Oldest first.
static IDLE: Mutex<Vec<IdleSupervisor>> = Mutex::new(Vec::new());
/// Every live supervisor. Any other child of the daemon is an orphan of a supervisor that was killed.
static SUPERVISOR_PIDS: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());

struct IdleSupervisor {
    supervisor: Supervisor,
    since: time::Instant,
}

/// The daemon's handle to one supervisor process.
pub(super) struct Supervisor {
    pid: Pid,
    socket: UnixStream,
    /// The wait status of the command, once it has ended.
    pub status: Option<i32>,
    /// The command and all of its descendants have exited.
    pub tree_empty: bool,
    /// The supervisor itself was killed.
    pub killed: bool,
    /// What the command's processes that have exited have used.
    usage: Rusage,
    reusable: bool,
}

/// Starts a supervisor for the next command, unless one is idle. If that fails, the next launch tries again.
pub(super) fn prewarm() {
    let mut idle = lock(&IDLE);
    if idle.is_empty()
        && let Ok(supervisor) = Supervisor::start()
    {
        idle.push(IdleSupervisor {
            supervisor,
            since: time::Instant::now(),
        });
    }
}

pub(super) fn supervisors() -> BTreeSet<Pid> {
    lock(&SUPERVISOR_PIDS).clone()
}

/// Terminates every command at shutdown, and kills those that have not ended after `grace_period`.
pub(crate) async fn terminate_all(grace_period: Duration) {
    tree::terminate(Pid::this());
    let deadline = time::Instant::now() + grace_period;
    while lock(&IDLE).len() < lock(&SUPERVISOR_PIDS).len() && time::Instant::now() < deadline {
        time::sleep(Duration::from_millis(10)).await;
    }
    tree::kill(Pid::this(), &BTreeSet::new());
}

/// Starts a command. The report says whether it started.
pub(super) async fn launch(
    launch: &Launch,
    descriptors: &[OwnedFd],
) -> io::Result<(Supervisor, Report)> {
    let message = launch.encode_to_vec();
    loop {
        let spare = lock(&IDLE).pop();
        let is_new = spare.is_none();
        let mut supervisor = match spare {
            Some(idle) => idle.supervisor,
            None => Supervisor::start()?,
        };
        match supervisor.send(&message, descriptors).await {
            Ok(()) => {
                // A command can kill its parent before the parent has reported. It ran, so it is not tried again.
                let report = supervisor.receive().await.unwrap_or(Report::Started(0));
                return Ok((supervisor, report));
            }
            Err(error) if is_new => return Err(error),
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
        lock(&SUPERVISOR_PIDS).insert(pid);
        Ok(Self {
            pid,
            socket: UnixStream::from_std(ours)?,
            status: None,
            tree_empty: false,
            killed: false,
            usage: Rusage::ZERO,
            reusable: true,
        })
    }

    async fn send(&mut self, message: &[u8], descriptors: &[OwnedFd]) -> io::Result<()> {
        self.wake();
        self.reusable = message.len() <= MAX_REUSABLE_LAUNCH;
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let length = message.len().to_ne_bytes();
        let send_with_descriptors = || {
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
        let sent = self
            .socket
            .async_io(Interest::WRITABLE, send_with_descriptors)
            .await?;
        self.socket
            .write_all(&message[sent.saturating_sub(length.len())..])
            .await
    }

    /// Returns the next report, or `None` if the supervisor is gone. Cancel-safe: a report is written and read in one
    /// piece.
    async fn receive(&mut self) -> Option<Report> {
        let mut report = [0; Report::BYTES];
        loop {
            match time::timeout(Duration::from_secs(1), self.socket.read(&mut report)).await {
                Ok(Ok(length)) if length == report.len() => return Some(Report::decode(report)),
                Ok(_) => return None,
                Err(_) => self.wake(),
            }
        }
    }

    /// Resumes the supervisor, in case a command sent it SIGSTOP, which cannot be blocked.
    fn wake(&self) {
        let _ = nix::sys::signal::kill(self.pid, Signal::SIGCONT);
    }

    /// Waits for the next change to `status`, `tree_empty` or `killed`.
    pub(super) async fn next_report(&mut self) {
        match self.receive().await {
            Some(Report::Exited(status, usage)) => {
                self.add_usage(usage);
                self.status = Some(status);
                self.tree_empty = true;
            }
            Some(Report::ExitedLeavingChildren(status, usage)) => {
                self.add_usage(usage);
                self.status = Some(status);
            }
            Some(Report::Empty(usage)) => {
                self.add_usage(usage);
                self.tree_empty = true;
            }
            Some(_) => self.tree_empty = true,
            None => {
                self.tree_empty = true;
                self.killed = true;
                // The supervisor's socket closes just before its children are reparented to the daemon. Removing it
                // from the set makes the kill cover them in either place.
                let mut known = lock(&SUPERVISOR_PIDS);
                known.remove(&self.pid);
                tree::kill(Pid::this(), &known);
            }
        }
    }

    fn add_usage(&mut self, usage: Rusage) {
        self.usage.add(usage);
        usage::add_reaped(usage);
    }

    /// What the command has used. That is unknown until it has been reaped, and if its supervisor was killed.
    pub(super) fn usage(&self) -> ResourceUsage {
        if self.killed || self.status.is_none() {
            return ResourceUsage::default();
        }
        self.usage.into()
    }

    /// Sends SIGTERM to the command and its descendants, then SIGKILL after the grace period.
    pub(super) async fn terminate_tree(&mut self) {
        tree::terminate(self.pid);
        let mut pause = GRACE_PERIOD;
        let deadline = time::Instant::now() + KILL_TIMEOUT;
        loop {
            self.wake();
            let emptied = async {
                while !self.tree_empty {
                    self.next_report().await;
                }
            };
            if time::timeout(pause, emptied).await.is_ok() || time::Instant::now() > deadline {
                return;
            }
            tree::kill(self.pid, &BTreeSet::new());
            pause = Duration::from_millis(50);
        }
    }

    /// Returns the supervisor to the pool, once its command's tree is empty.
    pub(super) fn release(mut self) {
        if self.killed || !self.reusable {
            return;
        }
        self.usage = Rusage::ZERO;
        self.status = None;
        self.tree_empty = false;
        let mut idle = lock(&IDLE);
        idle.push(IdleSupervisor {
            supervisor: self,
            since: time::Instant::now(),
        });
        if idle.len() > MAX_IDLE {
            tokio::spawn(async {
                time::sleep(SURPLUS_IDLE_TIMEOUT).await;
                let mut idle = lock(&IDLE);
                while idle.len() > MAX_IDLE && idle[0].since.elapsed() >= SURPLUS_IDLE_TIMEOUT {
                    idle.remove(0);
                }
            });
        }
    }
}

impl Drop for Supervisor {
    /// The supervisor process exits when its socket closes.
    fn drop(&mut self) {
        lock(&SUPERVISOR_PIDS).remove(&self.pid);
    }
}
