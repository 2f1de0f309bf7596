//! The objects that a controller makes. A pod is our defaults, then the operator's template, then what must be so.

use std::{collections::BTreeMap, path::Path};

use sandboxctl_host::stamp::now_ms;
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{HOME, LINUX_CAPABILITIES, Owner, RUN, SandboxContext},
};
use serde_json::{Value, json};

use super::status::list;
use crate::settings::{Claim, Pod};

pub(super) const CONTROLLER: &str = "sandboxctl/controller";
pub(super) const SANDBOX: &str = "sandboxctl/sandbox";
/// `cluster`, `none`, or `probe` until the fence is tested.
pub(super) const NETWORK: &str = "sandboxctl/network";
pub(super) const TTL_ENDS: &str = "sandboxctl/ttl-ends";

pub(super) const MAIN: &str = "sandbox";
/// The first container. Behind a fence it holds the others back until that is proved.
pub(super) const GATE: &str = "sandboxd-install";
/// A template's container of this name gives the resources of the pods that are no sandboxes.
pub(super) const HELPER: &str = "helper";
/// It is never pulled, since anyone could publish under this name.
pub(super) const DAEMON_IMAGE: &str = "sandboxd/daemon";
pub(super) const DAEMON: &str = "/.sandboxd/bin/sandboxd";
/// Differs for each volume that the sandbox has had.
pub(super) const VOLUME_ID: &str = "/.sandboxd/bin/volume-id";
/// The daemon in its own image.
pub(super) const IN_ITS_IMAGE: &str = "/sandboxd";
pub(super) const DEFAULT_USER: Owner = Owner {
    uid: 1000,
    gid: 1000,
};

pub(super) const PROGRAM: &str = "/.sandboxd/bin";
/// Where init containers have the whole volume.
const VOLUME: &str = "/.sandboxd/files";
/// A pod outlasts its TTL by this many seconds, so that its controller can end it first.
const GRACE: i64 = 60;

pub(super) fn name(sandbox: &SandboxContext) -> String {
    format!("sandboxctl-{}", sandbox.id)
}

pub(super) fn labels(
    sandbox: &SandboxContext,
    settings: &Pod,
    controller: &str,
) -> BTreeMap<String, String> {
    let network = if settings.has_network {
        "cluster"
    } else {
        "none"
    };
    let own = [
        ("app.kubernetes.io/managed-by", "sandboxctl"),
        (CONTROLLER, controller),
        (SANDBOX, &sandbox.id),
        (NETWORK, network),
        ("sandboxctl/name", &sandbox.name),
        ("sandboxctl/team", sandbox.team()),
        ("sandboxctl/profile", &sandbox.profile),
    ];
    // Under a prefix, so that no caller can put a pod behind someone's Service or NetworkPolicy.
    let callers = sandbox.labels.iter().filter(|(name, _)| is_label(name));
    let callers = callers.map(|(name, value)| (format!("label.sandboxctl/{name}"), value.as_str()));
    let all = own
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .chain(callers);
    all.filter(|(_, value)| value.is_empty() || is_label(value))
        .map(|(name, value)| (name, value.to_owned()))
        .collect()
}

fn is_label(text: &str) -> bool {
    let is_edge = |edge: char| edge.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|one| is_edge(one) || "-_.".contains(one))
}

/// What a warm pod gets only as it is handed out. `since_ms` is no later than its start.
pub(super) fn identity(
    sandbox: &SandboxContext,
    settings: &Pod,
    controller: &str,
    since_ms: i64,
) -> Value {
    let mut pod = json!({"metadata": {
        "labels": labels(sandbox, settings, controller),
        "annotations": {"sandboxctl/labels": json!(sandbox.labels).to_string()},
    }});
    if let Some(end) = sandbox.ttl_ends_ms() {
        pod["metadata"]["annotations"][TTL_ENDS] = end.to_string().into();
        pod["spec"] = json!({"activeDeadlineSeconds": ((end - since_ms).max(0) / 1000 + GRACE).min(i32::MAX.into())});
    }
    pod
}

pub(super) fn claim(
    sandbox: &SandboxContext,
    settings: &Pod,
    controller: &str,
    claim: &Claim,
) -> Value {
    json!({
        "metadata": {"name": name(sandbox), "labels": labels(sandbox, settings, controller)},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": claim.class,
            "resources": {"requests": {"storage": claim.bytes.to_string()}},
        },
    })
}

