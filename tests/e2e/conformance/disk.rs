//! `--disk`. Every write here has a fixed size, so that a broken watchdog cannot fill the machine's disk.

use sandboxd_tests::{Rig, Sandbox, Target, eventually, host, image};
use serde_json::json;

with_a_mount!(
    a_sandbox_over_its_disk_limit_is_stopped_told_why_and_can_clean_up,
    files_that_are_hidden_count_toward_the_disk_limit,
);

const OVER_LIMIT: &str = "over its disk limit of 8.0 MiB";

fn limited(target: Target) -> Sandbox {
    target.sandbox_in(target.rig(), &["--mode", "allow_all", "--disk", "8MiB"])
}

fn write(megabytes: u32, path: &str) -> String {
    format!("head -c {megabytes}000000 /dev/zero >{path}")
}

/// Runs a script and then waits, until the watchdog ends the call.
#[track_caller]
fn assert_stopped_by(sandbox: &Sandbox, script: &str) {
    let command = format!("{script}; sleep 60");
    let text = sandbox.failure("bash", json!({"command": command}), "outcome_unknown");
    assert!(text.contains(OVER_LIMIT), "{script}: {text}");
}

fn a_sandbox_over_its_disk_limit_is_stopped_told_why_and_can_clean_up(target: Target) {
    let sandbox = limited(target);
    assert_eq!(sandbox.facts()["disk"], 8 << 20);
    assert_eq!(sandbox.bash(&format!("{}; ls", write(6, "kept"))), "kept\n");
    assert_stopped_by(&sandbox, &write(6, "/tmp/extra"));
    assert_eq!(sandbox.facts()["state"], "stopped");
    let log = sandbox.log();
    let stop = log.iter().find(|entry| entry["tool"] == "stop").unwrap();
    assert!(stop.to_string().contains(OVER_LIMIT), "{stop}");

    let next = sandbox.bash("wc -c <kept");
    assert!(
        next.contains("6000000") && next.contains(OVER_LIMIT),
        "{next}"
    );
    let grow = format!("{}; sleep 60", write(3, "more"));
    sandbox
        .exec(&[], &["sh", "-c", &grow])
        .refused(125, &[OVER_LIMIT, "delete files"]);
    sandbox.bash("rm /tmp/extra more");
    assert_eq!(sandbox.bash("ls"), "kept\n");
}

fn files_that_are_hidden_count_toward_the_disk_limit(target: Target) {
    let sandbox = limited(target);
    assert_stopped_by(
        &sandbox,
        "exec 3>gone; rm gone; head -c 9000000 /dev/zero >&3",
    );
    // The stop has freed that file. From here on, each script must be what exceeds the size at the restart.
    assert_stopped_by(&sandbox, "touch empty; fallocate --keep-size -l 9MiB empty");
    let locked = "mkdir locked; exec 3>locked/file; chmod 0 locked; head -c 3000000 /dev/zero >&3";
    assert_stopped_by(&sandbox, locked);
    let deep = "a/".repeat(300);
    let bury = write(3, &format!("{deep}file"));
    // The directories alone would be enough for a stop, so they are made where the limit is not near.
    let fresh = limited(target);
    fresh.bash(&format!("mkdir -p {deep}; {}", write(5, "near")));
    assert_stopped_by(&fresh, &bury);
    assert_stopped_by(&sandbox, "seq 1000 | xargs touch");
}

#[test]
#[ignore = "run by tests/run"]
fn docker_saved_as_root_the_hosts_file_and_other_users_files_count_toward_the_disk_limit() {
    let sandbox = limited(Target::LocalImage(sandboxd_tests::UserMode::Subuid));
    let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    let hold = "exec 3>/tmp/gone; rm /tmp/gone; head -c 9000000 /dev/zero >&3; sleep 60";
    assert_stopped_by(&sandbox, &format!("{as_nobody} sh -c '{hold}'"));
    assert_stopped_by(&sandbox, &write(9, ">/etc/hosts"));
}

