//! Limits on memory and CPU, through cgroup v1 or v2.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nix::unistd::{AccessFlags, access};
use sandboxctl_sandbox::{MachineSpec, backend::SandboxContext};
use sandboxd_proto::{Failure, Reason, Result};

const ROOT: &str = "/sys/fs/cgroup";
/// The kernel's default period for CPU quotas.
const CPU_PERIOD_MICROS: f64 = 100_000.0;

pub(crate) struct Cgroup {
    pub directory: PathBuf,
    /// Where programs in the sandbox look for their limits.
    pub mount_point: PathBuf,
}

/// A resource limit that needs a cgroup.
pub(crate) struct Limit {
    pub profile_key: &'static str,
    /// The cgroup controller that enforces the limit.
    pub controller: &'static str,
}

pub(crate) fn requested_limits(spec: &MachineSpec) -> Vec<Limit> {
    let mut limits = Vec::new();
    if spec.memory.is_some() {
        limits.push(Limit {
            profile_key: "memory",
            controller: "memory",
        });
    }
    if spec.cpus.is_some() {
        limits.push(Limit {
            profile_key: "cpus",
            controller: "cpu",
        });
    }
    limits
}

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// Finds a cgroup in which this user can create a child that has `controller`.
pub(crate) fn find_parent(controller: &str) -> Result<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let parent = if is_unified() {
        unified_parent(ROOT.as_ref(), &memberships, controller, is_writable)
    } else {
        legacy_parent(&memberships, controller)
    };
    if let Some(parent) = parent
        && is_writable(&parent)
    {
        return Ok(parent);
    }
    Err(Reason::Setup
        .because(format!(
            "a {controller} limit needs a cgroup, and this user can make none here"
        ))
        .hint(
            "use --image with --backend docker, or run the controller in a delegated cgroup: \
             `sandboxctl stop; systemd-run --user -p Delegate=yes sandboxctl serve`",
        ))
}

fn is_writable(cgroup: &Path) -> bool {
    access(&cgroup.join("cgroup.procs"), AccessFlags::W_OK).is_ok()
}

/// Under cgroup v1, the parent is this process's own cgroup.
fn legacy_parent(memberships: &str, controller: &str) -> Option<PathBuf> {
    for line in memberships.lines() {
        let fields: Vec<_> = line.splitn(3, ':').collect();
        if let [_, controllers, path] = fields[..]
            && controllers.split(',').any(|name| name == controller)
        {
            let root = fs::canonicalize(Path::new(ROOT).join(controller)).ok()?;
            let current = root.join(path.trim_start_matches('/'));
            // A container sees its own cgroup as the root.
            return Some(if current.exists() { current } else { root });
        }
    }
    None
}

/// Under cgroup v2, the parent is the nearest writable ancestor that enables `controller` for its children.
/// A cgroup that holds processes cannot do so.
fn unified_parent(
    root: &Path,
    memberships: &str,
    controller: &str,
    is_writable: impl Fn(&Path) -> bool,
) -> Option<PathBuf> {
    let current = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))?;
    for directory in root.join(current).ancestors() {
        if !directory.starts_with(root) {
            break;
        }
        let enabled =
            fs::read_to_string(directory.join("cgroup.subtree_control")).unwrap_or_default();
        if enabled.split_whitespace().any(|name| name == controller) && is_writable(directory) {
            return Some(directory.to_owned());
        }
    }
    None
}

/// Replaces the sandbox's cgroups with new ones, below wherever this controller runs.
pub(crate) fn recreate(sandbox: &SandboxContext) -> Result<Vec<Cgroup>> {
    let unified = is_unified();
    let name = format!("sandboxctl-{}", sandbox.id);
    let mut cgroups = Vec::new();
    for Limit { controller, .. } in requested_limits(&sandbox.spec) {
        let mount_point = if unified {
            ROOT.into()
        } else {
            Path::new(ROOT).join(controller)
        };
        cgroups.push(Cgroup {
            directory: find_parent(controller)?.join(&name),
            mount_point,
        });
    }
    if unified {
        // A process is in one cgroup only. The higher parent enables every controller that the lower does.
        cgroups.sort_by_key(|cgroup| cgroup.directory.components().count());
        cgroups.truncate(1);
    }
    if !cgroups.is_empty() {
        create(sandbox, &cgroups, unified).map_err(|error| {
            Reason::Setup.because(Failure::io("limit the sandbox", error).message)
        })?;
    }
    Ok(cgroups)
}

