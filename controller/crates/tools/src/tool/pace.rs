//! A limit on how often a tool is called.

use std::{
    collections::VecDeque,
    sync::Mutex,
    time::{Duration, Instant},
};

use sandboxctl_config::Rate;
use sandboxctl_host::lock;
use sandboxd_proto::{Reason, Result};

/// It counts the calls of all sandboxes and teams together, as the service behind it does.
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

    pub(super) fn admit(&self, now: Instant) -> Result<()> {
        let (Rate { calls, per }, mut recent) = (self.rate, lock(&self.recent));
        while recent.pop_front_if(|call| now - *call >= per).is_some() {}
        let Some(oldest) = recent.front().filter(|_| recent.len() >= calls) else {
            recent.push_back(now);
            return Ok(());
        };
        let wait = Duration::from_secs((per - (now - *oldest)).as_secs() + 1);
        let [per, wait] = [per, wait].map(humantime::format_duration);
        Err(Reason::RateLimited
            .because(format!(
                "this tool's limit is {} in {per}",
                super::count(calls as u64, "call", "calls")
            ))
            .hint(format!("nothing was done; try again in {wait}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_slides_and_a_refused_call_does_not_count() {
        let (pace, start) = (
            RateLimiter::new("2/min".to_owned().try_into().unwrap()),
            Instant::now(),
        );
        let admitted = [0, 30, 59, 60, 61, 90]
            .map(|second| pace.admit(start + Duration::from_secs(second)).is_ok());
        assert_eq!(admitted, [true, true, false, true, false, true]);
    }
}
