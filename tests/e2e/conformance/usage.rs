//! The CPU time, peak memory and disk space of commands and sandboxes.

use std::ops::Range;

use sandboxd_tests::{Ran, Rig, Sandbox, Served, Target, eventually, host};
use serde_json::{Value, json};

with_a_shell!(each_command_reports_its_own_usage_and_the_sandbox_the_total);

const MIB: u64 = 1 << 20;
/// Spins until the shell has had 30 ticks of CPU time, which is 300 ms however busy the machine is.
const SPIN: &str =
    "while read -r stat </proc/self/stat; set -- $stat; [ $((${14} + ${15})) -lt 30 ]; do :; done";
const SPUN_MS: Range<u64> = 290..590;
/// Fills a buffer of 64 MiB.
const ALLOCATE: &str = "dd if=/dev/zero of=/dev/null bs=64M count=1 2>/dev/null";
const ALLOCATED: Range<u64> = 63 * MIB..80 * MIB;
const LITTLE_MS: Range<u64> = 0..200;
const LITTLE_MEMORY: Range<u64> = MIB / 8..12 * MIB;

#[track_caller]
fn assert_usage(usage: &Value, cpu_time_ms: Range<u64>, peak_memory: Range<u64>) {
    let is_within = |field: &str, range: Range<u64>| {
        let value = usage[field].as_u64();
        value.is_some_and(|value| range.contains(&value))
    };
    assert!(is_within("cpu_time_ms", cpu_time_ms), "{usage}");
    assert!(is_within("peak_memory_bytes", peak_memory), "{usage}");
}

fn bash(sandbox: &Sandbox, command: &str) -> Value {
    sandbox.data("bash", json!({"command": command}))
}

fn each_command_reports_its_own_usage_and_the_sandbox_the_total(target: Target) {
    let sandbox = target.sandbox();
    let script = format!("({SPIN}); {ALLOCATE}; {ALLOCATE}");
    let large = sandbox.exec(&["--json"], &["sh", "-c", &script]).json();
    assert_usage(&large, SPUN_MS.start..2000, ALLOCATED);

    // This command gets the same supervisor.
    let small = sandbox.call("bash", json!({"command": "echo small"}));
    assert_usage(&small["data"], LITTLE_MS, LITTLE_MEMORY);
    assert!(!small["text"].as_str().unwrap().contains(char::is_numeric));

    let log = sandbox.log();
    let [create, .., of_large, of_small] = log.as_slice() else {
        panic!("{log:?}");
    };
    for field in ["cpu_time_ms", "peak_memory_bytes"] {
        assert_eq!(create[field], Value::Null);
        assert_eq!(of_large[field], large[field]);
        assert_eq!(of_small[field], small["data"][field]);
    }

    let at_least = large["cpu_time_ms"].as_u64().unwrap();
    assert_usage(
        &sandbox.inspect(),
        at_least..at_least + 5000,
        ALLOCATED.start..512 * MIB,
    );
}

on_targets!(a_sandbox_reports_the_disk_space_of_its_own_files);

fn a_sandbox_reports_the_disk_space_of_its_own_files(target: Target) {
    let sandbox = target.sandbox();
    let used = || sandbox.inspect()["disk_used_bytes"].as_u64().unwrap();
    assert!(used() < MIB);
    sandbox.put(&[("large", "x".repeat(3 << 20))]);
    let after = used();
    assert!((3 * MIB..4 * MIB).contains(&after), "{after}");
}

#[test]
#[ignore = "run by tests/run"]
fn a_cgroup_holds_the_usage_of_a_sandbox_across_its_restarts() {
    let sandbox = Target::Local.sandbox();
    sandbox.sh(&format!("({SPIN}); {ALLOCATE}"));
    host::kill_daemon(&sandbox);
    sandbox.rig.run(&["stop"]).ok();
    sandbox.sh(SPIN);
    assert_usage(
        &sandbox.inspect(),
        2 * SPUN_MS.start..5000,
        ALLOCATED.start..512 * MIB,
    );
}

