//! The shipped manifests, used as docs/guides/kubernetes.md says.

use std::fs;

use sandboxd_tests::{Authority, Rig, cluster, eventually, image, loopback};

const SECRET: &str = "a-secret-of-the-cluster";

#[test]
#[ignore = "run by tests/run"]
fn a_controller_in_the_cluster_keeps_its_state_on_a_claim_and_takes_secrets_from_a_secret() {
    let rig = Rig::default();
    let kubectl =
        |arguments: &[&str]| cluster::kubectl(&[&["--namespace=sandboxctl"], arguments].concat());
    let config = format!(
        "[profile.default]\nsandbox = {{ backend = 'kubernetes', image = '{}', kubernetes.namespace = 'sandboxes' }}\n\
         network = 'cluster'\npermissions.mode = 'allow_all'\ngit = {{ credential.secret = 'GITHUB_TOKEN', repos = ['acme/*'] }}",
        image("debian")
    );
    let authority = Authority::default();
    let files = authority.issue(&rig);
    fs::write(files.join("config.toml"), config)
        .and_then(|()| fs::copy(authority.file(&rig), files.join("ca")))
        .unwrap();
    let option = |name: &str, file: &str| format!("--{name}={}", files.join(file).display());
    kubectl(&[
        "create",
        "configmap",
        "sandboxctl",
        &option("from-file", "config.toml"),
    ])
    .ok();
    kubectl(&[
        "create",
        "secret",
        "generic",
        "sandboxctl-tls",
        &option("from-file=tls.crt", "chain.pem"),
        &option("from-file=tls.key", "key.pem"),
    ])
    .ok();
    kubectl(&[
        "create",
        "secret",
        "generic",
        "sandboxctl-secrets",
        &format!("--from-literal=GITHUB_TOKEN={SECRET}"),
    ])
    .ok();
    cluster::volume("state", "");
    cluster::apply(&cluster::shipped("controller.yaml").replace(
        "images.example.com/sandboxd/controller:0.1.0",
        &image("controller"),
    ));
    let await_ready = || {
        eventually("it is ready", || {
            kubectl(&["get", "pod/sandboxctl-0"]).stdout.contains("1/1")
        })
    };
    let remote = |arguments: &[&str]| {
        let ip = kubectl(&[
            "get",
            "pod/sandboxctl-0",
            "--output=jsonpath={.status.podIP}",
        ])
        .ok();
        let url = format!(
            "--url=https://{}",
            loopback::forward(format!("{ip}:7443").parse().unwrap())
        );
        rig.run(
            &[
                &[
                    url.as_str(),
                    &option("token-file", "token"),
                    &option("ca-file", "ca"),
                ],
                arguments,
            ]
            .concat(),
        )
    };

    await_ready();
    fs::write(
        files.join("token"),
        kubectl(&[
            "exec",
            "sandboxctl-0",
            "--",
            "sandboxctl",
            "token",
            "create",
            "--name=harness",
        ])
        .ok(),
    )
    .unwrap();
    let id = remote(&["create"]).ok();
    remote(&[
        "exec",
        id.trim(),
        "sh",
        "-c",
        &format!("echo kept {SECRET} >file"),
    ])
    .ok();
    kubectl(&["delete", "pod/sandboxctl-0"]).ok();
    await_ready();

    let text = remote(&["call", id.trim(), "bash", "command=cat file; env"]).ok();
    assert!(
        text.starts_with("kept ") && !text.contains(SECRET) && !text.contains("GITHUB_TOKEN="),
        "{text}"
    );
    remote(&["rm", id.trim()]).ok();
    for action in [
        "get secrets",
        "create pods --namespace=sandboxctl",
        "delete networkpolicies",
        "list pods --all-namespaces",
    ] {
        let asked = format!("auth can-i --as=system:serviceaccount:sandboxctl:sandboxctl {action}");
        assert_eq!(
            cluster::kubectl(&Vec::from_iter(asked.split(' '))).stdout,
            "no\n",
            "{action}"
        );
    }
}
