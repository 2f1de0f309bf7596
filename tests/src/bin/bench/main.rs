//! Measures each figure beside its floor, in one run. The two take turns, so that both meet the same noise.
//!
//! It needs a release build of `sandboxctl` beside it, `bwrap`, `curl`, `rg`, `gitea`, pyright, the Docker images of the tests, and the sources that cargo downloaded.
#![allow(clippy::unwrap_used, reason = "a benchmark that fails has no figure to give")]

mod fleet;
mod git;
mod lsp;
mod network;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use sandboxd_tests::{Api, Rig, Sandbox, Target, host};
use serde_json::json;

fn main() {
    println!("| What | Measured | Floor | Ratio | Goal | Met |\n|---|---|---|---|---|---|");
    let wanted = |group: &str| env::args().len() == 1 || env::args().any(|word| word == group);
    if wanted("tools") {
        let sandbox = Target::Local.sandbox();
        let api = Api::connect(&sandbox.rig);
        idle_memory(&sandbox, &api);
        call(&sandbox, &api);
        start(&sandbox.rig, &api);
        grep();
        flood(&sandbox, &api);
    }
    if wanted("fleet") {
        fleet::measure();
    }
    if wanted("git") {
        git::measure();
    }
    if wanted("lsp") {
        lsp::measure();
    }
    if wanted("network") {
        network::measure();
    }
}

