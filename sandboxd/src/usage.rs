//! Measures what the whole sandbox has used, for a backend that cannot count that from outside.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use sandboxd_proto::{Failure, Result, daemon::GetUsageResponse, usage::ResourceUsage};

use crate::{layers, process};

/// Where a container has its cgroup of v2, and its cgroups of v1.
const CGROUP_MOUNTS: [&str; 3] = [
    "/sys/fs/cgroup",
    "/sys/fs/cgroup/cpuacct",
    "/sys/fs/cgroup/memory",
];

static OWN_CGROUPS: LazyLock<Vec<&Path>> = LazyLock::new(|| {
    let mounts = CGROUP_MOUNTS.into_iter().map(Path::new);
    mounts.filter(|cgroup| is_own_cgroup(cgroup)).collect()
});

/// Whether `cgroup` holds this sandbox and nothing else.
fn is_own_cgroup(cgroup: &Path) -> bool {
    // Only the root of a v1 hierarchy has this file.
    if std::process::id() != 1 || cgroup.join("release_agent").exists() {
        return false;
    }
    // v2 lists each process of another PID namespace as 0.
    let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    members.lines().any(|pid| pid == "1") && !members.lines().any(|pid| pid == "0")
}

/// Takes each value from the sandbox's cgroup, or from its processes where no cgroup has it.
///
/// A cgroup of v1 does not list the processes of other namespaces, so only the controller can know that it is shared.
pub(crate) fn resources(shared_cgroup: bool) -> GetUsageResponse {
    let cgroups: &[&Path] = if shared_cgroup { &[] } else { &OWN_CGROUPS };
    let mut usage = ResourceUsage::of_cgroups(cgroups);
    if !usage.is_complete() {
        usage = usage.or(process::total_usage());
    }
    GetUsageResponse {
        cpu_time_ms: usage.cpu_time_ms(),
        peak_memory_bytes: usage.peak_memory,
    }
}

/// Adds up the disk space of `directories`. One that lies inside another counts once.
pub(crate) fn disk(mut directories: Vec<PathBuf>) -> Result<u64> {
    directories.sort();
    directories.dedup_by(|inner, outer| inner.starts_with(outer));
    let mut bytes = 0;
    for directory in directories {
        let report = layers::measure_directory(&directory)
            .map_err(|error| Failure::io(format_args!("measure {}", directory.display()), error))?;
        bytes += report.bytes;
    }
    Ok(bytes)
}
