//! The network front ends: the gRPC [`api`], the [`mcp`] server, and the [`client`] that MCP and the command line use.

pub mod api;
pub mod client;
pub mod mcp;
