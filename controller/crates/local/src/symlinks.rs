//! Follows a chain of symbolic links one step at a time.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// Returns `start`, and then each path that it leads through.
pub(crate) fn chain(start: PathBuf) -> impl Iterator<Item = PathBuf> {
    std::iter::successors(Some(start), |link| target(link)).take(MAX_LINKS)
}

fn target(link: &Path) -> Option<PathBuf> {
    let directory = link.parent()?;
    let target = fs::read_link(link).ok()?;
    Some(directory.join(target))
}
