//! The CPU time and the memory that a sandbox or a command has used.

use std::{fs, path::Path, time::Duration};

use crate::daemon::{Exit, GetUsageResponse};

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

    pub fn is_complete(self) -> bool {
        self.cpu_time.is_some() && self.peak_memory.is_some()
    }

    /// Takes each unknown value from `fallback`.
    #[must_use]
    pub fn or(self, fallback: Self) -> Self {
        Self {
            cpu_time: self.cpu_time.or(fallback.cpu_time),
            peak_memory: self.peak_memory.or(fallback.peak_memory),
        }
    }

    pub fn cpu_time_ms(self) -> Option<u64> {
        self.cpu_time?.as_millis().try_into().ok()
    }
}

impl From<&Exit> for ResourceUsage {
    fn from(exit: &Exit) -> Self {
        Self {
            cpu_time: exit.cpu_time_ms.map(Duration::from_millis),
            peak_memory: exit.peak_memory_bytes,
        }
    }
}

impl From<GetUsageResponse> for ResourceUsage {
    fn from(response: GetUsageResponse) -> Self {
        Self {
            cpu_time: response.cpu_time_ms.map(Duration::from_millis),
            peak_memory: response.peak_memory_bytes,
        }
    }
}
