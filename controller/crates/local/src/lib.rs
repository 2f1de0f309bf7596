//! The `local` backend: a daemon in namespaces of its own, with the host's programs and nothing else of the host.

mod backend;
mod cgroup;
mod doctor;
mod plan;
mod process;
mod settings;
mod toolchains;
mod venv;

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
};

use futures_util::future::OptionFuture;
use nix::unistd::{Gid, Uid};
use sandboxctl_sandbox::{
    Daemon, MachineSpec,
    backend::{
        BackendSpec, DEFAULT_PIDS, Host, MAX_SNAPSHOT_BYTES, MachineRequest, MachineStatus, Mount,
        Owner, SandboxContext, SavedFiles, SnapshotDirectory, WorkspaceCopy, blocking_io,
        expand_home, is_reserved, resolve_shareable, state_write_error,
    },
};
use sandboxd_archive::copy_tree;
use sandboxd_proto::{Failure, Reason, Result, daemon::ProtectPlan};

pub use self::backend::LocalFactory;
use self::process::DaemonProcess;
use crate::{
    backend::NAME,
    settings::{Local, Share},
    toolchains::Toolchains,
};

/// Root gives each sandbox a host user from the 16 million that start here, far above any account or subordinate range.
const HOST_USERS: u32 = 0x7000_0000;
const NOBODY: u32 = 65534;
/// What is its own, with the mode of each.
const DIRECTORIES: [(&str, u32); 3] = [("workspace", 0o755), ("home", 0o700), ("tmp", 0o1777)];

async fn resolve(
    request: &MachineRequest,
    mut spec: MachineSpec,
    id: &str,
    host: &Host,
) -> Result<MachineSpec> {
    if let Some(user) = spec
        .user
        .as_ref()
        .filter(|user| !plan::NAMES_OF_THE_USER.contains(&user.as_str()))
    {
        let problem =
            format!("a local sandbox has only the user sandbox, so nothing can run as {user}");
        return Err(request.refuse("user", problem, "name no user, or use --image"));
    }
    for (key, controller) in cgroup::needed(&spec) {
        cgroup::parent(controller).map_err(|failure| request.blame(key, failure))?;
    }
    request.place_workspace(&mut spec, "/workspace".as_ref(), |directory| {
        !is_reserved(directory)
    });
    request.keep_host_path(&mut spec, |_| true);
    let mut shares = Vec::new();
    for given in &request.settings.host_paths {
        let path = expand_home(given);
        let source = resolve_shareable(&path, host)
            .map_err(|failure| request.blame("host_paths", failure))?;
        if spec
            .workspace_alias
            .as_ref()
            .unwrap_or(&spec.workspace)
            .starts_with(&path)
        {
            return Err(request.refuse(
                "host_paths",
                format!("{} would cover the workspace", path.display()),
                "use --mount",
            ));
        }
        shares.push(Share { source, path });
    }
    let toolchains = Toolchains::resolve(request, spec.mount.as_ref(), &mut spec.env, host).await?;
    for share in &toolchains.shares {
        if !shares.contains(share) {
            shares.push(share.clone());
        }
    }
    spec.pids = spec.pids.or(Some(DEFAULT_PIDS));
    let settings = Local {
        host_user: host_user(spec.mount.as_ref(), id)?,
        shares,
        toolchains: Some(toolchains),
    };
    spec.backend = BackendSpec::new(NAME, &settings)?;
    Ok(spec)
}

/// Never root. With a mounted directory it is the directory's owner, unless that is root, whose files are then ID-mapped.
fn host_user(mount: Option<&Mount>, id: &str) -> Result<Owner> {
    let own = Owner {
        uid: Uid::effective().as_raw(),
        gid: Gid::effective().as_raw(),
    };
    let owner = mount.map(|mount| mount.owner);
    if own.uid != 0 {
        let Some(mount) = mount.filter(|mount| mount.owner.uid != own.uid) else {
            return Ok(own);
        };
        return Err(Reason::Setup
            .because(format!(
                "cannot mount {}: it belongs to another user",
                mount.path.display()
            ))
            .hint("use --copy"));
    }
    let spare = HOST_USERS + u32::from_str_radix(&id[..6], 16).unwrap_or(0);
    let spare = [spare, NOBODY].into_iter().find(|uid| exists_here(*uid)).ok_or_else(|| {
        Reason::Setup
            .because("root is the only user in this user namespace, and a sandbox never runs as root")
            .hint("run sandboxctl as an ordinary user, or use --image")
    })?;
    Ok(match owner.filter(|owner| owner.uid != 0) {
        Some(Owner { uid, gid }) => Owner {
            uid,
            gid: if gid == 0 { spare } else { gid },
        },
        None => Owner {
            uid: spare,
            gid: spare,
        },
    })
}

