//! Fills a pod's volumes. Each step may be run again.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use sandboxd_archive::{copy_tree, remove_tree};
use sandboxd_proto::{Failure, Reason, Result};

use crate::users::User;

/// Copies this program into a folder, and makes the missing ones of `folders`. The node would make those as root.
pub(super) fn install(into: &Path, folders: &[&str]) -> Result<()> {
    fs::copy("/proc/self/exe", into.join("sandboxd")).map_err(|error| Failure::io("copy the daemon", error))?;
    // It will hold the socket of a daemon that is root, and only then can this succeed.
    let _ = into.parent().map(set_plain_mode);
    let mut missing = folders.iter().map(Path::new).filter(|folder| !folder.exists());
    missing.try_for_each(|folder| fs::create_dir_all(folder).and_then(|()| set_plain_mode(folder)).map_err(unwritable))
}

/// Makes `to` a copy of what the image has in `from`, unless an earlier pod has.
pub(super) fn seed(user: &str, from: &Path, to: &Path) -> Result<()> {
    if to.exists() {
        return Ok(());
    }
    let owner =
        nix::unistd::geteuid().is_root().then(|| User::find(user)).transpose()?.map(|user| (user.uid, user.gid));
    let draft = to.with_extension("draft");
    fs::create_dir_all(to.parent().unwrap_or(to)).and_then(|()| remove_tree(&draft)).map_err(unwritable)?;
    fs::canonicalize(from).and_then(|from| copy_tree(&from, &draft, owner, u64::MAX)).map_err(|error| {
        Reason::Setup
            .because(format!("cannot copy the image's {} to the pod's volume: {error}", from.display()))
            .hint("choose another working_directory, or set `kubernetes.allow_root` for files that only root can read")
    })?;
    fs::rename(draft, to).map_err(unwritable)
}

/// A volume's root hands its setgid bit down.
fn set_plain_mode(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o755))
}

fn unwritable(error: io::Error) -> Failure {
    Reason::Setup
        .because(format!("cannot write to the pod's volume: {error}"))
        .hint("use a storage class that honours fsGroup")
}
