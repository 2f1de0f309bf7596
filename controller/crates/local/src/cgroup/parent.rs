//! The cgroup that has the cgroups of a controller's sandboxes, and keeps their total below the machine's memory.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    process,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::unistd::{AccessFlags, Uid, access};
use sandboxctl_sandbox::{
    cgroups::{self, is_unified},
    systemd::{self, Manager},
};
use sandboxd_proto::{Failure, Reason, Result};
use tokio::{process::Child, sync::Mutex};

use super::files;

const NAME: &str = "sandboxctl";
const UNIFIED_CONTROLLERS: [&str; 2] = ["memory", "cpu"];
const LEGACY_CONTROLLERS: [&str; 4] = ["memory", "cpu", "cpuacct", "cpuset"];
/// The host keeps a tenth of its memory, and at least this much, but never more than half.
const MIN_HOST_MEMORY: u64 = 256 << 20;
/// How long sandboxes without limits start with no cgroup after a failure, before the controller tries again.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// The latest attempt to create the parent. It belongs to the process, as its cgroups do.
static LATEST: Mutex<Option<Attempt>> = Mutex::const_new(None);

struct Attempt {
    outcome: Result<Arc<Parent>>,
    ended: Instant,
}

/// What a sandbox wants a cgroup for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    /// The sandbox has a limit of its own, and cannot start without one.
    Required,
    /// The cgroup only counts the sandbox's usage, toward the total.
    Optional,
}

pub(super) struct Parent {
    /// The directory for each controller that the parent has. Under v2, all are the same.
    directories: BTreeMap<&'static str, PathBuf>,
    /// The process that keeps a delegated scope alive while it has no sandbox.
    _scope_holder: Option<Child>,
}

impl Parent {
    /// Returns the parent, and creates it if it is missing.
    pub(super) async fn get(daemon_program: &Path, need: Need) -> Result<Arc<Self>> {
        let mut latest = LATEST.lock().await;
        if let Some(Attempt { outcome, ended }) = &*latest {
            let still_stands = match outcome {
                Ok(parent) => parent.exists(),
                Err(_) => need == Need::Optional && ended.elapsed() < RETRY_INTERVAL,
            };
            if still_stands {
                return outcome.clone();
            }
        }
        let outcome = Self::create(daemon_program, need).await.map(Arc::new);
        let has_warned = latest.as_ref().is_some_and(|last| last.outcome.is_err());
        if let Err(failure) = &outcome
            && !has_warned
        {
            tracing::warn!(
                "a total memory limit for local sandboxes needs a cgroup, and {}",
                failure.message
            );
        }
        *latest = Some(Attempt {
            outcome: outcome.clone(),
            ended: Instant::now(),
        });
        outcome
    }

    /// Removes the parent, unless it still has a sandbox.
    pub(super) async fn remove_if_empty() {
        if let Some(attempt) = LATEST.lock().await.as_ref()
            && let Ok(parent) = &attempt.outcome
        {
            for directory in parent.directories.values() {
                let _ = fs::remove_dir(directory);
            }
        }
    }

    pub(super) fn directory(&self, controller: &str) -> Option<&Path> {
        self.directories.get(controller).map(PathBuf::as_path)
    }

    /// An operator may have stopped the scope, and another controller may have removed a parent that was empty.
    fn exists(&self) -> bool {
        self.directories.values().all(|path| path.exists())
    }

    async fn create(daemon_program: &Path, need: Need) -> Result<Self> {
        if !systemd::is_running() {
            return Self::beside_controller().map_err(|failure| {
                failure.hint("use --image with --backend docker, or run sandboxctl as root")
            });
        }
        // An administrator may have delegated a subtree to a service or, under v1, to a user. Sandboxes then stay within it.
        let may_have_subtree = systemd::is_in_system_service() || !is_unified();
        if may_have_subtree && !Uid::effective().is_root() {
            let subtree = Self::beside_controller();
            // A sandbox escapes the limits of its service or its batch job only to get limits of its own.
            if subtree.is_ok() || need == Need::Optional {
                return subtree;
            }
        }
        Self::in_delegated_scope(daemon_program).await
    }

    async fn in_delegated_scope(daemon_program: &Path) -> Result<Self> {
        let manager = Manager::connect().await?;
        let holder = manager.start_delegated_scope(daemon_program).await?;
        let pid = holder.id().unwrap_or_default();
        let scope = directory_of(pid, "memory").ok_or_else(no_cgroup)?;
        if is_unified() {
            // A cgroup that hands controllers to its children cannot have a process of its own.
            let leaf = scope.join("holder");
            fs::create_dir(&leaf)
                .and_then(|()| files::write(&leaf, "cgroup.procs", &pid.to_string()))
                .map_err(setup_error)?;
        }
        let slice = scope.parent().filter(|path| path.ends_with(systemd::SLICE));
        // A limit that the slice already has may be the operator's own.
        if let Some(slice) = slice
            && files::memory_limit(slice).is_none()
        {
            manager.limit_slice(total_memory_limit(slice)).await?;
        }
        let directories = if is_unified() {
            create_unified(&scope)
        } else {
            create_legacy(pid)
        };
        Ok(Self {
            directories: directories.map_err(setup_error)?,
            _scope_holder: Some(holder),
        })
    }

