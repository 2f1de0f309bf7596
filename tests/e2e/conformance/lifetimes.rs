//! TTLs, leases, idle times, pauses and pools.

use sandboxd_tests::{Ran, Rig, Target, cluster, eventually, host};
use serde_json::{Value, json};

use crate::upgrade::change_store;

with_a_shell!(
    with_no_controller_a_daemon_ends_with_its_lease_and_its_files_stay,
    an_ended_lease_stops_a_sandbox_until_it_is_renewed,
    an_idle_sandbox_stops_and_keeps_its_files,
    a_paused_sandbox_stands_still_until_it_is_resumed,
    a_warm_sandbox_is_used_once_and_gets_the_rights_of_its_request
);

fn names(rig: &Rig, options: &[&str]) -> Vec<String> {
    let all = rig.run(&[&["ls", "--json"], options].concat()).json();
    all.as_array()
        .unwrap()
        .iter()
        .map(|sandbox| sandbox["name"].as_str().unwrap().into())
        .collect()
}

fn with_no_controller_a_daemon_ends_with_its_lease_and_its_files_stay(target: Target) {
    let rig = target.rig();
    // A pod without a volume claim stays for as long as its files are kept.
    if target == Target::Kubernetes {
        for name in ["leased", "kept"] {
            cluster::volume(name, "leased");
        }
        rig.configure("profile.default.sandbox.kubernetes.storage_class = 'leased'");
    }
    let sandbox = target.sandbox_in(rig, &["--lease", "1h"]);
    let rig = &sandbox.rig;
    let leased = host::daemon_pid(&sandbox);
    sandbox.sh("echo work >file");
    // A pod's own deadline cannot be lifted.
    target
        .run(
            rig,
            "create",
            &[
                "--name",
                "kept",
                "--ttl",
                if target == Target::Kubernetes {
                    "0"
                } else {
                    "1h"
                },
            ],
        )
        .ok();
    rig.run(&["exec", "kept", "sh", "-c", "sleep 4321 & echo"])
        .ok();
    rig.run(&["update", "kept", "--ttl", "6s"]).ok();
    rig.run(&["update", "kept", "--ttl", "0"]).ok();
    let controller = rig.controller_pid();
    rig.run(&["update", &sandbox.id, "--lease", "6s"]).ok();

    host::kill(controller);

    eventually("its daemon has ended", || !host::is_alive(leased));
    eventually("it is listed as stopped", || {
        sandbox.facts()["state"] == "stopped"
    });
    sandbox
        .exec(&[], &["true"])
        .refused(125, &["lease", "sandboxctl renew"]);
    rig.run(&["update", &sandbox.id, "--lease", "1h"]).ok();
    assert_eq!(sandbox.sh("cat file"), "work\n");
    assert!(
        rig.run(&["exec", "kept", "sh", "-c", "cat /proc/[0-9]*/cmdline; :"])
            .ok()
            .contains("sleep\x004321")
    );
}

/// Ends a sandbox's lease now. A renewal then gives it an hour.
fn end_lease(rig: &Rig, name: &str, hours_ago: i64) {
    let change = format!(
        "UPDATE sandboxes SET life = json_set(life, '$.lease_ms', 3600000, \
         '$.lease_ends', (strftime('%s') - {hours_ago} * 3600) * 1000) WHERE name = '{name}'"
    );
    change_store(rig, &change);
}

