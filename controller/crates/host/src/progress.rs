//! Tells whoever waits how far a long transfer has come.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use sandboxd_proto::controller::Progress;

use crate::lock;

const EVERY: Duration = Duration::from_millis(100);

/// It passes on ten reports a second at most, and none at all for a transfer that is over at once.
#[derive(Clone)]
pub struct ProgressReporter {
    tell: Arc<dyn Fn(Progress) + Send + Sync>,
    last: Arc<Mutex<Instant>>,
}

impl ProgressReporter {
    pub fn new(tell: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self {
            tell: Arc::new(tell),
            last: Arc::new(Mutex::new(Instant::now())),
        }
    }

    /// A `total` of 0 is not known.
    pub fn bytes(&self, action: &str, done: u64, total: u64) {
        self.report(action, done, total, true);
    }

    pub fn items(&self, action: &str, done: u64, total: u64) {
        self.report(action, done, total, false);
    }

    /// For the start of something that the user should hear of even without a terminal.
    pub fn announce(&self, action: &str) {
        (self.tell)(Progress {
            action: action.into(),
            announcement: true,
            ..Default::default()
        });
    }

    fn report(&self, action: &str, done: u64, total: u64, in_bytes: bool) {
        let mut last = lock(&self.last);
        if last.elapsed() >= EVERY {
            *last = Instant::now();
            (self.tell)(Progress {
                action: action.into(),
                done,
                total,
                in_bytes,
                announcement: false,
            });
        }
    }
}
