//! When to try a registry again, and when to give up on it.

use std::time::Duration;

use sandboxd_proto::{Failure, Reason, Result};

/// The delays add up to 3 seconds, so that a registry that cannot be reached at all is soon reported.
const DOCUMENT_RETRIES: u32 = 4;
/// The delays add up to 50 seconds, so that a long download outlasts a short outage.
const LAYER_RETRIES: u32 = 8;
const FIRST_DELAY: Duration = Duration::from_millis(200);
/// A registry that asks for a longer wait is not waited for.
const MAX_DELAY: Duration = Duration::from_secs(30);
/// The time for a request with its redirects and its token, or for the body of a document.
const DEADLINE: Duration = Duration::from_secs(120);

/// Counts the failures in a row.
pub(super) struct Retries {
    made: u32,
    limit: u32,
}

impl Retries {
    pub(super) const FOR_DOCUMENT: Self = Self {
        made: 0,
        limit: DOCUMENT_RETRIES,
    };
    pub(super) const FOR_LAYER: Self = Self {
        made: 0,
        limit: LAYER_RETRIES,
    };

    /// Waits until the next attempt is due. Returns `failure` if there is to be none.
    pub(super) async fn wait(
        &mut self,
        failure: Failure,
        requested: Option<Duration>,
    ) -> Result<()> {
        let delay = requested.unwrap_or(FIRST_DELAY * 2_u32.pow(self.made));
        if !failure.reason.retryable() || self.made == self.limit || delay > MAX_DELAY {
            return Err(failure);
        }
        self.made += 1;
        tokio::time::sleep(delay).await;
        Ok(())
    }
}

pub(super) async fn with_deadline<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(DEADLINE, step)
        .await
        .map_err(|_| stalled())?
}

pub(super) fn stalled() -> Failure {
    Reason::TimedOut
        .because("the registry has stalled")
        .hint("try again")
}