fn an_ended_lease_stops_a_sandbox_until_it_is_renewed(target: Target) {
    let sandbox = target.sandbox_in(target.rig(), &["--lease", "1h", "--mode", "allow_all"]);
    let rig = &sandbox.rig;
    let marker = format!("counter-{}", sandbox.id);
    sandbox.bash(&format!(
        "echo work >file; setsid sh -c 'while :; do echo >>count; sleep 0.1; done' {marker} &"
    ));
    let call = rig
        .command(&[
            "call",
            &sandbox.id,
            "bash",
            "command=touch began; sleep 4321",
        ])
        .spawn()
        .unwrap();
    eventually("the call runs", || sandbox.sh("ls").contains("began"));

    rig.run(&["update", &sandbox.id, "--lease", "1ms"]).ok();

    Ran::from(call.wait_with_output().unwrap()).refused(1, &["lease", "has ended"]);
    eventually("it has stopped", || {
        rig.run(&["log", &sandbox.id])
            .ok()
            .contains("its lease ended")
    });
    assert_eq!(sandbox.facts()["state"], "stopped");
    assert_eq!(sandbox.facts()["lease_ended"], true);
    // A pod with no claim holds the only copy of its files, so it is frozen and not ended.
    assert_eq!(
        host::processes_with(&marker).is_empty(),
        target != Target::Kubernetes
    );
    assert_eq!(
        sandbox.call("ls", json!({}))["error"]["reason"],
        "lease_ended"
    );
    sandbox
        .exec(&[], &["true"])
        .refused(125, &["lease", "kept for a day", "sandboxctl renew"]);
    assert_eq!(rig.run(&["prune", "--older-than", "0"]).ok(), "");

    end_lease(rig, &sandbox.id, 23);
    assert_eq!(rig.run(&["prune"]).ok(), "");
    rig.run(&["renew", &sandbox.id]).ok();
    assert_eq!(sandbox.bash("cat file"), "work\n");
    assert_eq!(sandbox.facts()["lease_ended"], Value::Null);

    end_lease(rig, &sandbox.id, 25);
    eventually("its files are gone", || {
        rig.run(&["log", &sandbox.id]).ok().contains("-> expired")
    });
    assert!(
        !rig.home()
            .join("state/sandboxes")
            .join(&sandbox.id)
            .exists()
    );
    sandbox
        .exec(&[], &["true"])
        .refused(125, &["removed a day after its lease ended"]);
}

#[test]
fn a_sandbox_whose_lease_has_ended_has_no_place_under_the_limit_until_it_is_revived() {
    let rig = Rig::default();
    rig.configure("max_sandboxes = 1");
    rig.run(&["create", "--name", "old", "--lease", "1h"]).ok();
    rig.run(&["exec", "old", "touch", "file"]).ok();
    end_lease(&rig, "old", 0);

    rig.run(&["create", "--name", "old"])
        .refused(1, &["lease has ended", "sandboxctl renew old"]);
    rig.run(&["fork", "old", "--name", "new"]).ok();

    let revivals = [
        &["renew", "old"][..],
        &["update", "old", "--lease", "0"],
        &["create", "--name", "old", "--if-absent"],
    ];
    for revival in revivals {
        rig.run(revival).refused(1, &["lease", "max_sandboxes"]);
    }
    assert_eq!(rig.run(&["exec", "new", "ls"]).ok(), "file\n");
    rig.run(&["rm", "new"]).ok();
    for revival in revivals {
        end_lease(&rig, "old", 0);
        rig.run(revival).ok();
        assert_eq!(rig.run(&["exec", "old", "ls"]).ok(), "file\n");
        rig.run(&["create"]).refused(1, &["max_sandboxes"]);
    }
}

#[test]
fn the_end_of_a_lease_cancels_a_call_that_waits_for_approval() {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &["--lease", "1h"]);
    let rig = &sandbox.rig;
    let call = rig
        .command(&["call", &sandbox.id, "bash", "command=touch late"])
        .spawn()
        .unwrap();
    rig.next_approval();

    rig.run(&["update", &sandbox.id, "--lease", "1ms"]).ok();

    Ran::from(call.wait_with_output().unwrap()).refused(1, &["lease", "has ended"]);
    assert_eq!(rig.run(&["approvals", "--json"]).json(), json!([]));
}

fn an_idle_sandbox_stops_and_keeps_its_files(target: Target) {
    let rig = target.rig();
    if target == Target::Kubernetes {
        target
            .run(&rig, "create", &["--idle", "1h"])
            .refused(2, &["no claim", "storage_class"]);
        cluster::volume("idle", "idle");
        rig.configure("profile.default.sandbox.kubernetes.storage_class = 'idle'");
    }
    let sandbox = target.sandbox_in(rig, &["--idle", "300ms", "--mode", "allow_all"]);
    for _ in 0..2 {
        // A running call counts as activity, however long it takes. Inspecting the sandbox does not.
        assert_eq!(
            sandbox.bash("sleep 1; echo kept >>file; echo whole"),
            "whole\n"
        );
        eventually("it has stopped", || sandbox.facts()["state"] == "stopped");
    }
    assert_eq!(sandbox.get("file"), b"kept\nkept\n");
}