pub(super) fn pod(sandbox: &SandboxContext, settings: &Pod, controller: &str) -> Value {
    let (spec, user) = (&sandbox.spec, settings.run_as);
    let mut pod = base(settings);
    let security = json!({
        "runAsNonRoot": user.uid != 0,
        "runAsUser": user.uid,
        "runAsGroup": user.gid,
        "fsGroup": (user.uid != 0).then_some(user.gid),
        // Otherwise each start would change the mode of every file.
        "fsGroupChangePolicy": "OnRootMismatch",
        // As on the other backends, servers may take port 80.
        "sysctls": (settings.template["spec"]["hostNetwork"] != true).then(|| json!([{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}])),
    });
    merge(
        &mut pod,
        json!({"spec": {"securityContext": security, "containers": [container(MAIN, user.uid == 0)]}}),
    );
    merge(&mut pod, settings.template.clone());
    merge(&mut pod, identity(sandbox, settings, controller, now_ms()));
    pod["metadata"]["labels"][NETWORK] = first_network(settings).into();
    pod["spec"]["containers"]
        .as_array_mut()
        .into_iter()
        .for_each(|all| all.retain(|one| one["name"] != HELPER));

    let files = match settings.claim {
        Some(_) => {
            json!({"name": "sandboxd-files", "persistentVolumeClaim": {"claimName": name(sandbox)}})
        }
        None => json!({"name": "sandboxd-files", "emptyDir": {}}),
    };
    let (mut volumes, mut mounts) = (vec![files], Vec::new());
    let mut add = |name: &str, path: &str, kind: Value| {
        volumes.push(json!({"name": name, "emptyDir": kind}));
        mounts.push(json!({"name": name, "mountPath": path, "readOnly": path == PROGRAM}));
    };
    add("sandboxd-run", RUN, json!({}));
    add("sandboxd-program", PROGRAM, json!({}));
    if settings.needs_tmp && spec.workspace != Path::new("/tmp") {
        add("sandboxd-tmp", "/tmp", json!({}));
    }
    if let Some(bytes) = spec.shared_memory() {
        add(
            "sandboxd-shm",
            "/dev/shm",
            json!({"medium": "Memory", "sizeLimit": bytes.to_string()}),
        );
    }
    // A volume that is used again shows a new sandbox nothing of the one before.
    let mut directories = vec![(
        format!("{}/workspace", sandbox.id),
        spec.workspace.to_string_lossy().into_owned(),
    )];
    directories.extend(
        (spec.workspace != Path::new(HOME)).then(|| (format!("{}/home", sandbox.id), HOME.into())),
    );
    mounts.extend(
        directories
            .iter()
            .map(|(own, at)| json!({"name": "sandboxd-files", "mountPath": at, "subPath": own})),
    );

    let mut main = main(spec, settings);
    main["volumeMounts"] = mounts.into();
    let own = json!({"hostname": sandbox.id, "restartPolicy": "OnFailure", "volumes": volumes, "containers": [main]});
    merge(
        &mut pod,
        json!({"metadata": {"name": name(sandbox)}, "spec": own}),
    );
    let resources = pod["spec"]["containers"][0]["resources"].clone();
    let mut first = preparers(sandbox, settings, &directories).to_vec();
    first
        .iter_mut()
        .for_each(|container| container["resources"] = resources.clone());
    first.extend(list(&pod["spec"]["initContainers"]).cloned());
    pod["spec"]["initContainers"] = first.into();
    pod
}

fn main(spec: &MachineSpec, settings: &Pod) -> Value {
    let mut command = spec.daemon_command();
    command[0] = DAEMON.into();
    command.extend(
        spec.user
            .iter()
            .filter(|_| settings.run_as.uid == 0)
            .flat_map(|user| ["--user".into(), user.clone()]),
    );
    command.extend(settings.home.as_ref().map(|_| "--keep-home".into()));
    let home = settings.home.iter().map(|home| ("HOME", home));
    let env = BTreeMap::from_iter(
        home.chain(spec.env.iter().map(|(name, value)| (name.as_str(), value))),
    );
    let (memory, cpu) = (
        spec.memory.map(|bytes| bytes.to_string()),
        spec.cpus.map(|cpus| format!("{:.0}m", cpus * 1000.0)),
    );
    let limits = BTreeMap::from_iter(
        [("memory", memory), ("cpu", cpu)]
            .into_iter()
            .filter(|(_, amount)| amount.is_some()),
    );
    // A template may ask for less than the limit.
    let (mut requests, given) = (
        limits.clone(),
        list(&settings.template["spec"]["containers"]).find(|one| one["name"] == MAIN),
    );
    requests.retain(|key, _| given.is_none_or(|main| main["resources"]["requests"][key].is_null()));
    let mut main = in_image(MAIN, settings, &command);
    let own = json!({
        "workingDir": "/",
        "env": Vec::from_iter(env.into_iter().map(|(name, value)| json!({"name": name, "value": literal(value)}))),
        "resources": {"limits": limits, "requests": requests},
    });
    merge(&mut main, own);
    if settings.read_only_root {
        main["securityContext"] = json!({"readOnlyRootFilesystem": true});
    }
    main
}

