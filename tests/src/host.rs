//! Looks at the host's processes and at the engine.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use nix::{
    sys::signal::{self, Signal},
    unistd::Pid,
};
use serde_json::Value;

use crate::{Ran, Sandbox, eventually, loopback};

/// Returns a memory statistic of a process, such as `VmHWM`, in KiB.
pub fn memory_kib(pid: i32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Returns a process's peak memory, excluding its code, which is large in a debug build.
pub fn peak_data_kib(pid: i32) -> u64 {
    memory_kib(pid, "VmHWM").saturating_sub(memory_kib(pid, "RssFile"))
}

/// Returns how many times the threads of a process have gone to sleep.
pub fn switches(pid: i32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads
        .map(|thread| {
            memory_kib(
                thread.file_name().to_str().unwrap().parse().unwrap(),
                "voluntary_ctxt_switches",
            )
        })
        .sum()
}

/// Returns the CPU time of a process's current threads.
pub fn processor_time(pid: i32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let stats =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    stats
        .map(|stat| Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap()))
        .sum()
}

/// Returns the processes whose command line contains `marker`.
pub fn processes_with(marker: &str) -> Vec<i32> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let has_marker = |pid: &i32| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| String::from_utf8_lossy(&line).contains(marker))
    };
    pids.filter(has_marker).collect()
}

pub fn signal(pid: i32, signal: Signal) {
    signal::kill(Pid::from_raw(pid), signal).unwrap();
}

/// Kills a process that a rig started, and waits until it is dead.
pub fn kill(pid: i32) {
    signal(pid, Signal::SIGKILL);
    eventually("the process is dead", || !is_alive(pid));
}

/// Kills a sandbox's daemon. For a pod or a relay, also waits until that is noticed, because a stream takes a moment to close.
pub fn kill_daemon(sandbox: &Sandbox) {
    let restarts =
        || crate::cluster::pod(sandbox)["status"]["containerStatuses"][0]["restartCount"].as_u64();
    let before = sandbox.facts()["pod"].is_string().then(restarts);
    kill(daemon_pid(sandbox));
    eventually("the relay's stream has closed", || {
        sandbox.target != crate::Target::Relay || sandbox.inspect()["redirected"].is_null()
    });
    eventually("its node has started it again", || {
        before.is_none_or(|before| restarts() > before)
    });
}

pub fn is_alive(pid: i32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !(status.contains("(zombie)") && status.contains("Threads:\t1\n")))
}

/// Returns the installation prefix of a program on PATH, such as a conda environment.
pub fn prefix_of(program: &str) -> PathBuf {
    let directory = env::split_paths(&env::var_os("PATH").unwrap())
        .find(|directory| directory.join(program).is_file());
    directory
        .unwrap_or_else(|| panic!("{program} is not on PATH"))
        .parent()
        .unwrap()
        .to_owned()
}

pub fn docker(arguments: &[&str]) -> Ran {
    Command::new("docker")
        .args(arguments)
        .output()
        .unwrap()
        .into()
}

/// Returns what the engine reports about itself.
pub fn engine_info() -> Value {
    docker(&["info", "--format", "{{json .}}"]).json()
}

/// Whether the engine's socket is an ordinary user's.
pub fn is_engine_rootless() -> bool {
    fs::metadata(loopback::engine_socket()).unwrap().uid() != 0
}

/// Whether the engine can limit a container. A rootless one needs cgroup v2 and systemd.
pub fn engine_has_cgroups() -> bool {
    let info = engine_info();
    !is_engine_rootless() || (info["CgroupVersion"] == "2" && info["CgroupDriver"] == "systemd")
}

/// An image that one test builds. It is removed when dropped.
pub struct BuiltImage {
    pub name: String,
}

impl BuiltImage {
    /// Writes `recipe` into the directory `context` as its Dockerfile, and builds that.
    pub fn new(context: &Path, recipe: &str) -> Self {
        static BUILT: AtomicUsize = AtomicUsize::new(0);
        let name = format!(
            "sandboxd-test/built:{}-{}",
            std::process::id(),
            BUILT.fetch_add(1, Ordering::Relaxed)
        );
        fs::write(context.join("Dockerfile"), recipe).unwrap();
        docker(&[
            "build",
            "--quiet",
            "--tag",
            &name,
            context.to_str().unwrap(),
        ])
        .ok();
        Self { name }
    }
}

impl Drop for BuiltImage {
    fn drop(&mut self) {
        docker(&["image", "rm", "--force", &self.name]);
    }
}

/// Returns the daemon's process ID on the host.
pub fn daemon_pid(sandbox: &Sandbox) -> i32 {
    let facts = sandbox.facts();
    match facts["container"].as_str() {
        Some(container) => docker(&["inspect", "--format", "{{.State.Pid}}", container])
            .ok()
            .trim()
            .parse()
            .unwrap(),
        None if facts["pod"].is_string() => crate::cluster::processes(sandbox, "--connect")[0],
        None => facts["daemon_pid"].as_i64().unwrap() as i32,
    }
}
