//! Counts, in Prometheus's text format. The names of teams and tools need no escaping in it.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use sandboxctl_host::{lock, principal::Principal};

/// In seconds.
const BOUNDS: [f64; 12] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 600.0,
];

/// By team and tool.
#[derive(Default)]
pub struct Metrics(Mutex<BTreeMap<(String, String), Series>>);

#[derive(Default)]
struct Series {
    by_status: BTreeMap<&'static str, u64>,
    within: [u64; BOUNDS.len()],
    seconds: f64,
}

impl Metrics {
    pub(super) fn count(&self, team: &str, tool: &str, status: &'static str, took: Duration) {
        let (mut all, seconds) = (lock(&self.0), took.as_secs_f64());
        let series = all.entry((team.into(), tool.into())).or_default();
        *series.by_status.entry(status).or_default() += 1;
        series
            .within
            .iter_mut()
            .zip(BOUNDS)
            .for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        series.seconds += seconds;
    }

    /// What they can see. Each gauge is a name, what it means, and its value.
    pub fn render(&self, principal: &Principal, gauges: &[(&str, &str, usize)]) -> String {
        let heading = |name: &str, kind: &str, help: &str| {
            format!("# HELP sandboxctl_{name} {help}\n# TYPE sandboxctl_{name} {kind}\n")
        };
        let mut calls = heading(
            "calls_total",
            "counter",
            "Tool calls, commands and connections that have ended.",
        );
        let mut times = heading(
            "call_duration_seconds",
            "histogram",
            "How long they took, less any wait for approval.",
        );
        for ((team, tool), series) in lock(&self.0)
            .iter()
            .filter(|((team, _), _)| principal.sees_team(team))
        {
            let (labels, total) = (
                format!(r#"team="{team}",tool="{tool}""#),
                series.by_status.values().sum::<u64>(),
            );
            for (status, count) in &series.by_status {
                calls +=
                    &format!("sandboxctl_calls_total{{{labels},status=\"{status}\"}} {count}\n");
            }
            let buckets = BOUNDS
                .iter()
                .map(f64::to_string)
                .zip(series.within)
                .chain([("+Inf".into(), total)]);
            for (bound, count) in buckets {
                times += &format!(
                    "sandboxctl_call_duration_seconds_bucket{{{labels},le=\"{bound}\"}} {count}\n"
                );
            }
            times += &format!(
                "sandboxctl_call_duration_seconds_sum{{{labels}}} {}\n",
                series.seconds
            );
            times += &format!("sandboxctl_call_duration_seconds_count{{{labels}}} {total}\n");
        }
        let gauges = gauges.iter().map(|(name, help, value)| {
            format!(
                "{}sandboxctl_{name} {value}\n",
                heading(name, "gauge", help)
            )
        });
        gauges.chain([calls, times]).collect()
    }
}
