//! Snapshots and forks share their files, and copy only what they must.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use sandboxd_tests::{Ran, Rig, Sandbox, Target, eventually, host};
use serde_json::json;

on_local_layers!(
    forks_of_an_idle_sandbox_take_no_space,
    a_second_snapshot_beside_a_process_copies_only_the_changes,
    a_write_through_a_mapping_is_in_the_next_snapshot,
    a_snapshot_loses_neither_unread_output_nor_shared_memory,
    a_child_that_has_ended_leaves_the_sandbox_idle,
    extended_attributes_outlast_a_rename_and_a_copy,
);

const LARGE_KIB: u64 = 20_000;

/// The disk space of the state's layers.
fn used_kib(rig: &Rig) -> u64 {
    let mut du = Command::new("du");
    let printed = Ran::from(
        du.arg("-sk")
            .arg(rig.home().join("state/layers"))
            .output()
            .unwrap(),
    )
    .stdout;
    printed.split_whitespace().next().unwrap().parse().unwrap()
}

fn snapshot(sandbox: &Sandbox) -> String {
    let id = sandbox.rig.run(&["snapshot", "create", &sandbox.id]).ok();
    id.trim().to_owned()
}

#[track_caller]
fn in_snapshot(sandbox: &Sandbox, snapshot: &str, script: &str) -> String {
    sandbox
        .rig
        .run(&["run", "--from", snapshot, "sh", "-c", script])
        .ok()
}

fn forks_of_an_idle_sandbox_take_no_space(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh(&format!("head -c {LARGE_KIB}K /dev/urandom >large"));
    let checksum = sandbox.sh("cksum large");

    let forks = sandbox.rig.run(&["fork", &sandbox.id, "--count", "4"]).ok();

    assert_eq!(sandbox.facts()["state"], "running");
    assert!(used_kib(&sandbox.rig) < LARGE_KIB + 1000);
    sandbox.sh("echo changed >>large");
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    for fork in forks.lines() {
        assert_eq!(
            sandbox.rig.run(&["exec", fork, "cksum", "large"]).ok(),
            checksum
        );
        sandbox.rig.run(&["rm", fork]).ok();
    }
    eventually("the layers are deleted", || sandbox.rig.layers().is_empty());
}

fn a_second_snapshot_beside_a_process_copies_only_the_changes(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh("mkdir lower; touch lower/a lower/b");
    snapshot(&sandbox);
    let server = sandbox.data("bash", json!({"command": "sleep 600", "background": true}));
    sandbox.sh(&format!(
        "head -c {LARGE_KIB}K /dev/urandom >large; mkdir -p dir/sub was-dir; touch dir/sub/gone dir/kept was-file was-dir/x; rm lower/a"
    ));
    let describe = "find . -printf '%p %y %m %T@\\n' | sort; cat dir/kept; cksum large";
    let first_files = sandbox.sh(describe);
    let first = snapshot(&sandbox);

    sandbox.sh("rm -r dir/sub/gone was-dir was-file lower; echo new >dir/kept; mkdir was-file lower; touch was-dir; chmod 700 dir");
    let second = snapshot(&sandbox);

    assert!(used_kib(&sandbox.rig) < 2 * LARGE_KIB + 1000);
    assert_eq!(in_snapshot(&sandbox, &first, describe), first_files);
    sandbox.rig.run(&["snapshot", "rm", &first]).ok();
    assert_eq!(
        in_snapshot(&sandbox, &second, describe),
        sandbox.sh(describe)
    );
    let read = json!({"action": "read", "process_id": server["process_id"], "wait_ms": 0});
    assert_eq!(sandbox.data("process", read)["running"], true);
}

