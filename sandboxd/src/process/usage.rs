//! Adds up what the daemon's commands have used, for a sandbox that has no cgroup to count it.

use std::{collections::BTreeSet, fs, sync::Mutex, time::Duration};

use nix::unistd::{self, Pid, SysconfVar};
use sandboxd_proto::usage::ResourceUsage;

use super::{protocol::Rusage, tree};
use crate::lock;

/// The positions of `utime`, `stime`, `cutime` and `cstime` among [`tree::stat_fields`].
const CPU_FIELDS: std::ops::Range<usize> = 11..15;

/// What the supervisors have reported of the processes that they reaped.
static REAPED: Mutex<Rusage> = Mutex::new(Rusage::ZERO);
/// The last total. An orphan's time is in neither count from its exit until its supervisor's next report.
static LAST_TOTAL: Mutex<Rusage> = Mutex::new(Rusage::ZERO);

pub(super) fn add_reaped(usage: Rusage) {
    lock(&REAPED).add(usage);
}

/// The CPU time of the daemon and of all its commands, running or not, and the peak memory of the largest process.
pub(crate) fn total_usage() -> ResourceUsage {
    // Reading in this order, with parents before their children, counts no process twice if it is reaped meanwhile.
    let mut total = *lock(&REAPED);
    let daemon = Pid::this();
    let ticks_per_second = unistd::sysconf(SysconfVar::CLK_TCK).ok().flatten();
    let tick = Duration::from_secs(1) / ticks_per_second.unwrap_or(100) as u32;
    let mut processes = tree::descendants(daemon, &BTreeSet::new());
    processes.insert(0, daemon);
    for process in processes {
        if let Some(usage) = read_process(process, tick) {
            total.add(usage);
        }
    }
    let mut last = lock(&LAST_TOTAL);
    last.cpu_time = last.cpu_time.max(total.cpu_time);
    last.peak_memory = last.peak_memory.max(total.peak_memory);
    ResourceUsage::from(*last)
}

/// Returns `None` for a process that is gone, and for a supervisor, whose children are already in [`REAPED`].
fn read_process(process: Pid, tick: Duration) -> Option<Rusage> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    if tree::parent_pid(&stat)? == Pid::this() {
        return None;
    }
    let fields: Vec<_> = tree::stat_fields(&stat)?.collect();
    let mut cpu_time = Duration::ZERO;
    for ticks in fields.get(CPU_FIELDS)? {
        cpu_time += tick.mul_f64(ticks.parse::<u64>().ok()? as f64);
    }
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    // A zombie has no such line.
    let peak_kib = String::from_utf8_lossy(&status).lines().find_map(|line| {
        let value = line.strip_prefix("VmHWM:")?.strip_suffix("kB")?;
        value.trim().parse::<u64>().ok()
    });
    Some(Rusage {
        cpu_time,
        peak_memory: peak_kib.unwrap_or(0) * 1024,
    })
}