/// The sources that cargo downloaded.
fn sources() -> PathBuf {
    env::var_os("CARGO_HOME")
        .map_or_else(|| env::home_dir().unwrap().join(".cargo"), PathBuf::from)
        .join("registry/src")
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Runs a program to its end and takes its output, as a caller without a sandbox would.
fn direct(command: &mut Command) -> Duration {
    timed(|| assert!(command.stdin(Stdio::null()).output().unwrap().status.success()))
}

/// The medians of `rounds` turns in milliseconds, after a tenth as many to warm up.
fn medians(rounds: usize, mut ours: impl FnMut() -> Duration, mut floor: impl FnMut() -> Duration) -> [f64; 2] {
    let (mut measured, mut floors): (Vec<_>, Vec<_>) =
        (0..rounds + rounds / 10).map(|_| (ours(), floor())).skip(rounds / 10).unzip();
    [&mut measured, &mut floors].map(|times| times.select_nth_unstable(rounds / 2).1.as_secs_f64() * 1000.0)
}

fn compare(
    what: &str,
    goal: Option<f64>,
    rounds: usize,
    ours: impl FnMut() -> Duration,
    floor: impl FnMut() -> Duration,
) {
    let [measured, floor] = medians(rounds, ours, floor);
    let verdict =
        goal.map_or("| ".into(), |goal| format!("{goal}× | {}", if measured / floor <= goal { "yes" } else { "no" }));
    println!(
        "| {what} | {measured:.2} ms | {floor:.2} ms | {:.*}× | {verdict} |",
        if measured < floor / 10.0 { 3 } else { 2 },
        measured / floor
    );
}

fn report_memory(what: &str, kib: u64, goal_mib: u64) {
    println!(
        "| {what} | {:.1} MiB | | | {goal_mib} MiB | {} |",
        kib as f64 / 1024.0,
        if kib < goal_mib * 1024 { "yes" } else { "no" }
    );
}

fn succeed(api: &Api, sandbox: &str, command: &str) {
    let result = api.call(sandbox, "bash", &json!({"command": command}));
    assert!(result.data_json.contains(r#""exit_code":0"#), "{}", result.text);
}

fn idle_memory(sandbox: &Sandbox, api: &Api) {
    succeed(api, &sandbox.id, "true");
    let daemon = host::daemon_pid(sandbox);
    let children = fs::read_to_string(format!("/proc/{daemon}/task/{daemon}/children")).unwrap_or_default();
    // The helpers run the daemon's own file, so only their private pages are more.
    let helpers: u64 = children.split_whitespace().map(|pid| host::memory_kib(pid.parse().unwrap(), "RssAnon")).sum();
    report_memory("Idle daemon with its helpers, resident", host::memory_kib(daemon, "VmRSS") + helpers, 8);
}

fn call(sandbox: &Sandbox, api: &Api) {
    // The same variables as in the sandbox: a locale costs bash time of its own.
    let env = sandbox.exec(&[], &["env"]).ok();
    let bash = || {
        direct(
            Command::new("/bin/bash")
                .args(["-c", "true"])
                .env_clear()
                .envs(env.lines().filter_map(|line| line.split_once('='))),
        )
    };
    compare(
        "`bash -c true` as a tool call over gRPC; spawning bash",
        Some(2.0),
        2000,
        || timed(|| succeed(api, &sandbox.id, "true")),
        bash,
    );
    let cli = || direct(&mut sandbox.rig.command(&["call", &sandbox.id, "bash", "command=true"]));
    compare("The same through `sandboxctl call`", None, 500, cli, bash);
}

fn start(rig: &Rig, api: &Api) {
    let arguments = "--unshare-all --die-with-parent --new-session --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib \
                     --symlink usr/lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp true";
    let bwrap = || direct(Command::new("bwrap").args(arguments.split(' ')).env_clear().env("PATH", "/usr/bin"));
    let first_result = || {
        let (start, id) = (Instant::now(), api.create());
        succeed(api, &id, "true");
        let took = start.elapsed();
        api.remove(id);
        took
    };
    compare("New `local` sandbox to first result over gRPC; `bwrap true`", Some(3.0), 200, first_result, bwrap);
    compare(
        "`sandboxctl run true`, removal included; `bwrap true`",
        None,
        200,
        || direct(&mut rig.command(&["run", "true"])),
        bwrap,
    );
}

fn size(path: &Path) -> u64 {
    fs::read_dir(path).map_or_else(
        |_| path.symlink_metadata().unwrap().len(),
        |entries| entries.map(|entry| size(&entry.unwrap().path())).sum(),
    )
}

fn grep() {
    let (rig, source) = (Rig::default(), sources());
    let corpus = rig.root.join("corpus");
    // Some crates ship files that only their owner can read.
    assert!(Command::new("cp").arg("-r").arg(source).arg(&corpus).status().unwrap().success());
    assert!(Command::new("chmod").args(["-R", "a+rX"]).arg(&corpus).status().unwrap().success());
    let megabytes = size(&corpus) / 1_000_000;
    assert!(megabytes >= 100, "cargo's sources are only {megabytes} MB: run `cargo fetch`");
    rig.configure(&format!("profile.default.sandbox.host_paths = ['{}']", corpus.display()));
    let sandbox = Target::Local.sandbox_in(rig, &[]);
    for pattern in ["fn main", r"impl<.*> Drop for \w+", "unsafe"] {
        let ours = || {
            sandbox.rig.command(&[
                "call",
                "--json",
                &sandbox.id,
                "grep",
                &json!({"pattern": pattern, "path": corpus}).to_string(),
            ])
        };
        let ripgrep = || {
            let mut ripgrep = Command::new("rg");
            ripgrep
                .args(["--no-config", "--line-number", "--hidden", "--no-require-git", "--no-ignore-global", pattern])
                .arg(&corpus);
            ripgrep
        };
        let lines = ripgrep().output().unwrap().stdout.iter().filter(|byte| **byte == b'\n').count();
        assert_eq!(sandboxd_tests::Ran::from(ours().output().unwrap()).json()["data"]["matches"], lines, "{pattern}");
        let what = format!("grep `{pattern}` in {megabytes} MB ({lines} lines) through `sandboxctl call`; ripgrep");
        compare(&what, Some(1.3), 30, || direct(&mut ours()), || direct(&mut ripgrep()));
    }
}

fn flood(sandbox: &Sandbox, api: &Api) {
    let script = "yes 123456789012345678901234567890123456789 | head -c 2000000000";
    let to_file = format!("{script} | cat >{}/flood", sandbox.rig.root.display());
    let floor = || direct(Command::new("bash").args(["-c", &to_file]));
    compare(
        "2 GB of output as a tool call; a pipe to a file",
        None,
        1,
        || timed(|| succeed(api, &sandbox.id, script)),
        floor,
    );
    report_memory("Peak of the daemon, after that", host::memory_kib(host::daemon_pid(sandbox), "VmHWM"), 64);
    report_memory("Peak of the controller, after that", host::memory_kib(sandbox.rig.controller_pid(), "VmHWM"), 64);
}
