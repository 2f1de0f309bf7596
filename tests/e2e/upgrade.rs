//! What an earlier build stored.

use std::{fs, process::Command};

use sandboxd_tests::{Rig, Target};
use serde_json::{Value, json};

fn run_sql(rig: &Rig, script: &str) {
    let mut python = Command::new("python3");
    python.args([
        "-c",
        "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])",
    ]);
    assert!(
        python
            .arg(rig.home().join("state/state.db"))
            .arg(script)
            .status()
            .unwrap()
            .success()
    );
}

/// Stops the controller and runs `script` on its store. The next command starts another.
pub(crate) fn change_store(rig: &Rig, script: &str) {
    rig.run(&["stop", "--now"]).ok();
    run_sql(rig, script);
}

/// Takes out the fields that the first release did not store.
pub(crate) fn store_as_first_release(rig: &Rig) {
    let spec = "spec = json_remove(spec, '$.provenance', '$.backend.toolchains')";
    let life = "life = json_remove(life, '$.frozen_by_lease')";
    change_store(
        rig,
        &format!("UPDATE sandboxes SET {spec}, {life}; UPDATE snapshots SET {spec};"),
    );
}

on_targets!(a_sandbox_of_the_first_release_can_be_reloaded);

fn a_sandbox_of_the_first_release_can_be_reloaded(target: Target) {
    let rig = target.rig();
    rig.configure("[profile.default]\nnetwork.allow = ['old.example.com']\nsandbox = { env.A = '1', pids = 500 }");
    let sandbox = target.sandbox_in(
        rig,
        &["--mode", "allow_all", "--allow-host", "option.example.com"],
    );
    let rig = &sandbox.rig;
    sandbox.bash("echo work >file");
    store_as_first_release(rig);
    rig.configure(
        "[profile.default]\nnetwork.allow = ['new.example.com']\npermissions.deny = ['bash(rm *)']
         sandbox = { env.A = '1', pids = 600 }",
    );

    let reload = rig.run(&["update", &sandbox.id, "--reload"]);

    assert!(
        reload.stderr.contains("need a new sandbox: sandbox.pids."),
        "{reload:?}"
    );
    assert!(
        reload
            .stderr
            .contains("host old.example.com, host option.example.com."),
        "{reload:?}"
    );
    assert_eq!(sandbox.facts()["allow_hosts"], json!(["new.example.com"]));
    assert_eq!(
        sandbox.call("bash", json!({"command": "rm file"}))["status"],
        "denied"
    );
    assert_eq!(sandbox.bash("cat file"), "work\n");
    let again = rig.run(&["update", &sandbox.id, "--reload"]);
    assert!(
        again.stderr.contains("Changed: nothing") && again.stderr.contains("sandbox.pids."),
        "{again:?}"
    );
}

#[test]
fn a_store_of_format_1_opens_with_everything_in_it() {
    let rig = Rig::default();
    rig.configure(
        "profile.notes = { sandbox = false, web.fetch = true }\nprofile.new = { sandbox = false, memory = true }",
    );
    fs::create_dir_all(rig.home().join("state")).unwrap();
    let script = concat!(
        include_str!("../../controller/crates/host/src/store/format-1.sql"),
        include_str!("format-1.sql")
    );
    // A call waits only for an hour.
    let script = format!(
        "{script}UPDATE calls SET started_ms = strftime('%s') * 1000 WHERE status = 'pending';"
    );
    run_sql(&rig, &script);

    for _ in 0..2 {
        let column = |arguments: &[&str], field: &str| {
            let rows = rig.run(&[arguments, &["--json"]].concat()).json();
            Value::from_iter(
                rows.as_array()
                    .unwrap()
                    .iter()
                    .map(|row| row[field].clone()),
            )
        };
        assert_eq!(column(&["ls"], "name"), json!(["box", "notes"]));
        assert_eq!(
            rig.run(&["inspect", "--json", "box"]).json()["labels"],
            json!({"task": "é"})
        );
        assert_eq!(
            column(&["log", "notes"], "status"),
            json!(["ok", "ok", "pending"])
        );
        assert_eq!(
            column(&["approvals"], "call_id"),
            json!(["76384e114c9caf51"])
        );
        assert_eq!(
            [
                column(&["snapshot", "ls"], "name"),
                column(&["token", "ls"], "name")
            ],
            [json!(["saved"]), json!(["ci"])]
        );
        assert_eq!(rig.run(&["result", "50fffbeb8e7c6b68"]).ok(), "café\n");
        assert!(rig.run(&["todos", "notes"]).ok().contains("stay"));
        assert!(
            rig.run(&[
                "policy",
                "check",
                "--sandbox",
                "box",
                "bash",
                "command=rm x"
            ])
            .stdout
            .contains("bash(rm *)")
        );
        rig.run(&["stop", "--now"]).ok();
    }
    rig.configure(
        "profile.notes = { sandbox = false, utilities = true }\nprofile.new = { sandbox = false, memory = true }",
    );
    rig.run(&["update", "notes", "--reload"]).ok();
    let tools = rig.run(&["tools", "notes"]).ok();
    assert!(
        tools.contains("calculate") && !tools.contains("web_fetch"),
        "{tools}"
    );
    let id = rig
        .run(&["create", "--profile", "new", "--mode", "allow_all"])
        .ok();
    rig.run(&["call", id.trim(), "save_memory", "content=new"])
        .ok();
}
