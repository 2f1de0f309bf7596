//! Gives AI agents real tools in a sandbox, and none of the keys. This is the `sandboxctl` program's own core, in process.
//!
#![doc = include_str!("../../docs/guides/library.md")]
#![warn(missing_docs)]

mod backends;
mod library;

pub use reqwest;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use sandboxctl_cli as cli;
pub use sandboxctl_config::{Mode, SelectionMode, ToolExposure, ToolSafety};
pub use sandboxctl_macros::tool;
pub use sandboxctl_tools::tool::{
    CellProcess, CodeModeHost, CommandHost, DynamicToolProvider, FunctionTool, ToolDefinition,
};
pub use sandboxd_proto::{Failure as Error, Reason, controller::Approval};
pub use schemars;
pub use serde;
pub use serde_json;
/// For implementing [`DynamicToolProvider`] and [`CodeModeHost`].
pub use tonic::async_trait;

#[doc(hidden)]
pub use self::backends::backends;
pub use self::library::{
    CallOptions, DeclaredTools, ModelEndpoint, ToolOutput, ToolSource, Tools, ToolsBuildError,
    ToolsBuilder, WebSearch, WorkspaceTools,
};

/// What [`macro@tool`] runs a blocking function with.
#[doc(hidden)]
pub async fn unblocked<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
}
