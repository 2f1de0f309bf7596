//! Asks systemd for scopes: one for a controller that started by itself, and one for its sandboxes.
//!
//! systemd owns the cgroups of a machine that it runs, and may take the controllers away from any that it has not delegated. It
//! also ends all the processes of a terminal or a service together. So sandboxes live in a delegated scope of their own, which
//! lasts for as long as one of them runs.

use std::{
    path::{Path, PathBuf},
    process::{self, Stdio},
    time::Duration,
};

use nix::unistd::{Uid, User};
use sandboxctl_host::id::new_id;
use sandboxctl_layers::helper;
use sandboxd_proto::{Failure, Reason, Result};
use tokio::{
    io::AsyncWriteExt,
    net::UnixStream,
    process::{Child, Command},
    sync::OnceCell,
    time,
};

use crate::{Clock, cgroups, with_timeout};

/// The slice that has the sandboxes of all the user's controllers.
pub const SLICE: &str = "sandboxctl.slice";
/// The hierarchy in which systemd tracks processes under cgroup v1.
const OWN_HIERARCHY: &str = "name=systemd";
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How many polls pass between two requests that ask whether a scope has failed.
const POLLS_PER_REQUEST: u32 = 100;

/// Whether systemd manages the cgroups that this process sees.
pub fn is_running() -> bool {
    // A container may see either the host's cgroups or the host's /run, without running systemd.
    Path::new("/run/systemd/system").exists()
        && cgroups::mount_point("systemd").join("init.scope").exists()
}

/// Whether this process belongs to a system service or a batch job, and not to someone who has logged in.
pub fn is_in_system_service() -> bool {
    let path = own_cgroup();
    let is_login = path.starts_with("user.slice") || path == Path::new("init.scope");
    !is_login && !path.as_os_str().is_empty()
}

fn own_cgroup() -> PathBuf {
    cgroups::path_of(process::id(), OWN_HIERARCHY).unwrap_or_default()
}

/// Whether the user's service manager keeps running after the last logout.
pub fn is_lingering() -> bool {
    Path::new("/var/lib/systemd/linger")
        .join(user_name())
        .exists()
}

fn user_name() -> String {
    let uid = Uid::effective();
    match User::from_uid(uid) {
        Ok(Some(user)) => user.name,
        _ => uid.to_string(),
    }
}

/// Moves a controller that started by itself out of the terminal or the login session that started it, if systemd runs.
pub async fn detach_controller(daemon_program: &Path) -> Result<()> {
    if !is_running() || is_in_system_service() {
        return Ok(());
    }
    match Manager::connect().await {
        Ok(manager) => manager.move_controller(daemon_program).await,
        // `doctor` reports this, with its fix.
        Err(_) => Ok(()),
    }
}

/// The service manager that this user may ask: the system's for root, and the user's own for anyone else.
pub struct Manager {
    bus: PathBuf,
    /// The cgroup of a user's manager, relative to the root. `None` for the system's.
    user_cgroup: Option<PathBuf>,
}

impl Manager {
    pub async fn connect() -> Result<Self> {
        let uid = Uid::effective();
        let manager = if uid.is_root() {
            Self {
                bus: "/run/dbus/system_bus_socket".into(),
                user_cgroup: None,
            }
        } else if cgroups::is_unified() {
            Self {
                bus: format!("/run/user/{uid}/bus").into(),
                user_cgroup: Some(format!("user.slice/user-{uid}.slice/user@{uid}.service").into()),
            }
        } else {
            return Err(Reason::Setup
                .because("under cgroup v1, systemd gives cgroups only to root")
                .hint("boot with systemd.unified_cgroup_hierarchy=1, or use --image with --backend docker"));
        };
        let Ok(stream) = UnixStream::connect(&manager.bus).await else {
            return Err(manager.no_bus_error());
        };
        // A manager outside this PID namespace shows as 0, and would take our process IDs for other processes.
        if !stream.peer_cred().is_ok_and(|peer| peer.pid() > Some(0)) {
            return Err(Reason::Setup
                .because("systemd runs outside this container")
                .hint("run sandboxctl on the host"));
        }
        Ok(manager)
    }

    fn no_bus_error(&self) -> Failure {
        let Some(user_cgroup) = &self.user_cgroup else {
            return Reason::Setup
                .because("systemd cannot be reached without D-Bus")
                .hint("install and start the package dbus");
        };
        if Path::new(cgroups::ROOT).join(user_cgroup).exists() {
            return Reason::Setup
                .because("this user's systemd cannot be reached without D-Bus")
                .hint("install the package dbus-user-session, and log in again");
        }
        Reason::Setup
            .because("systemd runs no service manager for this user")
            .hint(format!("sudo loginctl enable-linger {}", Uid::effective()))
    }

    /// Starts a scope in [`SLICE`] whose cgroup belongs to this user, and returns the scope's only process.
    ///
    /// The process ends when it is dropped or the controller exits. The scope ends once its last sandbox has too.
    pub async fn start_delegated_scope(&self, daemon_program: &Path) -> Result<Child> {
        // A user can only put a child in a cgroup from within a subtree that the user owns.
        if self.is_outside_user_manager() {
            self.move_controller(daemon_program).await?;
        }
        let holder = helper::spawn(daemon_program, "hold").await?;
        let unlimited = u64::MAX.to_string();
        let properties: [&[&str]; 4] = [
            &["Description", "s", "Sandboxes of sandboxctl"],
            &["Slice", "s", SLICE],
            &["DelegateControllers", "as", "3", "cpu", "cpuacct", "memory"],
            // Each sandbox has a limit of its own.
            &["TasksMax", "t", &unlimited],
        ];
        let pid = holder.id().unwrap_or_default();
        self.start_scope("sandboxes", pid, &properties).await?;
        Ok(holder)
    }

