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

/// Copies this program to `into`, with the ID of the sandbox's own `directory`. A new directory gets a new ID.
pub(super) fn install(into: &Path, directory: Option<&&str>) -> Result<()> {
    fs::copy("/proc/self/exe", into.join("sandboxd"))
        .map_err(|error| Failure::io("copy the daemon", error))?;
    // The parent will hold the socket of a daemon that runs as root. For any other user this fails, which is harmless.
    if let Some(parent) = into.parent() {
        let _ = set_plain_mode(parent);
    }
    let Some(directory) = directory.map(Path::new) else {
        return Ok(());
    };
    let file = directory.join("id");
    let mut id = [0; 8];
    getrandom::fill(&mut id).map_err(|error| Reason::Internal.because(error.to_string()))?;
    let write_id = || {
        if fs::read(&file).unwrap_or_default().is_empty() {
            fs::create_dir_all(directory)?;
            fs::write(&file, hex::encode(id))?;
            fs::File::open(&file)?.sync_all()?;
        }
        fs::write(into.join("volume-id"), fs::read(&file)?)
    };
    write_id().map_err(unwritable)
}

/// Copies the image's `from` to `to`, unless an earlier pod has. Left to the node, `to` would be created as root.
pub(super) fn seed(user: &str, from: &Path, to: &Path) -> Result<()> {
    if to.exists() {
        return Ok(());
    }
    let owner = if nix::unistd::geteuid().is_root() {
        let user = User::find(user)?;
        Some((user.uid, user.gid))
    } else {
        None
    };
    let staging = to.with_extension("draft");
    remove_tree(&staging).map_err(unwritable)?;
    let copied = match fs::read_dir(from).map(|mut all| all.next().is_some()) {
        Ok(true) => {
            fs::canonicalize(from).and_then(|from| copy_tree(&from, &staging, owner, u64::MAX))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::create_dir(&staging).and_then(|()| set_plain_mode(&staging)),
    };
    copied.map_err(|error| {
        Reason::Setup
            .because(format!("cannot copy the image's {} to the pod's volume: {error}", from.display()))
            .hint("choose another working_directory, or set `kubernetes.allow_root` for files that only root can read")
    })?;
    fs::rename(staging, to).map_err(unwritable)
}

/// Sets mode 755, which clears the setgid bit that directories inherit from a volume's root.
fn set_plain_mode(directory: &Path) -> io::Result<()> {
    fs::set_permissions(directory, Permissions::from_mode(0o755))
}

fn unwritable(error: io::Error) -> Failure {
    Reason::Setup
        .because(format!("cannot write to the pod's volume: {error}"))
        .hint("use a storage class that honours fsGroup")
}
