//! One sandbox exhausts its limits. Its call reports the cause, the sandbox recovers, and its neighbour is still served.

use std::{io::Read, process::Stdio};

use sandboxd_tests::{Sandbox, Target, eventually, host};
use serde_json::json;

#[test]
fn local() {
    survives(Target::Local);
}

#[test]
#[ignore = "run by tests/run"]
fn docker() {
    survives(Target::Debian);
}

fn survives(target: Target) {
    let sandbox = target.sandbox_in(target.rig(), &["--mode", "allow_all", "--pids", "48"]);
    let neighbour = target
        .run(&sandbox.rig, "create", &["--mode", "allow_all"])
        .ok();
    let serve_neighbour = || {
        assert_eq!(
            sandbox
                .rig
                .run(&["call", neighbour.trim(), "bash", "command=echo served"])
                .ok(),
            "served\n"
        )
    };
    let has_recovered = |sandbox: &Sandbox| {
        serve_neighbour();
        assert_eq!(sandbox.bash("cat kept"), "text\n");
    };
    sandbox.put(&[("kept", "text\n")]);
    let daemon = host::daemon_pid(&sandbox);

    let storm =
        json!({"command": "storm() { storm | storm & sleep 600; }; storm", "timeout_ms": 5000});
    let said = std::thread::scope(|scope| {
        let storm = scope.spawn(|| sandbox.call("bash", storm));
        while !storm.is_finished() {
            serve_neighbour();
        }
        storm.join().unwrap()
    });
    assert!(
        said["text"]
            .as_str()
            .unwrap()
            .contains("may have 48 processes"),
        "{said}"
    );
    if let Some(id) = said["data"]["process_id"].as_str() {
        sandbox.text("process", json!({"action": "kill", "process_id": id}));
    }
    eventually("the storm is over", || {
        !sandbox.processes().contains("sleep 600")
    });
    has_recovered(&sandbox);

    let said = sandbox.call(
        "bash",
        json!({"command": "perl -e 'while (defined($_ = fork)) { $_ or sleep 601 } exit 1'"}),
    );
    assert!(
        said["text"]
            .as_str()
            .unwrap()
            .contains("may have 48 processes"),
        "{said}"
    );
    sandbox.text(
        "process",
        json!({"action": "kill", "process_id": said["data"]["process_id"]}),
    );
    has_recovered(&sandbox);

    let said = sandbox.bash("kill -9 -1; sleep 600");
    assert!(said.contains("killed"), "{said}");
    has_recovered(&sandbox);

    let mut stalled = sandbox
        .rig
        .command(&["exec", &sandbox.id, "yes", "unread"])
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    stalled
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0; 1000])
        .unwrap();
    for _ in 0..20 {
        has_recovered(&sandbox);
    }
    assert!(
        host::memory_kib(daemon, "RssAnon") < 16 << 10
            && host::memory_kib(sandbox.rig.controller_pid(), "RssAnon") < 48 << 10
    );
    stalled.kill().and_then(|()| stalled.wait()).unwrap();
    eventually("the command has gone with its reader", || {
        !sandbox.processes().contains("yes unread")
    });
    assert_eq!(host::daemon_pid(&sandbox), daemon);
}
