//! The daemon of a `local` sandbox as a process of the host: starting it, finding it again, and ending it.

use std::{fs, io, os::fd::OwnedFd, path::Path, process::Output, sync::Arc, time::Duration};

use prost::Message;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use sandboxctl_layers::helper;
use sandboxctl_sandbox::backend::state_write_error;
use sandboxd_proto::{Detail, Failure, Reason, Result, daemon::Jail};
use tokio::io::{AsyncWriteExt, Interest, unix::AsyncFd};

use crate::apparmor;

const KILL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct DaemonProcess {
    pid: Pid,
    pidfd: Arc<AsyncFd<OwnedFd>>,
}

impl DaemonProcess {
    /// Builds the jail, and writes its daemon's identity to `pid_file`.
    pub(crate) async fn start(program: &Path, jail: &Jail, pid_file: &Path) -> Result<Self> {
        let output = run_helper(program, "jail", jail).await?;
        let failure = || jail_error(&String::from_utf8_lossy(&output.stderr));
        let pid = parse_pid(String::from_utf8_lossy(&output.stdout).trim()).ok_or_else(failure)?;
        let process = Self::open(pid).map_err(|_| failure())?;
        let identity = identity(pid);

        // The process must be reaped even if its jail failed.
        let child = process.clone();
        tokio::spawn(async move { child.wait().await });

        if !output.status.success() || !output.stderr.is_empty() {
            return Err(failure());
        }
        if let Err(error) = fs::write(pid_file, identity.unwrap_or_default()) {
            process.kill().await?;
            return Err(state_write_error(error));
        }
        Ok(process)
    }

    /// Returns the daemon that `pid_file` names, if it still runs.
    pub(crate) fn find(pid_file: &Path) -> Option<Self> {
        let recorded = fs::read_to_string(pid_file).ok()?;
        let pid = parse_pid(recorded.split(' ').next()?)?;
        let process = Self::open(pid).ok()?;
        (identity(pid)? == recorded).then_some(process)
    }

    #[allow(unsafe_code)]
    fn open(pid: Pid) -> io::Result<Self> {
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` stays open and keeps its number for as long as the `AsyncFd` owns it.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
        Ok(Self {
            pid,
            pidfd: Arc::new(pidfd),
        })
    }

    pub(crate) fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    /// Whether the process has begun to exit, or has gone.
    pub(crate) fn is_exiting(&self) -> bool {
        const PF_EXITING: u64 = 4;
        let flags = stat_fields(self.pid).and_then(|fields| fields.get(6)?.parse::<u64>().ok());
        flags.is_none_or(|flags| flags & PF_EXITING != 0)
    }

    /// Waits for the process to exit, and reaps it if it is this controller's child.
    pub(crate) async fn wait(&self) {
        let _ = self.pidfd.readable().await;
        let pidfd = std::os::fd::AsFd::as_fd(self.pidfd.get_ref());
        let _ = rustix::process::waitid(
            WaitId::PidFd(pidfd),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
    }

    pub(crate) async fn kill(&self) -> Result<()> {
        let _ = rustix::process::pidfd_send_signal(self.pidfd.get_ref(), Signal::KILL);
        tokio::time::timeout(KILL_TIMEOUT, self.wait())
            .await
            .map_err(|_| {
                Reason::TimedOut
                    .because("a process of the sandbox is stuck in the kernel")
                    .hint("try again when its disk answers")
            })
    }
}

/// Runs a subcommand of the daemon's program, with `plan` on its standard input.
pub(crate) async fn run_helper(
    program: &Path,
    subcommand: &str,
    plan: &impl Message,
) -> Result<Output> {
    let mut child = helper::spawn(program, subcommand).await?;
    if let Some(input) = &mut child.stdin {
        // A helper that has died shows in its exit status.
        let _ = input.write_all(&plan.encode_to_vec()).await;
    }
    let output = child.wait_with_output().await;
    output.map_err(|error| Failure::io(format_args!("run {}", program.display()), error))
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}

/// Returns the PID, start time and boot ID of a live process. A PID can be reused, but the three together cannot.
fn identity(pid: Pid) -> Option<String> {
    let fields = stat_fields(pid)?;
    let state = fields.first()?;
    let threads = fields.get(17)?;
    let start_time = fields.get(19)?;
    if state == "Z" && threads == "1" {
        return None;
    }
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{pid} {start_time} {boot_id}"))
}

/// The fields of `/proc/PID/stat` that follow the program's name.
fn stat_fields(pid: Pid) -> Option<Vec<String>> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (_, after_name) = stat.rsplit_once(')')?;
    Some(after_name.split_whitespace().map(str::to_owned).collect())
}

/// Turns what `sandboxd jail` printed into an error.
fn jail_error(stderr: &str) -> Failure {
    let mut failure = Failure::from_printed(Reason::Setup, stderr).detail(Detail::JailFailed);
    failure.message = format!("cannot start a local sandbox: {}", failure.message);
    if apparmor::restricts_this_process() {
        return failure
            .hint("AppArmor limits user namespaces here; `sandboxctl doctor` has the fix");
    }
    failure.default_hint("`sandboxctl doctor` says how to mend this")
}
