//! The labels of sandboxes and snapshots.

use std::collections::BTreeMap;

use sandboxd_proto::{Reason, Result};

const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 256;

pub(crate) fn validate(labels: &BTreeMap<String, String>) -> Result<()> {
    let are_valid = labels.iter().all(|(name, value)| is_valid(name, value));
    if are_valid && labels.len() <= MAX_LABELS {
        return Ok(());
    }
    Err(Reason::InvalidInput
        .because("a label has no name, has `=` in its name, or is past a limit")
        .hint(format!(
            "give up to {MAX_LABELS}, with names and values of up to {MAX_LABEL_BYTES} bytes"
        )))
}

fn is_valid(name: &str, value: &str) -> bool {
    !name.is_empty()
        && !name.contains('=')
        && name.len() <= MAX_LABEL_BYTES
        && value.len() <= MAX_LABEL_BYTES
}

/// `selector` is NAME=VALUE, or NAME for any value.
pub(crate) fn matches(labels: &BTreeMap<String, String>, selector: &str) -> bool {
    match selector.split_once('=') {
        Some((name, value)) => labels.get(name).is_some_and(|own| own == value),
        None => labels.contains_key(selector),
    }
}
