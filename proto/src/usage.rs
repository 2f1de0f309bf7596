//! The CPU time and the memory that a sandbox has used, as its cgroups count them.

use std::{fs, path::Path, time::Duration};

/// A value is `None` where nothing counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResourceUsage {
    pub cpu_time: Option<Duration>,
    /// In bytes. A cgroup also counts the page cache that its processes have filled.
    pub peak_memory: Option<u64>,
}

impl ResourceUsage {
    /// Reads one cgroup of v2, or the cgroups that a process has in the hierarchies of v1.
    pub fn of_cgroups(directories: &[impl AsRef<Path>]) -> Self {
        let number = |file: &str, prefix: &str| {
            directories.iter().find_map(|directory| {
                let text = fs::read_to_string(directory.as_ref().join(file)).ok()?;
                text.lines()
                    .find_map(|line| line.strip_prefix(prefix)?.parse::<u64>().ok())
            })
        };
        Self {
            cpu_time: number("cpu.stat", "usage_usec ")
                .map(Duration::from_micros)
                .or_else(|| number("cpuacct.usage", "").map(Duration::from_nanos)),
            peak_memory: number("memory.peak", "")
                .or_else(|| number("memory.max_usage_in_bytes", "")),
        }
    }

    /// The total of two periods, of which one ended before the other began.
    #[must_use]
    pub fn followed_by(self, later: Self) -> Self {
        let times = [self.cpu_time, later.cpu_time].into_iter().flatten();
        Self {
            cpu_time: times.reduce(Duration::saturating_add),
            peak_memory: self.peak_memory.max(later.peak_memory),
        }
    }
}
