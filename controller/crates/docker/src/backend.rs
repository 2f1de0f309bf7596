//! Implements [`BackendFactory`] and [`Backend`] by delegating to the other modules.

use std::{path::Path, sync::Arc};

use sandboxctl_host::{id::new_id, progress::ProgressReporter};
use sandboxctl_sandbox::{
    Daemon, EmbeddedDaemon, MachineSpec,
    backend::{
        Backend, BackendFactory, BackendSpec, Capabilities, Footprint, Host, HostEnv, ImageBuilder,
        Location, MachineRequest, MachineSource, MachineStatus, SandboxContext, SavedFiles,
        SnapshotDirectory, StoredSettings, async_trait,
    },
};
use sandboxd_proto::{Reason, Result, daemon::ProtectPlan};

use crate::{
    address,
    build::DockerImageBuilder,
    connect, container, disk,
    engine::{self, Engine, EngineCache},
    leftovers, protect, redirect, resolve,
    settings::ContainerSettings,
    snapshot,
};

pub(crate) const NAME: &str = "docker";

/// The factory of the `docker` backend.
#[derive(Default)]
pub struct DockerFactory {
    engines: Arc<EngineCache>,
}

#[async_trait]
impl BackendFactory for DockerFactory {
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
        resolve::resolve(&self.engines, request, spec, host, progress).await
    }

    fn load(&self, spec: &BackendSpec) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(DockerBackend {
            engines: self.engines.clone(),
            settings: spec.parse()?,
        }))
    }

    fn collect_host_env(&self, env: &mut HostEnv) {
        address::collect_host_env(env);
    }

    /// The controller's TLS settings are not for an engine that the caller names.
    fn is_host_env_complete(&self, env: &HostEnv) -> bool {
        env.contains_key("DOCKER_HOST")
    }

    fn is_installed(&self, env: &HostEnv) -> bool {
        address::is_installed(env)
    }

    async fn probe_service(&self, env: &HostEnv) -> Option<Result<String>> {
        Some(engine::probe(env).await)
    }

    async fn image_builder(
        &self,
        daemon: EmbeddedDaemon,
        env: &HostEnv,
        progress: &ProgressReporter,
    ) -> Option<Result<Box<dyn ImageBuilder>>> {
        match DockerImageBuilder::connect(daemon, env.clone(), progress.clone()).await {
            Ok(builder) => Some(Ok(Box::new(builder))),
            Err(failure) => Some(Err(failure)),
        }
    }
}

pub(crate) struct DockerBackend {
    engines: Arc<EngineCache>,
    pub settings: ContainerSettings,
}

impl DockerBackend {
    pub(crate) async fn engine(&self) -> Result<Arc<Engine>> {
        self.engines.get(&self.settings.engine).await
    }
}

#[async_trait]
impl Backend for DockerBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            snapshots: true,
            stop_requires_running: true,
            ..Capabilities::default()
        }
    }

    async fn create(&self, sandbox: &SandboxContext, _: MachineSource<'_>) -> Result<()> {
        sandbox.create_run_dir()?;
        container::create(sandbox, self).await
    }

    async fn connect(&self, sandbox: &SandboxContext) -> Result<Daemon> {
        connect::connect(sandbox, self).await
    }

    async fn observe(&self, sandbox: &SandboxContext) -> MachineStatus {
        container::observe(sandbox, self).await
    }

    async fn disk_usage(&self, sandbox: &SandboxContext) -> Option<u64> {
        disk::usage(sandbox, self).await
    }

    fn directories_to_measure(&self, sandbox: &SandboxContext) -> Vec<String> {
        disk::directories_to_measure(sandbox, self)
    }

    async fn footprint(&self, sandbox: &SandboxContext) -> Result<Option<Footprint>> {
        disk::footprint(sandbox, self).await
    }

    async fn stop(&self, sandbox: &SandboxContext) -> Result<()> {
        container::kill(sandbox, self).await
    }

    async fn ensure_stopped(&self, sandbox: &SandboxContext) -> Result<()> {
        container::ensure_stopped(sandbox, self).await
    }

    async fn remove(&self, sandbox: &SandboxContext) -> Result<()> {
        container::remove(sandbox, self).await
    }

    async fn remove_leftovers(&self, sandbox: &SandboxContext) {
        leftovers::remove_late_container(sandbox, self).await;
    }

    fn stored_settings(&self) -> StoredSettings<'_> {
        StoredSettings {
            image: Some(&self.settings.image),
            runtime: self.settings.runtime.as_deref(),
            read_only_root: self.settings.read_only_root,
            user_mode: None,
        }
    }

    fn location(&self, sandbox: &SandboxContext) -> Location {
        Location {
            container: Some(self.container_name(sandbox)),
            ..Location::default()
        }
    }

    async fn protect_mount(&self, sandbox: &SandboxContext, plan: ProtectPlan) -> Result<()> {
        protect::protect_mount(sandbox, self, plan).await
    }

    async fn redirect(&self, sandbox: &SandboxContext) -> Result<bool> {
        redirect::install(sandbox, self).await
    }

    async fn stop_for_remount(&self, sandbox: &SandboxContext) -> Result<()> {
        container::stop_for_remount(sandbox, self).await
    }

    async fn save_files(
        &self,
        sandbox: &SandboxContext,
        snapshot: &SnapshotDirectory,
    ) -> Result<SavedFiles> {
        snapshot::save_volumes(sandbox, self, &snapshot.path).await
    }

    async fn commit_snapshot(
        &self,
        sandbox: &SandboxContext,
        id: &str,
        files: SavedFiles,
    ) -> Result<BackendSpec> {
        let settings = snapshot::save_image(sandbox, self, id, files.volumes).await?;
        BackendSpec::new(NAME, &settings)
    }

    fn replacement_settings(&self, snapshot: &BackendSpec) -> Result<Option<BackendSpec>> {
        let saved: ContainerSettings = snapshot.parse()?;
        if saved.engine.host != self.settings.engine.host {
            return Err(Reason::InvalidInput
                .because(format!(
                    "the snapshot is in the engine at {}, and the sandbox in the one at {}",
                    saved.engine.host, self.settings.engine.host
                ))
                .hint("create a sandbox from it with `sandboxctl create --from`"));
        }
        let settings = ContainerSettings {
            image_id: saved.image_id,
            snapshot: saved.snapshot,
            name_suffix: Some(new_id(4)?),
            ..self.settings.clone()
        };
        BackendSpec::new(NAME, &settings).map(Some)
    }

    async fn snapshot_size(&self, _: &Host, _: &str) -> Result<u64> {
        snapshot::image_size(self).await
    }

    async fn restore_files(&self, sandbox: &SandboxContext, directory: &Path) -> Result<()> {
        snapshot::restore(sandbox, self, directory).await
    }

    async fn remove_snapshot(&self, _: &Host, id: &str) -> Result<()> {
        snapshot::remove_image(self, id).await
    }

    fn may_still_commit(&self, id: &str) -> bool {
        self.settings
            .snapshot
            .as_ref()
            .is_none_or(|saved| saved.id != id)
    }

    async fn remove_unfinished_snapshot(&self, id: &str, began_ms: i64) -> Result<()> {
        leftovers::remove_late_image(self, id, began_ms).await
    }
}
