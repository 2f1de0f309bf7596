//! The manifests of pods and claims. A pod has three layers: our defaults, the operator's template, and the required fields.

use std::{collections::BTreeMap, path::Path};

use sandboxctl_host::time::now_ms;
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{HOME, LINUX_CAPABILITIES, Owner, RUN, SandboxContext},
};
use sandboxd_proto::network::RESOLVER;
use serde_json::{Value, json};

use crate::{
    json::{items, merge},
    settings::{Claim, PodSettings},
    template,
};

pub(crate) const CONTROLLER_LABEL: &str = "sandboxctl/controller";
pub(crate) const SANDBOX_LABEL: &str = "sandboxctl/sandbox";
/// The label that selects a pod's network policy: `cluster`, `none`, or `probe` until its isolation is verified.
pub(crate) const NETWORK_LABEL: &str = "sandboxctl/network";
pub(crate) const TTL_ENDS_ANNOTATION: &str = "sandboxctl/ttl-ends";

pub(crate) const MAIN_CONTAINER: &str = "sandbox";
/// The first init container. In a pod with no network, it holds the others back until the isolation is verified.
pub(crate) const GATE_CONTAINER: &str = "sandboxd-install";
/// A template's container of this name gives the resources of survey pods and probe pods.
pub(crate) const HELPER_CONTAINER: &str = "helper";
/// The default image of the daemon. It is never pulled, since anyone could publish under this name.
pub(crate) const DAEMON_IMAGE: &str = "sandboxd/daemon";
pub(crate) const DAEMON_PATH: &str = "/.sandboxd/bin/sandboxd";
/// A file whose content differs for each volume that the sandbox has had.
pub(crate) const VOLUME_ID_PATH: &str = "/.sandboxd/bin/volume-id";
/// The path of the daemon in its own image.
pub(crate) const DAEMON_IMAGE_PATH: &str = "/sandboxd";
pub(crate) const DEFAULT_USER: Owner = Owner {
    uid: 1000,
    gid: 1000,
};

pub(crate) const PROGRAM_DIR: &str = "/.sandboxd/bin";
/// Where init containers have the whole volume.
const FILES_DIR: &str = "/.sandboxd/files";
/// A pod outlasts its TTL by this many seconds, so that its controller can end it first.
const TTL_GRACE_SECS: i64 = 60;

pub(crate) fn pod_name(sandbox: &SandboxContext) -> String {
    format!("sandboxctl-{}", sandbox.id)
}

fn labels(
    sandbox: &SandboxContext,
    settings: &PodSettings,
    controller_id: &str,
) -> BTreeMap<String, String> {
    let network = if settings.has_network {
        "cluster"
    } else {
        "none"
    };
    let standard = [
        ("app.kubernetes.io/managed-by", "sandboxctl"),
        (CONTROLLER_LABEL, controller_id),
        (SANDBOX_LABEL, &sandbox.id),
        (NETWORK_LABEL, network),
        ("sandboxctl/name", &sandbox.name),
        ("sandboxctl/team", sandbox.team()),
        ("sandboxctl/profile", &sandbox.profile),
    ];
    let mut labels = BTreeMap::new();
    for (name, value) in standard {
        labels.insert(name.to_owned(), value.to_owned());
    }
    // A caller's labels get a prefix, so that no caller can put a pod behind someone's Service or NetworkPolicy.
    for (name, value) in &sandbox.labels {
        if is_valid_label(name) {
            labels.insert(format!("label.sandboxctl/{name}"), value.clone());
        }
    }
    labels.retain(|_, value| value.is_empty() || is_valid_label(value));
    labels
}

fn is_valid_label(text: &str) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text
            .chars()
            .all(|character| is_alphanumeric(character) || "-_.".contains(character))
}

/// The labels, annotations and deadline that tie a pod to its sandbox. A pooled pod gets them when it is claimed.
/// `since_ms` is no later than the pod's start.
pub(crate) fn identity(
    sandbox: &SandboxContext,
    settings: &PodSettings,
    controller_id: &str,
    since_ms: i64,
) -> Value {
    let mut pod = json!({"metadata": {
        "labels": labels(sandbox, settings, controller_id),
        "annotations": {"sandboxctl/labels": json!(sandbox.labels).to_string()},
    }});
    if let Some(end) = sandbox.ttl_ends_ms() {
        pod["metadata"]["annotations"][TTL_ENDS_ANNOTATION] = end.to_string().into();
        let seconds = (end - since_ms).max(0) / 1000 + TTL_GRACE_SECS;
        pod["spec"] = json!({"activeDeadlineSeconds": seconds.min(i32::MAX.into())});
    }
    pod
}