fn a_paused_sandbox_stands_still_until_it_is_resumed(target: Target) {
    let sandbox = target.sandbox();
    let rig = &sandbox.rig;
    let marker = format!("counter-{}", sandbox.id);
    sandbox.bash(&format!(
        "touch count; setsid sh -c 'while :; do echo >>count; sleep 0.01; done' {marker} &"
    ));
    let is_stopped = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|status| status.contains("(stopped)"))
    };

    rig.run(&["pause", &sandbox.id]).ok();

    let counted = sandbox.get("count").len();
    rig.run(&["stop"]).ok();
    assert!(
        sandbox.facts()["state"] == "paused"
            && host::processes_with(&marker).iter().any(is_stopped)
    );
    assert!(
        sandbox
            .failure("bash", json!({"command": "true"}), "paused")
            .contains("sandboxctl resume")
    );
    sandbox.exec(&[], &["true"]).refused(125, &["is paused"]);
    assert_eq!(
        rig.run(&["fork", &sandbox.id]).code == 0,
        target != Target::Kubernetes
    );
    assert_eq!(sandbox.get("count").len(), counted);
    rig.run(&["resume", &sandbox.id]).ok();
    eventually("it counts on", || sandbox.sh("cat count").len() > counted);
}

fn a_warm_sandbox_is_used_once_and_gets_the_rights_of_its_request(target: Target) {
    let rig = target.rig();
    let options = target.options();
    let image = match &options[..] {
        [] => String::new(),
        [_, backend, _, image] => format!("backend = '{backend}', image = '{image}',"),
        _ => format!(
            "image = '{}', read_only_root = {},",
            options[1],
            options.len() > 2
        ),
    };
    let configure = |edition: &str, size| {
        rig.configure(&format!(
            "profile.default.sandbox = {{ {image} pool = {size}, env.EDITION = '{edition}' }}"
        ))
    };
    let directories = || {
        Vec::from_iter(
            rig.home()
                .join("state/sandboxes")
                .read_dir()
                .unwrap()
                .map(|entry| entry.unwrap().file_name().into_string().unwrap()),
        )
    };
    let warm = |count: usize| {
        eventually("the pool is full", || {
            rig.run(&["status", "--json"]).json()["warm"] == count && directories().len() == count
        });
        directories()
    };
    let take = |options: &[&str], script: &str| {
        let id = rig
            .run(&[&["create"], options].concat())
            .ok()
            .trim()
            .to_owned();
        let said = rig.run(&["exec", &id, "sh", "-c", script]).ok();
        rig.run(&["rm", &id]).ok();
        (id, said)
    };
    configure("first", 1);
    take(&[], "true");
    // Another team would have to pull a `local` image for itself.
    let team = match target {
        Target::LocalImage(_) => "default",
        _ => "red",
    };
    for _ in 0..2 {
        let ready = warm(1);
        assert_eq!(names(&rig, &[]), [""; 0]);
        let (id, said) = take(
            &["--team", team, "--allow-host", "example.com"],
            "ls /tmp; touch /tmp/used; echo ${http_proxy%:*}",
        );
        assert_eq!((vec![id], said.as_str()), (ready, "http://127.0.0.1\n"));
    }
    if target != Target::Kubernetes {
        let original = rig.run(&["create"]).ok();
        rig.run(&["exec", original.trim(), "sh", "-c", "echo saved >file"])
            .ok();
        let snapshot = rig.run(&["snapshot", "create", original.trim()]).ok();
        rig.run(&["rm", original.trim()]).ok();
        warm(1);
        assert_eq!(take(&["--from", snapshot.trim()], "cat file").1, "saved\n");
    }
    // A warm sandbox that differs from the request is never handed out.
    let ready = warm(1);
    assert_eq!(take(&["--env", "EDITION=own"], "echo $EDITION").1, "own\n");
    configure("second", 1);
    assert_eq!(take(&[], "echo $EDITION").1, "second\n");
    eventually("the stale one is gone", || {
        !directories().contains(&ready[0])
    });

    let ready = warm(1);
    let kept = rig.run(&["create"]).ok();
    eventually("it is refilled", || {
        rig.run(&["status", "--json"]).json()["warm"] == 1
    });
    rig.run(&["exec", kept.trim(), "sh", "-c", "sleep 4321 & echo"])
        .ok();
    host::kill(rig.controller_pid());
    assert!(
        rig.run(&[
            "exec",
            kept.trim(),
            "sh",
            "-c",
            "cat /proc/[0-9]*/cmdline; :"
        ])
        .ok()
        .contains("sleep\x004321")
    );
    eventually("only the one that was handed out is left", || {
        directories() == ready
    });
    assert!(!rig.run(&["log", "--json"]).ok().contains("(pool)"));
}

