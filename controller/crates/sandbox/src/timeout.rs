//! Deadlines for waits. Nothing in a sandbox is trusted to answer.

use std::time::Duration;

use sandboxd_proto::{Failure, Reason, Result};

/// Runs `work` for at most `limit`, and then fails with `on_timeout`.
pub async fn with_timeout<T>(
    limit: Duration,
    work: impl Future<Output = T>,
    on_timeout: impl FnOnce() -> Failure,
) -> Result<T> {
    tokio::time::timeout(limit, work)
        .await
        .map_err(|_| on_timeout())
}

/// [`with_timeout`] for a request to a sandbox's daemon.
pub async fn with_daemon_timeout<T>(
    limit: Duration,
    request: impl Future<Output = T>,
) -> Result<T> {
    let no_answer = || Reason::TimedOut.because("the sandbox's daemon does not answer");
    with_timeout(limit, request, no_answer).await
}