    /// Creates the parent in a subtree that no service manager will rearrange.
    fn beside_controller() -> Result<Self> {
        let own = directory_of(process::id(), "memory").unwrap_or_default();
        let directories = if is_unified() {
            match own.ancestors().find(|path| can_have_children(path)) {
                Some(base) => create_unified(base),
                None => Ok(BTreeMap::new()),
            }
        } else {
            create_legacy(process::id())
        };
        let directories = directories.map_err(setup_error)?;
        if directories.is_empty() {
            return Err(no_cgroup());
        }
        if let Some(memory) = directories.get("memory")
            && files::memory_limit(memory).is_none()
        {
            files::limit_memory(memory, total_memory_limit(&own)).map_err(setup_error)?;
        }
        Ok(Self {
            directories,
            _scope_holder: None,
        })
    }
}

fn no_cgroup() -> Failure {
    Reason::Setup.because("this user can make none here")
}

fn setup_error(error: io::Error) -> Failure {
    Reason::Setup.because(Failure::io("set one up", error).message)
}

fn directory_of(pid: u32, controller: &str) -> Option<PathBuf> {
    let path = cgroups::path_of(pid, controller)?;
    let root = fs::canonicalize(cgroups::mount_point(controller)).ok()?;
    let directory = root.join(path);
    // Under v1, a container has its own cgroup mounted as the root, but is told the host's path.
    let is_mounted_as_root = !is_unified() && !directory.exists();
    Some(if is_mounted_as_root { root } else { directory })
}

fn is_writable(cgroup: &Path) -> bool {
    access(&cgroup.join("cgroup.procs"), AccessFlags::W_OK).is_ok()
}

/// Whether this user can hand controllers to children of a cgroup of v2. Only the root can do that while it has processes.
fn can_have_children(cgroup: &Path) -> bool {
    let is_root = !cgroup.join("cgroup.type").exists();
    let is_empty = fs::read(cgroup.join("cgroup.procs")).is_ok_and(|pids| pids.is_empty());
    is_writable(cgroup) && (is_root || is_empty)
}

fn create_unified(base: &Path) -> io::Result<BTreeMap<&'static str, PathBuf>> {
    let available = fs::read_to_string(base.join("cgroup.controllers"))?;
    let parent = base.join(NAME);
    fs::create_dir_all(&parent)?;
    // Every cgroup of v2 counts CPU time, which takes a controller of its own under v1.
    let mut directories = BTreeMap::from([("cpuacct", parent.clone())]);
    for controller in UNIFIED_CONTROLLERS {
        if available.split_whitespace().any(|name| name == controller) {
            // The kernel lets no one take a controller from a cgroup that hands it on, so no limit below can lapse.
            for cgroup in [base, &parent] {
                files::write(cgroup, "cgroup.subtree_control", &format!("+{controller}"))?;
            }
            directories.insert(controller, parent.clone());
        }
    }
    Ok(directories)
}

/// Creates a child of each cgroup of v1 that the process `pid` is in, and that this user can write to.
fn create_legacy(pid: u32) -> io::Result<BTreeMap<&'static str, PathBuf>> {
    let mut directories = BTreeMap::new();
    for controller in LEGACY_CONTROLLERS {
        if let Some(base) = directory_of(pid, controller)
            && is_writable(&base)
        {
            let parent = base.join(NAME);
            fs::create_dir_all(&parent)?;
            if controller == "cpuset" {
                files::inherit_cpuset(&parent)?;
            }
            directories.insert(controller, parent);
        }
    }
    Ok(directories)
}

/// The most memory that all sandboxes may use together, given the limits of `cgroup` and its ancestors.
fn total_memory_limit(cgroup: &Path) -> u64 {
    let machine = nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |info| info.ram_total());
    let outer_limits = cgroup.ancestors().filter_map(files::memory_limit);
    share_for_sandboxes(outer_limits.fold(machine, u64::min))
}

fn share_for_sandboxes(available: u64) -> u64 {
    let for_host = (available / 10).max(MIN_HOST_MEMORY).min(available / 2);
    available - for_host
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_keeps_a_tenth_of_its_memory_within_bounds() {
        assert_eq!(share_for_sandboxes(100 << 30), 90 << 30);
        assert_eq!(share_for_sandboxes(1 << 30), 768 << 20);
        assert_eq!(share_for_sandboxes(256 << 20), 128 << 20);
    }
}
