//! Graceful shutdown, and the notifications to systemd.

use std::os::unix::net::UnixDatagram;

use nix::sys::signal::Signal;
use sandboxd_proto::Reason;
use sandboxd_tests::{Ran, Rig, Served, eventually, host};
use serde_json::json;

#[test]
fn on_sigterm_it_takes_no_new_call_and_lets_a_running_one_end() {
    let mut rig = Rig::default();
    let systemd = UnixDatagram::bind(rig.root.join("notify")).unwrap();
    rig.env
        .push(("NOTIFY_SOCKET", rig.root.join("notify").into()));
    let told = || {
        let mut state = [0; 32];
        systemd
            .recv(&mut state)
            .map(|length| String::from_utf8_lossy(&state[..length]).into_owned())
            .unwrap()
    };
    let mut served = Served::start(rig, &[]);
    assert_eq!(told(), "READY=1");
    let id = served.rig.run(&["create", "--mode", "allow_all"]).ok();
    let rpc = served.rpc(&served.token(&[]));
    let layer = served.rig.layers().remove(0);
    let workspace = served
        .rig
        .home()
        .join(format!("state/layers/{layer}/diff/workspace"));
    rpc.last("Status", json!({}));
    let script = "command=touch began; until [ -e go ]; do sleep 0.02; done; echo whole";
    let call = served
        .rig
        .command(&["call", id.trim(), "bash", script])
        .spawn()
        .unwrap();
    eventually("it runs", || workspace.join("began").exists());

    host::signal(served.process.id() as i32, Signal::SIGTERM);

    assert_eq!(told(), "STOPPING=1");
    eventually("it refuses", || {
        rpc.open("Status", json!({}))
            .is_err_and(|failure| failure.reason == Reason::Unavailable)
    });
    std::fs::write(workspace.join("go"), "").unwrap();
    assert_eq!(Ran::from(call.wait_with_output().unwrap()).ok(), "whole\n");
    assert!(served.process.wait().unwrap().success());
}

#[test]
fn with_replace_it_takes_the_place_of_a_controller_that_clients_keep_starting() {
    let rig = Rig::default();
    let id = rig.run(&["create"]).ok();
    let mut own = rig.command(&["serve", "--replace"]).spawn().unwrap();
    eventually("it has taken over", || {
        rig.run(&["ls"]);
        rig.run(&["status", "--json"]).json()["pid"] == own.id()
    });
    rig.run(&["exec", id.trim(), "true"]).ok();
    rig.run(&["stop"]).ok();
    assert!(own.wait().unwrap().success());
}
