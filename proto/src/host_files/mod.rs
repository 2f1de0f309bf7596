//! Which files of a host folder a sandbox must not read, and which it must not change.
//!
//! [`names`] is the list. It has two classes: credential files, and files that the host runs without the user choosing to.
//! [`Rules`] combines the list with what the controller found in one folder. The controller judges tool calls by those
//! rules, and the daemon judges system calls by them.

pub mod names;
mod rules;

use std::{fs::Metadata, os::unix::fs::MetadataExt};

pub use rules::{Protection, Rules};

/// The modification time by which the daemon and the controller recognise a file that the sandbox wrote. A folder has none.
pub fn modified_ns(metadata: &Metadata) -> Option<i64> {
    let nanoseconds = metadata.mtime().wrapping_mul(1_000_000_000).wrapping_add(metadata.mtime_nsec());
    (!metadata.is_dir()).then_some(nanoseconds)
}