/// The init containers. Each of `directories` is a place on the volume, and where the sandbox has it.
fn preparers(
    sandbox: &SandboxContext,
    settings: &Pod,
    directories: &[(String, String)],
) -> [Value; 2] {
    let files = json!({"name": "sandboxd-files", "mountPath": VOLUME});
    let mut install = installer(settings, Some(format!("{VOLUME}/{}", sandbox.id)));
    merge(
        &mut install,
        json!({"volumeMounts": [{"name": "sandboxd-run", "mountPath": RUN}, files]}),
    );
    let mut command = [
        DAEMON,
        "pod",
        "seed",
        sandbox.spec.user.as_deref().unwrap_or("0"),
    ]
    .map(str::to_owned)
    .to_vec();
    command.extend(
        directories
            .iter()
            .flat_map(|(own, at)| [at.clone(), format!("{VOLUME}/{own}")]),
    );
    let mut seed = container("sandboxd-seed", settings.run_as.uid == 0);
    merge(&mut seed, in_image("sandboxd-seed", settings, &command));
    merge(
        &mut seed,
        json!({"workingDir": "/", "volumeMounts": [program(), files]}),
    );
    [install, seed]
}

fn first_network(settings: &Pod) -> &'static str {
    if settings.has_network {
        "cluster"
    } else {
        "probe"
    }
}

/// A pod that is no sandbox. It is placed as the template says.
pub(super) fn helper(
    settings: &Pod,
    (name, controller): (&str, &str),
    seconds: u64,
    mut own: Value,
) -> Value {
    let (mut pod, mut template) = (base(settings), settings.template.clone());
    if let Some(spec) = template.get_mut("spec").and_then(Value::as_object_mut) {
        spec.retain(|key, _| {
            ![
                "containers",
                "initContainers",
                "volumes",
                "securityContext",
                "hostNetwork",
            ]
            .contains(&&**key)
        });
    }
    let small = json!({"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "250m", "memory": "128Mi"}});
    let given = list(&settings.template["spec"]["containers"]).find(|one| one["name"] == HELPER);
    let small = given.map_or(small, |helper| helper["resources"].clone());
    for kind in ["containers", "initContainers"] {
        own.get_mut(kind)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .for_each(|one| one["resources"] = small.clone());
    }
    let labels = json!({"app.kubernetes.io/managed-by": "sandboxctl", CONTROLLER: controller, NETWORK: first_network(settings)});
    merge(
        &mut own,
        json!({"restartPolicy": "Never", "activeDeadlineSeconds": seconds}),
    );
    merge(&mut pod, template);
    merge(
        &mut pod,
        json!({"metadata": {"name": name, "labels": labels}, "spec": own}),
    );
    pod
}

fn base(settings: &Pod) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "spec": {
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 1,
            "runtimeClassName": settings.runtime,
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        },
    })
}

pub(super) fn container(name: &str, is_root: bool) -> Value {
    let capabilities =
        json!({"drop": ["ALL"], "add": if is_root { &LINUX_CAPABILITIES[..] } else { &[] }});
    json!({
        "name": name,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": capabilities},
    })
}

pub(super) fn in_image(name: &str, settings: &Pod, command: &[String]) -> Value {
    let policy = if settings.pull {
        "Always"
    } else {
        "IfNotPresent"
    };
    let command = Vec::from_iter(command.iter().map(|word| literal(word)));
    json!({"name": name, "image": settings.image, "imagePullPolicy": policy, "command": command})
}

pub(super) fn in_daemon_image(
    name: &str,
    settings: &Pod,
    arguments: impl IntoIterator<Item = String>,
) -> Value {
    let mut own = container(name, false);
    own["image"] = settings
        .daemon_image
        .as_deref()
        .unwrap_or(DAEMON_IMAGE)
        .into();
    own["imagePullPolicy"] = if settings.daemon_image.is_some() {
        "IfNotPresent"
    } else {
        "Never"
    }
    .into();
    own["command"] = [IN_ITS_IMAGE.into(), "pod".into()]
        .into_iter()
        .chain(arguments)
        .collect();
    own
}

/// Copies the daemon to where the other containers run it from, with the ID of the sandbox's `directory` on its volume.
pub(super) fn installer(settings: &Pod, directory: Option<String>) -> Value {
    let step = if settings.has_network {
        "install"
    } else {
        "gate"
    };
    let mut own = in_daemon_image(
        GATE,
        settings,
        [step.into(), PROGRAM.into()].into_iter().chain(directory),
    );
    own["volumeMounts"] = json!([{"name": "sandboxd-program", "mountPath": PROGRAM}]);
    own
}

pub(super) fn program() -> Value {
    json!({"name": "sandboxd-program", "mountPath": PROGRAM, "readOnly": true})
}

/// Kubernetes would expand `$(NAME)`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// Tables merge by key, and lists of tables by `mountPath` or else `name`. Anything else replaces.
pub(super) fn merge(base: &mut Value, over: Value) {
    let key = |item: &Value| item.get("mountPath").or(item.get("name")).cloned();
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => over
            .into_iter()
            .for_each(|(name, value)| merge(base.entry(name).or_insert(Value::Null), value)),
        (Value::Array(base), Value::Array(over)) if base.iter().any(Value::is_object) => {
            for item in over {
                match base
                    .iter_mut()
                    .find(|own| key(own).is_some() && key(own) == key(&item))
                {
                    Some(own) => merge(own, item),
                    None => base.push(item),
                }
            }
        }
        (base, over) => *base = over,
    }
}