pub(crate) fn claim(
    sandbox: &SandboxContext,
    settings: &PodSettings,
    controller_id: &str,
    claim: &Claim,
) -> Value {
    json!({
        "metadata": {"name": pod_name(sandbox), "labels": labels(sandbox, settings, controller_id)},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": claim.class,
            "resources": {"requests": {"storage": claim.bytes.to_string()}},
        },
    })
}

pub(crate) fn pod(sandbox: &SandboxContext, settings: &PodSettings, controller_id: &str) -> Value {
    // The defaults, which the template may override.
    let mut pod = base_pod(settings);
    let defaults = json!({
        "securityContext": security_context(settings),
        "containers": [base_container(MAIN_CONTAINER, settings.run_as.uid == 0)],
    });
    merge(&mut pod, json!({"spec": defaults}));

    merge(&mut pod, settings.template.clone());

    // The required fields, which override the template.
    merge(
        &mut pod,
        identity(sandbox, settings, controller_id, now_ms()),
    );
    pod["metadata"]["labels"][NETWORK_LABEL] = initial_network(settings).into();
    if let Some(containers) = pod["spec"]["containers"].as_array_mut() {
        containers.retain(|container| container["name"] != HELPER_CONTAINER);
    }
    let directories = persistent_directories(sandbox);
    let storage = Storage::new(sandbox, settings, &directories);
    let mut main = main_container(sandbox, settings);
    main["volumeMounts"] = storage.mounts.into();
    let required = json!({
        "metadata": {"name": pod_name(sandbox)},
        "spec": {
            // Kubernetes takes no underscore here. The group knows the sandbox by its own spelling.
            "hostname": sandbox.hostname().replace('_', "-"),
            "restartPolicy": "OnFailure",
            "volumes": storage.volumes,
            "containers": [main],
        },
    });
    merge(&mut pod, required);
    if !settings.has_network {
        pod["spec"]["dnsPolicy"] = "None".into();
        pod["spec"]["dnsConfig"] = json!({"nameservers": [RESOLVER]});
    }

    // Our init containers run before the template's, with the resources of the main container.
    let mut init_containers = vec![
        sandbox_installer(sandbox, settings),
        seeder(sandbox, settings, &directories),
    ];
    for container in &mut init_containers {
        container["resources"] = pod["spec"]["containers"][0]["resources"].clone();
    }
    init_containers.extend(items(&pod["spec"]["initContainers"]).cloned());
    pod["spec"]["initContainers"] = init_containers.into();
    pod
}

fn security_context(settings: &PodSettings) -> Value {
    let user = settings.run_as;
    // As on the other backends, servers may take port 80.
    let sysctls = if settings.template["spec"]["hostNetwork"] == true {
        Value::Null
    } else {
        json!([{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}])
    };
    json!({
        "runAsNonRoot": user.uid != 0,
        "runAsUser": user.uid,
        "runAsGroup": user.gid,
        "fsGroup": (user.uid != 0).then_some(user.gid),
        // Otherwise each start would change the mode of every file.
        "fsGroupChangePolicy": "OnRootMismatch",
        "sysctls": sysctls,
    })
}

/// A directory of the sandbox that is stored on its files volume.
pub(crate) struct PersistentDirectory {
    /// The path within the volume. It starts with the sandbox's ID, so that a reused volume shows no earlier sandbox's files.
    sub_path: String,
    pub mount_path: String,
}

pub(crate) fn persistent_directories(sandbox: &SandboxContext) -> Vec<PersistentDirectory> {
    let workspace = &sandbox.spec.workspace;
    let mut directories = vec![PersistentDirectory {
        sub_path: format!("{}/workspace", sandbox.id),
        mount_path: workspace.to_string_lossy().into_owned(),
    }];
    if workspace != Path::new(HOME) {
        directories.push(PersistentDirectory {
            sub_path: format!("{}/home", sandbox.id),
            mount_path: HOME.into(),
        });
    }
    directories
}

/// The pod's volumes, and their mounts in the main container.
struct Storage {
    volumes: Vec<Value>,
    mounts: Vec<Value>,
}

