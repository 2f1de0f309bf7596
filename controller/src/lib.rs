//! Gives AI agents real tools in a sandbox, and none of the keys. This is the `sandboxctl` program's own core, in process.
//!
#![doc = include_str!("../../docs/library.md")]
#![warn(missing_docs)]

// Imports run downward only: see docs/architecture.md.
mod apart;
mod api;
mod approvals;
mod builtin;
mod catalog;
#[doc(hidden)]
pub mod cli;
mod client;
mod config;
mod controller;
mod corpus;
mod declared;
mod folder;
mod git;
mod home;
mod library;
mod mcp;
mod model;
mod net;
mod policy;
mod progress;
mod rank;
mod sandbox;
mod secrets;
mod stamp;
mod store;
mod telemetry;
mod tokens;
mod tool;
mod web;
mod who;

pub use sandboxctl_macros::tool;
pub use sandboxd_proto::{Failure as Error, Reason, controller::Approval};
/// For implementing [`DynamicToolProvider`] and [`CodeModeHost`].
pub use tonic::async_trait;
pub use {reqwest, schemars, serde, serde_json};

pub use self::{
    catalog::{ToolSource, ToolsBuildError, ToolsBuilder},
    config::{Mode, SelectionMode, ToolExposure, ToolSafety},
    library::{CallOptions, DeclaredTools, ModelEndpoint, ToolOutput, Tools, WebSearch, WorkspaceTools},
    tool::{CellProcess, CodeModeHost, CommandHost, DynamicToolProvider, FunctionTool, ToolDefinition},
};

/// What [`macro@tool`] runs a blocking function with.
#[doc(hidden)]
pub async fn unblocked<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
}

/// Does work that blocks on a thread that may.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Reason::Internal.because(error.to_string()))?
}

/// Locks a mutex. A panic costs one request, so what it poisoned stays in use.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
