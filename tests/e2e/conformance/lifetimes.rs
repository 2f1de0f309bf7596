//! TTLs, leases, idle times, pauses and pools.

use sandboxd_tests::{Rig, Target, cluster, eventually, host};
use serde_json::{Value, json};

with_a_shell!(
    with_no_controller_a_daemon_ends_with_its_lease_and_the_next_controller_deletes_its_files,
    an_idle_sandbox_stops_and_keeps_its_files,
    a_paused_sandbox_stands_still_until_it_is_resumed,
    a_warm_sandbox_is_used_once_and_gets_the_rights_of_its_request
);

fn names(rig: &Rig, options: &[&str]) -> Vec<String> {
    let all = rig.run(&[&["ls", "--json"], options].concat()).json();
    all.as_array().unwrap().iter().map(|sandbox| sandbox["name"].as_str().unwrap().into()).collect()
}

fn with_no_controller_a_daemon_ends_with_its_lease_and_the_next_controller_deletes_its_files(target: Target) {
    let rig = target.rig();
    // With no claim, a pod waits an hour longer.
    if target == Target::Kubernetes {
        ["leased", "kept"].into_iter().for_each(|name| cluster::volume(name, "leased"));
        rig.configure("profile.default.sandbox.kubernetes.storage_class = 'leased'");
    }
    let sandbox = target.sandbox_in(rig, &["--lease", "1h"]);
    let (rig, leased) = (&sandbox.rig, host::daemon_pid(&sandbox));
    // A pod's own deadline cannot be lifted.
    target.run(rig, "create", &["--name", "kept", "--ttl", if target == Target::Kubernetes { "0" } else { "1h" }]).ok();
    rig.run(&["exec", "kept", "sh", "-c", "sleep 4321 & echo"]).ok();
    rig.run(&["update", "kept", "--ttl", "6s"]).ok();
    rig.run(&["update", "kept", "--ttl", "0"]).ok();
    let controller = rig.controller_pid();
    rig.run(&["update", &sandbox.id, "--lease", "6s"]).ok();

    host::kill(controller);

    eventually("its daemon has ended", || !host::is_alive(leased));
    assert_eq!(names(rig, &[]), ["kept"]);
    eventually("its files are gone", || rig.run(&["log", &sandbox.id]).ok().contains("-> expired"));
    assert!(!rig.home().join("state/sandboxes").join(&sandbox.id).exists());
    assert!(rig.run(&["exec", "kept", "sh", "-c", "cat /proc/[0-9]*/cmdline; :"]).ok().contains("sleep\x004321"));
}

fn an_idle_sandbox_stops_and_keeps_its_files(target: Target) {
    let rig = target.rig();
    if target == Target::Kubernetes {
        target.run(&rig, "create", &["--idle", "1h"]).refused(2, &["no claim", "storage_class"]);
        cluster::volume("idle", "idle");
        rig.configure("profile.default.sandbox.kubernetes.storage_class = 'idle'");
    }
    let sandbox = target.sandbox_in(rig, &["--idle", "300ms", "--mode", "allow_all"]);
    for _ in 0..2 {
        // A call that runs is a use, however long it takes. Looking is none.
        assert_eq!(sandbox.bash("sleep 1; echo kept >>file; echo whole"), "whole\n");
        eventually("it has stopped", || sandbox.facts()["state"] == "stopped");
    }
    assert_eq!(sandbox.get("file"), b"kept\nkept\n");
}

fn a_paused_sandbox_stands_still_until_it_is_resumed(target: Target) {
    let sandbox = target.sandbox();
    let (rig, marker) = (&sandbox.rig, format!("counter-{}", sandbox.id));
    sandbox.bash(&format!("touch count; setsid sh -c 'while :; do echo >>count; sleep 0.01; done' {marker} &"));
    let is_stopped = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains("(stopped)"))
    };

    rig.run(&["pause", &sandbox.id]).ok();

    let counted = sandbox.get("count").len();
    rig.run(&["stop"]).ok();
    assert!(sandbox.facts()["state"] == "paused" && host::processes_with(&marker).iter().any(is_stopped));
    assert!(sandbox.failure("bash", json!({"command": "true"}), "paused").contains("sandboxctl resume"));
    sandbox.exec(&[], &["true"]).refused(125, &["is paused"]);
    assert_eq!(rig.run(&["fork", &sandbox.id]).code == 0, target != Target::Kubernetes);
    assert_eq!(sandbox.get("count").len(), counted);
    rig.run(&["resume", &sandbox.id]).ok();
    eventually("it counts on", || sandbox.sh("cat count").len() > counted);
}

