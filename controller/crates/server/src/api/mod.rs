//! The controller's gRPC API.
//!
//! `server` accepts connections, `connection` finds out who each request is from, and `access` refuses early what that
//! principal may not do. The `handlers` then pass each request to the core's [`Service`](sandboxctl_core::service::Service).

mod access;
mod connection;
mod handlers;
mod server;
mod tcp;

pub use self::{server::Listener, tcp::Port};
