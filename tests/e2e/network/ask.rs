//! `network.ask`, with which a connection to a host that is not allowed waits for an operator.

use std::thread;

use sandboxd_tests::{Rig, Sandbox, Target, eventually, loopback};
use serde_json::{Value, json};

use super::{echo, exchange, hello, recorded, sandbox};

on_local_and_docker!(a_connection_waits_and_each_answer_has_its_effect);

/// The upstream proxy stands for the public internet.
fn asking(target: Target) -> Sandbox {
    let network = format!(
        "ask = true\nupstream_proxy = 'http://{}'",
        loopback::proxy(|_| None)
    );
    sandbox(target, target.rig(), &network)
}

/// Runs `command`, and answers the approval that it raises with `answer`.
fn answered(sandbox: &Sandbox, command: &str, answer: &[&str]) -> (Value, String) {
    thread::scope(|scope| {
        let running = scope.spawn(|| sandbox.bash(command));
        let approval = sandbox.rig.next_approval();
        let id = approval["call_id"].as_str().unwrap();
        sandbox.rig.run(&[answer, &[id]].concat()).ok();
        (approval, running.join().unwrap())
    })
}

fn waiting(rig: &Rig) -> usize {
    rig.run(&["approvals", "--json"])
        .json()
        .as_array()
        .unwrap()
        .len()
}

fn a_connection_waits_and_each_answer_has_its_effect(target: Target) {
    let sandbox = asking(target);
    let port = echo();
    let endpoint = format!("far.example.com:{port}");
    let command = exchange("far.example.com", port);

    let (approval, text) = answered(&sandbox, &command, &["deny", "--reason", "not today"]);
    assert_eq!(
        [&approval["tool"], &approval["summary"]],
        ["connect", &endpoint]
    );
    assert!(
        text.contains("Connection refused") && text.contains("not today"),
        "{text}"
    );

    assert_eq!(answered(&sandbox, &command, &["approve"]).1, "ping\n");
    assert_eq!(sandbox.facts()["allow_hosts"], json!([]));

    assert_eq!(
        answered(&sandbox, &command, &["approve", "--always"]).1,
        "ping\n"
    );
    assert_eq!(sandbox.facts()["allow_hosts"], json!([endpoint]));
    assert_eq!(sandbox.bash(&command), "ping\n");
    assert_eq!(
        recorded(&sandbox, "connect")[0],
        format!("{endpoint} denied")
    );
}

#[test]
fn connections_to_one_host_share_an_approval_which_outlives_them() {
    let sandbox = asking(Target::Local);
    let host = format!("far.example.com:{}", hello());
    let command = format!("curl -s {host} & curl -sp {host} & curl -s --noproxy '*' {host} & wait");

    let text = loop {
        let text = sandbox.call("bash", json!({"command": command, "timeout_ms": 500}))["text"]
            .to_string();
        if text.contains("waits for approval") {
            break text;
        }
    };
    let id = sandbox.rig.next_approval()["call_id"].clone();
    assert!(
        text.contains(&format!("`sandboxctl approve {}`", id.as_str().unwrap())),
        "{text}"
    );
    assert_eq!(waiting(&sandbox.rig), 1);

    sandbox
        .rig
        .run(&["update", &sandbox.id, "--allow-host", &host])
        .ok();
    eventually("the request is withdrawn", || waiting(&sandbox.rig) == 0);
    assert_eq!(sandbox.bash(&command), format!("hello {host}\n").repeat(3));
}

#[test]
fn a_private_address_is_never_asked_for_and_requests_are_bounded() {
    let sandbox = asking(Target::Local);
    for host in ["192.0.2.7", "host.sandbox.internal"] {
        let text = sandbox.bash(&exchange(host, 22));
        assert!(text.contains(&format!("--allow-private {host}:")), "{text}");
    }
    assert_eq!(waiting(&sandbox.rig), 0);

    let many = "for n in $(seq 20); do curl -s $n-far.example.com & done; wait";
    sandbox.call("bash", json!({"command": many, "background": true}));
    eventually("the rest are refused", || {
        let entries = recorded(&sandbox, "connect");
        entries
            .iter()
            .filter(|entry| entry.ends_with("example.com:80 denied"))
            .count()
            == 4
    });
    eventually("16 wait", || waiting(&sandbox.rig) == 16);

    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    eventually("they end with the sandbox", || waiting(&sandbox.rig) == 0);
}

#[test]
fn the_caller_of_the_running_command_is_told_of_the_approval() {
    let sandbox = asking(Target::Local);
    let rig = &sandbox.rig;
    let command = format!("command={}", exchange("far.example.com", echo()));

    let pending = rig
        .run(&["call", "--json", "--no-wait", &sandbox.id, "bash", &command])
        .json();

    let approval = rig.next_approval();
    let approval_id = approval["call_id"].as_str().unwrap();
    assert_eq!(pending["status"], "pending");
    assert!(
        pending["text"].as_str().unwrap().contains(approval_id),
        "{pending}"
    );
    assert_eq!(sandbox.bash("echo unaffected"), "unaffected\n");
    rig.run(&["approve", approval_id]).ok();
    assert_eq!(
        rig.run(&["result", pending["call_id"].as_str().unwrap()])
            .ok(),
        "ping\n"
    );
}

#[test]
fn a_retry_loop_on_a_host_that_waits_does_not_hold_up_allowed_hosts() {
    let sandbox = asking(Target::Local);
    let port = echo();
    let allowed = format!("near.example.com:{port}");
    sandbox
        .rig
        .run(&["update", &sandbox.id, "--allow-host", &allowed])
        .ok();
    let retries = "import socket
for _ in range(1100):
    with socket.socket() as client:
        client.setblocking(False)
        client.connect_ex(('far.example.com', 80))";

    sandbox.exec(&[], &["python3", "-c", retries]).ok();

    let exchange = exchange("near.example.com", port);
    assert_eq!(
        sandbox
            .exec(&["--timeout", "60s"], &["bash", "-c", &exchange])
            .ok(),
        "ping\n"
    );
    assert_eq!(waiting(&sandbox.rig), 1);
}

#[test]
fn a_member_that_has_yet_to_join_is_not_asked_for() {
    let rig = Rig::default();
    rig.configure("profile.default.network.ask = true");
    let sandbox = Target::Local.sandbox_in(rig, &["--group", "task"]);
    for command in [exchange("db", 5432), "curl -fs db".into()] {
        let ran = sandbox.exec(&[], &["bash", "-c", &command]);
        assert!(
            ran.stderr.contains("no sandbox in the group task"),
            "{ran:?}"
        );
    }
}
