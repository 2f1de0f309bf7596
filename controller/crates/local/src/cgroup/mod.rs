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

use sandboxctl_host::id::new_id;
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{Host, SandboxContext, state_write_error},
    cgroups::{is_unified, mount_point},
    systemd,
};
use sandboxd_proto::{Failure, Reason, Result, usage::ResourceUsage};
use tokio::time::{self, Instant};

use self::parent::Parent;

/// How long the kernel may take to let go of a cgroup whose last process has ended.
const REMOVE_TIMEOUT: Duration = Duration::from_secs(5);
const REMOVE_RETRY_DELAY: Duration = Duration::from_millis(1);
/// A controller that exits removes an empty parent, perhaps just as another puts a sandbox in it.
const CREATE_ATTEMPTS: u32 = 3;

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
        let failure = match Parent::get(&host.binary.path, true).await {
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

    fn file(self) -> &'static str {
        match self {
            Self::Memory(_) => files::memory_file(),
            Self::Cpus(_) => files::cpu_file(),
        }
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
        remove(sandbox).await?;
        let mut parent = Parent::get(&sandbox.host.binary.path, false).await.ok();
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
pub(crate) fn limits_hold(sandbox: &SandboxContext, pid: i32) -> bool {
    let pid = pid.to_string();
    let enforces = |cgroup: &Path, limit: Limit| {
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        let value = fs::read_to_string(cgroup.join(limit.file()));
        let is_set = value.is_ok_and(|value| !value.starts_with("max"));
        is_set && members.lines().any(|member| member == pid)
    };
    Limit::all_of(&sandbox.spec).into_iter().all(|limit| {
        let cgroups = read_list(sandbox);
        cgroups.iter().any(|cgroup| enforces(cgroup, limit))
    })
}

/// What the sandbox has used over all its starts. `None` if it has never had a cgroup.
pub(crate) fn usage(sandbox: &SandboxContext) -> Option<ResourceUsage> {
    let current = ResourceUsage::of_cgroups(&read_list(sandbox));
    let total = earlier_usage(sandbox).followed_by(current);
    (total != ResourceUsage::default()).then_some(total)
}

/// Removes the cgroups of a sandbox that does not run, and keeps what they have counted.
pub(crate) async fn remove(sandbox: &SandboxContext) -> Result<()> {
    let cgroups = read_list(sandbox);
    if cgroups.is_empty() {
        return Ok(());
    }
    let total = usage(sandbox).unwrap_or_default();
    for cgroup in cgroups {
        remove_when_empty(&cgroup)
            .await
            .map_err(|error| Failure::io("delete the sandbox's cgroup", error))?;
    }
    // A full disk must not keep a sandbox from stopping.
    if let Ok(text) = serde_json::to_vec(&(total.cpu_time, total.peak_memory)) {
        let _ = fs::write(usage_file(sandbox), text);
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
        time::sleep(REMOVE_RETRY_DELAY).await;
    }
}

/// Removes what the controller has created for all its sandboxes, unless one still runs.
pub(crate) async fn clean_up() {
    Parent::remove_if_empty().await;
}

fn earlier_usage(sandbox: &SandboxContext) -> ResourceUsage {
    let text = fs::read(usage_file(sandbox)).unwrap_or_default();
    let (cpu_time, peak_memory) = serde_json::from_slice(&text).unwrap_or_default();
    ResourceUsage {
        cpu_time,
        peak_memory,
    }
}

fn usage_file(sandbox: &SandboxContext) -> PathBuf {
    sandbox.directory.join("usage")
}

fn write_list(sandbox: &SandboxContext, cgroups: &[Cgroup]) -> io::Result<()> {
    let directories: Vec<_> = cgroups
        .iter()
        .map(|cgroup| cgroup.directory.to_string_lossy())
        .collect();
    fs::write(list_file(sandbox), directories.join("\n"))
}

fn read_list(sandbox: &SandboxContext) -> Vec<PathBuf> {
    let text = fs::read_to_string(list_file(sandbox)).unwrap_or_default();
    text.lines().map(PathBuf::from).collect()
}

/// The file that lists the sandbox's cgroups, so that any controller can read and remove them.
fn list_file(sandbox: &SandboxContext) -> PathBuf {
    sandbox.directory.join("cgroups")
}
