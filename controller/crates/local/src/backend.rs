//! Implements [`BackendFactory`] and [`Backend`] by delegating to the other modules.

use std::{path::Path, sync::Arc};

use sandboxctl_host::{home::Home, progress::ProgressReporter};
use sandboxctl_layers::Holder;
use sandboxctl_sandbox::{
    Daemon, MachineSpec,
    backend::{
        Backend, BackendFactory, BackendSpec, Capabilities, Footprint, Host, HostCheck, HostEnv,
        MachineRequest, MachineSource, MachineStatus, Probe, SandboxContext, SavedFiles,
        SnapshotDirectory, StoredSettings, async_trait, copy_variables,
    },
};
use sandboxd_proto::{Reason, Result, daemon::ProtectPlan, usage::ResourceUsage};

use crate::{
    cgroup, doctor, footprint, host_user, machine, resolve,
    settings::LocalSettings,
    snapshot::{self, LastCopy},
    storage,
    toolchains::is_toolchain_part,
};

pub(crate) const NAME: &str = "local";

/// The factory of the `local` backend.
pub struct LocalFactory;

#[async_trait]
impl BackendFactory for LocalFactory {
    fn name(&self) -> &'static str {
        NAME
    }

    async fn resolve(
        &self,
        request: &MachineRequest,
        spec: MachineSpec,
        id: &str,
        host: &Host,
        progress: &ProgressReporter,
    ) -> Result<MachineSpec> {
        resolve::resolve(request, spec, id, host, progress).await
    }

    fn load(&self, spec: &BackendSpec) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(LocalBackend {
            settings: spec.parse()?,
            last_copy: LastCopy::default(),
        }))
    }

    fn collect_host_env(&self, env: &mut HostEnv) {
        copy_variables(
            &["DOCKER_CONFIG", "HOME", "JAVA_HOME", "PATH", "RUSTUP_HOME"],
            env,
        );
    }

    fn probes(&self, home: &Home, _: &HostEnv) -> Vec<Probe> {
        vec![doctor::probe(home)]
    }

    fn check_host(&self) -> Vec<HostCheck> {
        doctor::check_lingering().into_iter().collect()
    }

    async fn close(&self) {
        cgroup::clean_up().await;
    }
}

struct LocalBackend {
    settings: LocalSettings,
    last_copy: LastCopy,
}

#[async_trait]
impl Backend for LocalBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            snapshots: true,
            always_read_only_root: self.settings.image.is_none(),
            forcible_removal: false,
            ..Capabilities::default()
        }
    }

    async fn create(&self, sandbox: &SandboxContext, source: MachineSource<'_>) -> Result<()> {
        sandbox.create_run_dir()?;
        match source {
            MachineSource::Snapshot(snapshot) => {
                storage::restore(sandbox, &self.settings, snapshot).await
            }
            MachineSource::Empty | MachineSource::Attachment { .. } => {
                storage::create(sandbox, &self.settings).await
            }
        }
    }

    async fn connect(&self, sandbox: &SandboxContext) -> Result<Daemon> {
        machine::connect(sandbox, &self.settings).await
    }

    async fn observe(&self, sandbox: &SandboxContext) -> MachineStatus {
        machine::observe(sandbox)
    }

    async fn resource_usage(&self, sandbox: &SandboxContext) -> Option<ResourceUsage> {
        let usage = cgroup::usage(sandbox)?;
        cgroup::save_checkpoint(sandbox, usage);
        Some(usage)
    }

    async fn stop_if_limits_lapsed(&self, sandbox: &SandboxContext) -> Result<bool> {
        machine::stop_if_limits_lapsed(sandbox).await
    }

    async fn footprint(&self, sandbox: &SandboxContext) -> Result<Option<Footprint>> {
        footprint::find(sandbox, &self.settings).await.map(Some)
    }

    async fn stop(&self, sandbox: &SandboxContext) -> Result<()> {
        machine::stop(sandbox).await
    }

    async fn remove(&self, sandbox: &SandboxContext) -> Result<()> {
        machine::stop(sandbox).await?;
        sandbox
            .host
            .layers
            .release(Holder::Sandbox(&sandbox.id))
            .await
    }

    fn stored_settings(&self) -> StoredSettings<'_> {
        let Some(image) = &self.settings.image else {
            return StoredSettings::default();
        };
        StoredSettings {
            image: Some(&image.name),
            runtime: None,
            read_only_root: image.read_only_root,
            user_mode: Some(image.user_mode.name()),
        }
    }

    fn host_paths(&self, has_toolchains: bool) -> Option<Vec<&Path>> {
        let mut paths = Vec::new();
        for share in &self.settings.shares {
            if !has_toolchains || !is_toolchain_part(&share.path) {
                paths.push(share.path.as_path());
            }
        }
        Some(paths)
    }

    /// Leaves out the host user, which differs for each sandbox.
    fn pool_key(&self) -> Result<Option<String>> {
        let key = serde_json::to_string(&(&self.settings.shares, &self.settings.image))
            .map_err(|error| Reason::Internal.because(error.to_string()))?;
        Ok(Some(key))
    }

    async fn protect_mount(&self, sandbox: &SandboxContext, plan: ProtectPlan) -> Result<()> {
        machine::protect_mount(sandbox, &self.settings, plan).await
    }

    fn image_files_id(&self) -> Option<&str> {
        let image = self.settings.image.as_ref()?;
        self.settings.shares.is_empty().then_some(&image.id)
    }

    async fn can_share_files(&self, sandbox: &SandboxContext) -> bool {
        snapshot::can_share(sandbox, &self.settings).await
    }

    async fn share_files(
        &self,
        sandbox: &SandboxContext,
        snapshot: &SnapshotDirectory,
    ) -> Result<()> {
        snapshot::share(sandbox, &self.settings, snapshot).await
    }

    async fn save_files(
        &self,
        sandbox: &SandboxContext,
        snapshot: &SnapshotDirectory,
    ) -> Result<SavedFiles> {
        snapshot::save(sandbox, &self.settings, snapshot, &self.last_copy).await
    }

    async fn commit_snapshot(
        &self,
        sandbox: &SandboxContext,
        id: &str,
        _: SavedFiles,
    ) -> Result<BackendSpec> {
        snapshot::commit(sandbox, &self.settings, id).await?;
        Ok(sandbox.spec.backend.clone())
    }

    fn image_key(&self) -> Option<&str> {
        Some(&self.settings.image.as_ref()?.id)
    }

    async fn replace_files(
        &self,
        sandbox: &SandboxContext,
        snapshot: &SnapshotDirectory,
    ) -> Result<()> {
        // This moves the files of a sandbox from before state format 3 into a layer, which is then replaced like any other.
        storage::stack(sandbox, &self.settings)?;
        storage::restore(sandbox, &self.settings, snapshot).await
    }

    async fn snapshot_size(&self, host: &Host, id: &str) -> Result<u64> {
        snapshot::size(&host.layers, &self.settings, id).await
    }

    async fn remove_snapshot(&self, host: &Host, id: &str) -> Result<()> {
        host.layers.release(Holder::Snapshot(id)).await
    }

    fn fork_settings(&self, id: &str) -> Result<Option<BackendSpec>> {
        if self.settings.image.is_some() {
            return Ok(None);
        }
        let settings = LocalSettings {
            host_user: host_user::choose(None, id)?,
            ..self.settings.clone()
        };
        Ok(Some(BackendSpec::new(NAME, &settings)?))
    }
}
