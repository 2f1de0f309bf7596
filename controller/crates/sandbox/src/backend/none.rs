//! The `none` backend, for a profile with `sandbox = false`. Only tools that run on the host work.

use std::sync::Arc;

use sandboxctl_host::progress::ProgressReporter;
use sandboxd_proto::{Reason, Result};

use super::{
    Backend, BackendFactory, BackendSpec, Capabilities, Host, MachineRequest, MachineSource,
    MachineStatus, SandboxContext, StopMode, async_trait,
};
use crate::{Daemon, MachineSpec};

pub(crate) const NAME: &str = "none";

pub(super) struct NoneFactory;

#[async_trait]
impl BackendFactory for NoneFactory {
    fn name(&self) -> &'static str {
        NAME
    }

    async fn resolve(
        &self,
        _: &MachineRequest,
        spec: MachineSpec,
        _: &str,
        _: &Host,
        _: &ProgressReporter,
    ) -> Result<MachineSpec> {
        Ok(spec)
    }

    fn load(&self, _: &BackendSpec) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(NoneBackend))
    }
}

struct NoneBackend;

#[async_trait]
impl Backend for NoneBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            stop_mode: StopMode::Unmanaged,
            ..Capabilities::default()
        }
    }

    async fn create(&self, _: &SandboxContext, _: MachineSource<'_>) -> Result<()> {
        Ok(())
    }

    async fn connect(&self, sandbox: &SandboxContext) -> Result<Daemon> {
        Err(Reason::Setup
            .because(format!(
                "{} has no sandbox: its profile says `sandbox = false`",
                sandbox.name
            ))
            .hint("create one from another profile"))
    }

    async fn observe(&self, _: &SandboxContext) -> MachineStatus {
        MachineStatus {
            running: Some(true),
            ..MachineStatus::default()
        }
    }

    async fn stop(&self, _: &SandboxContext) -> Result<()> {
        Ok(())
    }

    async fn remove(&self, _: &SandboxContext) -> Result<()> {
        Ok(())
    }
}
