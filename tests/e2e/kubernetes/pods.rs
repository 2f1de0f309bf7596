//! The pod's specification, and the settings that the backend refuses.

use sandboxd_tests::{cluster, eventually, image};
use serde_json::json;

use super::{OPEN, configure, create, rig};

#[test]
#[ignore = "run by tests/run"]
fn limits_labels_and_the_ttl_are_the_clusters_own_and_no_token_is_inside() {
    let template = "\u{feff}metadata: { labels: { owner: platform } }\r\nspec:\r\n  containers:\r\n    \
                    - { name: sandbox, resources: { requests: { cpu: 5m } }, env: [{ name: WHO, value: Zoë }] }\r\n";
    cluster::apply(
        "apiVersion: node.k8s.io/v1\nkind: RuntimeClass\nmetadata: { name: plain }\nhandler: runc",
    );
    let rig = rig(
        "debian",
        &format!("{OPEN}sandbox.runtime = 'plain'\nsandbox.kubernetes.pod_template = 'pod.yaml'"),
    );
    std::fs::write(rig.home().join("pod.yaml"), template).unwrap();
    let options = "--memory 128MiB --cpus 0.25 --ttl 1h --label app=web --label é=ü --env TEXT=$(HOSTNAME)$$ --workdir $(HOME)";
    let sandbox = create(rig, &Vec::from_iter(options.split(' ')));
    let pod = cluster::pod(&sandbox);
    let rig = &sandbox.rig;

    assert_eq!(
        pod["spec"]["containers"][0]["resources"]["limits"],
        json!({"cpu": "250m", "memory": "134217728"})
    );
    assert_eq!(
        pod["spec"]["containers"][0]["resources"]["requests"],
        json!({"cpu": "5m", "memory": "134217728"})
    );
    assert!((3600..=3660).contains(&pod["spec"]["activeDeadlineSeconds"].as_u64().unwrap()));
    let labels = &pod["metadata"]["labels"];
    assert_eq!(
        [
            &labels["label.sandboxctl/app"],
            &labels["owner"],
            &pod["spec"]["runtimeClassName"]
        ],
        ["web", "platform", "plain"]
    );
    assert!(
        labels["app"].is_null()
            && pod["metadata"]["annotations"]["sandboxctl/labels"]
                .as_str()
                .unwrap()
                .contains('ü')
    );
    assert_eq!(
        sandbox.sh(r#"echo "$TEXT $WHO $PWD $FROM_IMAGE"; ls /var/run/secrets 2>/dev/null || :"#),
        "$(HOSTNAME)$$ Zoë /app/$(HOME) yes\n"
    );
    assert_eq!(
        sandbox.facts()["storage"],
        "the workspace ends with the pod"
    );

    rig.run(&["update", &sandbox.id, "--ttl", "30m"]).ok();
    for (command, words) in [
        (
            &["update", &sandbox.id, "--ttl", "2h"][..],
            "cannot put off a pod's deadline",
        ),
        (&["update", &sandbox.id, "--idle", "1m"], "no claim"),
        (&["snapshot", "create", &sandbox.id], "has no snapshots"),
        (&["fork", &sandbox.id], "has no snapshots"),
        (&["create", "--pids", "100"], "podPidsLimit"),
        (&["create", "--disk", "1GiB"], "kubernetes.storage_size"),
        (
            &[
                "create",
                "--mount",
                rig.directory::<&str>(&[]).to_str().unwrap(),
            ],
            "use --copy",
        ),
    ] {
        rig.run(command).refused(2, &[words]);
    }
}

#[test]
#[ignore = "run by tests/run"]
fn an_image_keeps_its_user_and_the_files_of_its_workdir() {
    let rig = rig("debian", OPEN);
    let run = |name: &str, options: &[&str], script: &str| {
        rig.run(
            &[
                &["run", "--image", &image(name)],
                options,
                &["--", "sh", "-c", script],
            ]
            .concat(),
        )
        .ok()
    };
    let who = "touch file ~/file /tmp/file; echo $(id -u) $PWD ~";
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(
                run("non-root", &["--read-only-root"], who),
                "4242 /workspace /home/sandbox\n"
            )
        });
        scope.spawn(|| {
            assert_eq!(
                run(
                    "base",
                    &[],
                    "id -un; git init -q; git status --short; ls ~/.profile"
                ),
                "sandbox\n/home/sandbox/.profile\n"
            )
        });
        assert_eq!(
            run("debian", &["--user", "app"], who),
            "1234 /app /home/app\n"
        );
        assert_eq!(
            run(
                "debian",
                &["--workdir", "/opt/tools"],
                "touch new; ./tool-of-the-image -u"
            ),
            "1000\n"
        );
    });
    let created = rig.run(&["create", "--image", &image("no-shell")]);
    assert!(created.stderr.contains("the workspace ends with the pod"));
    assert!(
        rig.run(&["call", created.ok().trim(), "read", "path=/readme"])
            .ok()
            .contains("no program")
    );
    rig.run(&["create", "--workdir", "/root"])
        .refused(2, &["cannot copy the image's /root", "allow_root"]);
}

