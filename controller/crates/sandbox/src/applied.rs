//! Passes the record of `sandboxctl apply` on to snapshots and forks, whose changes include those already applied.

use std::{fs, io, path::Path};

use crate::host::{Host, blocking_io};

impl Host {
    /// `from` and `to` are IDs of sandboxes or snapshots. Without the record, `apply` merely finds more conflicts.
    pub(crate) async fn inherit_applied(&self, from: &str, to: &str) {
        let (from, to) = (self.home.applied(from), self.home.applied(to));
        if !from.exists() {
            return;
        }
        let link = move || link_tree(&from, &to).or_else(|_| sandboxd_archive::remove_tree(&to));
        if let Err(error) = blocking_io(link).await {
            tracing::warn!("a partial record of applied changes was not removed: {error}");
        }
    }
}

/// The record's files are replaced and never changed, so they can be shared.
fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            link_tree(&entry.path(), &target)?;
        } else {
            fs::hard_link(entry.path(), target)?;
        }
    }
    Ok(())
}
