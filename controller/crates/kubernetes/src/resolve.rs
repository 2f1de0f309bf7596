//! Turns a profile into all that is needed to make a pod.

use std::{fs, path::Path};

use sandboxctl_config::{DurationSetting, KubernetesSettings};
use sandboxctl_host::{principal::Role, progress::ProgressReporter};
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{BackendSpec, HOME, Host, MachineRequest, Owner},
};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::{Value, json};

use super::{
    cluster::{self, Cluster, Clusters, Kind},
    fence,
    manifest::{DEFAULT_USER, HELPER, MAIN},
    status::list,
    survey::Survey,
};
use crate::{
    backend::NAME,
    settings::{Claim, Pod},
};

const DEFAULT_STORAGE: u64 = 10 << 30;

pub(crate) async fn resolve(
    clusters: &Clusters,
    request: &MachineRequest,
    mut spec: MachineSpec,
    host: &Host,
    progress: &ProgressReporter,
) -> Result<MachineSpec> {
    let (settings, own) = (
        &request.settings,
        request.settings.kubernetes.clone().unwrap_or_default(),
    );
    let image = settings.image.clone().ok_or_else(|| {
        request.refuse(
            "backend",
            "the kubernetes backend needs an image",
            "add --image, or `image` to the profile",
        )
    })?;
    if spec.mount.is_some() {
        return Err(request.refuse(
            "mount",
            "a pod cannot mount a directory of this machine",
            "use --copy",
        ));
    }
    if spec.pids.is_some() {
        let hint = "remove it, and set podPidsLimit in the kubelets' configuration";
        return Err(request.refuse("pids", "Kubernetes cannot enforce `pids` for one pod", hint));
    }
    let blame = |failure: Failure| {
        if failure.reason == Reason::Setup {
            request.blame("kubernetes", failure)
        } else {
            failure
        }
    };
    let template = template(&own, &host.home.config)
        .map_err(|failure| request.blame("kubernetes", failure))?;
    if template["spec"]["hostNetwork"] == true && !request.cluster_network {
        let hint = r#"remove that, or set network = "cluster""#;
        return Err(request.refuse(
            "kubernetes",
            "the pod template sets hostNetwork, which no policy covers",
            hint,
        ));
    }
    let limits = list(&template["spec"]["containers"])
        .find(|one| one["name"] == MAIN)
        .map(|main| &main["resources"]["limits"]);
    let asked = [
        (
            "memory",
            spec.memory.is_some() && !request.profile_limits_memory,
        ),
        ("cpu", spec.cpus.is_some() && !request.profile_limits_cpus),
    ];
    if asked
        .iter()
        .any(|(key, is_asked)| *is_asked && limits.is_some_and(|limits| !limits[key].is_null()))
    {
        request
            .principal
            .require_role(Role::Operator, "change a limit of the pod template")?;
    }
    let cluster = clusters
        .get(
            &cluster::locate(&own, &request.host_env)
                .await
                .map_err(blame)?,
            &host.home.state,
        )
        .await
        .map_err(blame)?;
    let claim = storage_class(&cluster, &own).await?;
    if claim.is_none() && request.lifetimes.idle_ms.is_some_and(|idle| idle > 0) {
        return Err(request.blame("idle", cannot_rest()));
    }
    let mut pod = Pod {
        cluster: cluster.address.clone(),
        image,
        pull: request.pull,
        daemon_image: own.daemon_image.clone(),
        runtime: settings.runtime.clone(),
        read_only_root: settings.read_only_root,
        template,
        claim: claim.map(|class| Claim {
            class,
            bytes: own.storage_size.map_or(DEFAULT_STORAGE, |size| size.0),
        }),
        has_network: request.cluster_network,
        scheduling_ms: own.scheduling_timeout.map_or(0, DurationSetting::ms),
        run_as: DEFAULT_USER,
        home: None,
        needs_tmp: false,
    };
    if !pod.has_network {
        fence::raise(&cluster).await?;
    }
    let survey = cluster.survey(&pod, progress).await?;
    let workdir = Some(Path::new(&survey.workdir))
        .filter(|directory| directory.is_absolute() && directory.parent().is_some());
    request.place_workspace(&mut spec, workdir.unwrap_or("/workspace".as_ref()), |_| {
        true
    });
    (pod.run_as, pod.home) = choose_user(request, &own, &survey, &mut spec)?;
    pod.needs_tmp = !survey.has_tmp || pod.read_only_root;
    Ok(MachineSpec {
        backend: BackendSpec::new(NAME, &pod)?,
        ..spec
    })
}

pub(super) fn cannot_rest() -> Failure {
    Reason::Setup
        .because(
            "a sandbox with no claim cannot be stopped when idle: its files would end with its pod",
        )
        .hint("set `kubernetes.storage_class`, or use a TTL")
}

