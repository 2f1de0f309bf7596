//! What the controller keeps and does on the host, below any sandbox or tool.
//!
//! [`home::Home`] names the state folder. In it, the [`store`] holds sandboxes and the history, and [`secrets`] holds the
//! values that every result is redacted for. [`net`] makes every outbound connection, behind an address guard. A
//! [`principal`] is whoever makes a request.

pub mod folder;
pub mod git;
pub mod home;
pub mod net;
pub mod principal;
pub mod progress;
pub mod secrets;
pub mod stamp;
pub mod store;
pub mod worker;

use sandboxd_proto::{Reason, Result};

/// Does work that blocks on a thread that may.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Reason::Internal.because(error.to_string()))?
}

/// Locks a mutex. A panic costs one request, so what it poisoned stays in use.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