impl Storage {
    fn new(
        sandbox: &SandboxContext,
        settings: &PodSettings,
        directories: &[PersistentDirectory],
    ) -> Self {
        let mut files = json!({"name": "sandboxd-files"});
        match settings.claim {
            Some(_) => files["persistentVolumeClaim"] = json!({"claimName": pod_name(sandbox)}),
            None => files["emptyDir"] = json!({}),
        }
        let mut storage = Self {
            volumes: vec![files],
            mounts: Vec::new(),
        };
        storage.add_empty_dir("sandboxd-run", RUN, json!({}));
        storage.add_empty_dir("sandboxd-program", PROGRAM_DIR, json!({}));
        if settings.needs_tmp && sandbox.spec.workspace != Path::new("/tmp") {
            storage.add_empty_dir("sandboxd-tmp", "/tmp", json!({}));
        }
        if let Some(bytes) = sandbox.spec.shared_memory() {
            let options = json!({"medium": "Memory", "sizeLimit": bytes.to_string()});
            storage.add_empty_dir("sandboxd-shm", "/dev/shm", options);
        }
        for directory in directories {
            storage.mounts.push(json!({
                "name": "sandboxd-files",
                "mountPath": directory.mount_path,
                "subPath": directory.sub_path,
            }));
        }
        storage
    }

    fn add_empty_dir(&mut self, name: &str, path: &str, options: Value) {
        self.volumes
            .push(json!({"name": name, "emptyDir": options}));
        self.mounts
            .push(json!({"name": name, "mountPath": path, "readOnly": path == PROGRAM_DIR}));
    }
}

fn main_container(sandbox: &SandboxContext, settings: &PodSettings) -> Value {
    let spec = &sandbox.spec;
    let mut command = spec.daemon_command(&sandbox.id);
    command[0] = DAEMON_PATH.into();
    if settings.run_as.uid == 0
        && let Some(user) = &spec.user
    {
        command.extend(["--user".into(), user.clone()]);
    }
    if settings.home.is_some() {
        command.push("--keep-home".into());
    }
    let mut main = in_sandbox_image(MAIN_CONTAINER, settings, &command);
    main["workingDir"] = "/".into();
    main["env"] = environment(spec, settings);
    main["resources"] = resources(spec, settings);
    if settings.read_only_root {
        main["securityContext"] = json!({"readOnlyRootFilesystem": true});
    }
    main
}

fn environment(spec: &MachineSpec, settings: &PodSettings) -> Value {
    let mut env = spec.daemon_env();
    if let Some(home) = &settings.home {
        env.entry("HOME".into()).or_insert_with(|| home.clone());
    }
    env.iter()
        .map(|(name, value)| json!({"name": name, "value": escape(value)}))
        .collect()
}

fn resources(spec: &MachineSpec, settings: &PodSettings) -> Value {
    let mut limits = BTreeMap::new();
    if let Some(bytes) = spec.memory {
        limits.insert("memory", bytes.to_string());
    }
    if let Some(cpus) = spec.cpus {
        limits.insert("cpu", format!("{:.0}m", cpus * 1000.0));
    }
    // A request equals its limit, unless the template asks for less.
    let mut requests = limits.clone();
    if let Some(main) = template::container(&settings.template, MAIN_CONTAINER) {
        requests.retain(|key, _| main["resources"]["requests"][key].is_null());
    }
    json!({"limits": limits, "requests": requests})
}

fn sandbox_installer(sandbox: &SandboxContext, settings: &PodSettings) -> Value {
    let directory = format!("{FILES_DIR}/{}", sandbox.id);
    let mut container = installer(settings, Some(&directory));
    let mounts = json!([{"name": "sandboxd-run", "mountPath": RUN}, files_mount()]);
    merge(&mut container["volumeMounts"], mounts);
    container
}

/// The init container that fills each of `directories` with what the image has at its path.
fn seeder(
    sandbox: &SandboxContext,
    settings: &PodSettings,
    directories: &[PersistentDirectory],
) -> Value {
    let user = sandbox.spec.user.as_deref().unwrap_or("0");
    let mut command = [DAEMON_PATH, "pod", "seed", user]
        .map(str::to_owned)
        .to_vec();
    for directory in directories {
        command.push(directory.mount_path.clone());
        command.push(format!("{FILES_DIR}/{}", directory.sub_path));
    }
    let name = "sandboxd-seed";
    let mut container = base_container(name, settings.run_as.uid == 0);
    merge(&mut container, in_sandbox_image(name, settings, &command));
    container["workingDir"] = "/".into();
    container["volumeMounts"] = json!([program_mount(), files_mount()]);
    container
}

