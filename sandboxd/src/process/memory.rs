//! Tells whether the kernel killed something for lack of memory.

use std::{fs::File, os::unix::fs::FileExt, sync::LazyLock};

/// The sandbox's own counters, under cgroup v2 and v1.
static COUNTERS: LazyLock<Option<File>> = LazyLock::new(|| {
    let paths = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
    paths.into_iter().find_map(|path| File::open(path).ok())
});

/// How many processes it has killed so far. Zero where the sandbox has no memory cgroup.
pub(super) fn kills() -> u64 {
    let read = || {
        let mut text = [0; 512];
        let length = COUNTERS.as_ref()?.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..length]).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    read().unwrap_or(0)
}
