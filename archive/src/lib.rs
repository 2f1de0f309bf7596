//! Moves trees of files across a trust boundary, as tar streams. The daemon and the host both use it.
//!
//! A [`Packer`] writes a stream. [`Staged::unpack`] reads one, as hostile input, into a hidden directory, and
//! [`Staged::commit`] moves it into place. Both block, and [`channel`] joins them to async code. [`copy_tree`] and
//! [`remove_tree`] work on a sandbox's own directories from the host.

pub mod channel;
mod copy;
mod disk;
mod exclude;
mod merge;
mod pack;
mod remove;
mod unpack;

use std::{io, path::Path};

pub use copy::{copy_content, copy_tree};
pub use disk::{DiskSpace, Supply, has_disk_space};
pub use merge::SplitLinks;
pub use pack::{Packer, item_name};
pub use remove::{list_names, remove_tree};
pub use unpack::Staged;

/// The bytes that each entry counts toward a limit, in addition to its content.
const ENTRY_COST: u64 = 4096;
/// How deeply directories may be nested.
pub const MAX_DEPTH: usize = 256;

/// Adds the path that an error is about.
fn with_path(path: &Path, error: impl Into<io::Error>) -> io::Error {
    let error = error.into();
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
