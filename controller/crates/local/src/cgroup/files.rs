//! The files of a cgroup that set limits, which differ between v1 and v2.

use std::{fs, io, path::Path};

use sandboxctl_sandbox::cgroups::is_unified;

/// The kernel's default period for CPU quotas.
const CPU_PERIOD_MICROS: f64 = 100_000.0;
/// Under v1, no limit reads as a number just below the largest signed one.
const UNLIMITED_FROM: u64 = 1 << 62;

pub(super) fn memory_file() -> &'static str {
    if is_unified() {
        "memory.max"
    } else {
        "memory.limit_in_bytes"
    }
}

pub(super) fn cpu_file() -> &'static str {
    if is_unified() {
        "cpu.max"
    } else {
        "cpu.cfs_quota_us"
    }
}

/// The cgroup's own limit in bytes, if it has one.
pub(super) fn memory_limit(cgroup: &Path) -> Option<u64> {
    read_limit(cgroup, memory_file()).ok()?
}

/// Reads the number that a limit's file starts with. Returns `None` if the file says that there is no limit, or is missing.
pub(super) fn read_limit(cgroup: &Path, file: &str) -> io::Result<Option<u64>> {
    let text = read_if_present(&cgroup.join(file))?;
    let first_word = text.split_whitespace().next().unwrap_or_default();
    Ok(first_word
        .parse()
        .ok()
        .filter(|value| *value < UNLIMITED_FROM))
}

/// The IDs of the cgroup's processes. One that is outside this PID namespace is listed as 0, and left out.
pub(super) fn members(cgroup: &Path) -> io::Result<Vec<i32>> {
    let text = read_if_present(&cgroup.join("cgroup.procs"))?;
    let pids = text.lines().filter_map(|line| line.parse().ok());
    Ok(pids.filter(|pid| *pid > 0).collect())
}

/// Reads a missing file as an empty one.
pub(super) fn read_if_present(path: &Path) -> io::Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        result => result,
    }
}

/// Limits memory to `bytes`, with no swap beyond that.
pub(super) fn limit_memory(cgroup: &Path, bytes: u64) -> io::Result<()> {
    write(cgroup, memory_file(), &bytes.to_string())?;
    let swap = if is_unified() {
        write(cgroup, "memory.swap.max", "0")
    } else {
        write(cgroup, "memory.memsw.limit_in_bytes", &bytes.to_string())
    };
    match swap {
        // Not every kernel accounts for swap.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

pub(super) fn limit_cpus(cgroup: &Path, cpus: f64) -> io::Result<()> {
    write(cgroup, cpu_file(), &cpu_quota(cpus).to_string())
}

/// The microseconds of CPU time in each period.
pub(super) fn cpu_quota(cpus: f64) -> u64 {
    (cpus * CPU_PERIOD_MICROS).round() as u64
}

/// Gives a cpuset of v1 the processors and the memory nodes of its parent. It starts with none, and can then hold no process.
pub(super) fn inherit_cpuset(cgroup: &Path) -> io::Result<()> {
    for file in ["cpuset.cpus", "cpuset.mems"] {
        write(
            cgroup,
            file,
            &fs::read_to_string(cgroup.join("..").join(file))?,
        )?;
    }
    Ok(())
}

/// Writes a file that the kernel provides. Unlike `fs::write`, this fails with `NotFound` if there is none.
pub(super) fn write(cgroup: &Path, file: &str, value: &str) -> io::Result<()> {
    let mut opened = fs::File::options().write(true).open(cgroup.join(file))?;
    io::Write::write_all(&mut opened, value.as_bytes())
}
