//! Sources of tools that may change while a sandbox lives.

use std::sync::Arc;

use sandboxd_proto::Failure;

use super::{CustomTool, ToolServices};

#[tonic::async_trait]
pub trait Provider: Send + Sync {
    /// Adds the provider's current tools to `provided`. If only one is `requested`, the others may be left out.
    async fn provide(
        &self,
        requested: Option<&str>,
        services: &ToolServices,
        provided: &mut ProvidedTools,
    );
}

#[derive(Default)]
pub struct ProvidedTools {
    pub tools: Vec<Arc<CustomTool>>,
    /// Why some tools are missing.
    pub problems: Vec<Failure>,
    /// Some tools can be listed only once a sandbox runs.
    pub needs_sandbox: bool,
}
