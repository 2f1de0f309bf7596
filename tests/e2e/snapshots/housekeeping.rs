//! The labels, sizes and lifetimes of snapshots.

use sandboxd_tests::{Rig, Target, eventually, host};
use serde_json::{Value, json};

use super::{count_entries, snapshot, wait_until_no_layer_is_left};

on_local_and_docker!(a_size_counts_the_files_and_not_the_image);

fn list(rig: &Rig, options: &[&str]) -> Vec<Value> {
    let listed = rig.run(&[&["snapshot", "ls", "--json"], options].concat());
    listed.json().as_array().unwrap().clone()
}

fn names(rig: &Rig, options: &[&str]) -> Vec<String> {
    let name = |snapshot: &Value| snapshot["name"].as_str().unwrap().to_owned();
    list(rig, options).iter().map(name).collect()
}

#[test]
fn labels_select_what_is_listed_and_removed() {
    let sandbox = Target::Local.sandbox();
    let rig = &sandbox.rig;
    let first = snapshot(&sandbox, &["--name", "a", "-l", "run=1", "-l", "note=é"]);
    snapshot(&sandbox, &["--name", "b", "--label", "run=2"]);
    snapshot(&sandbox, &["--name", "c"]);
    let long_label = format!("run={}", "x".repeat(257));
    rig.run(&["snapshot", "create", &sandbox.id, "--label", &long_label])
        .refused(2, &["256 bytes"]);
    rig.run(&["stop"]).ok();

    assert_eq!(
        list(rig, &[])[0]["labels"],
        json!({"run": "1", "note": "é"})
    );
    assert_eq!(names(rig, &["--label", "run"]), ["a", "b"]);
    assert_eq!(names(rig, &["-l", "run", "-l", "note=é"]), ["a"]);
    assert_eq!(rig.run(&["snapshot", "rm", "-l", "run=3"]).ok(), "");
    assert_eq!(
        rig.run(&["snapshot", "rm", "-l", "run=1"]).ok().trim(),
        first
    );
    rig.run(&["snapshot", "rm", "missing", "b"])
        .refused(1, &["there is no snapshot"]);
    assert_eq!(names(rig, &[]), ["c"]);
}

fn a_size_counts_the_files_and_not_the_image(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh("head -c 3000000 /dev/urandom >file");
    snapshot(&sandbox, &[]);
    // The Debian image has a volume at /data.
    let directory = if target.is_local() { "/tmp" } else { "/data" };
    sandbox.sh(&format!("head -c 2000000 /dev/urandom >{directory}/file"));
    snapshot(&sandbox, &[]);

    let megabytes = |snapshot: &Value| snapshot["size_bytes"].as_u64().unwrap() / 1_000_000;
    let sizes: Vec<_> = list(&sandbox.rig, &[]).iter().map(megabytes).collect();
    assert_eq!(sizes, [3, 5]);
    assert!(sandbox.rig.run(&["snapshot", "ls"]).ok().contains("MiB"));
}

#[test]
fn a_snapshot_lasts_until_its_ttl_or_its_lease_ends() {
    let sandbox = Target::Local.sandbox();
    let rig = &sandbox.rig;
    snapshot(&sandbox, &["--name", "kept"]);
    snapshot(&sandbox, &["--name", "renewed", "--lease", "4s"]);
    snapshot(
        &sandbox,
        &["--name", "brief", "--ttl", "5s", "--lease", "1h"],
    );
    assert!(list(rig, &[])[0]["expires"].is_null());

    eventually("the TTL ends", || {
        rig.run(&["renew", "--snapshot", "renewed", "--snapshot", "kept"])
            .ok();
        count_entries(rig, "snapshots") == 2
    });
    // The next controller goes by the latest renewal.
    host::kill(rig.controller_pid());
    assert_eq!(names(rig, &[]), ["kept", "renewed"]);
    eventually("the lease ends", || count_entries(rig, "snapshots") == 1);

    rig.run(&["renew", "--snapshot", "renewed"])
        .refused(1, &["there is no snapshot"]);
    assert_eq!(names(rig, &[]), ["kept"]);
    eventually("both removals are in the history", || {
        rig.run(&["log"]).ok().matches("snapshot_rm").count() == 2
    });
}

#[test]
fn a_snapshot_that_expires_while_no_controller_runs_is_deleted_by_the_next() {
    let sandbox = Target::Local.sandbox();
    let rig = &sandbox.rig;
    sandbox.sh("touch file");
    snapshot(&sandbox, &["--name", "brief", "--ttl", "2s"]);
    rig.run(&["rm", &sandbox.id]).ok();
    host::kill(rig.controller_pid());
    Rig::default()
        .run(&["run", "--timeout", "2s", "--", "sleep", "600"])
        .refused(124, &["timed out"]);

    rig.run(&["create", "--from", "brief"])
        .refused(1, &["there is no snapshot"]);

    wait_until_no_layer_is_left(rig);
    assert_eq!(count_entries(rig, "snapshots"), 0);
}
