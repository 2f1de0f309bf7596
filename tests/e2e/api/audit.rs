//! The history of the operations that are not calls.

use nix::sys::signal::Signal;
use sandboxd_tests::{Ran, Rig, Served};
use serde_json::{Value, json};

const SECRET: &str = "made-up-value-0123456789";

/// The `tool` of each entry that `log --json` printed. With `sandbox` empty, those are the administrative entries.
fn commands(log: &Ran, sandbox: &str) -> Vec<Value> {
    let entries = log.json();
    let mut commands = Vec::new();
    for entry in entries.as_array().unwrap() {
        if entry["sandbox"] == sandbox {
            commands.push(entry["tool"].clone());
        }
    }
    commands
}

#[test]
fn administrative_changes_are_recorded_without_values_and_only_operators_see_them() {
    let rig = Rig::default();
    rig.configure("[profile.default]\nartifacts = true\npermissions.allow = ['artifact']");
    let mut served = Served::start(rig, &[]);
    let operator = served.token(&["--role", "operator", "--team", "red"]);
    let orchestrator = served.token(&["--team", "red"]);
    let stranger = served.token(&["--role", "operator", "--team", "blue"]);
    let as_operator = |arguments: &[&str]| served.run_as(&operator, arguments);

    served
        .rpc(&operator)
        .last("SetSecret", json!({"name": "KEY", "value": SECRET}));
    as_operator(&["secret", "rm", "KEY"]).ok();
    as_operator(&["secret", "rm", "mistyped-value"]).refused(1, &["no secret"]);
    let revoked = as_operator(&["token", "create", "--name", "brief"]).ok();
    as_operator(&["token", "revoke", "brief"]).ok();
    as_operator(&["create", "--name", "box"]).ok();
    as_operator(&["exec", "box", "touch", "file"]).ok();
    as_operator(&["call", "box", "artifact", "paths=file"]).ok();
    let artifacts = as_operator(&["artifacts", "ls", "--json"]).json();
    as_operator(&["artifacts", "rm", artifacts[0]["id"].as_str().unwrap()]).ok();
    let snapshot = served
        .rpc(&operator)
        .last("CreateSnapshot", json!({"sandbox": "box"}));
    as_operator(&[
        "snapshot",
        "rm",
        snapshot["snapshot"]["id"].as_str().unwrap(),
    ])
    .ok();
    as_operator(&["prune", "--older-than", "0"]).ok();
    served.restart(Signal::SIGTERM);

    let log_as = |token: &str| served.run_as(token, &["log", "--json"]);
    assert_eq!(
        commands(&log_as(&operator), ""),
        [
            "token_create",
            "token_create",
            "secret_set",
            "secret_rm",
            "token_create",
            "token_revoke",
            "artifact_rm",
            "snapshot_rm",
            "prune"
        ]
    );
    assert_eq!(commands(&log_as(&stranger), ""), ["token_create"]);
    assert!(commands(&log_as(&orchestrator), "").is_empty());

    let log = served.rig.run(&["log", "--json"]);
    assert_eq!(commands(&log, "").last().unwrap(), "shutdown");
    let secret_set = &log.json()[3];
    assert_eq!(secret_set["arguments"], json!({"name": "KEY"}));
    assert!(
        secret_set["actor"]
            .as_str()
            .unwrap()
            .starts_with("operator ")
    );
    for value in [SECRET, "mistyped-value", revoked.trim(), operator.as_str()] {
        assert!(!log.stdout.contains(value), "{value}");
    }
}

#[test]
fn the_history_says_who_stopped_the_controller() {
    let rig = Rig::default();
    rig.run(&["ls"]).ok();

    rig.run(&["stop", "--now"]).ok();

    let entry = &rig.run(&["log", "--json"]).json()[0];
    assert_eq!([&entry["tool"], &entry["actor"]], ["shutdown", "operator"]);
    assert_eq!(entry["arguments"], json!({"now": true}));
}

#[test]
fn a_signal_and_a_kill_are_in_the_history_of_their_sandbox() {
    let served = Served::start(Rig::default(), &[]);
    let rpc = served.rpc(&served.token(&[]));
    let created = rpc.last("Create", json!({}));
    let sandbox = created["ready"]["id"].as_str().unwrap();
    let command = json!({"script": "sleep 600", "background": true});
    let job = rpc.last("Exec", json!({"sandbox": sandbox, "command": command}));
    let process = &job["event"]["started"];

    let signal = json!({"processId": process, "signal": Signal::SIGCONT as i32});
    rpc.last("Control", json!({"sandbox": sandbox, "signal": signal}));
    rpc.last(
        "Control",
        json!({"sandbox": sandbox, "kill": {"processId": process}}),
    );

    let log = served.rig.run(&["log", "--json"]);
    assert_eq!(
        commands(&log, sandbox),
        ["create", "exec", "signal", "kill"]
    );
}