fn a_warm_sandbox_is_used_once_and_gets_the_rights_of_its_request(target: Target) {
    let (rig, options) = (target.rig(), target.options());
    let image = options
        .get(1)
        .map(|image| format!("image = '{image}', read_only_root = {},", options.len() > 2))
        .unwrap_or_default();
    let configure = |edition: &str, size| {
        rig.configure(&format!("profile.default.sandbox = {{ {image} pool = {size}, env.EDITION = '{edition}' }}"))
    };
    let folders = || {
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
            rig.run(&["status", "--json"]).json()["warm"] == count && folders().len() == count
        });
        folders()
    };
    let take = |options: &[&str], script: &str| {
        let id = rig.run(&[&["create"], options].concat()).ok().trim().to_owned();
        let said = rig.run(&["exec", &id, "sh", "-c", script]).ok();
        rig.run(&["rm", &id]).ok();
        (id, said)
    };
    configure("first", 1);
    take(&[], "true");
    for _ in 0..2 {
        let ready = warm(1);
        assert_eq!(names(&rig, &[]), [""; 0]);
        let (id, said) =
            take(&["--team", "red", "--allow-host", "example.com"], "ls /tmp; touch /tmp/used; echo ${http_proxy%:*}");
        assert_eq!((vec![id], said.as_str()), (ready, "http://127.0.0.1\n"));
    }
    if target != Target::Kubernetes {
        let original = rig.run(&["create"]).ok();
        rig.run(&["exec", original.trim(), "sh", "-c", "echo saved >file"]).ok();
        let snapshot = rig.run(&["snapshot", "create", original.trim()]).ok();
        rig.run(&["rm", original.trim()]).ok();
        warm(1);
        assert_eq!(take(&["--from", snapshot.trim()], "cat file").1, "saved\n");
    }
    // One that differs from what is asked for is never handed out.
    let ready = warm(1);
    assert_eq!(take(&["--env", "EDITION=own"], "echo $EDITION").1, "own\n");
    configure("second", 1);
    assert_eq!(take(&[], "echo $EDITION").1, "second\n");
    eventually("the stale one is gone", || !folders().contains(&ready[0]));

    let ready = warm(1);
    let kept = rig.run(&["create"]).ok();
    eventually("it is refilled", || rig.run(&["status", "--json"]).json()["warm"] == 1);
    rig.run(&["exec", kept.trim(), "sh", "-c", "sleep 4321 & echo"]).ok();
    host::kill(rig.controller_pid());
    assert!(rig.run(&["exec", kept.trim(), "sh", "-c", "cat /proc/[0-9]*/cmdline; :"]).ok().contains("sleep\x004321"));
    eventually("only the one that was handed out is left", || folders() == ready);
    assert!(!rig.run(&["log", "--json"]).ok().contains("(pool)"));
}

#[test]
fn a_lease_lasts_while_it_is_renewed_and_a_ttl_does_not() {
    let rig = Rig::default();
    rig.configure("profile.brief.sandbox.ttl = '1s'");
    rig.run(&["create", "--name", "leased", "--lease", "1h"]).ok();
    let expires = || rig.run(&["inspect", "--json", "leased"]).json()["expires"].as_str().unwrap().to_owned();
    let first = expires();
    rig.run(&["create", "--name", "brief", "--profile", "brief", "--lease", "1h"]).ok();
    eventually("the brief one is gone", || rig.run(&["renew", "brief", "leased"]).code == 1);
    assert!(expires() > first);
    rig.run(&["update", "leased", "--lease", "100ms"]).ok();
    eventually("the leased one is gone", || names(&rig, &[]).is_empty());
    assert!(rig.run(&["prune", "--older-than", "0"]).stderr.contains("Histories forgotten: 2"));
    assert_eq!(rig.run(&["log", "--json"]).json(), json!([]));
}

#[test]
fn labels_pick_sandboxes_and_their_number_is_bounded() {
    let rig = Rig::default();
    rig.configure("max_sandboxes = 3");
    for (name, labels) in [("a", ["run=1", "é=a=b"]), ("b", ["run=1", "x="]), ("c", ["run=10", "x=y"])] {
        rig.run(&["create", "--name", name, "--label", labels[0], "--label", labels[1]]).ok();
    }
    for command in [&["create"][..], &["fork", "a"]] {
        rig.run(command).refused(1, &["only 3 sandboxes", "max_sandboxes"]);
    }
    assert_eq!([["--label", "x"], ["--label", "é=a=b"]].map(|options| names(&rig, &options).concat()), ["bc", "a"]);
    assert_eq!(names(&rig, &["--label", "x", "--label", "run=1"]), ["b"]);
    rig.run(&["rm", "--label", "run=1"]).ok();
    rig.run(&["rm", "--label", ""]).ok();
    assert_eq!(names(&rig, &[]), ["c"]);
    rig.run(&["create", "--label", "=x"]).refused(2, &["has no name"]);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_prune_removes_a_sandbox_whose_container_is_gone_and_none_that_has_only_stopped() {
    let sandbox = Target::Busybox.sandbox();
    let lost = Target::Busybox.run(&sandbox.rig, "create", &[]).ok();
    host::docker(&["rm", "--force", &format!("sandboxctl-{}", lost.trim())]).ok();
    host::docker(&["kill", sandbox.facts()["container"].as_str().unwrap()]).ok();
    assert_eq!(sandbox.rig.run(&["prune"]).ok(), lost);
    assert_eq!(sandbox.rig.run(&["ls", "--json"]).json()[0]["id"], Value::from(sandbox.id.as_str()));
}
