//! Undoing calls with `rollback --before`.

use sandboxd_tests::{Ran, Rig, Sandbox, Target, eventually, host};
use serde_json::json;

use super::wait_until_no_layer_is_left;
use crate::copy::repository;

with_a_mount!(a_call_and_all_after_it_are_undone_and_the_model_is_told);
on_local_and_docker!(background_processes_keep_their_files);

const PROFILE: &str = "profile.default.sandbox.checkpoints = 3";

fn sandbox(target: Target) -> Sandbox {
    let rig = target.rig();
    rig.configure(PROFILE);
    let project = repository(&rig, &[("file", "0\n"), ("kept", "kept\n")]);
    let options = [
        "--mode",
        "allow_sandbox",
        "--copy",
        project.to_str().unwrap(),
    ];
    target.sandbox_in(rig, &options)
}

/// Returns the call's ID.
fn bash(sandbox: &Sandbox, command: &str) -> String {
    let result = sandbox.call("bash", json!({"command": command}));
    assert_eq!(result["status"], "ok", "{result}");
    assert!(!result.to_string().contains("no checkpoint"), "{result}");
    result["call_id"].as_str().unwrap().into()
}

fn undo(sandbox: &Sandbox, call: &str) -> Ran {
    sandbox
        .rig
        .run(&["rollback", &sandbox.id, "--before", call])
}

fn a_call_and_all_after_it_are_undone_and_the_model_is_told(target: Target) {
    let sandbox = sandbox(target);
    let oldest = bash(&sandbox, "echo 1 >file");
    let edit = sandbox.call(
        "edit",
        json!({"path": "file", "old_string": "1", "new_string": "2"}),
    );
    let read = sandbox.call("read", json!({"path": "file"}));
    let bad = bash(&sandbox, "rm -r kept .git; echo 3 >file; touch ~/stray");
    let last = bash(&sandbox, "echo 4 >>file");
    assert_eq!(
        sandbox.inspect()["checkpoints"],
        json!([edit["call_id"], bad, last])
    );
    for call in [&oldest, read["call_id"].as_str().unwrap()] {
        undo(&sandbox, call).refused(1, &["has no checkpoint", "last 3"]);
    }

    undo(&sandbox, &bad[..8]).ok();

    let told = sandbox.text("read", json!({"path": "file"}));
    assert!(
        told.contains(&format!("before the call {bad}")) && told.contains("rm -r kept"),
        "{told}"
    );
    assert_eq!(sandbox.sh("cat file kept; test ! -e ~/stray"), "2\nkept\n");
    assert!(
        sandbox
            .rig
            .run(&["diff", &sandbox.id])
            .ok()
            .ends_with("-0\n+2\n")
    );

    let log = sandbox.log();
    let rollback = log
        .iter()
        .rfind(|entry| entry["tool"] == "rollback")
        .unwrap();
    undo(&sandbox, rollback["call_id"].as_str().unwrap()).ok();
    assert_eq!(sandbox.sh("cat file"), "3\n4\n");

    assert_eq!(
        sandbox.rig.run(&["snapshot", "ls", "--json"]).json(),
        json!([])
    );
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    if target == Target::Local {
        wait_until_no_layer_is_left(&sandbox.rig);
    }
}

fn background_processes_keep_their_files(target: Target) {
    let sandbox = sandbox(target);
    let server = "mkfifo /tmp/input; exec 3>>log 4<>/tmp/input; while read -r line <&4; do echo $$ $line >&3; done";
    sandbox.text("bash", json!({"command": server, "background": true}));
    eventually("it listens", || sandbox.sh("ls").contains("log"));
    let mut calls = Vec::new();
    for number in 1..=5 {
        let script = format!(
            "echo {number} >/tmp/input; until grep -q ' {number}$' log; do sleep 0.01; done"
        );
        calls.push(bash(&sandbox, &script));
    }
    assert_eq!(
        sandbox.sh("cut -d' ' -f1 log | uniq -c | awk '{print $1}'"),
        "5\n"
    );

    undo(&sandbox, &calls[3]).ok();

    assert_eq!(sandbox.sh("cut -d' ' -f2 log"), "1\n2\n3\n");
}

#[test]
fn checkpoints_outlast_the_controller_and_belong_to_one_sandbox() {
    let sandbox = sandbox(Target::Local);
    let call = bash(&sandbox, "echo 1 >file");
    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
    host::kill(sandbox.rig.controller_pid());

    let in_fork = sandbox
        .rig
        .run(&["rollback", fork.trim(), "--before", &call]);
    assert_eq!(in_fork.code, 1);
    undo(&sandbox, &call).ok();

    assert_eq!(sandbox.sh("cat file"), "0\n");
}

#[test]
fn a_mount_is_refused_and_the_default_is_no_checkpoint() {
    let plain = Target::Local.sandbox_in(Rig::default(), &["--mode", "allow_sandbox"]);
    undo(&plain, &bash(&plain, "touch file")).refused(1, &["keeps no checkpoints"]);

    let rig = Rig::default();
    rig.configure(PROFILE);
    let project = rig.directory(&[("file", "")]);
    rig.run(&[
        "create",
        "--backend",
        "local",
        "--mount",
        project.to_str().unwrap(),
    ])
    .refused(2, &["checkpoints", "--copy"]);
}
