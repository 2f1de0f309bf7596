//! The jobs that need their layers mounted as an overlay.

use std::{
    env, fs, io,
    os::{fd::OwnedFd, unix::fs::chroot},
    path::Path,
};

use nix::sched::{self, CloneFlags};
use rustix::{
    fs::CWD,
    mount::{self, MountPropagationFlags},
};
use sandboxd_proto::{
    daemon::{Graft, Overlay},
    layers::STAGED,
};

use super::{
    files::{self, open_directory},
    files_of,
};
use crate::jail::overlay;

/// Replaces a lower directory, which takes a whiteout and an opaque directory. Some file systems have neither.
pub(super) fn probe(layers: &Overlay, mapped_store: Option<OwnedFd>) -> io::Result<()> {
    enter(layers, mapped_store)?;
    fs::remove_dir("/directory")?;
    fs::create_dir("/directory")
}

pub(super) fn graft(request: &Graft) -> io::Result<()> {
    let layers = request.overlay.clone().unwrap_or_default();
    let layer = open_directory(CWD, &layers.upper)?;
    let top = open_directory(CWD, files_of(&layers.upper))?;
    enter(&layers, None)?;

    // Any change to the directory makes overlayfs copy it and its parents into the upper layer, with their attributes.
    fs::create_dir_all(&request.path)?;
    let resolved = fs::canonicalize(&request.path)?;
    fs::set_permissions(&resolved, resolved.metadata()?.permissions())?;

    let relative = resolved.strip_prefix("/").map_err(io::Error::other)?;
    rustix::fs::renameat(&layer, STAGED, &top, relative)?;
    Ok(files::make_opaque(&open_directory(&top, relative)?)?)
}

/// Makes the overlay this process's root, in a mount namespace of its own.
pub(super) fn enter(layers: &Overlay, mapped_store: Option<OwnedFd>) -> io::Result<()> {
    mount_privately(layers, mapped_store)?;
    change_root(overlay::MOUNT_POINT.as_ref())
}

pub(super) fn change_root(directory: &Path) -> io::Result<()> {
    chroot(directory)?;
    env::set_current_dir("/")
}

/// Mounts the overlay on [`overlay::MOUNT_POINT`], in a new mount namespace.
pub(super) fn mount_privately(layers: &Overlay, mapped_store: Option<OwnedFd>) -> io::Result<()> {
    sched::unshare(CloneFlags::CLONE_NEWNS)?;
    mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    overlay::mount(layers, mapped_store)
}