#[test]
#[ignore = "run by tests/run"]
fn root_takes_allow_root_and_a_namespace_that_allows_it() {
    let rig = rig(
        "debian",
        &format!("{OPEN}sandbox.kubernetes.allow_root = true"),
    );
    rig.run(&["create"])
        .refused(2, &[r#"violates PodSecurity "restricted"#]);
    cluster::namespace("baseline", "baseline");
    configure(
        &rig,
        "debian",
        &format!("{OPEN}sandbox.kubernetes = {{ allow_root = true, namespace = 'baseline' }}"),
    );
    let sandbox = create(rig, &[]);
    assert_eq!(sandbox.sh("touch /bin/new; id -u"), "0\n");
    assert_eq!(
        sandbox
            .exec(
                &["--user", "app"],
                &[
                    "sh",
                    "-c",
                    "id -u; touch /.sandboxd/new 2>/dev/null || echo closed"
                ]
            )
            .ok(),
        "1234\nclosed\n"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn what_keeps_a_pod_from_starting_comes_in_the_clusters_words_and_leaves_nothing() {
    cluster::namespace("refusals", "restricted");
    let rig = rig("busybox", "");
    let refused = |more: &str, options: &[&str], code, words: &[&str]| {
        configure(
            &rig,
            "busybox",
            &format!("{OPEN}sandbox.kubernetes.namespace = 'refusals'\n{more}"),
        );
        rig.run(&[&["create"], options].concat())
            .refused(code, words);
    };
    refused(
        "",
        &["--cpus", "1000"],
        1,
        &["Unschedulable", "Insufficient cpu", "scheduling_timeout"],
    );
    refused(
        "",
        &["--image", "127.0.0.1:1/absent"],
        2,
        &["127.0.0.1:1/absent", "connection refused"],
    );
    refused("", &["--image", "UPPER CASE"], 2, &["InvalidImageName"]);
    refused(
        "sandbox.runtime = 'absent'",
        &[],
        2,
        &[r#"RuntimeClass "absent" not found"#],
    );
    refused(
        "sandbox.kubernetes.storage_class = 'absent'",
        &[],
        2,
        &["ProvisioningFailed", r#""absent" not found"#],
    );
    refused(
        "sandbox.kubernetes.pod_template.spec.nodeSelectr = {}",
        &[],
        2,
        &[r#"unknown field "spec.nodeSelectr""#],
    );
    refused(
        "sandbox.kubernetes.pod_template.spec.hostPID = true",
        &[],
        2,
        &["hostPID", "config.toml:"],
    );
    refused(
        "sandbox.kubernetes.pod_template.spec.containers = [{ name = 'main' }]",
        &[],
        2,
        &["name it `sandbox`"],
    );
    refused(
        "sandbox.kubernetes.daemon_image = 'sandboxd-test/busybox:2'",
        &[],
        2,
        &["`kubernetes.daemon_image`"],
    );
    refused(
        "sandbox.kubernetes.context = 'absent'",
        &[],
        2,
        &["kubeconfig", "absent"],
    );
    cluster::kubectl(&[
        "create",
        "quota",
        "none",
        "--hard=pods=0",
        "--namespace=refusals",
    ])
    .ok();
    eventually("the quota counts", || {
        cluster::kubectl(&["get", "quota", "--namespace=refusals"])
            .ok()
            .contains("/0")
    });
    refused("", &[], 1, &["exceeded quota: none"]);
    configure(
        &rig,
        "busybox",
        &format!("{OPEN}sandbox.kubernetes.namespace = 'kube-system'"),
    );
    rig.run(&["create"])
        .refused(2, &["cannot list resource", "deploy/rbac.yaml"]);
    assert!(
        rig.run(&["doctor"])
            .stdout
            .contains("no    kubernetes      profile default: cannot list pods")
    );
    eventually("nothing is left", || {
        cluster::kubectl(&["get", "pods,pvc", "--namespace=refusals"])
            .ok()
            .is_empty()
    });
    assert_eq!(rig.run(&["ls", "--json"]).json(), json!([]));
}

#[test]
#[ignore = "run by tests/run"]
fn a_warm_pod_gets_the_labels_and_the_ttl_of_its_request() {
    let rig = rig("busybox", &format!("{OPEN}sandbox.pool = 1"));
    rig.run(&["create"]).ok();
    eventually("the pool is full", || {
        rig.run(&["status", "--json"]).json()["warm"] == 1
    });
    let warm = cluster::kubectl(&[
        "get",
        "pods",
        "--selector=!sandboxctl/team",
        "--output=name",
    ])
    .ok();
    let sandbox = create(rig, &["--label", "run=7", "--ttl", "1h", "--team", "red"]);
    let pod = cluster::pod(&sandbox);
    assert!(
        warm.contains(&sandbox.id)
            && pod["spec"]["activeDeadlineSeconds"].as_u64().unwrap() >= 3600
    );
    assert_eq!(
        ["label.sandboxctl/run", "sandboxctl/team"].map(|name| &pod["metadata"]["labels"][name]),
        ["7", "red"]
    );
}
