//! The `local` backend: a daemon in namespaces of its own, with the host's programs and nothing else of the host.

mod cgroup;
mod plan;
mod process;
mod toolchains;
mod venv;

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::future::OptionFuture;
use nix::unistd::{Gid, Uid};
use sandboxd_archive::copy_tree;
use sandboxd_proto::{Failure, Reason, Result, daemon::ProtectPlan};

use self::process::DaemonProcess;
pub use self::process::{apparmor_advice, restricted_by_apparmor};
pub(super) use self::{
    plan::would_hide_system_files,
    toolchains::{Toolchains, is_toolchain_part, toolchain_program},
};
use super::{
    Backend, Daemon, Host, Sandbox, Spec,
    facts::Observed,
    lifecycle::unwritable,
    mounted, shared,
    snapshots::{self, Snapshot, blocking},
    spec::{Local, Mount, Owner, Share},
    wanted::{DEFAULT_PIDS, SandboxRequest},
};

/// Root gives each sandbox a host user from the 16 million that start here, far above any account or subordinate range.
const HOST_USERS: u32 = 0x7000_0000;
const NOBODY: u32 = 65534;
/// What is its own, with the mode of each.
const FOLDERS: [(&str, u32); 3] = [("workspace", 0o755), ("home", 0o700), ("tmp", 0o1777)];

pub(super) async fn settle(
    wanted: &SandboxRequest,
    mut spec: Spec,
    id: &str,
    host: &Host,
) -> Result<Spec> {
    if let Some(user) = spec
        .user
        .as_ref()
        .filter(|user| !plan::NAMES_OF_THE_USER.contains(&user.as_str()))
    {
        let problem =
            format!("a local sandbox has only the user sandbox, so nothing can run as {user}");
        return Err(wanted.refuse("user", problem, "name no user, or use --image"));
    }
    for (key, controller) in cgroup::needed(&spec) {
        cgroup::parent(controller).map_err(|failure| wanted.blame(key, failure))?;
    }
    wanted.place(&mut spec, "/workspace".as_ref(), |folder| {
        !plan::is_reserved(folder)
    });
    mounted::placement::use_own_path(wanted, &mut spec, |_| true);
    let mut shares = Vec::new();
    for given in &wanted.settings.host_paths {
        let path = expand_home(given);
        let source = shared::shareable(&path, host)
            .map_err(|failure| wanted.blame("host_paths", failure))?;
        if spec
            .workspace_alias
            .as_ref()
            .unwrap_or(&spec.workspace)
            .starts_with(&path)
        {
            return Err(wanted.refuse(
                "host_paths",
                format!("{} would cover the workspace", path.display()),
                "use --mount",
            ));
        }
        shares.push(Share { source, path });
    }
    let toolchains = Toolchains::resolve(wanted, spec.mount.as_ref(), &mut spec.env, host).await?;
    for share in &toolchains.shares {
        if !shares.contains(share) {
            shares.push(share.clone());
        }
    }
    spec.pids = spec.pids.or(Some(DEFAULT_PIDS));
    spec.backend = Backend::Local(Local {
        host_user: host_user(spec.mount.as_ref(), id)?,
        shares,
        toolchains: Some(toolchains),
    });
    Ok(spec)
}

pub(super) fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(inside), Some(home)) => home.join(inside),
        _ => path.to_owned(),
    }
}

/// Never root. With a mounted folder it is the folder's owner, unless that is root, whose files are then ID-mapped.
pub(super) fn host_user(mount: Option<&Mount>, id: &str) -> Result<Owner> {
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

pub(super) async fn create(
    sandbox: &Sandbox,
    local: &Local,
    saved: Option<&Snapshot>,
) -> Result<()> {
    let _sole = OptionFuture::from(
        saved
            .filter(|_| !Uid::effective().is_root())
            .map(|saved| saved.lending.lock()),
    )
    .await;
    let Owner { uid, gid } = local.host_user;
    for (name, mode) in FOLDERS {
        let folder = sandbox.folder.join(name);
        let made = match saved.map(|saved| saved.folder.join(name)) {
            Some(saved) => {
                blocking(move || copy_tree(&saved, &folder, Some((uid, gid)), u64::MAX)).await
            }
            None => fs::create_dir(&folder)
                .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(mode)))
                .and_then(|()| chown(&folder, Some(uid), Some(gid))),
        };
        made.map_err(unwritable)?;
    }
    Ok(())
}

/// Copies its folders into that of a snapshot.
pub(super) async fn save(sandbox: &Arc<Sandbox>, into: &Path) -> Result<()> {
    for (name, _) in FOLDERS {
        let mounted = sandbox
            .spec
            .mount
            .as_ref()
            .filter(|_| name == "workspace")
            .map(|mount| mount.path.clone());
        let (from, to) = (
            mounted.unwrap_or_else(|| sandbox.folder.join(name)),
            into.join(name),
        );
        let copied = blocking(move || copy_tree(&from, &to, None, snapshots::MAX_BYTES)).await;
        copied.map_err(|error| Failure::io(format_args!("copy the sandbox's {name}"), error))?;
    }
    mounted::snapshot::clean_copy(sandbox, into.join("workspace")).await
}

/// Waits for the daemon that runs, or starts one.
pub(super) async fn connect(sandbox: &Sandbox, local: &Local) -> Result<Daemon> {
    let doorway = sandbox.listen()?;
    let meet = async |process: &DaemonProcess| {
        tokio::select! {
            stream = doorway.admit(|peer| peer == process.pid()) => Some(stream),
            () = process.ended() => None,
        }
    };
    if let Some(process) = DaemonProcess::find(&record(sandbox))
        && let Some(stream) = meet(&process).await
    {
        return Daemon::greet(stream?).await;
    }
    sandbox
        .host
        .binary
        .link_into(&sandbox.run_folder())
        .map_err(unwritable)?;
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
    Daemon::greet(meet(&process).await.ok_or_else(ended)??).await
}

/// Adds mounts to the running sandbox.
pub(super) async fn protect(sandbox: &Sandbox, plan: ProtectPlan) -> Result<()> {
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

pub(super) fn observe(sandbox: &Sandbox) -> Observed {
    let daemon_pid =
        DaemonProcess::find(&record(sandbox)).map(|process| process.pid().unsigned_abs());
    Observed {
        running: Some(daemon_pid.is_some()),
        daemon_pid,
        ..Observed::default()
    }
}

/// The daemon is the first process of its namespace, so all the others end before it does.
pub(super) async fn stop(sandbox: &Sandbox) -> Result<()> {
    if let Some(process) = DaemonProcess::find(&record(sandbox)) {
        process.kill().await?;
    }
    cgroup::remove(sandbox).map_err(|error| Failure::io("delete the sandbox's cgroup", error))
}

fn record(sandbox: &Sandbox) -> PathBuf {
    Path::new(&sandbox.folder).join("process")
}
