//! Reports the progress of a long transfer to the client that waits for it.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use sandboxd_proto::controller::Progress;

use crate::lock;

const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// Forwards at most ten reports a second, and none for a transfer that ends within the first interval.
#[derive(Clone)]
pub struct ProgressReporter {
    send: Arc<dyn Fn(Progress) + Send + Sync>,
    last_report: Arc<Mutex<Instant>>,
}

impl ProgressReporter {
    pub fn new(send: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self {
            send: Arc::new(send),
            last_report: Arc::new(Mutex::new(Instant::now())),
        }
    }

    /// Reports a count of bytes. A `total` of 0 means that the total is unknown.
    pub fn bytes(&self, action: &str, done: u64, total: u64) {
        self.report(action, done, total, true);
    }

    /// Reports a count of items, such as files or objects.
    pub fn items(&self, action: &str, done: u64, total: u64) {
        self.report(action, done, total, false);
    }

    /// Reports the start of a step that the user should see even without a terminal. This is not rate limited.
    pub fn announce(&self, action: &str) {
        (self.send)(Progress {
            action: action.into(),
            announcement: true,
            ..Default::default()
        });
    }

    fn report(&self, action: &str, done: u64, total: u64, in_bytes: bool) {
        let mut last_report = lock(&self.last_report);
        if last_report.elapsed() >= MIN_INTERVAL {
            *last_report = Instant::now();
            (self.send)(Progress {
                action: action.into(),
                done,
                total,
                in_bytes,
                announcement: false,
            });
        }
    }
}
