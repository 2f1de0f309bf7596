//! State that an earlier release stored.

use std::process::Command;

use sandboxd_tests::{Rig, Target};
use serde_json::json;

/// Stops the controller and runs the SQL `script` on its store. The next command starts another controller.
pub(crate) fn change_store(rig: &Rig, script: &str) {
    rig.run(&["stop", "--now"]).ok();
    let program = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
    let status = Command::new("python3")
        .args(["-c", program])
        .arg(rig.home().join("state/state.db"))
        .arg(script)
        .status()
        .unwrap();
    assert!(status.success());
}

/// Removes the fields that the first release did not store.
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
