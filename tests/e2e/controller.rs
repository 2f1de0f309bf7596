//! The controller as a process.

use std::{fs, os::unix::fs::PermissionsExt, thread};

use sandboxd_tests::{Ran, Rig, Target, eventually, host};
use serde_json::json;

#[test]
fn commands_that_start_together_share_one_controller_which_keeps_nothing_of_theirs() {
    let mut rig = Rig::default();
    rig.env.push(("SOME_TOKEN", "made-up-value".into()));
    rig.run(&["status"]).refused(1, &["No controller"]);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| rig.run(&["create"]).ok());
        }
    });
    assert_eq!(rig.run(&["status", "--json"]).json()["sandboxes"], 8);
    let pid = rig.controller_pid();
    assert!(
        !fs::read_to_string(format!("/proc/{pid}/environ"))
            .unwrap()
            .contains("made-up-value")
    );
    assert_eq!(
        fs::metadata(rig.home().join("state"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o700
    );
    rig.run(&["serve"]).refused(1, &["already running"]);

    rig.run(&["stop"]).ok();

    eventually("it has ended", || !host::is_alive(pid));
    rig.run(&["stop"]).ok();
    assert!(
        rig.run(&["ls", "--json"])
            .json()
            .as_array()
            .unwrap()
            .iter()
            .all(|sandbox| sandbox["state"] == "running")
    );
}

#[test]
fn without_a_home_of_its_own_it_uses_the_xdg_directories() {
    let rig = Rig::default();
    let run = |arguments: &[&str]| {
        Ran::from(
            rig.command(arguments)
                .env_remove("SANDBOXCTL_HOME")
                .output()
                .unwrap(),
        )
    };
    fs::create_dir_all(rig.root.join("user/.config/sandboxctl")).unwrap();
    fs::write(
        rig.root.join("user/.config/sandboxctl/config.toml"),
        "profile.default.sandbox.env.FROM = 'xdg'",
    )
    .unwrap();
    let ran = run(&["run", "printenv", "FROM"]);
    run(&["stop"]).ok();
    assert_eq!(ran.ok(), "xdg\n");
    assert!(
        rig.root
            .join("user/.local/state/sandboxctl/state.db")
            .exists()
    );
}

#[test]
fn a_controller_that_cannot_start_says_why() {
    let mut rig = Rig::default();
    rig.env.push((
        "SANDBOXD_BINARY",
        rig.directory(&[("daemon", "not a program")])
            .join("daemon")
            .into(),
    ));
    rig.run(&["ls"])
        .refused(2, &["SANDBOXD_BINARY is not a Linux program", "hint:"]);
}

#[test]
fn deleting_the_state_ends_the_controller_and_its_daemons() {
    let sandbox = Target::Local.sandbox();
    let processes = [sandbox.rig.controller_pid(), host::daemon_pid(&sandbox)];
    sandboxd_archive::remove_tree(&sandbox.rig.home().join("state")).unwrap();
    eventually("both have ended", || {
        !processes.into_iter().any(host::is_alive)
    });
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_a_controller_leaves_only_when_it_has_no_sandbox() {
    let busy = Target::Local.sandbox();
    let idle = Rig::default();
    idle.run(&["ls"]).ok();
    let stays = busy.rig.controller_pid();
    let leaves = idle.controller_pid();
    eventually("the idle one has left", || !host::is_alive(leaves));
    assert!(host::is_alive(stays));
}

#[test]
#[ignore = "run by tests/run"]
fn grpcurl_finds_the_services_and_makes_a_call() {
    let sandbox = Target::Local.sandbox();
    let grpcurl = |method: &str, request: serde_json::Value| {
        let mut command = sandbox.rig.program("grpcurl");
        command.current_dir(sandbox.rig.home().join("state")).args([
            "-plaintext",
            "-d",
            &request.to_string(),
            "unix:controller.sock",
            method,
        ]);
        Ran::from(command.output().unwrap())
    };
    assert_eq!(
        grpcurl("grpc.health.v1.Health/Check", json!({})).json()["status"],
        "SERVING"
    );
    let call = json!({"sandbox": sandbox.id, "tool": "bash", "arguments_json": r#"{"command": "echo hi"}"#});
    assert_eq!(
        grpcurl("sandboxctl.v1.ToolService/Call", call).json()["result"]["text"],
        "hi\n"
    );
    assert!(
        grpcurl(
            "sandboxctl.v1.SandboxService/Inspect",
            json!({"sandbox": "missing"})
        )
        .stderr
        .contains("NotFound")
    );
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_a_daemon_that_hangs_is_replaced() {
    let sandbox = Target::Local.sandbox();
    sandbox.sh("echo kept >work");
    host::signal(
        host::daemon_pid(&sandbox),
        nix::sys::signal::Signal::SIGSTOP,
    );
    sandbox.failure(
        "bash",
        json!({"command": "true", "timeout_ms": 1}),
        "outcome_unknown",
    );
    assert_eq!(sandbox.bash("cat work"), "kept\n");
}
