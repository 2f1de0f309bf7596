//! A clock that stands still while a sandbox is frozen, so that timeouts count only the time that a command could use.

use std::{future::pending, time::Duration};

use tokio::{
    sync::watch,
    time::{self, Instant},
};

/// A monotonic clock that can be stopped. It starts at zero, running.
pub struct StoppableClock(watch::Sender<State>);

#[derive(Clone, Copy)]
struct State {
    /// The time that had been counted when the clock was last stopped or started.
    counted: Duration,
    /// `None` while the clock is stopped.
    running_since: Option<Instant>,
}

impl State {
    fn now(self) -> Duration {
        self.counted
            + self
                .running_since
                .map_or(Duration::ZERO, |start| start.elapsed())
    }
}

impl Default for StoppableClock {
    fn default() -> Self {
        Self(watch::Sender::new(State {
            counted: Duration::ZERO,
            running_since: Some(Instant::now()),
        }))
    }
}

impl StoppableClock {
    /// How long the clock has been running.
    pub fn now(&self) -> Duration {
        self.0.borrow().now()
    }

    pub fn set_stopped(&self, is_stopped: bool) {
        self.0.send_modify(|state| {
            state.counted = state.now();
            state.running_since = if is_stopped {
                None
            } else {
                Some(Instant::now())
            };
        });
    }

    /// Stops the clock until the guard is dropped. A clock that was already stopped stays so afterwards.
    pub fn stop_briefly(&self) -> StopGuard<'_> {
        let was_stopped = self.0.borrow().running_since.is_none();
        self.set_stopped(true);
        StopGuard {
            clock: self,
            was_stopped,
        }
    }

    /// Returns once [`now`](Self::now) has reached `deadline`.
    pub async fn sleep_until(&self, deadline: Duration) {
        let mut changes = self.0.subscribe();
        loop {
            let state = *changes.borrow_and_update();
            let remaining = deadline.saturating_sub(state.now());
            if remaining.is_zero() {
                return;
            }
            let elapsed = async {
                match state.running_since {
                    Some(_) => time::sleep(remaining).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                () = elapsed => {}
                _ = changes.changed() => {}
            }
        }
    }

    /// Runs `work` for at most `timeout` of this clock's time. Returns `None` if that was not enough.
    pub async fn timeout<T>(&self, timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
        self.timeout_at(self.now().saturating_add(timeout), work)
            .await
    }

    /// Runs `work` until [`now`](Self::now) has reached `deadline`. Returns `None` if that was not enough.
    pub async fn timeout_at<T>(
        &self,
        deadline: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            output = work => Some(output),
            // A busy `work` may use up the task's cooperative budget at each poll, and must not starve its deadline.
            () = tokio::task::coop::unconstrained(self.sleep_until(deadline)) => None,
        }
    }
}

/// Keeps a [`StoppableClock`] stopped.
#[must_use]
pub struct StopGuard<'a> {
    clock: &'a StoppableClock,
    was_stopped: bool,
}

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.clock.set_stopped(self.was_stopped);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT: Duration = Duration::from_millis(1);

    #[tokio::test]
    async fn a_timeout_waits_for_a_stopped_clock_to_start() {
        let clock = StoppableClock::default();
        let stopped = clock.stop_briefly();
        let mut waiting = std::pin::pin!(clock.timeout(SHORT, pending::<()>()));
        assert!(time::timeout(20 * SHORT, &mut waiting).await.is_err());
        drop(stopped);
        assert_eq!(waiting.await, None);
    }

    #[tokio::test]
    async fn a_brief_stop_does_not_start_a_stopped_clock() {
        let clock = StoppableClock::default();
        clock.set_stopped(true);
        let before = clock.now();
        drop(clock.stop_briefly());
        assert_eq!(clock.now(), before);
    }

    #[tokio::test]
    async fn work_that_is_always_ready_still_times_out() {
        let busy = async {
            loop {
                tokio::task::coop::consume_budget().await;
            }
        };
        assert_eq!(
            StoppableClock::default().timeout::<()>(SHORT, busy).await,
            None
        );
    }
}
