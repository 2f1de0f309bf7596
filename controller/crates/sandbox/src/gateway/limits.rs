//! Bounds what one sandbox's network can cost the controller, so that a flood slows only that sandbox.

use std::{
    sync::{Arc, Mutex, atomic::AtomicU64},
    time::Duration,
};

use sandboxctl_host::lock;
use tokio::{
    sync::Semaphore,
    time::{self, Instant},
};

/// Further connections wait until one ends. It applies to each direction.
const MAX_CONNECTIONS: usize = 256;
/// More than a daemon announces at once, so that connections that wait do not hold up lookups.
const MAX_REQUESTS: usize = 2048;

pub(crate) struct Limits {
    /// Lookups and connections that are being served or that wait.
    pub(super) request_slots: Arc<Semaphore>,
    pub(super) connection_slots: Arc<Semaphore>,
    /// Connections from the sandbox's group.
    pub(crate) incoming_slots: Arc<Semaphore>,
    /// Bounds the controller's CPU time.
    pub(super) requests: RateLimit,
    /// Bounds the growth of the history. All that is allowed is recorded, so a request beyond this waits.
    pub(super) allowed: RateLimit,
    /// A refusal beyond this is only counted.
    pub(super) refused: RateLimit,
    pub(super) unrecorded_refusals: AtomicU64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_slots: Arc::new(Semaphore::new(MAX_REQUESTS)),
            connection_slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            incoming_slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            requests: RateLimit::new(2000, 10_000),
            allowed: RateLimit::new(200, 10_000),
            refused: RateLimit::new(1, 200),
            unrecorded_refusals: AtomicU64::new(0),
        }
    }
}

/// A token bucket.
pub(super) struct RateLimit {
    interval: Duration,
    /// How long an empty bucket takes to fill.
    capacity: Duration,
    full_at: Mutex<Instant>,
}

impl RateLimit {
    fn new(per_second: u32, burst: u32) -> Self {
        let interval = Duration::from_secs(1) / per_second;
        Self {
            interval,
            capacity: interval * burst,
            full_at: Mutex::new(Instant::now()),
        }
    }

    pub(super) async fn wait(&self) {
        let delay = self.take(Instant::now(), Duration::MAX).unwrap_or_default();
        if !delay.is_zero() {
            time::sleep(delay).await;
        }
    }

    pub(super) fn try_take(&self) -> bool {
        self.take(Instant::now(), Duration::ZERO).is_some()
    }

    /// Takes the next token, and returns the time until it is due. Takes none if that is over `max_delay`.
    fn take(&self, now: Instant, max_delay: Duration) -> Option<Duration> {
        let mut full_at = lock(&self.full_at);
        let next_full_at = now.max(*full_at) + self.interval;
        let delay = (next_full_at - now).saturating_sub(self.capacity);
        if delay > max_delay {
            return None;
        }
        *full_at = next_full_at;
        Some(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_at_once_and_the_rest_at_the_rate() {
        let limit = RateLimit::new(10, 3);
        let now = Instant::now();
        let delays = |at| [(); 5].map(|()| limit.take(at, Duration::MAX).unwrap().as_millis());
        assert_eq!(delays(now), [0, 0, 0, 100, 200]);
        assert_eq!(limit.take(now, Duration::ZERO), None);
        assert_eq!(delays(now + Duration::from_secs(60)), [0, 0, 0, 100, 200]);
    }
}
