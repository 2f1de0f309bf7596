//! Mounts a stack of layers with overlayfs, inside a user namespace.

use std::{env, ffi::CString, fs, io, os::fd::OwnedFd, path::Path};

use rustix::{
    fs::CWD,
    mount::{self, MountFlags},
};
use sandboxd_proto::{
    Result,
    daemon::{Ids, Overlay},
    layers::WORK,
};

use super::{Step, mounts, users};
use crate::layers::{
    files::{copy_attributes, open_directory},
    files_of,
};

/// Where an overlay is mounted until it has its place. Every host has this directory.
pub(crate) const MOUNT_POINT: &str = "/dev";

/// Opens the store as a mount that shows its files as those of `shown`, if the overlay needs that. Only the host's root
/// can.
pub(crate) fn open_mapped_store(overlay: &Overlay, shown: Option<Ids>) -> Result<Option<OwnedFd>> {
    let Some(owner) = overlay.mapped_owner else {
        return Ok(None);
    };
    let mapping = users::mapping(owner, shown.unwrap_or_default()).step("ID-map the layers")?;
    let store = mounts::detach(".", 0, Some(&mapping)).step("ID-map the layers")?;
    Ok(Some(store))
}

/// Mounts the overlay on [`MOUNT_POINT`]. The working directory must be the store, because the layers' paths must be short
/// enough to fit in one page of options.
pub(crate) fn mount(overlay: &Overlay, mapped_store: Option<OwnedFd>) -> io::Result<()> {
    if let Some(store) = mapped_store {
        mounts::attach(&store, MOUNT_POINT.as_ref())?;
        env::set_current_dir(MOUNT_POINT)?;
    }
    let work = Path::new(&overlay.upper).join(WORK);
    prepare_upper(overlay, &work)?;

    let lower: Vec<_> = overlay
        .lower
        .iter()
        .rev()
        .map(|layer| files_of(layer).display().to_string())
        .collect();
    // With an index, the other names of a changed hard link would depend on the work directory, which a snapshot leaves behind.
    let mut options = format!(
        "userxattr,index=off,lowerdir={},upperdir={},workdir={}",
        lower.join(":"),
        files_of(&overlay.upper).display(),
        work.display(),
    );
    if overlay.volatile {
        options += ",volatile";
    }
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    let options = CString::new(options)?;
    Ok(mount::mount(
        "overlay",
        MOUNT_POINT,
        "overlay",
        flags,
        options.as_c_str(),
    )?)
}

fn prepare_upper(overlay: &Overlay, work: &Path) -> io::Result<()> {
    if work.exists() {
        // A volatile mount leaves this mark to warn of a power cut. Its sandbox does not outlive one.
        return sandboxd_archive::remove_tree(&work.join("work/incompat"));
    }
    // The overlay's root has the attributes of the upper layer alone.
    if let Some(below) = overlay.lower.last() {
        let below = open_directory(CWD, files_of(below))?;
        let upper = open_directory(CWD, files_of(&overlay.upper))?;
        copy_attributes(&below, &rustix::fs::fstat(&below)?, &upper)?;
    }
    fs::create_dir(work)
}
