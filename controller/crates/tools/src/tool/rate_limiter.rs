//! A limit on how often a tool is called.

use std::{
    collections::VecDeque,
    sync::Mutex,
    time::{Duration, Instant},
};

use humantime::format_duration;
use sandboxctl_config::Rate;
use sandboxctl_host::lock;
use sandboxd_proto::{Reason, Result};

/// A sliding window. It counts the calls of all sandboxes and teams together, as the service behind the tool does.
pub struct RateLimiter {
    rate: Rate,
    recent: Mutex<VecDeque<Instant>>,
}

impl RateLimiter {
    pub fn new(rate: Rate) -> Self {
        Self {
            rate,
            recent: Mutex::default(),
        }
    }

    /// Counts a call, or fails if the limit is reached.
    pub(super) fn admit(&self, now: Instant) -> Result<()> {
        let Rate { calls, per } = self.rate;
        let mut recent = lock(&self.recent);
        while recent.front().is_some_and(|call| now - *call >= per) {
            recent.pop_front();
        }
        if recent.len() >= calls
            && let Some(oldest) = recent.front()
        {
            let wait = Duration::from_secs((per - (now - *oldest)).as_secs() + 1);
            return Err(Reason::RateLimited
                .because(format!(
                    "this tool's limit is {} in {}",
                    super::count(calls as u64, "call", "calls"),
                    format_duration(per)
                ))
                .hint(format!(
                    "nothing was done; try again in {}",
                    format_duration(wait)
                )));
        }
        recent.push_back(now);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_slides_and_a_refused_call_does_not_count() {
        let limiter = RateLimiter::new("2/min".to_owned().try_into().unwrap());
        let start = Instant::now();
        let admitted = [0, 30, 59, 60, 61, 90]
            .map(|second| limiter.admit(start + Duration::from_secs(second)).is_ok());
        assert_eq!(admitted, [true, true, false, true, false, true]);
    }
}
