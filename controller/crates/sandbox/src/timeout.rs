//! Deadlines for waits. Nothing in a sandbox is trusted to answer.

use std::time::Duration;

use futures_util::FutureExt;
use sandboxd_proto::{Reason, Result};

use crate::Sandbox;

/// Which time counts toward a timeout.
#[derive(Clone, Copy)]
pub enum Clock<'a> {
    Real,
    /// Time in which this sandbox is paused does not count.
    Sandbox(&'a Sandbox),
}

/// Runs `work`. If that takes longer than `timeout`, drops it and fails with the error of `timed_out`.
pub async fn with_timeout<T, E>(
    clock: Clock<'_>,
    timeout: Duration,
    work: impl Future<Output = Result<T, E>>,
    timed_out: impl FnOnce() -> E,
) -> Result<T, E> {
    let finished = match clock {
        Clock::Real => tokio::time::timeout(timeout, work).await.ok(),
        Clock::Sandbox(sandbox) => sandbox.clock.timeout(timeout, work).await,
    };
    match finished {
        Some(result) => result,
        None => Err(timed_out()),
    }
}

/// [`with_timeout`] for a request to a sandbox's daemon.
pub async fn with_daemon_timeout<T>(
    timeout: Duration,
    request: impl Future<Output = T>,
) -> Result<T> {
    let no_answer = || Reason::TimedOut.because("the sandbox's daemon does not answer");
    with_timeout(Clock::Real, timeout, request.map(Ok), no_answer).await
}
