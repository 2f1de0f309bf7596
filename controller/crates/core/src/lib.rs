//! The controller's core: a complete service that the front ends call.
//!
//! A [`controller::Controller`] owns one state directory: the store, the vault, the sandboxes and the pending [`approvals`].
//! The controller gives each sandbox a [`catalog`] of tools, and runs every tool call on one path.
//!
//! A front end opens a controller, wraps it in a [`service::Service`], and does everything else through that. Each method
//! of the service takes a principal and checks its role, so no front end can skip that. The core also writes the history,
//! and decides when a controller stops.
//! [`tokens`] turn a bearer token into a principal, and [`telemetry`] derives logs, metrics and traces from the history.

pub mod approvals;
pub mod catalog;
pub mod controller;
pub mod service;
pub mod telemetry;
pub mod tokens;