#[test]
fn a_lease_lasts_while_it_is_renewed_and_a_ttl_does_not() {
    let rig = Rig::default();
    rig.configure("profile.brief.sandbox.ttl = '1s'");
    rig.run(&["create", "--name", "leased", "--lease", "1h"])
        .ok();
    let expires = || {
        rig.run(&["inspect", "--json", "leased"]).json()["expires"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let first = expires();
    rig.run(&[
        "create",
        "--name",
        "brief",
        "--profile",
        "brief",
        "--lease",
        "1h",
    ])
    .ok();
    eventually("the brief one is gone", || {
        rig.run(&["renew", "brief", "leased"]).code == 1
    });
    assert!(expires() > first);
    eventually("its TTL is named", || {
        rig.run(&["inspect", "brief"])
            .stderr
            .contains("when its TTL ended")
    });
    // A TTL also cuts short the day for which files are kept after a lease ends.
    rig.run(&["update", "leased", "--lease", "1ms", "--ttl", "500ms"])
        .ok();
    eventually("the leased one is gone", || names(&rig, &[]).is_empty());
    assert!(
        rig.run(&["prune", "--older-than", "0"])
            .stderr
            .contains("Histories deleted: 2")
    );
    let log = rig.run(&["log", "--json"]).json();
    assert_eq!(log.as_array().unwrap().len(), 1, "{log}");
    assert_eq!(log[0]["tool"], "prune");
}

#[test]
fn labels_pick_sandboxes_and_their_number_is_bounded() {
    let rig = Rig::default();
    rig.configure("max_sandboxes = 3");
    for (name, labels) in [
        ("a", ["run=1", "é=a=b"]),
        ("b", ["run=1", "x="]),
        ("c", ["run=10", "x=y"]),
    ] {
        rig.run(&[
            "create", "--name", name, "--label", labels[0], "--label", labels[1],
        ])
        .ok();
    }
    for command in [&["create"][..], &["fork", "a"]] {
        rig.run(command)
            .refused(1, &["only 3 sandboxes", "max_sandboxes"]);
    }
    assert_eq!(
        [["--label", "x"], ["--label", "é=a=b"]].map(|options| names(&rig, &options).concat()),
        ["bc", "a"]
    );
    assert_eq!(names(&rig, &["--label", "x", "--label", "run=1"]), ["b"]);
    rig.run(&["rm", "--label", "run=1"]).ok();
    rig.run(&["rm", "--label", ""]).ok();
    assert_eq!(names(&rig, &[]), ["c"]);
    rig.run(&["create", "--label", "=x"])
        .refused(2, &["has no name"]);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_prune_removes_a_sandbox_whose_container_is_gone_and_none_that_has_only_stopped() {
    let sandbox = Target::Busybox.sandbox();
    let lost = Target::Busybox.run(&sandbox.rig, "create", &[]).ok();
    host::docker(&["rm", "--force", &format!("sandboxctl-{}", lost.trim())]).ok();
    host::docker(&["kill", sandbox.facts()["container"].as_str().unwrap()]).ok();
    assert_eq!(sandbox.rig.run(&["prune"]).ok(), lost);
    assert_eq!(
        sandbox.rig.run(&["ls", "--json"]).json()[0]["id"],
        Value::from(sandbox.id.as_str())
    );
}
