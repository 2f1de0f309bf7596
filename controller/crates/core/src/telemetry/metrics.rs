//! Metrics, in Prometheus's text format. The names of teams and tools need no escaping in it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use sandboxctl_host::{lock, principal::Principal};
use sandboxctl_sandbox::Sandbox;

/// The upper bounds of the histogram's buckets, in seconds.
const BUCKET_BOUNDS: [f64; 12] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 600.0,
];

/// The series of each team and tool.
#[derive(Default)]
pub(crate) struct Metrics(Mutex<BTreeMap<(String, String), Series>>);

#[derive(Default)]
struct Series {
    calls_by_status: BTreeMap<&'static str, u64>,
    /// Cumulative: a call counts in every bucket whose bound it is within.
    buckets: [u64; BUCKET_BOUNDS.len()],
    total_seconds: f64,
}

/// Current counts, as one principal sees them.
pub(crate) struct Gauges {
    pub sandboxes: usize,
    pub pending_approvals: usize,
    pub warm_sandboxes: usize,
}

impl Metrics {
    pub(super) fn count(&self, team: &str, tool: &str, status: &'static str, duration: Duration) {
        let seconds = duration.as_secs_f64();
        let mut all = lock(&self.0);
        let series = all.entry((team.into(), tool.into())).or_default();
        *series.calls_by_status.entry(status).or_default() += 1;
        for (count, bound) in series.buckets.iter_mut().zip(BUCKET_BOUNDS) {
            if seconds <= bound {
                *count += 1;
            }
        }
        series.total_seconds += seconds;
    }

    /// Renders the gauges, and the series of the teams that the principal can see.
    pub(crate) fn render(&self, principal: &Principal, gauges: &Gauges) -> String {
        let mut calls = header(
            "calls_total",
            "counter",
            "Tool calls, commands and connections that have ended.",
        );
        let mut durations = header(
            "call_duration_seconds",
            "histogram",
            "How long they took, less any wait for approval.",
        );
        for ((team, tool), series) in lock(&self.0).iter() {
            if principal.sees_team(team) {
                let labels = format!(r#"team="{team}",tool="{tool}""#);
                series.render_calls(&labels, &mut calls);
                series.render_durations(&labels, &mut durations);
            }
        }
        [
            gauge("sandboxes", "Sandboxes that exist.", gauges.sandboxes),
            gauge(
                "pending_approvals",
                "Calls that wait for approval.",
                gauges.pending_approvals,
            ),
            gauge(
                "warm_sandboxes",
                "Sandboxes that wait in pools, which all teams share.",
                gauges.warm_sandboxes,
            ),
            calls,
            durations,
        ]
        .concat()
    }
}

impl Series {
    fn render_calls(&self, labels: &str, out: &mut String) {
        for (status, count) in &self.calls_by_status {
            *out += &format!("sandboxctl_calls_total{{{labels},status=\"{status}\"}} {count}\n");
        }
    }

    fn render_durations(&self, labels: &str, out: &mut String) {
        let name = "sandboxctl_call_duration_seconds";
        let total: u64 = self.calls_by_status.values().sum();
        for (bound, count) in BUCKET_BOUNDS.iter().zip(self.buckets) {
            *out += &format!("{name}_bucket{{{labels},le=\"{bound}\"}} {count}\n");
        }
        *out += &format!("{name}_bucket{{{labels},le=\"+Inf\"}} {total}\n");
        *out += &format!("{name}_sum{{{labels}}} {}\n", self.total_seconds);
        *out += &format!("{name}_count{{{labels}}} {total}\n");
    }
}

/// Renders what each sandbox has used. An unknown value has no series, and disk space is as last measured.
pub(crate) async fn render_usage(sandboxes: &[Arc<Sandbox>]) -> String {
    const CPU: &str = "sandbox_cpu_seconds_total";
    const MEMORY: &str = "sandbox_peak_memory_bytes";
    const DISK: &str = "sandbox_disk_used_bytes";
    let mut cpu = header(CPU, "counter", "CPU time that a sandbox has used.");
    let mut memory = header(MEMORY, "gauge", "The most memory that a sandbox has held.");
    let mut disk = header(DISK, "gauge", "Disk space that a sandbox has taken.");
    // All are asked at once, so that any number of silent daemons delay a scrape by one timeout.
    let usages = join_all(sandboxes.iter().map(|sandbox| sandbox.resource_usage())).await;
    for (sandbox, usage) in sandboxes.iter().zip(usages) {
        let labels = format!(r#"team="{}",sandbox="{}""#, sandbox.team(), sandbox.id);
        if let Some(time) = usage.cpu_time {
            cpu += &format!("sandboxctl_{CPU}{{{labels}}} {}\n", time.as_secs_f64());
        }
        if let Some(bytes) = usage.peak_memory {
            memory += &format!("sandboxctl_{MEMORY}{{{labels}}} {bytes}\n");
        }
        if let Some(bytes) = sandbox.last_disk_usage() {
            disk += &format!("sandboxctl_{DISK}{{{labels}}} {bytes}\n");
        }
    }
    [cpu, memory, disk].concat()
}

fn header(name: &str, kind: &str, help: &str) -> String {
    format!("# HELP sandboxctl_{name} {help}\n# TYPE sandboxctl_{name} {kind}\n")
}

fn gauge(name: &str, help: &str, value: usize) -> String {
    format!("{}sandboxctl_{name} {value}\n", header(name, "gauge", help))
}
