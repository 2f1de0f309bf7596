//! Limits on memory and CPU, through cgroup v1 or v2.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nix::unistd::{AccessFlags, access};
use sandboxctl_sandbox::{MachineSpec, backend::SandboxContext};
use sandboxd_proto::{Failure, Reason, Result};

const ROOT: &str = "/sys/fs/cgroup";
/// In microseconds. It is the kernel's default.
const CPU_PERIOD: f64 = 100_000.0;

pub(super) struct Cgroup {
    pub directory: PathBuf,
    /// Where programs in the sandbox look for their limits.
    pub shown_at: PathBuf,
}

/// Each setting that needs a cgroup, and the kernel's controller for it.
pub(super) fn needed(spec: &MachineSpec) -> impl Iterator<Item = (&'static str, &'static str)> {
    [
        spec.memory.map(|_| ("memory", "memory")),
        spec.cpus.map(|_| ("cpus", "cpu")),
    ]
    .into_iter()
    .flatten()
}

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// The cgroup below which one with `controller` can be made.
pub(super) fn parent(controller: &str) -> Result<PathBuf> {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let writable =
        |directory: &Path| access(&directory.join("cgroup.procs"), AccessFlags::W_OK).is_ok();
    let found = if is_unified() {
        unified_parent(ROOT.as_ref(), &own, controller, writable)
    } else {
        legacy_parent(&own, controller)
    };
    found
        .filter(|directory| writable(directory))
        .ok_or_else(|| {
            Reason::Setup
                .because(format!(
                    "a {controller} limit needs a cgroup, and this user can make none here"
                ))
                .hint(
                    "use --image, or run the controller in a delegated cgroup: \
             `sandboxctl stop; systemd-run --user -p Delegate=yes sandboxctl serve`",
                )
        })
}

fn legacy_parent(own: &str, controller: &str) -> Option<PathBuf> {
    let mut memberships = own
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (_, path) = memberships
        .find(|(controllers, _)| controllers.split(',').any(|name| name == controller))?;
    let top = fs::canonicalize(Path::new(ROOT).join(controller)).ok()?;
    // A container is shown its own cgroup as the top.
    Some(top.join(path.trim_start_matches('/')))
        .filter(|directory| directory.exists())
        .or(Some(top))
}

/// A cgroup that holds processes can have no limited children, so this is the nearest one above that hands them down.
fn unified_parent(
    top: &Path,
    own: &str,
    controller: &str,
    writable: impl Fn(&Path) -> bool,
) -> Option<PathBuf> {
    let own = top.join(own.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let hands_down = |directory: &Path| {
        let enabled =
            fs::read_to_string(directory.join("cgroup.subtree_control")).unwrap_or_default();
        enabled.split_whitespace().any(|name| name == controller)
    };
    own.ancestors()
        .take_while(|directory| directory.starts_with(top))
        .find(|directory| hands_down(directory) && writable(directory))
        .map(Path::to_owned)
}

/// Makes the sandbox's cgroups afresh, below wherever this controller runs.
pub(super) fn renew(sandbox: &SandboxContext) -> Result<Vec<Cgroup>> {
    let (unified, name) = (is_unified(), format!("sandboxctl-{}", sandbox.id));
    let mut cgroups = Vec::new();
    for (_, controller) in needed(&sandbox.spec) {
        let shown_at = if unified {
            ROOT.into()
        } else {
            Path::new(ROOT).join(controller)
        };
        cgroups.push(Cgroup {
            directory: parent(controller)?.join(&name),
            shown_at,
        });
    }
    if unified {
        // A process is in one cgroup only. The higher parent hands down all that the lower does.
        cgroups.sort_by_key(|cgroup| cgroup.directory.components().count());
        cgroups.truncate(1);
    }
    let make = || {
        remove(sandbox)?;
        let directories: Vec<_> = cgroups
            .iter()
            .map(|cgroup| cgroup.directory.to_string_lossy())
            .collect();
        fs::write(record(sandbox), directories.join("\n"))?;
        cgroups
            .iter()
            .try_for_each(|cgroup| fs::create_dir(&cgroup.directory))?;
        for (file, value, required) in limits(&sandbox.spec, unified) {
            match cgroups
                .iter()
                .map(|cgroup| cgroup.directory.join(file))
                .find(|path| path.exists())
            {
                Some(path) => fs::write(path, value)?,
                None if required => {
                    return Err(io::Error::other(format!("the kernel has no {file}")));
                }
                None => {}
            }
        }
        Ok(())
    };
    if !cgroups.is_empty() {
        make().map_err(|error| {
            Reason::Setup.because(Failure::io("limit the sandbox", error).message)
        })?;
    }
    Ok(cgroups)
}

/// Each file to write, its value, and whether it must exist. Swap is not accounted on every kernel.
fn limits(spec: &MachineSpec, unified: bool) -> Vec<(&'static str, String, bool)> {
    let mut limits = Vec::new();
    if let Some(bytes) = spec.memory.map(|bytes| bytes.to_string()) {
        limits.extend(match unified {
            true => [
                ("memory.max", bytes, true),
                ("memory.swap.max", "0".into(), false),
            ],
            false => [
                ("memory.limit_in_bytes", bytes.clone(), true),
                ("memory.memsw.limit_in_bytes", bytes, false),
            ],
        });
    }
    let file = if unified {
        "cpu.max"
    } else {
        "cpu.cfs_quota_us"
    };
    limits.extend(
        spec.cpus
            .map(|cpus| (file, format!("{:.0}", cpus * CPU_PERIOD), true)),
    );
    limits
}

pub(super) fn remove(sandbox: &SandboxContext) -> io::Result<()> {
    for directory in fs::read_to_string(record(sandbox))
        .unwrap_or_default()
        .lines()
    {
        match fs::remove_dir(directory) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

fn record(sandbox: &SandboxContext) -> PathBuf {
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
