//! Tells whether a sandbox's processes have run, since only then can it have written anything.
//!
//! This reads their CPU clocks. I/O counters would miss `fallocate`, and there may be no cgroup to ask.

use std::{fs, io};

use nix::{sys::time::TimeSpec, time::clock_getcpuclockid, unistd::Pid};
use sandboxctl_host::{blocking, time::now_ms};
use tokio::sync::Mutex;

use crate::Sandbox;

/// The activity of one daemon and its descendants.
#[derive(Default)]
pub(super) struct Activity(Mutex<Option<Observed>>);

#[derive(Default)]
struct Observed {
    /// `None` if the daemon has ended, or is out of sight.
    daemon_pid: Option<u32>,
    tree: ProcessTree,
    /// Two listings in a row were equal, so neither has missed a process that was changing its parent.
    is_settled: bool,
    /// When a change was last noticed.
    changed_ms: i64,
}

impl Activity {
    /// False only if no process can have run since `time_ms`. An idle sandbox costs two system calls for each process.
    pub(super) async fn has_run_since(&self, sandbox: &Sandbox, time_ms: i64) -> bool {
        let mut state = self.0.lock().await;
        let observed = match &mut *state {
            Some(observed) => observed,
            None => {
                let Ok(footprint) = sandbox.footprint().await else {
                    return true;
                };
                state.insert(Observed {
                    daemon_pid: footprint.and_then(|footprint| footprint.daemon_pid),
                    ..Observed::default()
                })
            }
        };
        observed.refresh().await;
        observed.changed_ms >= time_ms
    }
}

impl Observed {
    async fn refresh(&mut self) {
        let Some(daemon_pid) = self.daemon_pid else {
            return;
        };
        // A process cannot start another without running, so an idle tree need not be listed again.
        if self.is_settled && self.tree.is_unchanged() {
            return;
        }
        let tree = ProcessTree::list(daemon_pid).await;
        self.is_settled = tree.is_complete && tree.clocks == self.tree.clocks;
        if !self.is_settled {
            self.changed_ms = now_ms();
        }
        if cpu_time(daemon_pid.cast_signed()).is_none() {
            self.daemon_pid = None;
        }
        self.tree = tree;
    }
}

#[derive(Default)]
pub(super) struct ProcessTree {
    /// The ID and the CPU time of each process.
    clocks: Vec<(i32, TimeSpec)>,
    is_complete: bool,
}

impl ProcessTree {
    pub(super) async fn list(root: u32) -> Self {
        let listed = blocking(move || Ok(Self::read(root.cast_signed())));
        listed.await.unwrap_or_default()
    }

    fn read(root: i32) -> Self {
        let mut clocks = Vec::new();
        let mut is_complete = true;
        let mut pending = vec![root];
        while let Some(pid) = pending.pop() {
            // The clock is read first, so that it moves if the process has a child that is not listed.
            let time = cpu_time(pid);
            is_complete &= time.is_some() && add_children(pid, &mut pending).is_ok();
            clocks.extend(time.map(|time| (pid, time)));
        }
        Self {
            clocks,
            is_complete,
        }
    }

    pub(super) fn pids(&self) -> Vec<i32> {
        self.clocks.iter().map(|(pid, _)| *pid).collect()
    }

    fn is_unchanged(&self) -> bool {
        self.clocks
            .iter()
            .all(|(pid, time)| cpu_time(*pid) == Some(*time))
    }
}

fn cpu_time(pid: i32) -> Option<TimeSpec> {
    clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok()
}

/// Adds the children of every thread that can be read, even if another cannot.
fn add_children(pid: i32, pids: &mut Vec<i32>) -> io::Result<()> {
    let mut outcome = Ok(());
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        match fs::read_to_string(thread?.path().join("children")) {
            Ok(children) => pids.extend(children.split_whitespace().flat_map(str::parse::<i32>)),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}
