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

/// Copies this program into a folder, with the ID of the sandbox's own `folder`. A new folder gets a new ID.
pub(super) fn install(into: &Path, folder: Option<&&str>) -> Result<()> {
    fs::copy("/proc/self/exe", into.join("sandboxd"))
        .map_err(|error| Failure::io("copy the daemon", error))?;
    // It will hold the socket of a daemon that is root, and only then can this succeed.
    let _ = into.parent().map(set_plain_mode);
    let Some(folder) = folder.map(Path::new) else {
        return Ok(());
    };
    let (file, mut id) = (folder.join("id"), [0; 8]);
    getrandom::fill(&mut id).map_err(|error| Reason::Internal.because(error.to_string()))?;
    let mark = || {
        if fs::read(&file).unwrap_or_default().is_empty() {
            fs::create_dir_all(folder).and_then(|()| fs::write(&file, hex::encode(id)))?;
            fs::File::open(&file)?.sync_all()?;
        }
        fs::write(into.join("volume-id"), fs::read(&file)?)
    };
    mark().map_err(unwritable)
}

/// Makes `to` a copy of what the image has in `from`, unless an earlier pod has. The node would make it as root.
pub(super) fn seed(user: &str, from: &Path, to: &Path) -> Result<()> {
    if to.exists() {
        return Ok(());
    }
    let owner = nix::unistd::geteuid()
        .is_root()
        .then(|| User::find(user))
        .transpose()?
        .map(|user| (user.uid, user.gid));
    let draft = to.with_extension("draft");
    remove_tree(&draft).map_err(unwritable)?;
    let filled = match fs::read_dir(from).map(|mut all| all.next().is_some()) {
        Ok(true) => {
            fs::canonicalize(from).and_then(|from| copy_tree(&from, &draft, owner, u64::MAX))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::create_dir(&draft).and_then(|()| set_plain_mode(&draft)),
    };
    filled.map_err(|error| {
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
