//! The controller's resources on the host. This crate knows nothing of sandboxes' backends or of tools.
//!
//! [`home::Home`] locates the configuration and the state directory. In that directory, the [`store::Store`] holds sandboxes
//! and the history of calls, and the [`secrets::Vault`] holds each team's secrets. A team's [`secrets::Redactor`] removes
//! those secrets from results, and a [`store::Recorder`] applies it to all text that goes into the history. A
//! [`principal::Principal`] is whoever makes a request, and limits what a lookup in the store finds.
//!
//! The other modules are the guarded ways in which the controller handles what it cannot trust:
//!
//! - [`net`] makes outbound connections, and refuses private addresses.
//! - [`http_server`] serves the connections of clients.
//! - [`git`] runs the host's git without the user's configuration or hooks.
//! - [`worker`] parses hostile input in a separate process.
//! - [`directory`] inspects a host directory that is shared with a sandbox.

pub mod directory;
pub mod docker_login;
pub mod git;
pub mod home;
pub mod http_server;
pub mod id;
pub mod keyed_locks;
pub mod net;
pub mod principal;
pub mod progress;
pub mod secrets;
pub mod store;
pub mod time;
pub mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

use sandboxd_proto::{Reason, Result};

/// Runs `work` on the thread pool for blocking calls. A panic in it becomes an internal error.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Reason::Internal.because(error.to_string()))?
}

/// Locks a mutex, even a poisoned one: a panic should cost one request, and not every later one.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
