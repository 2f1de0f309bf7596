//! The deny-all policy. The cluster enforces none, so firewall rules in its own network namespace stand in for a plugin.

use std::{
    collections::BTreeSet,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use sandboxd_tests::{Rig, cluster, eventually, loopback};
use serde_json::json;

use super::{configure, create, rig};
use crate::network::{NO_PROXY, groups};

fn in_namespace(name: &str) -> Rig {
    cluster::namespace(name, "restricted");
    rig(
        "debian",
        &format!("sandbox.kubernetes.namespace = '{name}'"),
    )
}

/// Runs `test` while the packets of each pod that a policy with no rules selects are dropped, going these `ways`.
fn enforcing(namespace: &str, ways: &[&str], test: impl FnOnce()) {
    let get = |arguments: &[&str]| {
        cluster::kubectl(
            &[
                &["get", "--namespace", namespace, "--output=json"],
                arguments,
            ]
            .concat(),
        )
        .json()
    };
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut fenced = BTreeSet::new();
            while !is_over.load(Ordering::Relaxed) {
                let all = get(&["networkpolicies,pods"]);
                let of_kind = |kind| {
                    all["items"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .filter(move |item| item["kind"] == kind)
                };
                let denying = of_kind("NetworkPolicy")
                    .map(|policy| &policy["spec"])
                    .filter(|spec| {
                        spec["policyTypes"] == json!(["Ingress", "Egress"])
                            && spec["ingress"].is_null()
                            && spec["egress"].is_null()
                    });
                for labels in
                    denying.map(|spec| spec["podSelector"]["matchLabels"].as_object().unwrap())
                {
                    let pods = of_kind("Pod").filter(|pod| {
                        labels
                            .iter()
                            .all(|(name, value)| pod["metadata"]["labels"][name] == *value)
                    });
                    for ip in pods
                        .filter_map(|pod| pod["status"]["podIP"].as_str())
                        .filter(|ip| fenced.insert(ip.to_string()))
                    {
                        for way in ways {
                            // The rule drops only SYN packets, so that each direction can be left open separately.
                            let rule =
                                ["-A", "FORWARD", way, ip, "-p", "tcp", "--syn", "-j", "DROP"];
                            assert!(
                                Command::new("iptables")
                                    .args(rule)
                                    .status()
                                    .unwrap()
                                    .success()
                            );
                        }
                    }
                }
                thread::sleep(Duration::from_millis(500));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
#[ignore = "run by tests/run"]
fn a_plugin_that_enforces_no_policy_is_a_setup_error_and_nothing_runs() {
    let rig = in_namespace("unenforced");
    let ran = rig.run(&["run", "--", "echo", "workload"]);
    assert_eq!(ran.stdout, "");
    ran.refused(
        125,
        &[
            "does not enforce network policies",
            "reached another pod",
            r#"network = "cluster""#,
        ],
    );
    assert!(!rig.run(&["log"]).ok().contains("workload"));
    rig.run(&["stop"]).ok();
    eventually("no pod is left", || {
        cluster::kubectl(&["get", "pods", "--namespace=unenforced"])
            .ok()
            .is_empty()
    });
}

#[test]
#[ignore = "run by tests/run"]
fn a_policy_that_holds_only_one_way_is_refused() {
    let rig = in_namespace("one-way");
    enforcing("one-way", &["--source"], || {
        rig.run(&["create"])
            .refused(2, &["was reached by another pod"])
    });
}

#[test]
#[ignore = "run by tests/run"]
fn a_network_that_carries_nothing_proves_nothing() {
    let rig = in_namespace("broken");
    let spec = json!({"podSelector": {"matchLabels": {"sandboxctl/network": "probe"}}, "policyTypes": ["Ingress", "Egress"]});
    let metadata = json!({"name": "break", "namespace": "broken"});
    cluster::apply(
        &json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec})
            .to_string(),
    );
    enforcing("broken", &["--destination"], || {
        rig.run(&["create"])
            .refused(2, &["cannot test the network policy"])
    });
}

#[test]
#[ignore = "run by tests/run"]
fn a_fenced_pod_reaches_its_allowed_hosts_through_the_controller_and_no_other_pod() {
    let rig = in_namespace("fenced");
    let port = loopback::http(|_| loopback::Response::new(200, "text/plain", "hello\n")).port();
    let network = format!(
        "network = {{ allow_private = ['files.example.com:{port}'], hosts.'files.example.com' = '127.0.0.1' }}"
    );
    configure(
        &rig,
        "debian",
        &format!("sandbox.kubernetes.namespace = 'fenced'\n{network}"),
    );
    enforcing("fenced", &["--source", "--destination"], || {
        let sandbox = create(rig, &[]);
        assert_eq!(
            sandbox.sh(&format!("curl -fs http://files.example.com:{port}/")),
            "hello\n"
        );
        let plain = format!("{NO_PROXY}; curl -fs http://files.example.com:{port}/");
        assert_eq!(sandbox.sh(&plain), "hello\n");
        let lookup = sandbox.exec(&[], &["getent", "hosts", "other.example.com"]);
        lookup.refused(2, &["other.example.com is not an allowed host"]);
        let probes = [
            "get",
            "pods",
            "--namespace=fenced",
            "--selector=sandboxctl/network=probe",
        ];
        let listener = cluster::kubectl(
            &[&probes[..], &["--output=jsonpath={.items[0].status.podIP}"]].concat(),
        )
        .ok();
        assert_eq!(
            sandbox
                .exec(
                    &["--timeout", "2s"],
                    &["bash", "-c", &format!("echo >/dev/tcp/{listener}/7071")]
                )
                .code,
            124
        );

        cluster::apply(
            "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: { name: allow-dns, namespace: fenced }\n\
             spec: { podSelector: {}, policyTypes: [Egress], egress: [{ ports: [{ port: 53, protocol: UDP }] }] }",
        );
        sandbox
            .rig
            .run(&["create"])
            .refused(2, &[r#""allow-dns" would open a way"#]);
    });
}

#[test]
#[ignore = "run by tests/run"]
fn a_warm_pod_and_a_pod_that_replaces_another_are_tested_too() {
    let rig = in_namespace("later");
    let settings = "sandbox.kubernetes = { namespace = 'later', storage_class = 'later' }";
    cluster::volume("later", "later");
    cluster::apply(
        "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: { name: web, namespace: later }\n\
         spec: { podSelector: { matchLabels: { label.sandboxctl/app: web } }, egress: [{ ports: [{ port: 80 }] }] }",
    );
    enforcing("later", &["--source", "--destination"], || {
        configure(&rig, "busybox", settings);
        rig.run(&["create", "--name", "claimed"]).ok();
        configure(
            &rig,
            "busybox",
            "sandbox.pool = 1\nsandbox.kubernetes.namespace = 'later'",
        );
        rig.run(&["create"]).ok();
        eventually("the pool is full", || {
            rig.run(&["status", "--json"]).json()["warm"] == 1
        });
        configure(&rig, "busybox", "sandbox.kubernetes.namespace = 'later'");
        rig.run(&["create", "--label", "app=web"])
            .refused(2, &[r#""web" would open a way"#]);
    });
    rig.run(&["update", "claimed", "--idle", "1ms"]).ok();
    eventually("it has stopped", || {
        rig.run(&["log", "claimed"]).ok().contains("-> stopped")
    });
    rig.run(&["exec", "claimed", "true"])
        .refused(125, &["does not enforce network policies"]);
}

#[test]
#[ignore = "run by tests/run"]
fn a_fenced_pod_and_a_local_sandbox_reach_each_other_in_a_group() {
    let rig = in_namespace("grouped");
    let profiles = "sandbox.kubernetes.namespace = 'grouped'\n[profile.local]";
    configure(&rig, "debian", profiles);
    // The cluster's namespace covers parts of /proc, and a `local` sandbox needs a whole one in view. The mount ends with that
    // namespace.
    let proc = std::env::temp_dir().join("sandboxd-test-proc");
    std::fs::create_dir_all(&proc).unwrap();
    let mut mount = Command::new("mount");
    assert!(
        mount
            .args(["-t", "proc", "proc"])
            .arg(proc)
            .status()
            .unwrap()
            .success()
    );
    enforcing("grouped", &["--source", "--destination"], || {
        let group = ["create", "--group", "task", "--name"];
        rig.run(&[&group[..], &["pod"]].concat()).ok();
        rig.run(&[&group[..], &["db", "--profile", "local"]].concat())
            .ok();

        groups::bash(&rig, "db", groups::SERVE).ok();
        groups::check_reaches(&rig, "pod", "db");
        // That pod now listens on its peer's port, so the servers start in another.
        rig.run(&[&group[..], &["web"]].concat()).ok();
        groups::bash(&rig, "web", groups::SERVE).ok();
        groups::check_reaches(&rig, "db", "web");
    });
}
