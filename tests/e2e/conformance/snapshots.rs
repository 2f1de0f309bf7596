//! Snapshots and forks.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Stdio},
};

use nix::sys::signal::Signal;
use sandboxd_tests::{Ran, Rig, Sandbox, Target, eventually, host};
use serde_json::json;

on_targets!(a_snapshot_outlasts_its_sandbox_and_gives_each_new_one_the_same_files);
on_targets!(forks_part_ways_and_leave_nothing);
on_targets!(a_fork_is_of_one_moment);
on_targets!(time_frozen_for_a_fork_does_not_count_toward_a_timeout);
on_targets!(a_stopped_sandbox_can_be_forked, docker_no_shell = NoShell);
on_local_and_docker!(time_paused_does_not_count_toward_a_timeout);

/// A script that creates the kinds of files that a copy could lose or bring back.
const FILL: &str = "mkdir -p sub/empty locked; echo é >'sub/a file'; ln 'sub/a file' twin; ln -s /etc/passwd link; mkfifo pipe
    printf '#!/bin/sh' >tool; chmod 751 tool; touch -d '2001-02-03 04:05:06' tool; echo hid >locked/file; chmod 0 locked/file locked
    dd of=holes bs=1 seek=2000000 count=0 2>/dev/null; echo home >~/note; echo tmp >/tmp/note";
const DESCRIBE: &str =
    "pwd; id -u; echo $KEY; cat ~/note /tmp/note twin; readlink link; stat -c '%n %a %u %F' . locked pipe sub/empty
    stat -c '%n %a %u %s %Y' tool twin holes; ls -A";

fn a_snapshot_outlasts_its_sandbox_and_gives_each_new_one_the_same_files(target: Target) {
    let sandbox = target.sandbox_in(target.rig(), &["--env", "KEY=value", "--mode", "allow_all"]);
    let rig = &sandbox.rig;
    sandbox.sh(FILL);
    let before = sandbox.sh(DESCRIBE);
    let job = sandbox.call("bash", json!({"command": "cat", "background": true}));

    let id = rig
        .run(&["snapshot", "create", &sandbox.id, "--name", "ready"])
        .ok();

    rig.run(&["snapshot", "create", &sandbox.id, "--name", "ready"])
        .refused(1, &["already a snapshot"]);
    let input = json!({"action": "write", "process_id": job["data"]["process_id"], "input": "alive\n", "wait_ms": 60_000});
    assert!(sandbox.text("process", input).starts_with("alive") && sandbox.sh(DESCRIBE) == before);
    rig.run(&["rm", &sandbox.id]).ok();
    rig.run(&["stop"]).ok();
    assert_eq!(
        rig.run(&[
            "run",
            "--from",
            "ready",
            "sh",
            "-c",
            &format!("{DESCRIBE}; rm twin ~/note")
        ])
        .ok(),
        before
    );
    rig.run(&["create", "--from", id.trim(), "--name", "later"])
        .ok();
    rig.run(&["snapshot", "rm", "ready"]).ok();
    assert_eq!(
        rig.run(&["exec", "later", "sh", "-c", DESCRIBE]).ok(),
        before
    );
    assert_eq!(
        rig.run(&[
            "exec",
            "later",
            "sh",
            "-c",
            "chmod -R u+rwx locked; cat locked/file"
        ])
        .ok(),
        "hid\n"
    );
    if target.is_local() {
        assert_eq!(
            rig.run(&["exec", "later", "stat", "-c", "%h %b", "holes"])
                .ok(),
            "1 0\n"
        );
        assert_eq!(
            rig.run(&["exec", "later", "stat", "-c", "%h", "twin"]).ok(),
            "2\n"
        );
    }
    rig.run(&["create", "--from", "ready"])
        .refused(1, &["there is no snapshot"]);
    rig.run(&["rm", "later"]).ok();
    assert_nothing_left(rig, target, &sandbox.id);
}