#[test]
fn a_snapshot_neither_resets_the_disk_limit_nor_keeps_deleted_files_counting() {
    let sandbox = limited(Target::Local);
    sandbox.sh(&format!("mkdir old; {}", write(6, "old/file")));
    let rig = &sandbox.rig;
    rig.run(&["snapshot", "create", &sandbox.id, "--name", "six"])
        .ok();
    rig.run(&["fork", &sandbox.id, "--name", "fork"]).ok();
    let grow = format!("{}; sleep 60", write(3, "new"));
    rig.run(&["exec", "fork", "--", "sh", "-c", &grow])
        .refused(125, &[OVER_LIMIT]);
    assert_stopped_by(&sandbox, &write(3, "new"));

    // The new file fits only if the deleted one no longer counts. Its command outlasts a routine measurement.
    rig.run(&["rollback", &sandbox.id, "six"]).ok();
    let after_rollback = sandbox.bash("rm -r old; mkdir old");
    assert!(after_rollback.contains("rolled back"), "{after_rollback}");
    let fits = format!("{}; sleep 2", write(7, "new"));
    sandbox.exec(&[], &["sh", "-c", &fits]).ok();
    assert_stopped_by(&sandbox, &write(2, "more"));
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_volumes_and_snapshots_count_toward_the_disk_limit() {
    assert_stopped_by(&limited(Target::ReadOnly), &write(9, "file"));
    let sandbox = limited(Target::Debian);
    sandbox.sh(&write(6, "old"));
    let snapshot = sandbox.rig.run(&["snapshot", "create", &sandbox.id]).ok();
    sandbox
        .rig
        .run(&["rollback", &sandbox.id, snapshot.trim()])
        .ok();
    assert_stopped_by(&sandbox, &write(3, "new"));
}

#[test]
#[ignore = "run by tests/run"]
fn docker_refuses_a_disk_limit_that_the_controller_cannot_watch() {
    Target::Relay
        .rig()
        .run(&["create", "--image", &image("debian"), "--disk", "1GiB"])
        .refused(2, &["`disk` cannot be enforced", "--backend local"]);
}

#[test]
fn a_sandbox_with_a_disk_limit_does_not_run_without_a_controller() {
    let sandbox = limited(Target::Local);
    sandbox.sh("echo kept >file; sleep 600 >/dev/null 2>&1 &");
    let daemon = host::daemon_pid(&sandbox);
    host::kill(sandbox.rig.controller_pid());
    eventually("the sandbox has stopped", || !host::is_alive(daemon));
    assert_eq!(sandbox.bash("cat file"), "kept\n");
    assert_stopped_by(&sandbox, &write(9, "large"));
}

#[test]
fn a_profiles_disk_limit_holds_for_a_pooled_sandbox_and_for_its_background_processes() {
    let rig = Rig::default();
    rig.configure("profile.default.sandbox = { disk = '8MiB', pool = 1 }");
    rig.run(&["create", "--disk", "100"])
        .refused(2, &["at least 1MiB"]);
    rig.run(&["create"]).ok();
    let started = || std::fs::read_dir(rig.home().join("state/sandboxes")).unwrap();
    eventually("the pool has a sandbox", || started().count() == 2);
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    let writer = format!(
        "until [ -e go ]; do sleep 0.05; done; {}",
        write(9, "large")
    );
    sandbox.sh(&format!("({writer}) >/dev/null 2>&1 &"));
    // The stop may cut this command off.
    sandbox.exec(&[], &["touch", "go"]);
    eventually("the sandbox is stopped", || {
        sandbox.facts()["state"] == "stopped"
    });
    assert!(sandbox.bash("rm large").contains(OVER_LIMIT));
}

#[test]
fn an_upload_that_the_limit_cuts_off_says_why_and_where_its_data_is() {
    let sandbox = limited(Target::Local);
    // The file is sparse, and so large that the watchdog ends the upload long before its end.
    let large = sandbox.rig.root.join("large");
    std::fs::File::create(&large)
        .unwrap()
        .set_len(2 << 30)
        .unwrap();

    let ran = sandbox
        .rig
        .run(&["cp", large.to_str().unwrap(), &format!("{}:.", sandbox.id)]);

    ran.refused(1, &[OVER_LIMIT, ".sandboxd-*"]);
    assert_eq!(sandbox.sh("rm -r .sandboxd-*; ls -A"), "");
}
