//! `sandboxd protect`: adds read-only and hiding mounts to the mounted folder of a running sandbox.
//!
//! It runs outside the sandbox, with the right to mount, and enters only the sandbox's mount namespace. The sandbox's
//! commands may be running, so every path is opened below the folder with no symbolic link followed. Running it twice
//! with one plan changes nothing.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use nix::{
    sched::{self, CloneFlags},
    unistd::{self, Gid, Uid},
};
use prost::Message;
use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, StatxAttributes, StatxFlags},
    io::Errno,
    mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags},
    process::{Pid, PidfdFlags},
};
use sandboxd_proto::{
    Result,
    daemon::{ProtectPlan, ProtectedPath, protected_path::Mount},
};

use super::{Step, namespaces};

/// Where replacements are prepared, in a namespace of this process's own. Every sandbox has this folder.
const SCRATCH: &str = "/proc";

/// Reads the plan from a file, or from standard input.
pub(crate) fn protect(plan_file: Option<&str>) -> Result<()> {
    let mut encoded = Vec::new();
    match plan_file {
        Some(path) => File::open(path).and_then(|mut file| file.read_to_end(&mut encoded)),
        None => io::stdin().read_to_end(&mut encoded),
    }
    .step("read the plan")?;
    let plan = ProtectPlan::decode(encoded.as_slice()).map_err(io::Error::other).step("read the plan")?;
    let daemon = enter(&plan).step("enter the sandbox's namespaces")?;
    let workspace = rustix::fs::openat2(CWD, &plan.workspace, OFlags::PATH, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        .step("open the mounted folder")?;
    for protected in &plan.paths {
        let path = Path::new(OsStr::from_bytes(&protected.path));
        apply(&workspace, protected, &daemon).step(format_args!("protect {}", path.display()))?;
    }
    Ok(())
}

/// Returns a descriptor of the daemon's process.
fn enter(plan: &ProtectPlan) -> io::Result<OwnedFd> {
    let pid = Pid::from_raw(plan.daemon_pid).ok_or(io::ErrorKind::InvalidInput)?;
    let daemon = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    let Some(user) = plan.sandbox_user else {
        sched::setns(&daemon, CloneFlags::CLONE_NEWNS)?;
        return Ok(daemon);
    };
    sched::setns(&daemon, CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
    // The host's root has no ID in there, and so could not make a file.
    unistd::setfsgid(Gid::from_raw(user));
    unistd::setfsuid(Uid::from_raw(user));
    Ok(daemon)
}

fn apply(workspace: &OwnedFd, protected: &ProtectedPath, daemon: &OwnedFd) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW;
    let strictly_below = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let target = match rustix::fs::openat2(workspace, &protected.path[..], flags, Mode::empty(), strictly_below) {
        // The host has changed the path since the plan was made, and the controller will see that change.
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(()),
        opened => opened?,
    };
    let facts = rustix::fs::statx(&target, "", AtFlags::EMPTY_PATH, StatxFlags::TYPE)?;
    let kind = FileType::from_raw_mode(facts.stx_mode.into());
    let is_read_only = rustix::fs::fstatvfs(&target)?.f_flag.contains(StatVfsMountFlags::RDONLY);
    let is_mount_point = facts.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
    // A cover is on another file system than the folder, which a read-only view of the file itself is not.
    let is_covered = is_mount_point && is_read_only && device(&target)? != device(workspace)?;
    let source = match &protected.mount {
        Some(Mount::ReadOnly(_)) if is_mount_point && is_read_only => return Ok(()),
        Some(Mount::ReadOnly(_)) => clone_tree(&target, "")?,
        _ if is_covered => return Ok(()),
        Some(Mount::Replacement(content)) => prepare(daemon, |path| fs::write(path, content))?,
        _ if kind.is_dir() => prepare(daemon, |path| fs::create_dir(path))?,
        _ => clone_tree(CWD, "/dev/null")?,
    };
    // Without devices, /dev/null cannot be opened. So a write to a hidden file fails, and is not silently lost.
    namespaces::restrict(&source, MOUNT_ATTR_RDONLY | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOSUID, None, true)?;
    let by_descriptors = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    match mount::move_mount(&source, "", &target, "", by_descriptors) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Returns a detached mount of the file or folder that `make` creates.
///
/// Before Linux 6.15, a mount can be cloned only from an attached one. So this works in a temporary mount namespace,
/// where the sandbox cannot see it.
fn prepare(daemon: &OwnedFd, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<OwnedFd> {
    sched::unshare(CloneFlags::CLONE_NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount("tmpfs", SCRATCH, "tmpfs", MountFlags::empty(), None)?;
    let path = Path::new(SCRATCH).join("cover");
    rustix::process::umask(Mode::from_raw_mode(0o022));
    make(&path)?;
    let cover = clone_tree(CWD, &path)?;
    sched::setns(daemon, CloneFlags::CLONE_NEWNS)?;
    Ok(cover)
}

/// Clones a file or folder with the mounts below it.
fn clone_tree(folder: impl std::os::fd::AsFd, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    Ok(mount::open_tree(folder, path.as_ref(), flags)?)
}

fn device(file: &OwnedFd) -> io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_dev)
}