fn forks_part_ways_and_leave_nothing(target: Target) {
    let sandbox = target.sandbox_in(target.rig(), &["--label", "run=1", "--lease", "1h"]);
    let rig = &sandbox.rig;
    sandbox.sh("echo first >file");
    rig.run(&["update", &sandbox.id, "--mode", "accept_edits"])
        .ok();
    assert_eq!(
        rig.run(&["fork", &sandbox.id, "--count", "2", "--name", "try"])
            .ok()
            .lines()
            .count(),
        2
    );
    rig.run(&["exec", "try-1", "sh", "-c", "echo second >>file"])
        .ok();
    rig.run(&["fork", "try-1", "--name", "deeper"]).ok();
    // `fork --count` creates all of the forks or none.
    rig.run(&["rm", "try-1"]).ok();
    rig.run(&["fork", "deeper", "--count", "2", "--name", "try"])
        .refused(1, &["already a sandbox named try-2"]);

    let contents = [sandbox.id.as_str(), "try-2", "deeper"]
        .map(|name| rig.run(&["exec", name, "cat", "file"]).ok());
    assert_eq!(contents, ["first\n", "first\n", "first\nsecond\n"]);
    let facts = rig.run(&["inspect", "--json", "deeper"]).json();
    assert_eq!(
        [&facts["mode"], &facts["expires"]],
        [&json!("accept_edits"), &json!(null)]
    );
    let mut images = Vec::new();
    if !target.is_local() {
        for name in ["try-2", "deeper"] {
            let facts = rig.run(&["inspect", "--json", name]).json();
            let container = facts["container"].as_str().unwrap();
            images.push(host::docker(&["inspect", "--format", "{{.Image}}", container]).ok());
        }
    }
    assert_eq!(rig.run(&["rm", "--label", "run=1"]).ok().lines().count(), 3);
    for image in &images {
        host::docker(&["image", "inspect", image.trim()]).refused(1, &["o such"]);
    }
    assert_nothing_left(rig, target, &sandbox.id);
}

fn a_fork_is_of_one_moment(target: Target) {
    let sandbox = target.sandbox();
    // The workspace and /tmp are copied one after the other, with much in between.
    sandbox.bash(
        "head -c 20000000 /dev/zero >~/large; (while :; do echo >>one; echo >>/tmp/other; done) >/dev/null 2>&1 &",
    );
    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
    let lead = sandbox
        .rig
        .run(&[
            "exec",
            fork.trim(),
            "sh",
            "-c",
            "echo $(($(wc -c <one) - $(wc -c </tmp/other)))",
        ])
        .ok();
    assert!(["0\n", "1\n"].contains(&lead.as_str()), "{lead}");
}

#[test]
fn an_ordinary_users_forks_keep_the_modes_of_what_it_cannot_read() {
    let sandbox = Target::Local.sandbox_in(Rig::ordinary(), &[]);
    sandbox.sh("mkdir locked; head -c 9000000 /dev/zero >locked/file; chmod 0 locked/file locked");
    for fork in sandbox
        .rig
        .run(&["fork", &sandbox.id, "--count", "6"])
        .ok()
        .lines()
    {
        let modes = "stat -c %a locked; chmod 700 locked; stat -c %a locked/file";
        assert_eq!(
            sandbox.rig.run(&["exec", fork, "sh", "-c", modes]).ok(),
            "0\n0\n"
        );
    }
}

#[test]
fn a_link_in_the_place_of_a_mounted_directory_is_not_followed() {
    let rig = Rig::default();
    let outer = rig.directory(&[("a/b/file", "")]);
    let private = rig.directory(&[("b/key", "")]);
    let sandbox = Target::Local.sandbox_in(rig, &["--mount", outer.join("a/b").to_str().unwrap()]);
    std::fs::rename(outer.join("a"), outer.join("moved")).unwrap();
    std::os::unix::fs::symlink(private, outer.join("a")).unwrap();
    assert_ne!(sandbox.rig.run(&["fork", &sandbox.id]).code, 0);
}

fn a_stopped_sandbox_can_be_forked(target: Target) {
    let sandbox = target.sandbox();
    sandbox.text("write", json!({"path": "file", "content": "kept"}));
    host::kill(host::daemon_pid(&sandbox));
    eventually("it has stopped", || sandbox.facts()["state"] == "stopped");
    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
    assert!(
        sandbox
            .rig
            .run(&["call", fork.trim(), "read", "path=file"])
            .ok()
            .contains("kept")
    );
}

fn assert_nothing_left(rig: &Rig, target: Target, original: &str) {
    for directory in ["state/snapshots", "state/sandboxes"] {
        assert_eq!(
            rig.home().join(directory).read_dir().unwrap().count(),
            0,
            "{directory}"
        );
    }
    eventually("the layers are deleted", || rig.layers().is_empty());
    if !target.is_local() {
        assert_eq!(
            host::docker(&[
                "images",
                "--all",
                "--quiet",
                "--filter",
                &format!("label=sandboxctl.sandbox={original}")
            ])
            .ok(),
            ""
        );
    }
}

