//! Times and IDs.

use std::time::SystemTime;

use sandboxd_proto::{Reason, Result};

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis() as i64
}

/// No time lies more than a century ahead, so every one can be shown and waited for.
pub fn later(now_ms: i64, by_ms: u64) -> i64 {
    now_ms + by_ms.min(100 * 365 * 24 * 3600 * 1000) as i64
}

/// `length` random bytes, in hex.
pub fn new_id(length: usize) -> Result<String> {
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes)
        .map_err(|error| Reason::Internal.because(format!("cannot make an ID: {error}")))?;
    Ok(hex::encode(bytes))
}
