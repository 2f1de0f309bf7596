//! Rolling a sandbox back in place.

use std::{process::Child, thread, time::Instant};

use sandboxd_tests::{Ran, Rig, Sandbox, Served, Target, eventually, host, image};
use serde_json::json;

use super::{count_entries, move_to_fork, snapshot, wait_until_no_layer_is_left};
use crate::copy::repository;

on_targets!(a_rollback_restores_the_files_and_keeps_the_settings);
on_local_and_docker!(
    a_rollback_ends_running_calls_and_tells_the_model,
    diff_starts_where_the_snapshots_sandbox_started,
    a_paused_sandbox_stays_paused_and_one_without_a_lease_is_refused,
    an_ephemeral_sandbox_survives_a_rollback,
    concurrent_rollbacks_snapshots_and_a_removal_see_whole_states,
    a_killed_controller_leaves_the_old_files_or_the_snapshots,
);

fn roll_back(sandbox: &Sandbox, snapshot: &str) -> Ran {
    sandbox.rig.run(&["rollback", &sandbox.id, snapshot])
}

fn spawn(sandbox: &Sandbox, arguments: &[&str]) -> Child {
    sandbox.rig.command(arguments).spawn().unwrap()
}

fn finish(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

/// Writes `word` to each kind of directory. The Debian image has a volume at /data.
fn fill(sandbox: &Sandbox, word: &str) {
    sandbox.sh(&format!(
        "for d in . ~ /tmp /data; do if [ -w $d ]; then echo {word} >$d/state; fi; done"
    ));
}

/// The words that [`fill`] has written, each once.
const WORDS: &str = "cat state ~/state /tmp/state /data/state 2>/dev/null | sort -u";

fn containers(sandbox: &Sandbox) -> usize {
    let filter = format!("label=sandboxctl.sandbox={}", sandbox.id);
    let listed = host::docker(&["ps", "--all", "--quiet", "--filter", &filter]);
    listed.ok().lines().count()
}

fn assert_nothing_left(sandbox: &Sandbox) {
    wait_until_no_layer_is_left(&sandbox.rig);
    if !sandbox.target.is_local() {
        assert_eq!(containers(sandbox), 0);
        let filter = format!("label=sandboxctl.sandbox={}", sandbox.id);
        let images = host::docker(&["images", "--all", "--quiet", "--filter", &filter]);
        assert_eq!(images.ok(), "");
    }
}

fn a_rollback_restores_the_files_and_keeps_the_settings(target: Target) {
    let options = [
        "--name",
        "box",
        "--label",
        "run=1",
        "--ttl",
        "1h",
        "--env",
        "KEY=value",
    ];
    let sandbox = target.sandbox_in(target.rig(), &options);
    let rig = &sandbox.rig;
    fill(&sandbox, "good");
    sandbox.sh("mkdir sub; touch sub/deleted");
    snapshot(&sandbox, &["--name", "good"]);
    fill(&sandbox, "bad");
    sandbox.sh("rm -r sub; touch added; sleep 4321 >/dev/null 2>&1 &");
    snapshot(&sandbox, &["--name", "bad"]);
    rig.run(&["update", "box", "--mode", "read_only"]).ok();
    let settings = || {
        let mut facts = sandbox.facts();
        facts["daemon_pid"].take();
        facts["container"].take();
        facts
    };
    let before = settings();

    assert_eq!(roll_back(&sandbox, "good").ok(), "");

    assert_eq!(settings(), before);
    assert_eq!(sandbox.sh(WORDS), "good\n");
    assert_eq!(
        sandbox.sh("echo $KEY * sub/*"),
        "value state sub sub/deleted\n"
    );
    assert!(!sandbox.processes().contains("4321"));
    assert!(
        sandbox
            .log()
            .iter()
            .any(|entry| entry["tool"] == "rollback")
    );

    // The later snapshot is still there, and the sandbox needs neither snapshot afterwards.
    fill(&sandbox, "lost");
    roll_back(&sandbox, "bad").ok();
    rig.run(&["snapshot", "rm", "good", "bad"]).ok();
    rig.run(&["stop"]).ok();
    assert_eq!(
        sandbox.sh(&format!("{WORDS}; touch new; echo *")),
        "bad\nadded new state\n"
    );
    rig.run(&["rm", "box"]).ok();
    assert_nothing_left(&sandbox);
}

fn a_rollback_ends_running_calls_and_tells_the_model(target: Target) {
    let sandbox = target.sandbox();
    snapshot(&sandbox, &["--name", "empty"]);
    let running = [
        spawn(
            &sandbox,
            &["call", &sandbox.id, "bash", "command=touch call; sleep 600"],
        ),
        spawn(
            &sandbox,
            &["exec", &sandbox.id, "sh", "-c", "touch exec; sleep 600"],
        ),
    ];
    eventually("both have started", || sandbox.sh("ls") == "call\nexec\n");

    roll_back(&sandbox, "empty").ok();

    for child in running {
        let ended = finish(child);
        let said = ended.stdout + &ended.stderr;
        assert!(
            ended.code != 0 && said.contains("a rollback of the sandbox"),
            "{said}"
        );
    }
    assert!(
        sandbox
            .bash("true")
            .contains("was rolled back to the snapshot empty")
    );
    assert_eq!(sandbox.bash("echo *"), "*\n");
}

fn diff_starts_where_the_snapshots_sandbox_started(target: Target) {
    let mut sandbox = target.sandbox();
    let first = sandbox.id.clone();
    let stranger = target.run(&sandbox.rig, "create", &[]).ok();
    // The repository arrives in the middle of a chain of forks.
    sandbox.id = sandbox.rig.run(&["fork", &first]).ok().trim().to_owned();
    sandbox.put_dir(&repository(&sandbox.rig, &[("file", "old\n")]));
    move_to_fork(&mut sandbox);
    move_to_fork(&mut sandbox);
    sandbox.sh("echo new >file");
    let patch = sandbox.rig.run(&["diff", &sandbox.id]).ok();
    assert!(patch.ends_with("-old\n+new\n"), "{patch}");
    let saved = snapshot(&sandbox, &[]);
    sandbox.sh("echo newer >file");

    for id in [&sandbox.id, &first, stranger.trim()] {
        sandbox.rig.run(&["rollback", id, &saved]).ok();
        sandbox.rig.run(&["stop"]).ok();
        assert_eq!(sandbox.rig.run(&["diff", id]).ok(), patch);
    }
}

#[test]
fn a_mounted_directory_is_never_rolled_back_but_its_snapshot_fits_a_copy() {
    let rig = Rig::ordinary();
    let project = rig.directory(&[("file", "old\n")]);
    let commit =
        "git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm first";
    let committed = rig
        .program("sh")
        .args(["-c", commit])
        .current_dir(&project)
        .status();
    assert!(committed.unwrap().success());
    let mut sandbox = Target::Local.sandbox_in(rig, &["--mount", project.to_str().unwrap()]);
    sandbox.sh("echo new >file");
    let saved = snapshot(&sandbox, &[]);
    sandbox.sh("echo newer >file");

    roll_back(&sandbox, &saved).refused(2, &["mounts", "create --from"]);

    assert_eq!(sandbox.sh("cat file"), "newer\n");
    move_to_fork(&mut sandbox);
    roll_back(&sandbox, &saved).ok();
    let patch = sandbox.rig.run(&["diff", &sandbox.id]).ok();
    assert!(patch.ends_with("-old\n+new\n"), "{patch}");
}

#[test]
fn a_snapshot_that_does_not_fit_is_refused_and_nothing_changes() {
    let sandbox = Target::Local.sandbox();
    let rig = &sandbox.rig;
    rig.run(&["create", "--name", "other", "--workdir", "/project"])
        .ok();
    rig.run(&["snapshot", "create", "other", "--name", "elsewhere"])
        .ok();
    rig.run(&["--team", "red", "create", "--name", "theirs"])
        .ok();
    let theirs = rig
        .run(&["--team", "red", "snapshot", "create", "theirs"])
        .ok();
    sandbox.sh("touch file; sleep 4321 >/dev/null 2>&1 &");

    roll_back(&sandbox, "missing").refused(1, &["there is no snapshot"]);
    roll_back(&sandbox, theirs.trim()).refused(2, &["of the team red"]);
    roll_back(&sandbox, "elsewhere").refused(
        2,
        &["its workspace is /project, and the sandbox's is /workspace"],
    );

    assert_eq!(sandbox.bash("ls"), "file\n");
    assert!(sandbox.processes().contains("4321"));
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_refusal_names_the_backend_the_image_and_the_root() {
    let sandbox = Target::Busybox.sandbox();
    let rig = &sandbox.rig;
    rig.run(&["create", "--name", "local"]).ok();
    Target::ReadOnly
        .run(rig, "create", &["--name", "other"])
        .ok();
    for name in ["local", "other"] {
        rig.run(&["snapshot", "create", name, "--name", name]).ok();
    }
    roll_back(&sandbox, "local").refused(2, &["its backend is local, and the sandbox's is docker"]);
    roll_back(&sandbox, "other").refused(2, &[&image("non-root"), "its root is read-only"]);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_rollback_that_fails_leaves_the_old_files() {
    let sandbox = Target::Debian.sandbox();
    let saved = snapshot(&sandbox, &[]);
    fill(&sandbox, "old");
    let directory = sandbox.rig.home().join("state/snapshots").join(&saved);
    std::fs::remove_file(directory.join("volume-0.tar")).unwrap();

    roll_back(&sandbox, &saved).refused(1, &["read the snapshot"]);

    assert_eq!(sandbox.sh(WORDS), "old\n");
    assert_eq!(containers(&sandbox), 1);
}

fn a_paused_sandbox_stays_paused_and_one_without_a_lease_is_refused(target: Target) {
    let sandbox = target.sandbox();
    let rig = &sandbox.rig;
    let empty = snapshot(&sandbox, &[]);
    sandbox.sh("touch file; sleep 600 >/dev/null 2>&1 &");
    rig.run(&["pause", &sandbox.id]).ok();
    roll_back(&sandbox, &empty).ok();
    sandbox.failure("ls", json!({}), "paused");
    rig.run(&["resume", &sandbox.id]).ok();
    assert_eq!(sandbox.sh("ls; touch later"), "");

    rig.run(&["update", &sandbox.id, "--lease", "1s"]).ok();
    eventually("it has stopped", || sandbox.facts()["state"] == "stopped");
    roll_back(&sandbox, &empty).refused(1, &["lease", "renew"]);
    rig.run(&["update", &sandbox.id, "--lease", "0"]).ok();
    roll_back(&sandbox, &empty).ok();
    assert_eq!(sandbox.sh("ls"), "");
}

fn an_ephemeral_sandbox_survives_a_rollback(target: Target) {
    let served = Served::start(target.rig(), &[]);
    let rpc = served.rpc(&served.token(&["--role", "operator"]));
    let request = json!({"name": "box", "ephemeral": true, "image": target.options().get(1)});
    let mut stream = rpc.open("Create", request).unwrap();
    while stream.next().unwrap().unwrap()["ready"].is_null() {}
    let rig = &served.rig;
    rig.run(&["exec", "box", "touch", "good"]).ok();
    rig.run(&["snapshot", "create", "box", "--name", "good"])
        .ok();
    rig.run(&["exec", "box", "touch", "bad"]).ok();

    rig.run(&["rollback", "box", "good"]).ok();

    assert_eq!(rig.run(&["exec", "box", "ls"]).ok(), "good\n");
}

fn concurrent_rollbacks_snapshots_and_a_removal_see_whole_states(target: Target) {
    let sandbox = target.sandbox();
    let rig = &sandbox.rig;
    let id = sandbox.id.as_str();
    for word in ["one", "two"] {
        fill(&sandbox, word);
        snapshot(&sandbox, &["--name", word, "--label", "all=1"]);
    }
    let is_whole = |words: &str| ["one\n", "two\n"].contains(&words);

    let changes = [
        spawn(&sandbox, &["rollback", id, "one"]),
        spawn(
            &sandbox,
            &[
                "snapshot", "create", id, "--name", "between", "--label", "all=1",
            ],
        ),
        spawn(&sandbox, &["rollback", id, "two"]),
        spawn(&sandbox, &["rollback", id, "one"]),
    ];
    for _ in 0..5 {
        let read = sandbox.exec(&[], &["sh", "-c", WORDS]);
        assert!(
            is_whole(&read.stdout) || read.stderr.contains("a rollback"),
            "{read:?}"
        );
    }
    for change in changes {
        finish(change).ok();
    }
    assert!(is_whole(&sandbox.sh(WORDS)));
    roll_back(&sandbox, "between").ok();
    assert!(is_whole(&sandbox.sh(WORDS)));

    let rollback = spawn(&sandbox, &["rollback", id, "two"]);
    let removal = spawn(&sandbox, &["snapshot", "rm", "--label", "all"]);
    rig.run(&["rm", id]).ok();
    finish(removal).ok();
    let raced = finish(rollback);
    let causes = ["was removed", "there is no"];
    assert!(
        raced.code == 0 || causes.iter().any(|cause| raced.stderr.contains(cause)),
        "{raced:?}"
    );
    assert_eq!(count_entries(rig, "sandboxes"), 0);
    assert_nothing_left(&sandbox);
}

fn a_killed_controller_leaves_the_old_files_or_the_snapshots(target: Target) {
    let sandbox = target.sandbox();
    let rig = &sandbox.rig;
    fill(&sandbox, "saved");
    let saved = snapshot(&sandbox, &[]);
    let started = Instant::now();
    roll_back(&sandbox, &saved).ok();
    let duration = started.elapsed();

    for eighths in 1..8 {
        fill(&sandbox, "old");
        let controller = rig.controller_pid();
        let rollback = spawn(&sandbox, &["rollback", &sandbox.id, &saved]);
        // This spreads the kills over the steps of a rollback. The test holds wherever they land.
        thread::sleep(duration * eighths / 8);
        host::kill(controller);
        let has_succeeded = finish(rollback).code == 0;
        let words = sandbox.sh(WORDS);
        assert!(
            words == "saved\n" || (words == "old\n" && !has_succeeded),
            "{words}"
        );
        if !target.is_local() {
            eventually("one container is left", || containers(&sandbox) == 1);
        }
    }
    rig.run(&["rm", &sandbox.id]).ok();
    rig.run(&["snapshot", "rm", &saved]).ok();
    assert_nothing_left(&sandbox);
}
