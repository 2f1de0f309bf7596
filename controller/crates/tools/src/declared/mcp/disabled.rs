//! Replaces the type `mcp` in a build without that cargo feature. No [`Server`] can exist, so only its constructor runs.

use std::sync::Arc;

use sandboxd_proto::Result;

use super::build::ToolTable;
use crate::tool::{CallLimits, CustomTool, ToolServices};

pub(super) enum Server {}

impl Server {
    pub(super) fn new(table: &ToolTable<'_>, _: CallLimits) -> Result<Self> {
        Err(table.setup_error(
            "type",
            "is an MCP server, and this build lacks the cargo feature `mcp`",
            "rebuild sandboxctl with `--features mcp`",
        ))
    }

    pub(super) fn is_in_sandbox(&self) -> bool {
        match *self {}
    }

    pub(super) fn check_setup(&self, _: &ToolServices) -> Result<()> {
        match *self {}
    }

    pub(super) fn placeholder_tool(&self, _: &str) -> Option<Arc<CustomTool>> {
        match *self {}
    }
}

pub(super) struct Session {
    pub server: Arc<Server>,
}

impl Session {
    pub(super) fn new(server: Arc<Server>) -> Arc<Self> {
        Arc::new(Self { server })
    }

    pub(super) async fn tools(&self, _: &ToolServices) -> Result<Vec<Arc<CustomTool>>> {
        match *self.server {}
    }
}
