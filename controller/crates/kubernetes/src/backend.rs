//! Implements [`BackendFactory`] and [`Backend`] by delegating to the other modules.

use std::{env, sync::Arc};

use sandboxctl_config::{BackendName, SandboxSettings};
use sandboxctl_host::{home::Home, progress::ProgressReporter};
use sandboxctl_sandbox::{
    Daemon, MachineSpec,
    backend::{
        Backend, BackendFactory, BackendSpec, Capabilities, Host, HostEnv, Location,
        MachineRequest, MachineSource, MachineStatus, Probe, SandboxContext, StopMode,
        StoredSettings, async_trait, copy_variables,
    },
};
use sandboxd_proto::{
    Failure, Result,
    controller::{CreateRequest, StorageWarning},
};

use crate::{
    cache::ClusterCache, cluster::Cluster, connect, machine, manifest, resolve,
    settings::PodSettings, start::START_TIMEOUT,
};

pub(crate) const NAME: &str = "kubernetes";

/// The factory of the `kubernetes` backend.
#[derive(Default)]
pub struct KubernetesFactory {
    clusters: Arc<ClusterCache>,
}

#[async_trait]
impl BackendFactory for KubernetesFactory {
    fn name(&self) -> &'static str {
        NAME
    }

    async fn resolve(
        &self,
        request: &MachineRequest,
        spec: MachineSpec,
        _: &str,
        host: &Host,
        progress: &ProgressReporter,
    ) -> Result<MachineSpec> {
        resolve::resolve(&self.clusters, request, spec, host, progress).await
    }

    fn load(&self, spec: &BackendSpec) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(KubernetesBackend {
            clusters: self.clusters.clone(),
            settings: spec.parse()?,
        }))
    }

    fn collect_host_env(&self, host_env: &mut HostEnv) {
        copy_variables(&["HOME", "KUBECONFIG"], host_env);
        // The controller has another working directory.
        if let Some(paths) = host_env.get_mut("KUBECONFIG") {
            let absolute =
                env::split_paths(paths).filter_map(|path| std::path::absolute(path).ok());
            *paths = env::join_paths(absolute)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned();
        }
    }

    fn probes(&self, home: &Home, env: &HostEnv) -> Vec<Probe> {
        let has_pods = |sandbox: &SandboxSettings| {
            sandbox.backend == Some(BackendName::Kubernetes) && sandbox.image.is_some()
        };
        let profiles = sandboxctl_config::profile_names(&home.config, has_pods).unwrap_or_default();
        profiles
            .into_iter()
            .map(|profile| probe(profile, env))
            .collect()
    }

    async fn close(&self) {
        self.clusters.close().await;
    }
}

fn probe(profile: String, env: &HostEnv) -> Probe {
    Probe {
        check: NAME,
        request: CreateRequest {
            profile: Some(profile.clone()),
            host_env: env.clone(),
            ..Default::default()
        },
        success: Box::new(|sandbox| format!("pods of the profile {} start", sandbox.profile)),
        diagnose: Box::new(move |failure| Failure {
            message: format!("profile {profile}: {}", failure.message),
            ..failure
        }),
        follow_ups: Vec::new(),
    }
}

pub(crate) struct KubernetesBackend {
    clusters: Arc<ClusterCache>,
    pub settings: PodSettings,
}

impl KubernetesBackend {
    pub(crate) async fn cluster(&self, sandbox: &SandboxContext) -> Result<Arc<Cluster>> {
        let state_dir = &sandbox.host.home.state;
        self.clusters.get(&self.settings.cluster, state_dir).await
    }
}

#[async_trait]
impl Backend for KubernetesBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            // A pod with no claim holds the only copy of its files.
            stop_mode: match self.settings.claim {
                Some(_) => StopMode::Kill,
                None => StopMode::Freeze,
            },
            // A pod's own waits end sooner, with the cluster's explanation.
            start_timeout: 3 * START_TIMEOUT,
            cancellable_start: true,
            explains_disconnects: true,
            ..Capabilities::default()
        }
    }

    async fn create(&self, sandbox: &SandboxContext, _: MachineSource<'_>) -> Result<()> {
        sandbox.create_run_dir()?;
        machine::create(sandbox, self).await
    }

    async fn connect(&self, sandbox: &SandboxContext) -> Result<Daemon> {
        connect::connect(sandbox, self).await
    }

    async fn observe(&self, sandbox: &SandboxContext) -> MachineStatus {
        machine::observe(sandbox, self).await
    }

    async fn stop(&self, sandbox: &SandboxContext) -> Result<()> {
        machine::stop(sandbox, self).await
    }

    async fn remove(&self, sandbox: &SandboxContext) -> Result<()> {
        machine::remove(sandbox, self).await
    }

    fn stored_settings(&self) -> StoredSettings<'_> {
        StoredSettings {
            image: Some(&self.settings.image),
            runtime: self.settings.runtime.as_deref(),
            read_only_root: self.settings.read_only_root,
            user_mode: None,
        }
    }

    fn directories_to_measure(&self, sandbox: &SandboxContext) -> Vec<String> {
        let directories = manifest::persistent_directories(sandbox).into_iter();
        directories.map(|directory| directory.mount_path).collect()
    }

    fn location(&self, sandbox: &SandboxContext) -> Location {
        let name = manifest::pod_name(sandbox);
        Location {
            pod: Some(format!("{}/{name}", self.settings.cluster.namespace)),
            claim: self.settings.claim.is_some().then_some(name),
            ..Location::default()
        }
    }

    fn storage_warning(&self) -> Option<StorageWarning> {
        if self.settings.claim.is_some() {
            return None;
        }
        Some(StorageWarning {
            message: "the workspace ends with the pod".into(),
            hint: "set `kubernetes.storage_class` to keep it on a persistent volume".into(),
        })
    }

    async fn validate_lifetimes(
        &self,
        sandbox: &SandboxContext,
        idle_ms: Option<u64>,
        ttl_ends_ms: Option<i64>,
    ) -> Result<()> {
        machine::validate_lifetimes(sandbox, self, idle_ms, ttl_ends_ms).await
    }

    async fn explain_disconnect(&self, sandbox: &SandboxContext) -> Option<Failure> {
        connect::explain_disconnect(sandbox, self).await
    }

    async fn claim_from_pool(&self, sandbox: &SandboxContext, started_ms: i64) -> Result<()> {
        machine::claim_from_pool(sandbox, self, started_ms).await
    }
}
