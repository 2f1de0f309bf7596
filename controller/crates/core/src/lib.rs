//! The controller's core: a complete service that the front ends call.
//!
//! A [`controller::Controller`] owns one state folder. It gives each sandbox a [`catalog`] of tools, runs every call on one
//! path, and holds the calls that wait in [`approvals`].

pub mod approvals;
pub mod catalog;
pub mod controller;
pub mod telemetry;
pub mod tokens;
