//! The controller: it runs on the host, holds everything worth stealing, and decides what may happen.
//!
//! Imports run downward only:
//!
//! `cli` → `api` → `mcp` → `client`, and `api` → `controller` → `catalog`, `tokens`, `telemetry` → `builtin`, `approvals` →
//! `tool` → `git`, `web` → `sandbox`, `net`, `policy` → `config`, `store`, `secrets` → `who`

mod api;
mod approvals;
mod builtin;
mod catalog;
pub mod cli;
mod client;
mod config;
mod controller;
mod git;
mod home;
mod mcp;
mod net;
mod policy;
mod progress;
mod sandbox;
mod secrets;
mod store;
mod telemetry;
mod tokens;
mod tool;
mod web;
mod who;

/// Locks a mutex. A panic costs one request, so what it poisoned stays in use.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
