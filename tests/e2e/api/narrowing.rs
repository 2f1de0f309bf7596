//! The limits on what an orchestrator may change when it creates a sandbox.

use sandboxd_proto::Reason;
use sandboxd_tests::{Rig, Served, image};
use serde_json::json;

use super::ask;

#[test]
fn an_orchestrator_may_narrow_a_profile_and_never_widen_it() {
    let rig = Rig::default();
    rig.configure(
        "profile.default.sandbox = { pids = 100, images = ['example.com/acme/*'] }\n\
         profile.small.sandbox = { memory = '64MiB', cpus = 1, disk = '1GiB' }\nprofile.theirs.teams = ['blue']",
    );
    let served = Served::start(rig, &[]);
    let [orchestrator, operator] =
        ["orchestrator", "operator"].map(|role| served.token(&["--role", role, "--team", "red"]));
    let create = |token: &str, request| ask(&served.rpc(token), "Create", &request);
    for request in [
        json!({"mode": "allow_all"}),
        json!({"trial": true}),
        json!({"allowHosts": ["example.com"]}),
        json!({"languages": ["go"]}),
        json!({"user": "root"}),
        json!({"pids": 101}),
        json!({"profile": "small", "memory": 65 << 20}),
        json!({"profile": "small", "cpus": 1.5}),
        json!({"profile": "small", "disk": (1 << 30) + 1}),
        json!({"pull": true}),
        json!({"backend": "docker"}),
        json!({"image": "example.com/other/tools"}),
        json!({"image": "example.com/acme/../other/tools"}),
    ] {
        assert_eq!(
            create(&orchestrator, request.clone()).unwrap_err().reason,
            Reason::PermissionDenied,
            "{request}"
        );
    }
    for request in [
        json!({"mount": served.rig.root}),
        json!({"repo": served.rig.root}),
        json!({"repo": format!("{}/a/b", served.url)}),
        json!({"attach": {"address": "unix:absent"}}),
        json!({"profile": "(built in)"}),
        json!({"profile": "theirs"}),
    ] {
        assert_eq!(
            create(&operator, request.clone()).unwrap_err().reason,
            Reason::PermissionDenied,
            "{request}"
        );
    }
    let options = [
        "--name",
        "a",
        "--label",
        "k=v",
        "--env",
        "K=v",
        "--workdir",
        "sub",
        "--ttl",
        "1h",
        "--pids",
        "99",
    ];
    served
        .run_as(&orchestrator, &[&["create"], &options[..]].concat())
        .ok();
    served
        .run_as(&orchestrator, &["--team", "blue", "ls"])
        .refused(1, &["belongs to the team red"]);

    // A snapshot does not pass on the rights that an operator gave its sandbox.
    served
        .run_as(
            &operator,
            &[
                "update",
                "a",
                "--mode",
                "allow_all",
                "--allow-host",
                "example.com",
            ],
        )
        .ok();
    served
        .run_as(
            &orchestrator,
            &["snapshot", "create", "a", "--name", "wide"],
        )
        .ok();
    served
        .run_as(&orchestrator, &["create", "--from", "wide", "--name", "b"])
        .ok();
    let facts = served
        .run_as(&orchestrator, &["inspect", "--json", "b"])
        .json();
    assert_eq!(
        [&facts["mode"], &facts["allow_hosts"], &facts["team"]],
        [&json!("default"), &json!([]), &json!("red")]
    );
}

#[test]
#[ignore = "run by tests/run"]
fn docker_an_orchestrator_picks_a_listed_image_but_not_that_of_a_snapshot_nor_the_engine() {
    let rig = Rig::default();
    rig.configure("profile.default.sandbox.images = ['**']");
    let served = Served::start(rig, &[]);
    let [red, blue] = ["red", "blue"].map(|team| served.token(&["--team", team]));
    let request = json!({"image": image("busybox"), "name": "a", "hostEnv": {"DOCKER_HOST": "unix:///absent"}});
    served.rpc(&red).last("Create", request);
    let snapshot = served.run_as(&red, &["snapshot", "create", "a"]).ok();
    served
        .run_as(&red, &["create", "--from", snapshot.trim()])
        .ok();
    served
        .rig
        .run(&[
            "create",
            "--team",
            "red",
            "--name",
            "rooted",
            "--image",
            &image("non-root"),
            "--user",
            "0",
        ])
        .ok();
    served
        .run_as(&red, &["snapshot", "create", "rooted", "--name", "rooted"])
        .ok();
    assert_ne!(
        served
            .run_as(&red, &["run", "--from", "rooted", "id", "-u"])
            .ok(),
        "0\n"
    );
    assert_eq!(
        served
            .rig
            .run(&["run", "--team", "red", "--from", "rooted", "id", "-u"])
            .ok(),
        "0\n"
    );
    served
        .run_as(
            &blue,
            &[
                "create",
                "--image",
                &format!("sandboxctl-snapshot:{}", snapshot.trim()),
            ],
        )
        .refused(1, &["image of a snapshot"]);
    served
        .run_as(
            &red,
            &["create", "--image", &image("busybox"), "--memory", "1000TB"],
        )
        .refused(1, &["raise the memory limit"]);
}