#[test]
fn a_fork_has_a_copy_of_a_mounted_directory() {
    forks_a_mount(Rig::ordinary(), Target::Local);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_a_fork_has_a_copy_of_a_mounted_directory() {
    forks_a_mount(Rig::default(), Target::Debian);
}

fn forks_a_mount(rig: Rig, target: Target) {
    let directory = rig.directory(&[("file", "host\n"), (".git/HEAD", "head\n")]);
    if !target.is_local() {
        assert!(
            rig.program("chown")
                .args(["-R", "61234:61234"])
                .arg(&directory)
                .status()
                .unwrap()
                .success()
        );
    }
    let sandbox = target.sandbox_in(rig, &["--mount", directory.to_str().unwrap()]);
    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
    let said = sandbox
        .rig
        .run(&[
            "exec",
            fork.trim(),
            "sh",
            "-c",
            "echo fork >>file; touch new .git/new; cat file .git/HEAD",
        ])
        .ok();
    assert_eq!(
        [said, sandbox.sh("cat file; ls")],
        ["host\nfork\nhead\n", "host\nfile\n"]
    );
}

/// Starts a command that has a timeout of 10 s, and that ends with its input.
fn start_waiting_command(sandbox: &Sandbox, marker: &str) -> Child {
    let script = "echo started; read line; true";
    let mut exec = sandbox.rig.command(&[
        "exec",
        "-i",
        "--timeout",
        "10s",
        &sandbox.id,
        "sh",
        "-c",
        script,
        marker,
    ]);
    let mut exec = exec.stdin(Stdio::piped()).spawn().unwrap();
    let mut first_line = String::new();
    BufReader::new(exec.stdout.as_mut().unwrap())
        .read_line(&mut first_line)
        .unwrap();
    assert_eq!(first_line, "started\n");
    exec
}

/// Returns once a command that is not frozen has timed out, under another controller.
fn let_a_timeout_pass(timeout: &str) {
    Rig::default()
        .run(&["run", "--timeout", timeout, "--", "sleep", "600"])
        .refused(124, &["timed out"]);
}

fn time_frozen_for_a_fork_does_not_count_toward_a_timeout(target: Target) {
    let sandbox = target.sandbox();
    let marker = format!("frozen-{}", sandbox.id);
    let controller = sandbox.rig.controller_pid();
    // These files make the copy last long enough to be interrupted.
    sandbox.sh("mkdir many; cd many; seq 8000 | xargs touch");
    let exec = start_waiting_command(&sandbox, &marker);
    let processes = host::processes_with(&marker);
    let is_frozen = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|status| status.contains("(stopped)"))
    };

    let fork = sandbox.rig.command(&["fork", &sandbox.id]).spawn().unwrap();
    eventually("the command is frozen", || processes.iter().any(is_frozen));
    // The sandbox stays frozen for as long as the controller is stopped.
    host::signal(controller, Signal::SIGSTOP);
    let_a_timeout_pass("11s");
    host::signal(controller, Signal::SIGCONT);

    Ran::from(exec.wait_with_output().unwrap()).ok();
    Ran::from(fork.wait_with_output().unwrap()).ok();
}

fn time_paused_does_not_count_toward_a_timeout(target: Target) {
    calls_outlast_a_pause_of(target, "11s");
}

/// The controller gives up on a command 30 s after its timeout.
#[test]
#[ignore = "run by tests/run full"]
fn slow_time_paused_does_not_count_toward_the_controllers_deadlines() {
    calls_outlast_a_pause_of(Target::Local, "42s");
}

fn calls_outlast_a_pause_of(target: Target, pause: &str) {
    let rig = target.rig();
    let script =
        |name: &str| format!("touch {name}; until [ -e go ]; do sleep 0.05; done; echo {{}}");
    rig.configure(&format!(
        "profile.default = {{ code_mode = true, tools = ['waits'] }}
        tool.waits = {{ type = 'function', description = 'Waits.', command = '{}', timeout = '10s' }}",
        script("declared")
    ));
    let sandbox = target.sandbox_in(rig, &["--mode", "allow_all"]);
    let rig = &sandbox.rig;
    // The cell computes until it sees the time jump.
    let code = "let last = Date.now(); await tools.write({path: 'cell', content: ''});
        for (let now = Date.now(); now - last < 10000; now = Date.now()) last = now";
    let calls = [
        (
            "bash",
            json!({"command": script("bash"), "timeout_ms": 10_000}),
        ),
        ("waits", json!({})),
        ("run_code", json!({"code": code, "timeout_ms": 10_000})),
    ];
    let calls = calls.map(|(tool, input)| {
        rig.command(&["call", &sandbox.id, tool, &input.to_string()])
            .spawn()
            .unwrap()
    });
    let exec = start_waiting_command(&sandbox, "ends");
    let mut endless = start_waiting_command(&sandbox, "never-ends");
    let _open_input = endless.stdin.take();
    eventually("all have started", || {
        sandbox.sh("ls") == "bash\ncell\ndeclared\n"
    });

    rig.run(&["pause", &sandbox.id]).ok();
    let_a_timeout_pass(pause);
    rig.run(&["resume", &sandbox.id]).ok();
    sandbox.sh("touch go");

    for call in [exec].into_iter().chain(calls) {
        let output = Ran::from(call.wait_with_output().unwrap()).ok();
        assert!(!output.contains("timed out"), "{output}");
    }
    Ran::from(endless.wait_with_output().unwrap()).refused(124, &["timed out"]);
}