/// Only the first write to a mapped page changes the file's times.
fn a_write_through_a_mapping_is_in_the_next_snapshot(target: Target) {
    let sandbox = target.sandbox();
    let script = "import mmap, sys
with open('mapped', 'w+b') as file:
    file.truncate(3)
    memory = mmap.mmap(file.fileno(), 3)
for line in sys.stdin.buffer:
    memory[:] = line[:3]
    print('written', flush=True)";
    sandbox.put(&[("writer.py", script)]);
    let writer = sandbox.data(
        "bash",
        json!({"command": "python3 writer.py", "background": true}),
    );
    // A fork's temporary copy is not synced to disk, which would make the next write change the times again.
    let mut forks = Vec::new();
    for word in ["one", "two"] {
        let input = json!({"action": "write", "process_id": writer["process_id"], "input": format!("{word}\n"), "wait_ms": 60_000});
        assert!(sandbox.text("process", input).starts_with("written"));
        forks.push(sandbox.rig.run(&["fork", &sandbox.id]).ok());
    }
    let read = |fork: &String| {
        sandbox
            .rig
            .run(&["exec", fork.trim(), "cat", "mapped"])
            .ok()
    };
    assert_eq!(Vec::from_iter(forks.iter().map(read)), ["one", "two"]);
}

fn a_snapshot_loses_neither_unread_output_nor_shared_memory(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh("touch file; echo shared >/dev/shm/note");
    snapshot(&sandbox);
    assert_eq!(
        sandbox.sh("cat /dev/shm/note; rm /dev/shm/note"),
        "shared\n"
    );

    let script = "until [ -e go ]; do sleep 0.02; done; echo result";
    let job = sandbox.data("bash", json!({"command": script, "background": true}));
    sandbox.sh("touch go");
    eventually("the job has ended", || {
        !sandbox.processes().contains("until")
    });
    snapshot(&sandbox);
    let read = json!({"action": "read", "process_id": job["process_id"]});
    assert!(sandbox.text("process", read).starts_with("result"));
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_a_fork_that_shares_files_still_has_a_host_user_of_its_own() {
    let mut sandbox = Target::Local.sandbox();
    let host_user = |sandbox: &Sandbox| {
        let task = format!("/proc/{}/task", host::daemon_pid(sandbox));
        fs::metadata(task).unwrap().uid()
    };
    sandbox.sh("echo first >file");
    let original_user = host_user(&sandbox);

    sandbox.id = sandbox.rig.run(&["fork", &sandbox.id]).ok().trim().into();

    assert!(![0, original_user].contains(&host_user(&sandbox)));
    assert_eq!(
        sandbox.sh("echo second >>file; touch new; stat -c %U file new"),
        "sandbox\nsandbox\n"
    );
}

fn a_child_that_has_ended_leaves_the_sandbox_idle(target: Target) {
    let sandbox = target.sandbox();
    sandbox.bash(&format!(
        "head -c {LARGE_KIB}K /dev/urandom >large; sleep 600 >/dev/null 2>&1 & echo $! >pid"
    ));
    sandbox.sh("kill $(cat pid)");
    eventually("the child has ended", || {
        !sandbox.processes().contains("sleep 600")
    });
    snapshot(&sandbox);
    assert!(used_kib(&sandbox.rig) < LARGE_KIB + 1000);
}

fn extended_attributes_outlast_a_rename_and_a_copy(target: Target) {
    let sandbox = target.sandbox();
    let python = |code: &str| format!("python3 -c 'import os; {code}'");
    sandbox.sh("mkdir old; touch old/file");
    sandbox.sh(&python(
        r#"os.setxattr("old", "user.a", b"1"); os.setxattr("old/file", "user.b", b"")"#,
    ));
    snapshot(&sandbox);
    sandbox.sh(&python(r#"os.rename("old", "new")"#));
    sandbox.data("bash", json!({"command": "sleep 600", "background": true}));
    let read = python(r#"print(os.getxattr("new", "user.a"), os.listxattr("new/file"))"#);
    assert_eq!(
        in_snapshot(&sandbox, &snapshot(&sandbox), &read),
        "b'1' ['user.b']\n"
    );
}