/// Who the pod runs as, and its HOME unless the daemon is to pick one.
fn choose_user(
    request: &MachineRequest,
    own: &KubernetesSettings,
    survey: &Survey,
    spec: &mut MachineSpec,
) -> Result<(Owner, Option<String>)> {
    let (is_the_images, given_home) = (
        spec.user.is_none() && survey.user.is_some(),
        spec.env.get("HOME").cloned(),
    );
    spec.user = spec.user.take().or(survey.user.clone());
    if own.allow_root {
        return Ok((Owner { uid: 0, gid: 0 }, given_home.or(survey.home.clone())));
    }
    let Some(user) = &spec.user else {
        spec.user = Some(DEFAULT_USER.uid.to_string());
        return Ok((DEFAULT_USER, given_home.or(Some(HOME.into()))));
    };
    let (owner, home) = survey.find(user).ok_or_else(|| {
        request.refuse(
            "user",
            format!("the image has no user {user:?}"),
            "name one from its /etc/passwd, or give UID:GID",
        )
    })?;
    if owner.uid == 0 {
        return Err(request.refuse(
            "user",
            "a pod does not run as root",
            "name another user, or set `kubernetes.allow_root`",
        ));
    }
    let is_writable =
        |home: &String| !request.settings.read_only_root && home.starts_with("/home/");
    let images = survey
        .home
        .clone()
        .filter(|_| is_the_images && !request.settings.read_only_root);
    Ok((
        owner,
        given_home
            .or(images)
            .or(home.filter(is_writable))
            .or(Some(HOME.into())),
    ))
}

/// The one that is named, or else the cluster's default.
async fn storage_class(cluster: &Cluster, own: &KubernetesSettings) -> Result<Option<String>> {
    if let Some(class) = &own.storage_class {
        return Ok(Some(class.clone()).filter(|class| !class.is_empty()));
    }
    let classes =
        cluster
            .list(Kind::StorageClass)
            .await
            .map_err(|failure| match failure.reason {
                Reason::Setup => failure
                    .hint(r#"set `kubernetes.storage_class` to a class, or to "" for no claim"#),
                _ => failure,
            })?;
    let defaults = classes.iter().map(|class| &class["metadata"]);
    let defaults = defaults.filter(|class| {
        class["annotations"]["storageclass.kubernetes.io/is-default-class"] == "true"
    });
    Ok(defaults
        .max_by_key(|class| class["creationTimestamp"].as_str())
        .and_then(|class| Some(class["name"].as_str()?.to_owned())))
}

/// A table, or the name of a YAML file beside `config`.
fn template(own: &KubernetesSettings, config: &Path) -> Result<Value> {
    let template = match own.pod_template.clone() {
        None => json!({}),
        Some(Value::String(file)) => {
            let path = config.with_file_name("").join(file);
            let bytes = fs::read(&path)
                .map_err(|error| Failure::io(format_args!("read {}", path.display()), error))?;
            let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
            let parsed = if is_malformed {
                Err("it is not UTF-8".into())
            } else {
                serde_saphyr::from_str(&text).map_err(|error| error.to_string())
            };
            parsed.map_err(|words| {
                Reason::Setup
                    .because(format!("cannot read {}: {words}", path.display()))
                    .hint("save it as YAML in UTF-8")
            })?
        }
        Some(table) => table,
    };
    let is_fit = |(key, value): (&String, &Value)| match key.as_str() {
        "metadata" | "spec" => value.is_object(),
        other => ["apiVersion", "kind"].contains(&other),
    };
    let is_named_list = |key: &str| {
        template["spec"].get(key).is_none_or(|all| {
            all.as_array()
                .is_some_and(|all| all.iter().all(|one| one["name"].is_string()))
        })
    };
    if !template
        .as_object()
        .is_some_and(|table| table.iter().all(is_fit))
        || !["containers", "initContainers", "volumes"]
            .into_iter()
            .all(is_named_list)
    {
        return Err(Reason::Setup
            .because("the pod template is not a pod")
            .hint("give it `metadata` and `spec`, with a name for each container and volume"));
    }
    for container in list(&template["spec"]["containers"]).filter(|one| one["name"] != HELPER) {
        let fixed = ["image", "command", "args", "workingDir"]
            .into_iter()
            .find(|key| container.get(key).is_some());
        let (problem, hint) = match fixed {
            Some(key) if container["name"] == MAIN => (
                format!("sets the `{key}` of the sandbox's container"),
                "remove that; the profile decides it",
            ),
            _ if container["name"] == MAIN || container["image"].is_string() => continue,
            _ => (
                format!("has no image for its container {}", container["name"]),
                "to change the sandbox's own container, name it `sandbox`",
            ),
        };
        return Err(Reason::Setup
            .because(format!("the pod template {problem}"))
            .hint(hint));
    }
    match ["hostPID", "shareProcessNamespace"]
        .into_iter()
        .find(|key| template["spec"][key] == true)
    {
        Some(key) => Err(Reason::Setup
            .because(format!(
                "the pod template sets {key}, and the daemon must be its container's first process"
            ))
            .hint("remove that")),
        None => Ok(template),
    }
}