#[test]
fn an_orphan_counts_once_it_has_exited() {
    let sandbox = Target::Local.sandbox();
    let script = format!("mkfifo go; (read line <go; {SPIN}) >/dev/null 2>&1 &");
    let started = bash(&sandbox, &script);
    assert_usage(&started, LITTLE_MS, LITTLE_MEMORY);

    sandbox.sh("echo >go");
    let read = json!({"action": "read", "process_id": started["process_id"], "wait_ms": 60_000});
    assert_usage(&sandbox.data("process", read), SPUN_MS, LITTLE_MEMORY);
}

#[test]
fn a_running_command_counts_for_its_sandbox_and_only_once() {
    let sandbox = Target::Local.sandbox();
    let script = format!("{SPIN}; touch spun; read line");
    let started = sandbox.data("bash", json!({"command": script, "background": true}));
    let id = &started["process_id"];
    let read = json!({"action": "read", "process_id": id, "wait_ms": 500});
    eventually("it has spun", || {
        assert_eq!(
            sandbox.data("process", read.clone())["cpu_time_ms"],
            Value::Null
        );
        sandbox.exec(&[], &["ls", "spun"]).code == 0
    });
    let cpu_time_ms = || sandbox.inspect()["cpu_time_ms"].as_u64().unwrap();
    let running = cpu_time_ms();
    assert!(running >= SPUN_MS.start, "{running}");

    let killed = sandbox.data("process", json!({"action": "kill", "process_id": id}));
    assert_usage(&killed, SPUN_MS, LITTLE_MEMORY);
    let ended = cpu_time_ms();
    assert!(
        (running..running + SPUN_MS.start).contains(&ended),
        "{running}, then {ended}"
    );
}

#[test]
fn long_arguments_do_not_count_for_the_next_command() {
    let sandbox = Target::Local.sandbox();
    let peak = || bash(&sandbox, ":")["peak_memory_bytes"].as_u64().unwrap();
    let before = peak();
    let word = "x".repeat(100_000);
    let argv = [&["true"], [word.as_str(); 16].as_slice()].concat();
    sandbox.exec(&[], &argv).ok();
    let after = peak();
    assert!(after < before + MIB, "{before}, then {after}");
}

#[test]
fn usage_is_unknown_if_the_supervisor_is_killed() {
    let sandbox = Target::Local.sandbox();
    let result = bash(&sandbox, "kill -9 $PPID; sleep 4321");
    assert_eq!(result.get("cpu_time_ms"), Some(&Value::Null));
    assert_eq!(result.get("peak_memory_bytes"), Some(&Value::Null));
}

#[test]
fn measuring_neither_keeps_a_sandbox_awake_nor_starts_it() {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &["--idle", "1s"]);
    eventually("it has stopped", || sandbox.inspect()["state"] == "stopped");
    let stopped = sandbox.inspect();
    assert_eq!(stopped["state"], "stopped");
    assert_ne!(stopped["peak_memory_bytes"], 0);
    let listed = sandbox.rig.run(&["ls", "--json"]).json();
    assert_eq!(listed[0]["state"], "stopped");
    assert_eq!(listed[0].get("cpu_time_ms"), None);
}

#[test]
fn metrics_have_the_usage_of_each_sandbox() {
    let served = Served::start(Rig::default(), &[]);
    let id = served.rig.run(&["create", "--team", "red"]).ok();
    let id = id.trim();
    let script = format!("({SPIN}); {ALLOCATE}");
    served.rig.run(&["exec", id, "sh", "-c", &script]).ok();

    let mut curl = served.rig.program("curl");
    let authorization = format!("authorization: Bearer {}", served.token(&["--team", "red"]));
    curl.args([
        "-s",
        "-H",
        &authorization,
        &format!("{}/metrics", served.url),
    ]);
    let metrics = Ran::from(curl.output().unwrap()).ok();
    let value = |name: &str| -> f64 {
        let series = format!(r#"sandboxctl_sandbox_{name}{{team="red",sandbox="{id}"}} "#);
        let value = metrics.lines().find_map(|line| line.strip_prefix(&series));
        value.expect(&metrics).parse().unwrap()
    };
    assert!(
        (0.29..5.0).contains(&value("cpu_seconds_total")),
        "{metrics}"
    );
    assert!(value("peak_memory_bytes") >= ALLOCATED.start as f64);
    // The first scrape does not wait for the files to be walked, and has no series instead of a zero.
    assert!(!metrics.contains("disk_used_bytes{"), "{metrics}");
}
