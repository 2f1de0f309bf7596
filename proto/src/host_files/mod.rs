//! Which files of a host directory a sandbox must not read, and which it must not change.
//!
//! [`names`] is the list. It has two classes: credential files, and files that the host runs without the user choosing to.
//! [`Rules`] combines the list with what the controller found in one directory. The controller judges tool calls by those
//! rules, and the daemon judges system calls by them.

pub mod names;
mod rules;

use std::{fs::Metadata, time::UNIX_EPOCH};

pub use rules::{Protection, Rules};

/// What a sandbox reads in place of a withheld file. Most formats of credential files take it for a comment.
pub const PLACEHOLDER: &str =
    "# sandboxd withholds this file of the host. An operator can share it with --share.\n";

/// A larger file counts as the user's even if the sandbox wrote it.
pub const MAX_OWN_FILE_BYTES: u64 = 4 << 20;

/// A settings directory with this many entries counts as the user's.
pub const MAX_OWN_SETTINGS_ENTRIES: usize = 256;

/// When a file was made, which tells it from an earlier one with the same inode number. Zero where that is not recorded.
pub fn birth_ns(metadata: &Metadata) -> i64 {
    let since_epoch = metadata
        .created()
        .ok()
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    since_epoch.map_or(0, |duration| duration.as_nanos() as i64)
}
