//! Timestamps and random IDs.

use std::time::SystemTime;

use sandboxd_proto::{Reason, Result};

const CENTURY_MS: u64 = 100 * 365 * 24 * 3600 * 1000;

/// The current time, in milliseconds since 1970.
pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis() as i64
}

/// Adds a duration to a timestamp. The duration is capped at a century, so the result can be formatted and waited for.
pub fn later(now_ms: i64, by_ms: u64) -> i64 {
    now_ms + by_ms.min(CENTURY_MS) as i64
}

/// Returns `length` random bytes, in hex.
pub fn new_id(length: usize) -> Result<String> {
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes)
        .map_err(|error| Reason::Internal.because(format!("cannot make an ID: {error}")))?;
    Ok(hex::encode(bytes))
}
