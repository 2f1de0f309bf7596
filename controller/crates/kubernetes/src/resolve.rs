//! Validates a request against the cluster and the image, and decides all that is needed to create its pod.

use std::{path::Path, sync::Arc};

use sandboxctl_config::{DurationSetting, KubernetesSettings};
use sandboxctl_host::{principal::Role, progress::ProgressReporter};
use sandboxctl_sandbox::{
    MachineSpec,
    backend::{BackendSpec, HOME, Host, MachineRequest, Owner},
};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;

use crate::{
    backend::NAME,
    cache::ClusterCache,
    cluster::{Cluster, Kind},
    errors::idle_needs_claim,
    kubeconfig,
    manifest::{DEFAULT_USER, MAIN_CONTAINER},
    network_policy,
    settings::{Claim, PodSettings},
    survey::{Survey, User},
    template,
};

const DEFAULT_STORAGE_BYTES: u64 = 10 << 30;
const DEFAULT_CLASS_ANNOTATION: &str = "storageclass.kubernetes.io/is-default-class";

pub(crate) async fn resolve(
    clusters: &ClusterCache,
    request: &MachineRequest,
    mut spec: MachineSpec,
    host: &Host,
    progress: &ProgressReporter,
) -> Result<MachineSpec> {
    let settings = &request.settings;
    let kubernetes = settings.kubernetes.clone().unwrap_or_default();
    let Some(image) = settings.image.clone() else {
        return Err(request.refuse(
            "backend",
            "the kubernetes backend needs an image",
            "add --image, or `image` to the profile",
        ));
    };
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
    if spec.disk.is_some() {
        // The kubelet enforces a limit on ephemeral storage by evicting the pod, which deletes the files that it counted.
        let hint = "remove it, and set the size of the pod's claim with `kubernetes.storage_size`";
        return Err(request.refuse(
            "disk",
            "Kubernetes cannot enforce `disk` and keep the files",
            hint,
        ));
    }
    let template = template::load(&kubernetes, &host.home.config)
        .map_err(|failure| request.blame("kubernetes", failure))?;
    if template["spec"]["hostNetwork"] == true && !request.cluster_network {
        let hint = r#"remove that, or set network = "cluster""#;
        return Err(request.refuse(
            "kubernetes",
            "the pod template sets hostNetwork, which no policy covers",
            hint,
        ));
    }
    if overrides_template_limit(request, &spec, &template) {
        request
            .principal
            .require_role(Role::Operator, "change a limit of the pod template")?;
    }

    let cluster = open_cluster(clusters, request, &kubernetes, host).await?;
    let claim = storage_class(&cluster, &kubernetes)
        .await?
        .map(|class| Claim {
            class,
            bytes: kubernetes
                .storage_size
                .map_or(DEFAULT_STORAGE_BYTES, |size| size.0),
        });
    if claim.is_none() && request.lifetimes.idle_ms.is_some_and(|idle| idle > 0) {
        return Err(request.blame("idle", idle_needs_claim()));
    }
    let mut pod = PodSettings {
        cluster: cluster.address.clone(),
        image,
        pull: request.pull,
        daemon_image: kubernetes.daemon_image.clone(),
        runtime: settings.runtime.clone(),
        read_only_root: settings.read_only_root,
        template,
        claim,
        has_network: request.cluster_network,
        scheduling_ms: kubernetes.scheduling_timeout.map_or(0, DurationSetting::ms),
        // The survey decides the rest.
        run_as: DEFAULT_USER,
        home: None,
        needs_tmp: false,
    };
    if !pod.has_network {
        network_policy::apply(&cluster).await?;
    }

    let survey = cluster.survey(&pod, progress).await?;
    let workdir = Path::new(&survey.workdir);
    let default_workspace = if workdir.is_absolute() && workdir.parent().is_some() {
        workdir
    } else {
        Path::new("/workspace")
    };
    request.place_workspace(&mut spec, default_workspace, |_| true);
    let user = resolve_user(request, &kubernetes, &survey, &mut spec)?;
    pod.run_as = user.owner;
    pod.home = spec.env.get("HOME").cloned().or(user.home);
    pod.needs_tmp = !survey.has_tmp || pod.read_only_root;
    spec.backend = BackendSpec::new(NAME, &pod)?;
    Ok(spec)
}

