//! The same work by each way that there is to do it: directly, through the controller, on the daemon alone, and by peers.

mod chart;
mod others;
mod ours;

use std::{env, fs, path::PathBuf, time::Instant};

use bytes::Bytes;
use sandboxd_tests::{Rig, Target, host};

use self::{
    others::{Codex, Direct, SweRex},
    ours::{Controller, Daemon},
};
use crate::figures::{Times, turns, verdict};

const NAMES: [&str; 5] = [
    "Direct",
    "sandboxctl",
    "The daemon alone",
    "SWE-ReX",
    "Codex exec-server",
];
const LARGE: usize = 100_000_000;

/// Each has a directory of its own to work in.
#[tonic::async_trait(?Send)]
trait Runner {
    /// Runs `true` in bash, `count` times at once.
    async fn run_true(&mut self, count: usize);
    /// Returns how many bytes it printed.
    async fn output(&mut self, script: &str) -> usize;
    /// Returns how many bytes it has.
    async fn read(&mut self, name: &str) -> usize;
    async fn write(&mut self, name: &str, content: Bytes);
}

/// What all but the controller's sandbox share.
#[derive(Clone)]
struct Place {
    directory: PathBuf,
    /// The sandbox's own: a locale costs bash time.
    env: Vec<(String, String)>,
}

pub(crate) fn measure() {
    #[allow(deprecated, reason = "it is the only provider that is built")]
    rustls::crypto::ring::default_provider()
        .install_default()
        .unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let rig = Rig::default();
    // With these, each script is parsed, and all output is searched.
    rig.configure("profile.default.permissions = { mode = 'allow_all', deny = ['bash(sudo *)'] }");
    rig.run_with_input(
        &["secret", "set", "TOKEN"],
        b"a-secret-of-the-usual-length-4f9c1e7b2d",
    )
    .ok();
    let sandbox = Target::Local.sandbox_in(rig, &[]);
    let env = sandbox.exec(&[], &["env"]).ok();
    let env = Vec::from_iter(
        env.lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.into(), value.into())),
    );
    let place = || Place {
        directory: sandbox.rig.directory::<&str>(&[]),
        env: env.clone(),
    };
    let mut runners: [Box<dyn Runner>; 5] = runtime.block_on(async {
        [
            Box::new(Direct(place())) as Box<dyn Runner>,
            Box::new(Controller::new(&sandbox).await),
            Box::new(Daemon::start(&sandbox.rig, place()).await),
            Box::new(SweRex::start(&sandbox.rig, place()).await),
            Box::new(Codex::start(&sandbox.rig, place()).await),
        ]
    });
    let text = Bytes::from("0123456789 a line of a large output....\n".repeat(LARGE / 40));
    runners
        .iter_mut()
        .for_each(|runner| runtime.block_on(runner.write("small", text.slice(..4096))));
    let source = sandbox.rig.directory(&[("source", &text)]).join("source");
    sandbox.put_dir(source.parent().unwrap());

    println!(
        "\n### Beside the peers\n\n| Work | {} |\n|---|---|---|---|---|---|",
        NAMES.join(" | ")
    );
    let mut race = |what: &'static str, rounds, work: &dyn Fn(&mut dyn Runner, usize)| {
        let times = turns(runners.len(), rounds, |who| {
            let start = Instant::now();
            work(&mut *runners[who], who);
            start.elapsed()
        });
        println!(
            "| {what} | {} |",
            Vec::from_iter(times.iter().map(Times::to_string)).join(" | ")
        );
        (what, times)
    };
    let rows = [
        race("`bash -c true`", 3000, &|runner, _| {
            runtime.block_on(runner.run_true(1))
        }),
        race("32 of those at once", 200, &|runner, _| {
            runtime.block_on(runner.run_true(32))
        }),
        race("Read 4 KiB", 3000, &|runner, _| {
            assert_eq!(runtime.block_on(runner.read("small")), 4096)
        }),
        race("100 MB of output", 10, &|runner, who| {
            let script = format!(
                "cat '{}'",
                if who == 1 {
                    "source".as_ref()
                } else {
                    source.as_path()
                }
                .display()
            );
            assert_eq!(runtime.block_on(runner.output(&script)), LARGE);
        }),
        race("100 MB file in", 10, &|runner, _| {
            runtime.block_on(runner.write("large", text.clone()))
        }),
        race("100 MB file out", 10, &|runner, _| {
            assert_eq!(runtime.block_on(runner.read("large")), LARGE)
        }),
    ];

    println!(
        "\n| Work | Whose | To direct | To the best peer | Goal | Met |\n|---|---|---|---|---|---|"
    );
    let judge = |row: usize, who: usize, goal: &str, is_met: fn(f64, f64) -> bool| {
        let (what, times) = &rows[row];
        let floor = times[who].p50 / times[0].p50;
        let peer = times[who].p50 / times[3].p50.min(times[4].p50);
        println!(
            "| {what} | {} | {floor:.2}× | {peer:.2}× | {} |",
            NAMES[who],
            verdict(goal, is_met(floor, peer))
        );
    };
    judge(0, 1, "1.3× direct", |floor, _| floor <= 1.3);
    judge(0, 1, "0.5× the peer", |_, peer| peer <= 0.5);
    judge(0, 2, "1.1× direct", |floor, _| floor <= 1.1);
    judge(1, 1, "1.5× direct", |floor, _| floor <= 1.5);
    judge(2, 2, "Under the peer", |_, peer| peer < 1.0);
    (3..6).for_each(|row| {
        judge(row, 1, "0.33× the peer, or 1.5× direct", |floor, peer| {
            peer <= 1.0 / 3.0 || floor <= 1.5
        })
    });
    let peak = host::memory_kib(host::daemon_pid(&sandbox), "VmHWM");
    println!(
        "| Peak memory in all of those | The daemon | {:.1} MiB | | {} |",
        peak as f64 / 1024.0,
        verdict("32 MiB", peak < 32 << 10)
    );
    if let Some(path) = env::var_os("BENCH_CHART") {
        fs::write(path, chart::draw(&rows)).unwrap();
    }
    let _inside = runtime.enter();
    drop(runners);
}
