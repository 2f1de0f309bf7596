//! Taking times in turns, and printing them.

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant},
};

/// In milliseconds.
#[derive(Clone, Copy)]
pub(crate) struct Times {
    pub p50: f64,
    pub p99: f64,
}

impl Times {
    pub(crate) fn of(mut all: Vec<Duration>) -> Self {
        all.sort();
        let [p50, p99] = [50, 99].map(|share| all[all.len() * share / 100].as_secs_f64() * 1000.0);
        Self { p50, p99 }
    }
}

impl std::fmt::Display for Times {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let digits = if self.p50 < 0.1 {
            3
        } else if self.p50 < 10.0 {
            2
        } else {
            usize::from(self.p50 < 100.0)
        };
        write!(out, "{:.digits$} ({:.digits$})", self.p50, self.p99)
    }
}

pub(crate) fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Runs a program to its end and takes its output, as a caller without a sandbox would.
pub(crate) fn direct(command: &mut Command) -> Duration {
    timed(|| {
        assert!(
            command
                .stdin(Stdio::null())
                .output()
                .unwrap()
                .status
                .success()
        )
    })
}

/// Has each of `count` take `rounds` turns, after a tenth as many to warm up. The order differs from round to round, so
/// that none always meets what the same other one has left behind.
pub(crate) fn turns(
    count: usize,
    rounds: usize,
    mut take: impl FnMut(usize) -> Duration,
) -> Vec<Times> {
    let mut all = vec![Vec::new(); count];
    let mut order = Vec::from_iter(0..count);
    let mut random = sandboxd_fuzz::Random(1);
    for _ in 0..rounds + rounds / 10 {
        for last in 1..count {
            order.swap(last, random.below(last as u64 + 1) as usize);
        }
        order.iter().for_each(|who| all[*who].push(take(*who)));
    }
    all.into_iter()
        .map(|mut own| Times::of(own.split_off(rounds / 10)))
        .collect()
}

pub(crate) fn heading(title: &str) {
    println!(
        "\n### {title}\n\n| What | Measured | Floor | Ratio | Goal | Met |\n|---|---|---|---|---|---|"
    );
}

/// The last two cells of a row.
pub(crate) fn verdict(goal: impl std::fmt::Display, is_met: bool) -> String {
    format!("{goal} | {}", if is_met { "yes" } else { "**no**" })
}

pub(crate) fn compare(
    what: &str,
    goal: Option<f64>,
    rounds: usize,
    mut ours: impl FnMut() -> Duration,
    mut floor: impl FnMut() -> Duration,
) {
    let [measured, floor] = turns(2, rounds, |who| if who == 0 { ours() } else { floor() })[..]
    else {
        unreachable!()
    };
    let ratio = measured.p50 / floor.p50;
    let verdict = goal.map_or("|".into(), |goal| {
        verdict(format!("{goal:.2}×"), ratio <= goal)
    });
    println!(
        "| {what} | {measured} | {floor} | {ratio:.*}× | {verdict} |",
        if ratio < 0.2 { 3 } else { 2 }
    );
}

pub(crate) fn report_memory(what: &str, kib: u64, goal_mib: u64) {
    println!(
        "| {what} | {:.1} MiB | | | {} |",
        kib as f64 / 1024.0,
        verdict(format!("{goal_mib} MiB"), kib < goal_mib * 1024)
    );
}
