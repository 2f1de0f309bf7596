//! `forward`.

use std::{
    io::{BufRead, BufReader, Read},
    net::{SocketAddr, TcpStream},
};

use sandboxd_tests::{Ran, Rig, Target, eventually, loopback};
use serde_json::json;

use super::recorded;

with_a_shell!(a_sandboxs_port_comes_to_the_hosts_loopback);

fn a_sandboxs_port_comes_to_the_hosts_loopback(target: Target) {
    let sandbox = target.sandbox();
    let page = "a line of the page\n".repeat(200_000);
    sandbox.put(&[("page", &page)]);
    let mut forward = sandbox
        .rig
        .command(&["forward", &sandbox.id, "8000", "--local-port", "0"]);
    if matches!(target, Target::LocalAsUser | Target::LocalImage(_)) {
        // This test connects as root, which is another user there.
        forward.arg("--any-user");
    }
    let mut forward = forward.spawn().unwrap();
    let first_line =
        |stream: &mut dyn Read| BufReader::new(stream).lines().next().unwrap().unwrap();
    let address: SocketAddr = first_line(forward.stdout.as_mut().unwrap())
        .parse()
        .unwrap();
    assert!(address.ip().is_loopback());
    let closes = || {
        TcpStream::connect(address)
            .unwrap()
            .read(&mut [0])
            .unwrap_or(0)
            == 0
    };
    assert!(
        closes()
            && first_line(forward.stderr.as_mut().unwrap())
                .contains("nothing listens on port 8000")
    );
    sandbox
        .rig
        .run(&["forward", &sandbox.id, &address.port().to_string()])
        .refused(1, &["--local-port"]);

    let (server, probe) = match target {
        Target::Busybox => ("httpd -f -p 127.0.0.1:8000", "wget -q --spider"),
        _ => ("python3 -m http.server --bind 127.0.0.1 8000", "curl -sI"),
    };
    sandbox.call("bash", json!({"command": server, "background": true}));
    sandbox
        .sh(&format!("for try in $(seq 900); do {probe} http://127.0.0.1:8000/page && exit; sleep 0.1; done; false"));
    assert!(loopback::request(address, "GET", "/page", "", "") == page);
    eventually("both are on record", || {
        recorded(&sandbox, "forward") == ["port 8000 error", "port 8000 ok"]
    });

    sandbox.rig.run(&["stop"]).ok();
    assert!(loopback::request(address, "GET", "/page", "", "") == page);
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    assert!(closes());
    assert_eq!(forward.wait().unwrap().code(), Some(1));
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_another_user_is_refused_unless_the_operator_opts_in() {
    refuses_another_user(Target::Local);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_another_user_is_refused_unless_the_operator_opts_in() {
    refuses_another_user(Target::Debian);
}

fn refuses_another_user(target: Target) {
    // The rig of an ordinary user stands in for the other user of the host.
    let other_user = Rig::ordinary();
    let sandbox = target.sandbox();
    sandbox.put(&[("page", "private")]);
    sandbox.call(
        "bash",
        json!({"command": "python3 -m http.server --bind 127.0.0.1 8000", "background": true}),
    );
    eventually("it serves", || {
        sandbox
            .exec(&[], &["curl", "-sI", "http://127.0.0.1:8000/page"])
            .code
            == 0
    });

    for options in [&[][..], &["--any-user"]] {
        let mut forward =
            sandbox
                .rig
                .command(&["forward", &sandbox.id, "8000", "--local-port", "0"]);
        let mut forward = forward.args(options).spawn().unwrap();
        let address = BufReader::new(forward.stdout.as_mut().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let fetch = |rig: &Rig| {
            Ran::from(
                rig.program("curl")
                    .args(["-s", &format!("http://{address}/page")])
                    .output()
                    .unwrap(),
            )
            .stdout
        };
        let fetched = [fetch(&other_user), fetch(&other_user), fetch(&sandbox.rig)];
        forward.kill().unwrap();
        let refusals = Ran::from(forward.wait_with_output().unwrap())
            .stderr
            .matches("another user (uid 61234)")
            .count();

        if options.is_empty() {
            assert_eq!(
                (fetched, refusals),
                (["", "", "private"].map(String::from), 1)
            );
            assert_eq!(recorded(&sandbox, "forward").len(), 1);
        } else {
            assert_eq!((fetched, refusals), (["private"; 3].map(String::from), 0));
        }
    }
}
