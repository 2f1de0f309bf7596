//! The controller's log level.

use std::fs;

use sandboxd_tests::{Rig, Served};
use serde_json::Value;

const SECRET: &str = "made-up-value-0123456789";

/// Makes a call that succeeds and one that fails. Their input and output hold a secret and the word "private".
fn make_calls(rig: &Rig) {
    rig.set_secret("KEY", SECRET);
    rig.run(&["create", "--name", "box", "--mode", "allow_all"])
        .ok();
    let command = format!("command=echo private {SECRET}");
    rig.run(&["call", "box", "bash", &command]).ok();
    rig.run(&["call", "box", "private_name"])
        .refused(1, &["no tool"]);
}

#[test]
fn the_debug_level_logs_each_step_of_a_call_without_its_input_or_output() {
    let options = ["--log-level", "debug", "--log-format", "json"];
    let served = Served::start(Rig::default(), &options);
    make_calls(&served.rig);
    served.rig.run(&["stop"]).ok();

    let log = served.log();
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    for step in ["create", "call", "judge", "prepare", "run"] {
        let is_timed = |line: &Value| line["span"]["name"] == step && line["time.busy"].is_string();
        assert!(lines.iter().any(is_timed), "{step}: {log}");
    }
    assert!(
        lines.iter().any(|line| line["span"]["tool"] == "bash"),
        "{log}"
    );
    assert!(!log.contains("private") && !log.contains(SECRET), "{log}");
}

#[test]
fn the_default_level_logs_calls_but_not_their_steps() {
    let served = Served::start(Rig::default(), &[]);
    make_calls(&served.rig);

    let log = served.log();
    assert!(
        log.contains("call ended") && !log.contains("time.busy"),
        "{log}"
    );
}

#[test]
fn an_automatically_started_controller_takes_its_level_from_the_environment() {
    let mut rig = Rig::default();
    rig.env.push(("SANDBOXCTL_LOG_LEVEL", "debug".into()));
    make_calls(&rig);

    let log = fs::read_to_string(rig.home().join("state/controller.log")).unwrap();
    assert!(log.contains("judge") && log.contains("time.busy"), "{log}");
    assert!(!log.contains("private") && !log.contains(SECRET), "{log}");
}

#[test]
fn an_unknown_level_in_the_environment_is_refused() {
    let mut rig = Rig::default();
    rig.env.push(("SANDBOXCTL_LOG_LEVEL", "loud".into()));

    rig.run(&["serve"])
        .refused(2, &["SANDBOXCTL_LOG_LEVEL", "debug"]);
}
