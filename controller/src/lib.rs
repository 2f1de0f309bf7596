//! The controller: it runs on the host, holds everything worth stealing, and decides what may happen.
//!
//! Imports run downward only:
//!
//! `cli` → `api` → `controller` → `catalog` → `builtin`, `approvals` → `tool` → `git`, `web` → `sandbox`, `net`, `policy` → `config`, `store`, `secrets`

mod api;
mod approvals;
mod builtin;
mod catalog;
pub mod cli;
mod config;
mod controller;
mod git;
mod home;
mod net;
mod policy;
mod progress;
mod sandbox;
mod secrets;
mod store;
mod tool;
mod web;

/// Locks a mutex. A panic costs one request, so what it poisoned stays in use.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