/// Whether the request, and not its profile, sets a limit that the template also sets.
fn overrides_template_limit(
    request: &MachineRequest,
    spec: &MachineSpec,
    template: &Value,
) -> bool {
    let Some(main) = template::container(template, MAIN_CONTAINER) else {
        return false;
    };
    let limits = &main["resources"]["limits"];
    let requests_memory = spec.memory.is_some() && !request.profile_limits_memory;
    let requests_cpus = spec.cpus.is_some() && !request.profile_limits_cpus;
    (requests_memory && !limits["memory"].is_null()) || (requests_cpus && !limits["cpu"].is_null())
}

async fn open_cluster(
    clusters: &ClusterCache,
    request: &MachineRequest,
    kubernetes: &KubernetesSettings,
    host: &Host,
) -> Result<Arc<Cluster>> {
    let blame_if_setup = |failure: Failure| match failure.reason {
        Reason::Setup => request.blame("kubernetes", failure),
        _ => failure,
    };
    let address = kubeconfig::resolve_address(kubernetes, &request.host_env)
        .await
        .map_err(blame_if_setup)?;
    clusters
        .get(&address, &host.home.state)
        .await
        .map_err(blame_if_setup)
}

/// Returns the user that the pod runs as, with its default home, and completes `spec.user`.
fn resolve_user(
    request: &MachineRequest,
    kubernetes: &KubernetesSettings,
    survey: &Survey,
    spec: &mut MachineSpec,
) -> Result<User> {
    let uses_image_user = spec.user.is_none();
    if uses_image_user {
        spec.user = survey.user.clone();
    }
    if kubernetes.allow_root {
        return Ok(User {
            owner: Owner { uid: 0, gid: 0 },
            home: survey.home.clone(),
        });
    }
    let Some(name) = &spec.user else {
        spec.user = Some(DEFAULT_USER.uid.to_string());
        return Ok(User {
            owner: DEFAULT_USER,
            home: Some(HOME.into()),
        });
    };
    let Some(user) = survey.find_user(name) else {
        return Err(request.refuse(
            "user",
            format!("the image has no user {name:?}"),
            "name one from its /etc/passwd, or give UID:GID",
        ));
    };
    if user.owner.uid == 0 {
        return Err(request.refuse(
            "user",
            "a pod does not run as root",
            "name another user, or set `kubernetes.allow_root`",
        ));
    }
    let home = if request.settings.read_only_root {
        HOME
    } else if uses_image_user && let Some(image_home) = &survey.home {
        image_home
    } else if let Some(account_home) = &user.home
        && account_home.starts_with("/home/")
    {
        account_home
    } else {
        HOME
    };
    Ok(User {
        owner: user.owner,
        home: Some(home.to_owned()),
    })
}

/// Returns the configured storage class, or else the cluster's newest default. `None` means that the pod gets no claim.
async fn storage_class(
    cluster: &Cluster,
    kubernetes: &KubernetesSettings,
) -> Result<Option<String>> {
    match kubernetes.storage_class.as_deref() {
        Some("") => return Ok(None),
        Some(class) => return Ok(Some(class.to_owned())),
        None => {}
    }
    let classes = match cluster.list(Kind::StorageClass).await {
        Err(failure) if failure.reason == Reason::Setup => {
            return Err(
                failure.hint(r#"set `kubernetes.storage_class` to a class, or to "" for no claim"#)
            );
        }
        result => result?,
    };
    let newest_default = classes
        .iter()
        .map(|class| &class["metadata"])
        .filter(|metadata| metadata["annotations"][DEFAULT_CLASS_ANNOTATION] == "true")
        .max_by_key(|metadata| metadata["creationTimestamp"].as_str());
    let name = newest_default.and_then(|metadata| metadata["name"].as_str());
    Ok(name.map(str::to_owned))
}