/// Inside a container, only some user IDs are mapped.
fn exists_here(uid: u32) -> bool {
    fs::read_to_string("/proc/self/uid_map")
        .unwrap_or_default()
        .lines()
        .any(|line| {
            let numbers: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
            matches!(numbers[..], [first, _, count] if (first..first + count).contains(&uid.into()))
        })
}

async fn create(
    sandbox: &SandboxContext,
    local: &Local,
    saved: Option<&SnapshotDirectory>,
) -> Result<()> {
    let _sole = OptionFuture::from(
        saved
            .filter(|_| !Uid::effective().is_root())
            .map(|saved| saved.copy_lock.lock()),
    )
    .await;
    let Owner { uid, gid } = local.host_user;
    for (name, mode) in DIRECTORIES {
        let directory = sandbox.directory.join(name);
        let made = match saved.map(|saved| saved.path.join(name)) {
            Some(saved) => {
                blocking_io(move || copy_tree(&saved, &directory, Some((uid, gid)), u64::MAX)).await
            }
            None => fs::create_dir(&directory)
                .and_then(|()| fs::set_permissions(&directory, Permissions::from_mode(mode)))
                .and_then(|()| chown(&directory, Some(uid), Some(gid))),
        };
        made.map_err(state_write_error)?;
    }
    Ok(())
}

/// Copies its directories into that of a snapshot.
async fn save(sandbox: &SandboxContext, into: &Path) -> Result<SavedFiles> {
    for (name, _) in DIRECTORIES {
        let mounted = sandbox
            .spec
            .mount
            .as_ref()
            .filter(|_| name == "workspace")
            .map(|mount| mount.path.clone());
        let (from, to) = (
            mounted.unwrap_or_else(|| sandbox.directory.join(name)),
            into.join(name),
        );
        let copied = blocking_io(move || copy_tree(&from, &to, None, MAX_SNAPSHOT_BYTES)).await;
        copied.map_err(|error| Failure::io(format_args!("copy the sandbox's {name}"), error))?;
    }
    Ok(SavedFiles {
        workspace: Some(WorkspaceCopy::Directory(into.join("workspace"))),
        volumes: Vec::new(),
    })
}

/// Waits for the daemon that runs, or starts one.
async fn connect(sandbox: &SandboxContext, local: &Local) -> Result<Daemon> {
    let listener = sandbox.listen()?;
    let meet = async |process: &DaemonProcess| {
        tokio::select! {
            stream = listener.accept(|peer| peer == process.pid()) => Some(stream),
            () = process.ended() => None,
        }
    };
    if let Some(process) = DaemonProcess::find(&record(sandbox))
        && let Some(stream) = meet(&process).await
    {
        return Daemon::handshake(stream?).await;
    }
    sandbox
        .host
        .binary
        .link_into(&sandbox.run_dir())
        .map_err(state_write_error)?;
    let cgroups = cgroup::renew(sandbox)?;
    let process = DaemonProcess::start(
        &sandbox.host.binary.path,
        &plan::jail(sandbox, local, &cgroups)?,
        &record(sandbox),
    )
    .await?;
    let ended = || {
        Reason::Unavailable
            .because("the sandbox's daemon ended as it started")
            .hint("run `sandboxctl doctor`")
    };
    Daemon::handshake(meet(&process).await.ok_or_else(ended)??).await
}

/// Adds mounts to the running sandbox.
async fn protect(sandbox: &SandboxContext, plan: ProtectPlan) -> Result<()> {
    let ended = || {
        Reason::Unavailable
            .because("the sandbox's daemon has ended")
            .hint("try again")
    };
    let daemon = DaemonProcess::find(&record(sandbox)).ok_or_else(ended)?;
    let plan = ProtectPlan {
        daemon_pid: daemon.pid(),
        sandbox_user: Some(plan::USER.uid),
        ..plan
    };
    let output = process::run_helper(&sandbox.host.binary.path, "protect", &plan).await?;
    if output.status.success() {
        return Ok(());
    }
    let cause = String::from_utf8_lossy(&output.stderr);
    Err(Reason::Setup
        .because(cause.trim().trim_start_matches("error: "))
        .hint("use --copy"))
}

fn observe(sandbox: &SandboxContext) -> MachineStatus {
    let daemon_pid =
        DaemonProcess::find(&record(sandbox)).map(|process| process.pid().unsigned_abs());
    MachineStatus {
        running: Some(daemon_pid.is_some()),
        daemon_pid,
        ..MachineStatus::default()
    }
}

/// The daemon is the first process of its namespace, so all the others end before it does.
async fn stop(sandbox: &SandboxContext) -> Result<()> {
    if let Some(process) = DaemonProcess::find(&record(sandbox)) {
        process.kill().await?;
    }
    cgroup::remove(sandbox).map_err(|error| Failure::io("delete the sandbox's cgroup", error))
}

fn record(sandbox: &SandboxContext) -> PathBuf {
    Path::new(&sandbox.directory).join("process")
}
