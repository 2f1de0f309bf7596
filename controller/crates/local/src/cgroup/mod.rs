//! A sandbox's cgroups, of v1 or v2, which limit and count its memory and its CPU time.
//!
//! Every sandbox gets them below one [`Parent`], wherever the controller can have that. Elsewhere a sandbox runs without any,
//! and one that asks for a limit is refused.

mod files;
mod parent;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use sandboxctl_host::id::new_id;
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{Host, SandboxContext, state_write_error},
    cgroups::{is_unified, mount_point},
    systemd,
};
use sandboxd_proto::{Failure, Reason, Result, usage::ResourceUsage};
use tokio::time::{self, Instant};

use self::parent::{Need, Parent};

/// How long the kernel may take to let go of a cgroup whose last process has ended.
const REMOVE_TIMEOUT: Duration = Duration::from_secs(5);
const REMOVE_RETRY_DELAY: Duration = Duration::from_millis(1);
/// A controller that exits removes an empty parent, perhaps just as another puts a sandbox in it.
const CREATE_ATTEMPTS: u32 = 3;
/// The file with what a sandbox had used before its current cgroups were created.
const EARLIER_USAGE: &str = "usage";
/// The file with the total that was last read.
const USAGE_CHECKPOINT: &str = "usage-checkpoint";

pub(crate) struct Cgroup {
    pub directory: PathBuf,
    /// Where programs in the sandbox look for their limits.
    pub mount_point: PathBuf,
}

/// A resource limit that needs a cgroup.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    Memory(u64),
    Cpus(f64),
}

impl Limit {
    pub(crate) fn all_of(spec: &MachineSpec) -> Vec<Self> {
        let limits = [spec.memory.map(Self::Memory), spec.cpus.map(Self::Cpus)];
        limits.into_iter().flatten().collect()
    }

    pub(crate) fn profile_key(self) -> &'static str {
        match self {
            Self::Memory(_) => "memory",
            Self::Cpus(_) => "cpus",
        }
    }

    /// Fails unless the limit can be enforced here.
    pub(crate) async fn require(self, host: &Host) -> Result<()> {
        self.parent(host).await.map(drop)
    }

    async fn parent(self, host: &Host) -> Result<Arc<Parent>> {
        let controller = self.controller();
        let failure = match Parent::get(&host.binary.path, Need::Required).await {
            Ok(parent) if parent.directory(controller).is_some() => return Ok(parent),
            Ok(_) => missing_controller(controller),
            Err(failure) => failure,
        };
        Err(Failure {
            message: format!(
                "a {controller} limit needs a cgroup, and {}",
                failure.message
            ),
            ..failure
        })
    }

    fn controller(self) -> &'static str {
        match self {
            Self::Memory(_) => "memory",
            Self::Cpus(_) => "cpu",
        }
    }

    /// Whether the cgroup has this limit or a lower one.
    fn is_set_in(self, cgroup: &Path) -> io::Result<bool> {
        let (file, highest) = match self {
            Self::Memory(bytes) => (files::memory_file(), bytes),
            Self::Cpus(cpus) => (files::cpu_file(), files::cpu_quota(cpus)),
        };
        Ok(files::read_limit(cgroup, file)?.is_some_and(|value| value <= highest))
    }

    fn apply(self, cgroup: &Path) -> io::Result<()> {
        match self {
            Self::Memory(bytes) => files::limit_memory(cgroup, bytes),
            Self::Cpus(cpus) => files::limit_cpus(cgroup, cpus),
        }
    }
}

fn missing_controller(controller: &str) -> Failure {
    let failure = Reason::Setup.because(format!(
        "this user's cgroups have no {controller} controller"
    ));
    // Before version 252, systemd did not give the cpu controller to users.
    if controller == "cpu" && systemd::is_running() && !systemd::is_in_system_service() {
        return failure.hint(
            "run this, and then reboot:\n\
             sudo mkdir -p /etc/systemd/system/user@.service.d && printf '[Service]\\nDelegate=cpu memory pids\\n' | \
             sudo tee /etc/systemd/system/user@.service.d/delegate.conf",
        );
    }
    failure.hint("enable that controller in the kernel or the container, or remove the limit")
}

/// Replaces the cgroups of a sandbox that does not run with new ones.
pub(crate) async fn recreate(sandbox: &SandboxContext) -> Result<Vec<Cgroup>> {
    let limits = Limit::all_of(&sandbox.spec);
    let mut attempts_left = CREATE_ATTEMPTS;
    loop {
        remove(sandbox, usage(sandbox)).await?;
        let mut parent = Parent::get(&sandbox.host.binary.path, Need::Optional)
            .await
            .ok();
        for limit in &limits {
            parent = Some(limit.parent(&sandbox.host).await?);
        }
        let Some(parent) = parent else {
            return Ok(Vec::new());
        };
        // A copy of a state directory has sandboxes with the same IDs.
        let name = format!("{}-{}", sandbox.id, new_id(4)?);
        let cgroups = plan(&parent, &name, &limits);
        write_list(sandbox, &cgroups).map_err(state_write_error)?;
        attempts_left -= 1;
        match create(&cgroups, &limits) {
            Ok(()) => return Ok(cgroups),
            Err(error) if error.kind() == io::ErrorKind::NotFound && attempts_left > 0 => {}
            Err(error) => {
                let failure = Failure::io("create the sandbox's cgroup", error);
                return Err(Reason::Setup.because(failure.message));
            }
        }
    }
}

