//! The options that allow and remove hosts.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use sandboxd_tests::{Rig, Sandbox, Served, Target, eventually, loopback};
use serde_json::{Value, json};

use super::{echo, exchange, hello, recorded, sandbox};

fn update(sandbox: &Sandbox, options: &[&str]) -> sandboxd_tests::Ran {
    sandbox
        .rig
        .run(&[&["update", &sandbox.id], options].concat())
}

#[test]
fn one_option_opens_a_port_of_the_hosts_loopback_even_behind_an_upstream_proxy() {
    let rig = Rig::default();
    let upstream = loopback::Untouched::default();
    rig.configure(&format!(
        "profile.default.network.upstream_proxy = 'http://127.0.0.1:{}'",
        upstream.port()
    ));
    let web = format!("host.sandbox.internal:{}", hello());
    let port = echo();
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all", "--allow-private", &web]);
    let exchange = exchange("host.sandbox.internal", port);
    assert_eq!(
        sandbox.sh(&format!("curl -s {web}")),
        format!("hello {web}\n")
    );

    let refused = sandbox.bash(&exchange);
    let fix = refused.split('`').nth(1).expect(&refused);
    sandbox
        .rig
        .run(&fix.split(' ').skip(1).collect::<Vec<_>>())
        .ok();

    assert_eq!(sandbox.bash(&exchange), "ping\n");
    assert_eq!(
        sandbox.facts()["allow_private"],
        json!([web, format!("host.sandbox.internal:{port}")])
    );
    upstream.check();
}

#[test]
fn a_host_that_would_give_no_access_is_refused_with_the_option_that_does() {
    let sandbox = Target::Local.sandbox();
    let of_host = "`--allow-private host.sandbox.internal:8080`";
    for (option, host, fix) in [
        ("--allow-host", "127.0.0.1:8080", of_host),
        ("--allow-host", "LocalHost:8080", of_host),
        ("--allow-host", "[::1]:8080", of_host),
        ("--allow-host", "0.0.0.0:8080", of_host),
        ("--allow-host", "host.sandbox.internal:8080", of_host),
        ("--allow-private", "127.1:8080", of_host),
        (
            "--allow-host",
            "192.0.2.7:5432",
            "`--allow-private 192.0.2.7:5432`",
        ),
    ] {
        update(&sandbox, &["--allow-host", "example.com", option, host]).refused(2, &[fix]);
        sandbox
            .rig
            .run(&["create", option, host])
            .refused(2, &[fix]);
    }
    assert_eq!(sandbox.facts()["allow_hosts"], json!([]));
    assert!(!sandbox.sh("env").contains("proxy"));
}

#[test]
fn only_the_hosts_own_operator_opens_a_private_address() {
    let served = Served::start(Rig::default(), &[]);
    let token = served.token(&["--role", "operator", "--team", "red"]);
    let id = served.run_as(&token, &["create"]).ok();
    for command in [&["create"][..], &["update", id.trim()]] {
        let arguments = [command, &["--allow-private", "192.0.2.7:22"]].concat();
        let ran = served.run_as(&token, &arguments);
        assert!(
            ran.code != 0 && ran.stderr.contains("allow private hosts"),
            "{}",
            ran.stderr
        );
    }
}

#[test]
fn removing_a_host_closes_its_connections_and_outlasts_a_reload() {
    let port = echo();
    let network =
        format!("allow_private = ['files.example.com:{port}', 'other.example.com:{port}']");
    let sandbox = sandbox(Target::Local, Rig::default(), &network);
    let hold = |name: &str| -> Value {
        let command =
            format!("exec 3<>/dev/tcp/{name}.example.com/{port}; echo ping >&3; cat <&3 >{name}");
        let started = sandbox.data("bash", json!({"command": command, "background": true}));
        eventually("it is connected", || {
            sandbox.sh(&format!("cat {name} || true")) == "ping\n"
        });
        started["process_id"].clone()
    };
    let read = |id: &Value, wait_ms: u32| {
        sandbox.text(
            "process",
            json!({"action": "read", "process_id": id, "wait_ms": wait_ms}),
        )
    };
    let [removed, kept] = ["files", "other"].map(hold);

    update(&sandbox, &["--remove-host", "files.example.com"]).ok();

    assert!(read(&removed, 60_000).contains("Connection reset"));
    let state = sandbox.data("process", json!({"action": "read", "process_id": kept}));
    assert_eq!(state["running"], true);
    update(&sandbox, &["--reload"]).ok();
    let exchange = exchange("files.example.com", port);
    assert!(sandbox.bash(&exchange).contains("not an allowed host"));

    update(
        &sandbox,
        &["--allow-private", &format!("files.example.com:{port}")],
    )
    .ok();
    update(&sandbox, &["--reload"]).ok();
    assert_eq!(sandbox.bash(&exchange), "ping\n");
}

#[test]
fn a_removal_that_would_leave_the_host_allowed_changes_nothing() {
    let listed = ["a.example.com", "*.example.com", "example.org"];
    let sandbox = sandbox(
        Target::Local,
        Rig::default(),
        &format!("allow = {}", json!(listed)),
    );
    for host in ["a.example.com", "b.example.com", "a.example.com:443"] {
        update(&sandbox, &["--mode", "read_only", "--remove-host", host])
            .refused(2, &["would still allow"]);
    }
    let ran = update(&sandbox, &["--remove-host", "example.net"]);
    assert!(
        ran.code != 0 && ran.stderr.contains("*.example.com, example.org"),
        "{}",
        ran.stderr
    );
    assert_eq!(sandbox.facts()["allow_hosts"], json!(listed));
    assert_eq!(sandbox.facts()["mode"], "allow_all");

    update(
        &sandbox,
        &["--remove-host", listed[0], "--remove-host", listed[1]],
    )
    .ok();
    assert_eq!(sandbox.facts()["allow_hosts"], json!(["example.org"]));
}

#[test]
fn a_host_that_is_removed_on_every_port_stays_so_when_the_profile_gains_another() {
    let sandbox = sandbox(Target::Local, Rig::default(), "allow = ['example.com:22']");
    update(&sandbox, &["--remove-host", "example.com"]).ok();

    sandbox
        .rig
        .configure("profile.default.network.allow = ['example.com:23', 'example.org']");
    update(&sandbox, &["--reload"]).ok();

    assert_eq!(sandbox.facts()["allow_hosts"], json!(["example.org"]));
}

#[test]
fn a_connection_that_waits_for_a_slot_is_not_made_after_its_host_is_removed() {
    let accepted = Arc::new(AtomicUsize::new(0));
    let counted = accepted.clone();
    let port = loopback::listen(move |mut stream| {
        counted.fetch_add(1, Ordering::SeqCst);
        let _ = io::copy(&mut stream, &mut io::sink());
    })
    .port();
    let network = format!("allow_private = ['files.example.com:{port}']");
    let sandbox = sandbox(Target::Local, Rig::default(), &network);
    let command =
        format!("for n in $(seq 270); do read </dev/tcp/files.example.com/{port} & done; wait");
    sandbox.call("bash", json!({"command": command, "background": true}));
    let count = |status| {
        let entries = recorded(&sandbox, "connect");
        entries
            .iter()
            .filter(|entry| entry.ends_with(status))
            .count()
    };
    eventually("all are admitted, and the slots are taken", || {
        count("running") == 270 && accepted.load(Ordering::SeqCst) == 256
    });

    update(&sandbox, &["--remove-host", "files.example.com"]).ok();

    eventually("all have ended", || count("running") == 0);
    assert_eq!(accepted.load(Ordering::SeqCst), 256);
}
