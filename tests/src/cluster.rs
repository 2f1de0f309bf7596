//! The cluster that `tests/cluster` runs.

use std::{
    env, fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::{Ran, Sandbox, eventually};

/// Runs kubectl as an administrator, in the namespace `sandboxes` unless another is named.
pub fn kubectl(arguments: &[&str]) -> Ran {
    command().args(arguments).output().unwrap().into()
}

fn command() -> Command {
    let mut command = Command::new("kubectl");
    command.env(
        "KUBECONFIG",
        env::var_os("KUBECONFIG_ADMIN").expect("this runs under tests/cluster"),
    );
    command
}

pub fn apply(manifest: &str) {
    let mut kubectl = command()
        .args(["apply", "--filename=-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    kubectl
        .stdin
        .take()
        .unwrap()
        .write_all(manifest.as_bytes())
        .unwrap();
    assert!(kubectl.wait().unwrap().success());
}

pub fn shipped(file: &str) -> String {
    fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../deploy")
            .join(file),
    )
    .unwrap()
}

/// Makes a namespace in which the controller has the shipped role, at this Pod Security level.
pub fn namespace(name: &str, level: &str) {
    let rbac = shipped("rbac.yaml");
    let own = rbac
        .split("---\n")
        .filter(|object| object.contains(": sandboxes"));
    apply(
        &Vec::from_iter(own)
            .join("---\n")
            .replace(": sandboxes", &format!(": {name}"))
            .replace("restricted", level),
    );
    eventually("it is ready", || {
        kubectl(&["get", "serviceaccount/default", "--namespace", name]).code == 0
    });
}

/// Makes a volume that one claim of this class can have.
pub fn volume(name: &str, class: &str) {
    let directory = Path::new(&env::var("CLUSTER").unwrap()).join(name);
    fs::create_dir(&directory).unwrap();
    let anywhere =
        json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]});
    let spec = json!({
        "storageClassName": class,
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "100Gi"},
        "local": {"path": directory},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
    });
    apply(
        &json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}).to_string(),
    );
}

/// Runs a kubectl verb on a sandbox's pod.
pub fn on_pod(sandbox: &Sandbox, verb: &str, rest: &[&str]) -> Ran {
    let facts = sandbox.facts();
    let (namespace, name) = facts["pod"].as_str().unwrap().split_once('/').unwrap();
    kubectl(
        &[
            &[verb, "--namespace", namespace, &format!("pod/{name}")],
            rest,
        ]
        .concat(),
    )
}

pub fn pod(sandbox: &Sandbox) -> Value {
    on_pod(sandbox, "get", &["--output=json"]).json()
}

/// Returns the processes in a sandbox's pod whose first argument is `argument`.
pub fn processes(sandbox: &Sandbox, argument: &str) -> Vec<i32> {
    let uid = pod(sandbox)["metadata"]["uid"].as_str().unwrap().to_owned();
    let is_its = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|groups| groups.contains(&uid))
    };
    crate::host::processes_with(&format!("sandboxd\0{argument}\0"))
        .into_iter()
        .filter(is_its)
        .collect()
}

/// Moves each profile to the cluster, with its network, since the cluster enforces no policy.
pub(crate) fn in_cluster(config: &str) -> String {
    let mut file: Value = toml::from_str(config).unwrap();
    let default = &mut file["profile"]["default"];
    *default = default.as_object().cloned().unwrap_or_default().into();
    for profile in file["profile"].as_object_mut().unwrap().values_mut() {
        (profile["sandbox"]["backend"], profile["network"]["cluster"]) =
            ("kubernetes".into(), true.into());
    }
    toml::to_string(&file).unwrap()
}
