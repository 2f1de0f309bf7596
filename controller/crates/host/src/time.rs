//! Timestamps, in milliseconds since 1970.

use std::time::SystemTime;

const CENTURY_MS: u64 = 100 * 365 * 24 * 3600 * 1000;

/// The current time, in milliseconds since 1970.
pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis() as i64
}

/// Adds a duration to a timestamp. The duration is capped at a century, so the result can be formatted and waited for.
pub fn add_ms(timestamp_ms: i64, duration_ms: u64) -> i64 {
    timestamp_ms + duration_ms.min(CENTURY_MS) as i64
}
