//! Random IDs.

use sandboxd_proto::{Reason, Result};

/// Returns `length` random bytes, in hex.
pub fn new_id(length: usize) -> Result<String> {
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes)
        .map_err(|error| Reason::Internal.because(format!("cannot make an ID: {error}")))?;
    Ok(hex::encode(bytes))
}
