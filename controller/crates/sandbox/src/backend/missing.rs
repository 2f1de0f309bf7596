//! Stands in for a stored sandbox's backend when the program was built without it.

use sandboxd_proto::{Failure, Reason, Result};

use super::{
    Backend, Capabilities, Host, MachineSource, MachineStatus, SandboxContext, async_trait,
};
use crate::Daemon;

pub(super) fn not_built_in(name: &str) -> Failure {
    Reason::Setup
        .because(format!("this build of sandboxctl has no {name} backend"))
        .hint(format!("use a build with the cargo feature `{name}`"))
}

/// Fails every operation, `remove` included, so the sandbox stays whole for a build that has its backend.
pub(super) struct MissingBackend(pub Failure);

#[async_trait]
impl Backend for MissingBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    async fn create(&self, _: &SandboxContext, _: MachineSource<'_>) -> Result<()> {
        Err(self.0.clone())
    }

    async fn connect(&self, _: &SandboxContext) -> Result<Daemon> {
        Err(self.0.clone())
    }

    async fn observe(&self, _: &SandboxContext) -> MachineStatus {
        MachineStatus::default()
    }

    async fn stop(&self, _: &SandboxContext) -> Result<()> {
        Err(self.0.clone())
    }

    async fn remove(&self, _: &SandboxContext) -> Result<()> {
        Err(self.0.clone())
    }

    async fn validate_lifetimes(
        &self,
        _: &SandboxContext,
        _: Option<u64>,
        _: Option<i64>,
    ) -> Result<()> {
        Err(self.0.clone())
    }

    async fn remove_snapshot(&self, _: &Host, _: &str) -> Result<()> {
        Err(self.0.clone())
    }
}