    /// Limits the memory of [`SLICE`] until the manager stops, and gives it no swap.
    pub async fn limit_slice(&self, bytes: u64) -> Result<()> {
        let bytes = bytes.to_string();
        let properties = ["2", "MemoryMax", "t", &bytes, "MemorySwapMax", "t", "0"];
        let arguments = [&[SLICE, "true"][..], &properties].concat();
        self.call("SetUnitProperties", "sba(sv)", &arguments).await
    }

    fn is_outside_user_manager(&self) -> bool {
        self.user_cgroup
            .as_ref()
            .is_some_and(|manager| !own_cgroup().starts_with(manager))
    }

    async fn move_controller(&self, daemon_program: &Path) -> Result<()> {
        if self.is_outside_user_manager() {
            self.hold_session(daemon_program).await?;
        }
        let unlimited = u64::MAX.to_string();
        let properties: [&[&str]; 2] = [
            &["Description", "s", "Controller of sandboxctl"],
            &["TasksMax", "t", &unlimited],
        ];
        self.start_scope("controller", process::id(), &properties)
            .await
    }

    /// Leaves a process in the login session, until the controller and all the user's sandboxes have ended.
    ///
    /// A user's manager stops, with all its scopes, soon after the user's last session. A session lasts past a logout for as long
    /// as it has a process, unless the administrator has set `KillUserProcesses`.
    async fn hold_session(&self, daemon_program: &Path) -> Result<()> {
        static HOLDER: OnceCell<Child> = OnceCell::const_new();
        let manager = self.user_cgroup.clone().unwrap_or_default();
        let slice = Path::new(cgroups::ROOT).join(manager).join(SLICE);
        let start = || async {
            let mut holder = helper::spawn(daemon_program, "hold").await?;
            if let Some(input) = &mut holder.stdin {
                input
                    .write_all(slice.as_os_str().as_encoded_bytes())
                    .await
                    .map_err(|error| Failure::io("hold the login session", error))?;
            }
            Ok::<_, Failure>(holder)
        };
        HOLDER.get_or_try_init(start).await?;
        Ok(())
    }

    /// Starts a scope for the process `pid`, and waits until the process is in it. A property is a name, a type and a value.
    async fn start_scope(&self, role: &str, pid: u32, properties: &[&[&str]]) -> Result<()> {
        let name = format!("sandboxctl-{role}-{}.scope", new_id(4)?);
        let pid_text = pid.to_string();
        let pids = ["PIDs", "au", "1", &pid_text];
        let mut properties = properties.to_vec();
        properties.push(&pids);
        properties.push(&["CollectMode", "s", "inactive-or-failed"]);

        let count = properties.len().to_string();
        let mut arguments = vec![name.as_str(), "fail", &count];
        arguments.extend(properties.concat());
        // The last argument is an empty list of auxiliary units.
        arguments.push("0");
        let start = async {
            self.call("StartTransientUnit", "ssa(sv)a(sa(sv))", &arguments)
                .await?;
            self.wait_until_in_scope(pid, &name).await
        };
        let timed_out = || {
            Reason::TimedOut
                .because(format!("systemd did not start {name} in time"))
                .hint("try again")
        };
        with_timeout(Clock::Real, TIMEOUT, start, timed_out).await
    }

    async fn wait_until_in_scope(&self, pid: u32, name: &str) -> Result<()> {
        loop {
            for _ in 0..POLLS_PER_REQUEST {
                if cgroups::path_of(pid, OWN_HIERARCHY).is_some_and(|path| path.ends_with(name)) {
                    return self.wait_for_other_hierarchies(name).await;
                }
                time::sleep(POLL_INTERVAL).await;
            }
            // systemd forgets a scope that has failed.
            self.call("GetUnit", "s", &[name]).await?;
        }
    }

    /// Under v1, systemd moves a process in its own hierarchy first. It answers no request until it has moved it in all.
    async fn wait_for_other_hierarchies(&self, name: &str) -> Result<()> {
        if cgroups::is_unified() {
            return Ok(());
        }
        self.call("GetUnit", "s", &[name]).await
    }

    /// Calls a method of the manager through `busctl`, which comes with systemd.
    async fn call(&self, method: &str, signature: &str, arguments: &[&str]) -> Result<()> {
        let output = Command::new("busctl")
            .arg(format!("--address=unix:path={}", self.bus.display()))
            .args([
                "call",
                "org.freedesktop.systemd1",
                "/org/freedesktop/systemd1",
            ])
            .args(["org.freedesktop.systemd1.Manager", method, signature])
            .args(arguments)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await
            .map_err(|error| {
                Failure::io("run busctl", error).hint("add systemd's busctl to the PATH")
            })?;
        if output.status.success() {
            return Ok(());
        }
        let journal = match self.user_cgroup {
            Some(_) => "journalctl --user -e",
            None => "journalctl -e",
        };
        let printed = String::from_utf8_lossy(&output.stderr);
        Err(Reason::Setup
            .because(format!("systemd refused {method}: {}", printed.trim()))
            .hint(format!("look for the cause in `{journal}`")))
    }
}
