//! The timeout around a step of a call.

use std::time::Duration;

use sandboxctl_sandbox::Sandbox;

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
