//! Stands in for the backend of a profile with `sandbox = false`. Only tools that run on the host work.

use sandboxd_proto::{Reason, Result};

use super::{
    Backend, Capabilities, MachineSource, MachineStatus, SandboxContext, StopMode, async_trait,
};
use crate::Daemon;

pub(super) struct NoMachine;

#[async_trait]
impl Backend for NoMachine {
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
