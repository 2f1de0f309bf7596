//! Pods that are lost, streams that break, and controllers that restart.

use sandboxd_tests::{Sandbox, cluster, eventually, host, loopback};
use serde_json::{Value, json};

use super::{OPEN, create, rig};

/// Triggers `fault` while a call is running, and returns the call's result.
fn during(sandbox: &Sandbox, fault: impl FnOnce()) -> Value {
    std::thread::scope(|scope| {
        let call = scope.spawn(|| sandbox.call("bash", json!({"command": "sleep $((4320 + 1))"})));
        eventually("it runs", || sandbox.processes().contains("sleep 4321"));
        fault();
        call.join().unwrap()
    })
}

#[track_caller]
fn assert_says(result: &Value, reason: &str, words: &str) {
    assert!(
        result["error"]["reason"] == reason && result["text"].as_str().unwrap().contains(words),
        "{result}"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn a_deleted_pod_is_reported_and_never_replaced_by_an_empty_one() {
    let sandbox = create(rig("debian", OPEN), &[]);
    let result = during(&sandbox, || {
        drop(cluster::on_pod(&sandbox, "delete", &[]).ok())
    });
    assert_says(&result, "outcome_unknown", "is lost: it was deleted");
    for _ in 0..2 {
        assert_says(
            &sandbox.call("ls", json!({})),
            "not_found",
            "its files ended with it",
        );
        assert_eq!(sandbox.facts()["state"], "lost");
        sandbox.rig.run(&["stop"]).ok();
    }
    cluster::on_pod(&sandbox, "get", &[]).refused(1, &["not found"]);
    sandbox
        .rig
        .run(&["create", "--if-absent", "--name", &sandbox.id])
        .refused(1, &["has lost its files"]);
    assert_eq!(sandbox.rig.run(&["prune"]).ok().trim(), sandbox.id);
}

#[test]
#[ignore = "run by tests/run"]
fn a_claim_outlasts_an_evicted_pod_and_goes_with_the_sandbox() {
    cluster::volume("evicted", "evicted");
    let sandbox = create(
        rig(
            "debian",
            &format!("{OPEN}sandbox.kubernetes.storage_class = 'evicted'"),
        ),
        &[],
    );
    let name = sandbox.facts()["claim"].as_str().unwrap().to_owned();
    assert!(sandbox.facts()["storage"].is_null());
    sandbox.sh("echo kept >file; chmod 600 file; echo home >~/file");
    let evict = || {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        let file = sandbox
            .rig
            .directory(&[("eviction", eviction.to_string())])
            .join("eviction");
        let address = format!("/api/v1/namespaces/sandboxes/pods/{name}/eviction");
        cluster::kubectl(&[
            "create",
            "--raw",
            &address,
            "--filename",
            file.to_str().unwrap(),
        ])
        .ok();
    };
    assert_says(
        &during(&sandbox, evict),
        "outcome_unknown",
        "EvictionByEvictionAPI",
    );
    assert_eq!(
        sandbox.sh("cat file ~/file; stat -c %a file"),
        "kept\nhome\n600\n"
    );

    cluster::on_pod(&sandbox, "delete", &[]).ok();
    assert_says(
        &sandbox.call("ls", json!({})),
        "unavailable",
        "a new pod on its claim",
    );
    cluster::kubectl(&["delete", "pvc", &name]).ok();
    assert_says(
        &sandbox.call("ls", json!({})),
        "not_found",
        "was deleted, with the sandbox's files",
    );

    cluster::volume("removed", "evicted");
    let other = sandbox.rig.run(&["create"]).ok();
    sandbox.rig.run(&["rm", other.trim()]).ok();
    eventually("its claim is gone", || {
        !cluster::kubectl(&["get", "pvc"])
            .ok()
            .contains(other.trim())
    });
}

#[test]
#[ignore = "run by tests/run"]
fn a_daemon_that_runs_out_of_memory_is_named_and_keeps_its_workspace() {
    let sandbox = create(rig("debian", OPEN), &["--memory", "64MiB"]);
    let daemon = host::daemon_pid(&sandbox);
    sandbox.sh("echo kept >file");
    // Under cgroup v2, the OOM killer ends the whole container. The test simulates that by making it pick the daemon.
    std::fs::write(format!("/proc/{daemon}/oom_score_adj"), "1000").unwrap();
    let hog = "echo 0 >/proc/self/oom_score_adj; held=$(yes | head -c 10000000); tail /dev/zero; :";
    assert_says(
        &sandbox.call("bash", json!({"command": hog})),
        "outcome_unknown",
        "OOMKilled",
    );
    assert_eq!(sandbox.sh("cat file"), "kept\n");
}

#[test]
#[ignore = "run by tests/run"]
fn a_broken_stream_comes_back_by_itself_with_the_processes_and_the_way_out() {
    let (sender, requests) = std::sync::mpsc::channel();
    let server = loopback::http(move |_| {
        let _ = sender.send(());
        loopback::Response::new(200, "text/plain", "")
    });
    let network = format!(
        "network = {{ cluster = true, allow_private = ['files.example.com:{}'], hosts.'files.example.com' = '127.0.0.1' }}",
        server.port()
    );
    let sandbox = create(rig("debian", &network), &[]);
    let script = format!(
        "while [ -e /proc/$(cat /tmp/relay) ]; do sleep 0.1; done; until curl -fs http://files.example.com:{}/; do sleep 0.1; done",
        server.port()
    );
    sandbox.sh("grep -la 'rela[y]' /proc/[0-9]*/cmdline | cut -d / -f 3 >/tmp/relay");
    sandbox.call("bash", json!({"command": script, "background": true}));
    let daemon = host::daemon_pid(&sandbox);

    let result = during(&sandbox, || {
        for pid in cluster::processes(&sandbox, "relay") {
            host::kill(pid);
        }
    });

    assert_says(&result, "outcome_unknown", "stopped answering");
    eventually("the job has reached its server, with no call made", || {
        requests.try_recv().is_ok()
    });
    assert_eq!(
        (
            host::daemon_pid(&sandbox),
            sandbox.bash("echo again").as_str()
        ),
        (daemon, "again\n")
    );
}

#[test]
#[ignore = "run by tests/run"]
fn a_restarted_controller_adopts_its_own_pods_and_only_those() {
    cluster::namespace("adopted", "restricted");
    let profile = format!("{OPEN}sandbox.kubernetes.namespace = 'adopted'");
    let [kept, others] = [(); 2].map(|()| create(rig("debian", &profile), &[]));
    let rig = &kept.rig;
    let taken = kept.rig.run(&["create"]).ok();
    let taken = taken.trim();
    let uid = cluster::pod(&kept)["metadata"]["uid"].clone();
    kept.bash("echo kept >file; sleep 4321 &");

    host::kill(rig.controller_pid());
    let pod = format!("pod/sandboxctl-{taken}");
    cluster::kubectl(&[
        "label",
        "--namespace=adopted",
        &pod,
        "--overwrite",
        "sandboxctl/controller=another",
    ])
    .ok();

    assert!(kept.sh("cat file") == "kept\n" && kept.processes().contains("sleep 4321"));
    assert_eq!(cluster::pod(&kept)["metadata"]["uid"], uid);
    rig.run(&["exec", taken, "true"]).refused(125, &["is lost"]);
    assert_eq!(rig.run(&["prune"]).ok().trim(), taken);
    rig.run(&["stop"]).ok();
    cluster::kubectl(&["get", "--namespace=adopted", &pod]).ok();
    assert_eq!(others.bash("echo untouched"), "untouched\n");
}

#[test]
#[ignore = "run by tests/run"]
fn a_death_between_calls_is_told_once_and_a_volume_that_comes_back_empty_is_refused() {
    cluster::volume("wiped", "wiped");
    let sandbox = create(
        rig(
            "busybox",
            &format!("{OPEN}sandbox.kubernetes.storage_class = 'wiped'"),
        ),
        &[],
    );
    host::kill_daemon(&sandbox);
    let told = [(); 2].map(|()| sandbox.text("ls", json!({})));
    assert!(
        told[0].contains(" died: ") && !told[1].contains("died"),
        "{told:?}"
    );

    cluster::on_pod(&sandbox, "delete", &[]).ok();
    std::fs::remove_dir_all(format!(
        "{}/wiped/{}",
        std::env::var("CLUSTER").unwrap(),
        sandbox.id
    ))
    .unwrap();
    assert_says(&sandbox.call("ls", json!({})), "unavailable", "is lost");
    assert_says(
        &sandbox.call("ls", json!({})),
        "not_found",
        "has lost the sandbox's files",
    );
    assert_eq!(sandbox.facts()["state"], "lost");
}

#[test]
#[ignore = "run by tests/run"]
fn a_sandbox_whose_cluster_is_out_of_reach_is_forgotten_only_by_force() {
    let mut rig = rig("busybox", OPEN);
    let kubeconfig = rig.root.join("kubeconfig");
    std::fs::copy(std::env::var("KUBECONFIG").unwrap(), &kubeconfig).unwrap();
    rig.env.push(("KUBECONFIG", kubeconfig.clone().into()));
    let sandbox = create(rig, &[]);
    sandbox.rig.run(&["stop"]).ok();
    std::fs::remove_file(kubeconfig).unwrap();

    sandbox
        .rig
        .run(&["rm", &sandbox.id])
        .refused(1, &["kubeconfig", "rm --force"]);
    assert_eq!(sandbox.facts()["state"], "removing");
    sandbox.rig.run(&["rm", "--force", &sandbox.id]).ok();

    assert_eq!(sandbox.rig.run(&["ls", "--json"]).json(), json!([]));
    cluster::kubectl(&["delete", &format!("pod/sandboxctl-{}", sandbox.id)]).ok();
}
