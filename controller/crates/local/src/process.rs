//! The daemon of a `local` sandbox as a process of the host: starting it, finding it again, and ending it.

use std::{
    fs, io,
    os::fd::OwnedFd,
    path::Path,
    process::{Output, Stdio},
    sync::Arc,
    time::Duration,
};

use prost::Message;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use sandboxctl_sandbox::backend::state_write_error;
use sandboxd_proto::{Failure, Reason, Result, daemon::Jail};
use tokio::{
    io::{AsyncWriteExt, Interest, unix::AsyncFd},
    process::Command,
};

/// How the message of a jail that could not be built starts.
pub(crate) const JAIL_REFUSED: &str = "cannot start a local sandbox";

#[derive(Clone)]
pub(super) struct DaemonProcess {
    pid: Pid,
    handle: Arc<AsyncFd<OwnedFd>>,
}

impl DaemonProcess {
    /// Builds the jail, and writes in `record` how to find its daemon again.
    pub(super) async fn start(program: &Path, jail: &Jail, record: &Path) -> Result<Self> {
        let output = run_helper(program, "jail", jail).await?;
        let pid = String::from_utf8_lossy(&output.stdout)
            .trim()
            .parse()
            .ok()
            .and_then(Pid::from_raw);
        let process = pid.and_then(|pid| Self::open(pid).ok());
        let identity = pid.and_then(identity);
        if let Some(child) = process.clone() {
            tokio::spawn(async move { child.ended().await });
        }
        match process.filter(|_| output.status.success() && output.stderr.is_empty()) {
            Some(process) => match fs::write(record, identity.unwrap_or_default()) {
                Ok(()) => Ok(process),
                Err(error) => process.kill().await.and(Err(state_write_error(error))),
            },
            None => Err(refusal(&String::from_utf8_lossy(&output.stderr))),
        }
    }

    /// The daemon in `record`, if it still runs.
    pub(super) fn find(record: &Path) -> Option<Self> {
        let recorded = fs::read_to_string(record).ok()?;
        let process = Self::open(Pid::from_raw(recorded.split(' ').next()?.parse().ok()?)?).ok()?;
        (identity(process.pid)? == recorded).then_some(process)
    }

    #[allow(unsafe_code)]
    fn open(pid: Pid) -> io::Result<Self> {
        let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` stays open and keeps its number for as long as the `AsyncFd` owns it.
        let handle = unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) }?;
        Ok(Self {
            pid,
            handle: Arc::new(handle),
        })
    }

    pub(super) fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    /// Also reaps it, if it is this controller's child.
    pub(super) async fn ended(&self) {
        let _ = self.handle.readable().await;
        let handle = std::os::fd::AsFd::as_fd(self.handle.get_ref());
        let _ = rustix::process::waitid(
            WaitId::PidFd(handle),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
    }

    pub(super) async fn kill(&self) -> Result<()> {
        let _ = rustix::process::pidfd_send_signal(self.handle.get_ref(), Signal::KILL);
        tokio::time::timeout(Duration::from_secs(30), self.ended())
            .await
            .map_err(|_| {
                Reason::TimedOut
                    .because("a process of the sandbox is stuck in the kernel")
                    .hint("try again when its disk answers")
            })
    }
}

/// Runs a subcommand of the daemon's program, with `plan` on its standard input.
pub(super) async fn run_helper(
    program: &Path,
    subcommand: &str,
    plan: &impl Message,
) -> Result<Output> {
    let run = async {
        let mut command = Command::new(program);
        command
            .arg(subcommand)
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut spawned = command.spawn();
        // In a library's program, another thread's child may still hold the file as it was being written.
        for _ in 0..500 {
            if spawned
                .as_ref()
                .is_err_and(|error| error.kind() == std::io::ErrorKind::ExecutableFileBusy)
            {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                spawned = command.spawn();
            }
        }
        let mut child = spawned?;
        if let Some(mut input) = child.stdin.take() {
            input.write_all(&plan.encode_to_vec()).await?;
        }
        child.wait_with_output().await
    };
    run.await.map_err(|error| {
        let message = Failure::io(format_args!("run {}", program.display()), error).message;
        Reason::Setup
            .because(message)
            .hint("the state must be on a disk that lets programs run; see SANDBOXCTL_HOME")
    })
}

/// A process ID can be given out again, but not with the same start time in the same boot. A dead process has none.
fn identity(pid: Pid) -> Option<String> {
    let stat = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).into_owned();
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let dead = *fields.first()? == "Z" && *fields.get(17)? == "1";
    (!dead).then_some(format!("{pid} {} {boot}", fields.get(19)?))
}

/// Reads what `sandboxd jail` printed.
fn refusal(printed: &str) -> Failure {
    let printed = printed.trim().trim_start_matches("error: ");
    let (cause, hint) = printed
        .split_once("\nhint: ")
        .unwrap_or((printed, "`sandboxctl doctor` says how to mend this"));
    let hint = if restricted_by_apparmor() {
        "AppArmor limits user namespaces here; `sandboxctl doctor` has the fix"
    } else {
        hint
    };
    Reason::Setup
        .because(format!("{JAIL_REFUSED}: {cause}"))
        .hint(hint)
}

/// Ubuntu lets an ordinary user's program use a user namespace only if it has a profile that says so.
pub(crate) fn restricted_by_apparmor() -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    !nix::unistd::geteuid().is_root()
        && read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").trim() == "1"
        && read("/proc/self/attr/current").trim() == "unconfined"
}

/// The commands that give `program`, and the daemon that it runs, such a profile.
pub(crate) fn apparmor_advice(program: &Path) -> String {
    format!(
        "sudo tee /etc/apparmor.d/sandboxctl <<'END'\n\
         abi <abi/4.0>,\n\
         profile sandboxctl {:?} flags=(unconfined) {{\n  userns,\n}}\n\
         END\n\
         sudo apparmor_parser -r /etc/apparmor.d/sandboxctl && sandboxctl stop",
        program.display().to_string(),
    )
}