fn files_mount() -> Value {
    json!({"name": "sandboxd-files", "mountPath": FILES_DIR})
}

fn initial_network(settings: &PodSettings) -> &'static str {
    if settings.has_network {
        "cluster"
    } else {
        "probe"
    }
}

/// A survey pod or a probe pod, with the containers and volumes of `spec`. It is scheduled as the template says.
pub(crate) fn helper_pod(
    settings: &PodSettings,
    name: &str,
    controller_id: &str,
    lifetime_secs: u64,
    mut spec: Value,
) -> Value {
    let mut template = settings.template.clone();
    if let Some(Value::Object(template_spec)) = template.get_mut("spec") {
        let sandbox_only = [
            "containers",
            "initContainers",
            "volumes",
            "securityContext",
            "hostNetwork",
        ];
        template_spec.retain(|key, _| !sandbox_only.contains(&key.as_str()));
    }
    let resources = match template::container(&settings.template, HELPER_CONTAINER) {
        Some(helper) => helper["resources"].clone(),
        None => json!({
            "requests": {"cpu": "10m", "memory": "16Mi"},
            "limits": {"cpu": "250m", "memory": "128Mi"},
        }),
    };
    for key in ["containers", "initContainers"] {
        if let Some(Value::Array(containers)) = spec.get_mut(key) {
            for container in containers {
                container["resources"] = resources.clone();
            }
        }
    }
    spec["restartPolicy"] = "Never".into();
    spec["activeDeadlineSeconds"] = lifetime_secs.into();
    let labels = json!({
        "app.kubernetes.io/managed-by": "sandboxctl",
        CONTROLLER_LABEL: controller_id,
        NETWORK_LABEL: initial_network(settings),
    });
    let mut pod = base_pod(settings);
    merge(&mut pod, template);
    merge(
        &mut pod,
        json!({"metadata": {"name": name, "labels": labels}, "spec": spec}),
    );
    pod
}

fn base_pod(settings: &PodSettings) -> Value {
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

pub(crate) fn base_container(name: &str, is_root: bool) -> Value {
    let capabilities =
        json!({"drop": ["ALL"], "add": if is_root { &LINUX_CAPABILITIES[..] } else { &[] }});
    json!({
        "name": name,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": capabilities},
    })
}

/// The fields of a container that runs `command` in the sandbox's image.
pub(crate) fn in_sandbox_image(name: &str, settings: &PodSettings, command: &[String]) -> Value {
    let policy = if settings.pull {
        "Always"
    } else {
        "IfNotPresent"
    };
    let command = Vec::from_iter(command.iter().map(|word| escape(word)));
    json!({"name": name, "image": settings.image, "imagePullPolicy": policy, "command": command})
}

/// A container of the daemon's own image that runs `sandboxd pod` with `arguments`.
pub(crate) fn in_daemon_image(name: &str, settings: &PodSettings, arguments: &[&str]) -> Value {
    let (image, pull_policy) = match &settings.daemon_image {
        Some(image) => (image.as_str(), "IfNotPresent"),
        None => (DAEMON_IMAGE, "Never"),
    };
    let mut command = vec![DAEMON_IMAGE_PATH, "pod"];
    command.extend(arguments);
    let mut container = base_container(name, false);
    container["image"] = image.into();
    container["imagePullPolicy"] = pull_policy.into();
    container["command"] = command.into();
    container
}

/// The first init container. It copies the daemon to where the other containers run it from, with the ID of the sandbox's
/// `directory` on its volume. In a pod with no network it is also the gate.
pub(crate) fn installer(settings: &PodSettings, directory: Option<&str>) -> Value {
    let subcommand = if settings.has_network {
        "install"
    } else {
        "gate"
    };
    let mut arguments = vec![subcommand, PROGRAM_DIR];
    if let Some(directory) = directory {
        arguments.push(directory);
    }
    let mut container = in_daemon_image(GATE_CONTAINER, settings, &arguments);
    container["volumeMounts"] = json!([{"name": "sandboxd-program", "mountPath": PROGRAM_DIR}]);
    container
}

pub(crate) fn program_mount() -> Value {
    json!({"name": "sandboxd-program", "mountPath": PROGRAM_DIR, "readOnly": true})
}

/// Escapes `$`, because Kubernetes would expand `$(NAME)`.
fn escape(text: &str) -> String {
    text.replace('$', "$$")
}
