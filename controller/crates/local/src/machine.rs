//! Starts, inspects and stops the process tree of one sandbox.

use std::{fs::File, path::PathBuf};

use sandboxctl_layers::Holder;
use sandboxctl_sandbox::{
    Daemon,
    backend::{
        DaemonListener, MachineStatus, SandboxContext, raise_quota_for_start, state_write_error,
    },
};
use sandboxd_proto::{Failure, Reason, Result, daemon::ProtectPlan, layers::WORK};
use tokio::{net::UnixStream, task::spawn_blocking};

use crate::{
    cgroup, jail,
    process::{self, DaemonProcess},
    settings::LocalSettings,
    storage,
};

/// Connects to the running daemon, or starts one.
pub(crate) async fn connect(sandbox: &SandboxContext, settings: &LocalSettings) -> Result<Daemon> {
    let listener = sandbox.listen()?;
    stop_if_limits_lapsed(sandbox).await?;
    if let Some(process) = DaemonProcess::find(&pid_file(sandbox))
        && let Some(stream) = accept(&listener, &process).await?
    {
        return Daemon::handshake(stream).await;
    }
    // Looking through the host's files takes about as long as creating the cgroups, so the two overlap.
    let survey = settings
        .image
        .is_none()
        .then(|| spawn_blocking(jail::system_nodes));
    let binary = &sandbox.host.binary;
    binary
        .link_into(&sandbox.run_dir())
        .map_err(state_write_error)?;
    let cgroups = cgroup::recreate(sandbox).await?;
    let stack = storage::stack(sandbox, settings)?;
    let owners = storage::owners(&sandbox.host.layers, settings, &stack).await?;
    if let Some(limit) = sandbox.spec.disk
        && let Some(quota) = storage::quota(sandbox, &stack)
    {
        raise_quota_for_start(&quota, limit)?;
    }
    let system_nodes = match survey {
        Some(survey) => survey
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))?,
        None => Vec::new(),
    };
    let parts = jail::Parts {
        sandbox,
        settings,
        cgroups: &cgroups,
        system_nodes: &system_nodes,
        stack: &stack,
        owners: &owners,
    };
    let jail = parts.plan()?;
    let process = DaemonProcess::start(&binary.path, &jail, &pid_file(sandbox)).await?;
    let Some(stream) = accept(&listener, &process).await? else {
        return Err(Reason::Unavailable
            .because("the sandbox's daemon ended as it started")
            .hint("run `sandboxctl doctor`"));
    };
    Daemon::handshake(stream).await
}

/// Stops a sandbox that something has taken out of its cgroups, so that it starts again within its limits. Returns whether
/// it has.
pub(crate) async fn stop_if_limits_lapsed(sandbox: &SandboxContext) -> Result<bool> {
    let Some(process) = DaemonProcess::find(&pid_file(sandbox)) else {
        return Ok(false);
    };
    // A daemon that is ending leaves its cgroups before it is gone.
    if cgroup::limits_hold(sandbox, process.pid())? || process.is_exiting() {
        return Ok(false);
    }
    stop(sandbox).await?;
    let cause = "something on the host removed the sandbox's memory or CPU limit";
    sandbox.record_external_stop("its limits were removed", &Reason::Setup.because(cause));
    sandbox.set_notice(format!(
        "the sandbox was restarted, because {cause}. Its files are kept, and its processes have ended"
    ));
    Ok(true)
}

/// Waits for `process` to connect. Returns `None` if it exits first.
async fn accept(listener: &DaemonListener, process: &DaemonProcess) -> Result<Option<UnixStream>> {
    tokio::select! {
        stream = listener.accept(|peer| peer == process.pid()) => stream.map(Some),
        () = process.wait() => Ok(None),
    }
}

/// Adds mounts to the running sandbox.
pub(crate) async fn protect_mount(
    sandbox: &SandboxContext,
    settings: &LocalSettings,
    plan: ProtectPlan,
) -> Result<()> {
    let Some(daemon) = DaemonProcess::find(&pid_file(sandbox)) else {
        return Err(Reason::Unavailable
            .because("the sandbox's daemon has ended")
            .hint("try again"));
    };

    let plan = ProtectPlan {
        daemon_pid: daemon.pid(),
        sandbox_user: Some(jail::user(settings).uid),
        ..plan
    };
    let output = process::run_helper(&sandbox.host.binary.path, "protect", &plan).await?;
    if output.status.success() {
        return Ok(());
    }
    let printed = String::from_utf8_lossy(&output.stderr);
    Err(Failure::from_printed(Reason::Setup, &printed).default_hint("use --copy"))
}

pub(crate) fn observe(sandbox: &SandboxContext) -> MachineStatus {
    let daemon_pid =
        DaemonProcess::find(&pid_file(sandbox)).map(|process| process.pid().unsigned_abs());
    MachineStatus {
        running: Some(daemon_pid.is_some()),
        daemon_pid,
        ..MachineStatus::default()
    }
}

/// Kills the daemon. It is the first process of its PID namespace, so all the others end before it does.
pub(crate) async fn stop(sandbox: &SandboxContext) -> Result<()> {
    // systemd deletes the cgroups of an earlier controller's scope as soon as that is empty.
    let usage = cgroup::usage(sandbox);
    if let Some(process) = DaemonProcess::find(&pid_file(sandbox)) {
        let mounts = hold_overlay(sandbox, &process);
        process.kill().await?;
        if let Some(mounts) = mounts {
            sandbox.host.layers.drop_after_sync(mounts);
        }
    }
    cgroup::remove(sandbox, usage).await
}

/// Opens the daemon's mount namespace, if that has an overlay that is not volatile.
///
/// The last unmount of such an overlay syncs the whole disk. The daemon's exit would wait for that, however much others have
/// written.
fn hold_overlay(sandbox: &SandboxContext, daemon: &DaemonProcess) -> Option<File> {
    let stack = sandbox
        .host
        .layers
        .stack(Holder::Sandbox(&sandbox.id))
        .ok()?;
    let has_overlay = sandbox.host.layers.path(stack.top()).join(WORK).exists();
    if !has_overlay || sandbox.spec.ephemeral {
        return None;
    }
    File::open(format!("/proc/{}/ns/mnt", daemon.pid())).ok()
}

fn pid_file(sandbox: &SandboxContext) -> PathBuf {
    sandbox.directory.join("process")
}
