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

/// Further connections wait until one ends.
const MAX_CONNECTIONS: usize = 256;
/// One member of a group cannot take all of these.
const MAX_INCOMING: usize = 2 * MAX_CONNECTIONS;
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
    /// A refusal beyond this is only counted, and no approval is asked for.
    pub(super) refused: RateLimit,
    pub(super) unrecorded_refusals: AtomicU64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_slots: Arc::new(Semaphore::new(MAX_REQUESTS)),
            connection_slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            incoming_slots: Arc::new(Semaphore::new(MAX_INCOMING)),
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
    /// Keeps those that wait in order.
    queue: tokio::sync::Mutex<()>,
}

impl RateLimit {
    fn new(per_second: u32, burst: u32) -> Self {
        let interval = Duration::from_secs(1) / per_second;
        Self {
            interval,
            capacity: interval * burst,
            full_at: Mutex::new(Instant::now()),
            queue: Default::default(),
        }
    }

    /// Takes a token when one is due. A caller that gives up takes none.
    pub(super) async fn wait(&self) {
        let _turn = self.queue.lock().await;
        while let Err(delay) = self.take(Instant::now()) {
            time::sleep(delay).await;
        }
    }

    pub(super) fn try_take(&self) -> bool {
        self.take(Instant::now()).is_ok()
    }

    /// Fails with the time until the next token is due.
    fn take(&self, now: Instant) -> Result<(), Duration> {
        let mut full_at = lock(&self.full_at);
        let next_full_at = now.max(*full_at) + self.interval;
        let delay = (next_full_at - now).saturating_sub(self.capacity);
        if !delay.is_zero() {
            return Err(delay);
        }
        *full_at = next_full_at;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_at_once_and_the_rest_at_the_rate() {
        let limit = RateLimit::new(10, 3);
        let start = Instant::now();
        let count_at = |ms| {
            let now = start + Duration::from_millis(ms);
            (0..100).filter(|_| limit.take(now).is_ok()).count()
        };
        assert_eq!([0, 99, 100, 300, 60_000].map(count_at), [3, 0, 1, 2, 3]);
    }
}