fn create(sandbox: &SandboxContext, cgroups: &[Cgroup], unified: bool) -> io::Result<()> {
    remove(sandbox)?;
    let directories: Vec<_> = cgroups
        .iter()
        .map(|cgroup| cgroup.directory.to_string_lossy())
        .collect();
    fs::write(list_file(sandbox), directories.join("\n"))?;
    for cgroup in cgroups {
        fs::create_dir(&cgroup.directory)?;
    }
    write_limits(&sandbox.spec, cgroups, unified)
}

fn write_limits(spec: &MachineSpec, cgroups: &[Cgroup], unified: bool) -> io::Result<()> {
    if let Some(bytes) = spec.memory {
        let bytes = bytes.to_string();
        // Not every kernel accounts for swap.
        if unified {
            write_required(cgroups, "memory.max", &bytes)?;
            write_if_present(cgroups, "memory.swap.max", "0")?;
        } else {
            write_required(cgroups, "memory.limit_in_bytes", &bytes)?;
            write_if_present(cgroups, "memory.memsw.limit_in_bytes", &bytes)?;
        }
    }
    if let Some(cpus) = spec.cpus {
        let file = if unified {
            "cpu.max"
        } else {
            "cpu.cfs_quota_us"
        };
        write_required(cgroups, file, &format!("{:.0}", cpus * CPU_PERIOD_MICROS))?;
    }
    Ok(())
}

fn write_required(cgroups: &[Cgroup], file: &str, value: &str) -> io::Result<()> {
    if !write_if_present(cgroups, file, value)? {
        return Err(io::Error::other(format!("the kernel has no {file}")));
    }
    Ok(())
}

/// Writes `file` in the first cgroup that has it, and returns whether one did.
fn write_if_present(cgroups: &[Cgroup], file: &str, value: &str) -> io::Result<bool> {
    for cgroup in cgroups {
        let path = cgroup.directory.join(file);
        if path.exists() {
            fs::write(path, value)?;
            return Ok(true);
        }
    }
    Ok(false)
}

pub(crate) fn remove(sandbox: &SandboxContext) -> io::Result<()> {
    let directories = fs::read_to_string(list_file(sandbox)).unwrap_or_default();
    for directory in directories.lines() {
        if let Err(error) = fs::remove_dir(directory)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}

/// The file that lists the sandbox's cgroups, so that any controller can remove them.
fn list_file(sandbox: &SandboxContext) -> PathBuf {
    sandbox.directory.join("cgroups")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_v2_the_parent_is_the_nearest_writable_cgroup_that_hands_the_controller_down() {
        let top = tempfile::tempdir().unwrap();
        for (directory, enabled) in [
            ("", "cpu memory"),
            ("user", "cpu memory"),
            ("user/app", "memory"),
            ("user/app/shell", ""),
        ] {
            fs::create_dir_all(top.path().join(directory)).unwrap();
            fs::write(
                top.path().join(directory).join("cgroup.subtree_control"),
                enabled,
            )
            .unwrap();
        }
        let parent = |controller, mine: &str| {
            unified_parent(
                top.path(),
                "0::/user/app/shell\n",
                controller,
                |directory| directory.starts_with(top.path().join(mine)),
            )
        };
        assert_eq!(parent("memory", "user"), Some(top.path().join("user/app")));
        assert_eq!(parent("cpu", "user"), Some(top.path().join("user")));
        assert_eq!(parent("cpu", "user/app"), None);
    }
}
