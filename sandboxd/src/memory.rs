//! Reads the sandbox's memory cgroup, v2 or v1.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    sync::LazyLock,
};

static COUNTERS: LazyLock<Option<File>> = LazyLock::new(|| {
    let paths = [
        "/sys/fs/cgroup/memory.events",
        "/sys/fs/cgroup/memory/memory.oom_control",
    ];
    paths.into_iter().find_map(|path| File::open(path).ok())
});

/// How many processes the kernel has killed for lack of memory so far. Zero where the sandbox has no memory cgroup.
pub(crate) fn oom_kills() -> u64 {
    let read = || {
        let mut text = [0; 512];
        let length = COUNTERS.as_ref()?.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..length])
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    read().unwrap_or(0)
}

/// The sandbox's memory limit in bytes. The daemon's own memory counts toward it.
pub(crate) fn limit() -> u64 {
    let paths = [
        "/sys/fs/cgroup/memory.max",
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
    ];
    paths
        .into_iter()
        .find_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok())
        .unwrap_or(u64::MAX)
}