/// Lists one cgroup for each hierarchy that the sandbox needs.
fn plan(parent: &Parent, name: &str, limits: &[Limit]) -> Vec<Cgroup> {
    let controllers: &[&str] = if is_unified() {
        &["cpuacct"]
    } else if limits.is_empty() {
        &["memory", "cpuacct"]
    } else {
        // Java ignores every limit unless it finds all four.
        &["memory", "cpuacct", "cpu", "cpuset"]
    };
    let mut cgroups = Vec::new();
    for controller in controllers {
        if let Some(directory) = parent.directory(controller) {
            cgroups.push(Cgroup {
                directory: directory.join(name),
                mount_point: mount_point(controller),
            });
        }
    }
    cgroups
}

fn create(cgroups: &[Cgroup], limits: &[Limit]) -> io::Result<()> {
    for cgroup in cgroups {
        // Two controllers of v1 may share a hierarchy.
        if !cgroup.directory.exists() {
            fs::create_dir(&cgroup.directory)?;
        }
        if cgroup.mount_point.ends_with("cpuset") {
            files::inherit_cpuset(&cgroup.directory)?;
        }
        for limit in limits {
            if cgroup.mount_point == mount_point(limit.controller()) {
                limit.apply(&cgroup.directory)?;
            }
        }
    }
    Ok(())
}

/// Whether the running daemon `pid` is still in cgroups that enforce each of the sandbox's limits.
pub(crate) fn limits_hold(sandbox: &SandboxContext, pid: i32) -> Result<bool> {
    for limit in Limit::all_of(&sandbox.spec) {
        let is_enforced = is_enforced(sandbox, limit, pid)
            .map_err(|error| Failure::io("read the sandbox's cgroup", error))?;
        if !is_enforced {
            return Ok(false);
        }
    }
    Ok(true)
}

fn is_enforced(sandbox: &SandboxContext, limit: Limit, pid: i32) -> io::Result<bool> {
    for cgroup in read_list(sandbox)? {
        if limit.is_set_in(&cgroup)? && files::members(&cgroup)?.contains(&pid) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What the sandbox has used over all its starts. `None` if it has never had a cgroup.
pub(crate) fn usage(sandbox: &SandboxContext) -> Option<ResourceUsage> {
    // In this order, a stop in between cannot make the current cgroups count twice.
    let earlier = read_usage(sandbox, EARLIER_USAGE);
    let current = ResourceUsage::of_cgroups(&read_list(sandbox).ok()?);
    let counted = earlier.followed_by(current);
    // A reboot deletes the cgroups with what they have counted.
    let checkpoint = read_usage(sandbox, USAGE_CHECKPOINT);
    let total = ResourceUsage {
        cpu_time: counted.cpu_time.max(checkpoint.cpu_time),
        peak_memory: counted.peak_memory.max(checkpoint.peak_memory),
    };
    (total != ResourceUsage::default()).then_some(total)
}

/// Saves a result of [`usage`], which is never less from then on.
pub(crate) fn save_checkpoint(sandbox: &SandboxContext, total: ResourceUsage) {
    if total != read_usage(sandbox, USAGE_CHECKPOINT) {
        write_usage(sandbox, USAGE_CHECKPOINT, total);
    }
}

/// Removes the cgroups of a sandbox that does not run, and records `total` as its usage so far.
pub(crate) async fn remove(sandbox: &SandboxContext, total: Option<ResourceUsage>) -> Result<()> {
    let removal_error = |error| Failure::io("delete the sandbox's cgroup", error);
    for cgroup in read_list(sandbox).map_err(removal_error)? {
        remove_when_empty(&cgroup).await.map_err(removal_error)?;
    }
    if let Some(total) = total {
        write_usage(sandbox, EARLIER_USAGE, total);
    }
    Ok(())
}

async fn remove_when_empty(cgroup: &Path) -> io::Result<()> {
    let deadline = Instant::now() + REMOVE_TIMEOUT;
    loop {
        match fs::remove_dir(cgroup) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {}
            result => return result,
        }
        // A controller that died while it started the sandbox has left a daemon that no PID file names.
        for pid in files::members(cgroup)? {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        time::sleep(REMOVE_RETRY_DELAY).await;
    }
}

/// Removes what the controller has created for all its sandboxes, unless one still runs.
pub(crate) async fn clean_up() {
    Parent::remove_if_empty().await;
}

fn read_usage(sandbox: &SandboxContext, name: &str) -> ResourceUsage {
    let text = fs::read(sandbox.directory.join(name)).unwrap_or_default();
    let (cpu_time, peak_memory) = serde_json::from_slice(&text).unwrap_or_default();
    ResourceUsage {
        cpu_time,
        peak_memory,
    }
}

/// Errors are ignored, since a full disk must not keep a sandbox from stopping.
fn write_usage(sandbox: &SandboxContext, name: &str, usage: ResourceUsage) {
    if let Ok(text) = serde_json::to_vec(&(usage.cpu_time, usage.peak_memory)) {
        let _ = fs::write(sandbox.directory.join(name), text);
    }
}

fn write_list(sandbox: &SandboxContext, cgroups: &[Cgroup]) -> io::Result<()> {
    let directories: Vec<_> = cgroups
        .iter()
        .map(|cgroup| cgroup.directory.to_string_lossy())
        .collect();
    fs::write(list_file(sandbox), directories.join("\n"))
}

fn read_list(sandbox: &SandboxContext) -> io::Result<Vec<PathBuf>> {
    let text = files::read_if_present(&list_file(sandbox))?;
    Ok(text.lines().map(PathBuf::from).collect())
}

/// The file that lists the sandbox's cgroups, so that any controller can read and remove them.
fn list_file(sandbox: &SandboxContext) -> PathBuf {
    sandbox.directory.join("cgroups")
}
