//! Implements [`BackendFactory`] and [`Backend`] by delegating to the other modules.

use std::{path::Path, sync::Arc};

use sandboxctl_host::{home::Home, progress::ProgressReporter};
use sandboxctl_sandbox::{
    Daemon, MachineSpec,
    backend::{
        Backend, BackendFactory, BackendSpec, Capabilities, Host, HostEnv, MachineRequest,
        MachineSource, MachineStatus, Probe, SandboxContext, SavedFiles, async_trait,
        copy_variables,
    },
};
use sandboxd_proto::{Reason, Result, daemon::ProtectPlan};

use crate::{
    doctor, host_user, machine, resolve, settings::LocalSettings, storage,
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
        _: &ProgressReporter,
    ) -> Result<MachineSpec> {
        resolve::resolve(request, spec, id, host).await
    }

    fn load(&self, spec: &BackendSpec) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(LocalBackend {
            settings: spec.parse()?,
        }))
    }

    fn collect_host_env(&self, env: &mut HostEnv) {
        copy_variables(&["HOME", "PATH", "RUSTUP_HOME"], env);
    }

    fn probes(&self, _: &Home, _: &HostEnv) -> Vec<Probe> {
        vec![doctor::probe()]
    }
}

struct LocalBackend {
    settings: LocalSettings,
}

#[async_trait]
impl Backend for LocalBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            snapshots: true,
            always_read_only_root: true,
            forcible_removal: false,
            ..Capabilities::default()
        }
    }

    async fn create(&self, sandbox: &SandboxContext, source: MachineSource<'_>) -> Result<()> {
        sandbox.create_run_dir()?;
        let owner = self.settings.host_user;
        match source {
            MachineSource::Snapshot(snapshot) => storage::restore(sandbox, owner, snapshot).await,
            MachineSource::Empty | MachineSource::Attachment { .. } => {
                storage::create_empty(sandbox, owner)
            }
        }
    }

    async fn connect(&self, sandbox: &SandboxContext) -> Result<Daemon> {
        machine::connect(sandbox, &self.settings).await
    }

    async fn observe(&self, sandbox: &SandboxContext) -> MachineStatus {
        machine::observe(sandbox)
    }

    async fn stop(&self, sandbox: &SandboxContext) -> Result<()> {
        machine::stop(sandbox).await
    }

    /// All the sandbox's files are in its directory, so only its processes are left to end.
    async fn remove(&self, sandbox: &SandboxContext) -> Result<()> {
        machine::stop(sandbox).await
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
        let key = serde_json::to_string(&self.settings.shares)
            .map_err(|error| Reason::Internal.because(error.to_string()))?;
        Ok(Some(key))
    }

    async fn protect_mount(&self, sandbox: &SandboxContext, plan: ProtectPlan) -> Result<()> {
        machine::protect_mount(sandbox, plan).await
    }

    async fn save_files(&self, sandbox: &SandboxContext, directory: &Path) -> Result<SavedFiles> {
        storage::save(sandbox, directory).await
    }

    fn fork_settings(&self, id: &str) -> Result<Option<BackendSpec>> {
        let settings = LocalSettings {
            host_user: host_user::choose(None, id)?,
            ..self.settings.clone()
        };
        Ok(Some(BackendSpec::new(NAME, &settings)?))
    }
}
