//! `sandboxd protect`: adds read-only and hiding mounts to the mounted directory of a running sandbox.
//!
//! This runs outside the sandbox, with the right to mount, and enters only the sandbox's mount namespace. The sandbox's
//! commands may be running, so every path is opened below the directory with no symbolic link followed.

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
    fs::{
        AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, StatxAttributes,
        StatxFlags,
    },
    io::Errno,
    mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags},
    process::{Pid, PidfdFlags},
};
use sandboxd_proto::{
    Result,
    daemon::{ProtectPlan, protected_path::Mount},
    host_files::PLACEHOLDER,
};

use super::{Step, namespaces};

/// Where replacements are prepared, in a namespace of this process's own. Every sandbox has this directory.
const SCRATCH: &str = "/proc";

/// Reads the plan from a file, or from standard input.
pub(crate) fn protect(plan_file: Option<&str>) -> Result<()> {
    let mut encoded = Vec::new();
    match plan_file {
        Some(path) => File::open(path).and_then(|mut file| file.read_to_end(&mut encoded)),
        None => io::stdin().read_to_end(&mut encoded),
    }
    .step("read the plan")?;
    let plan = ProtectPlan::decode(encoded.as_slice())
        .map_err(io::Error::other)
        .step("read the plan")?;
    let daemon = enter(&plan).step("enter the sandbox's namespaces")?;
    let workspace = rustix::fs::openat2(
        CWD,
        &plan.workspace,
        OFlags::PATH,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
    .step("open the mounted directory")?;
    let mut protector = Protector {
        workspace,
        daemon,
        placeholder: None,
    };
    for protected in &plan.paths {
        let path = Path::new(OsStr::from_bytes(&protected.path));
        match protector.apply(path, protected.mount.as_ref()) {
            // The host has changed the path since the plan was made, and the controller will see that change.
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
                ) => {}
            applied => applied.step(format_args!("protect {}", path.display()))?,
        }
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

struct Protector {
    workspace: OwnedFd,
    daemon: OwnedFd,
    /// A mount of the placeholder that is already in place, and so can be cloned.
    placeholder: Option<OwnedFd>,
}

impl Protector {
    fn apply(&mut self, path: &Path, mount: Option<&Mount>) -> io::Result<()> {
        let target = self.open(path)?;
        match mount {
            Some(Mount::ReadOnly(_)) if is_read_only_mount(&target)? => Ok(()),
            Some(Mount::ReadOnly(_)) => attach(&clone_tree(&target, "")?, &target),
            // A replacement is mounted over the earlier one, since removing that first would uncover the file for a
            // moment.
            Some(Mount::Replacement(content)) => attach(
                &prepare(&self.daemon, |path| fs::write(path, content))?,
                &target,
            ),
            Some(Mount::Uncover(_)) => self.uncover(path),
            _ if self.is_cover(&target)? => Ok(()),
            _ if FileType::from_raw_mode(rustix::fs::fstat(&target)?.st_mode).is_dir() => attach(
                &prepare(&self.daemon, |path| fs::create_dir(path))?,
                &target,
            ),
            _ => self.cover_file(&target),
        }
    }

    fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        let strictly_below = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let flags = OFlags::PATH | OFlags::NOFOLLOW;
        Ok(rustix::fs::openat2(
            &self.workspace,
            Path::new(".").join(path),
            flags,
            Mode::empty(),
            strictly_below,
        )?)
    }

    /// A cover is on another file system than the directory, which a read-only view of the file itself is not.
    fn is_cover(&self, file: &OwnedFd) -> io::Result<bool> {
        Ok(is_read_only_mount(file)? && device(file)? != device(&self.workspace)?)
    }

    fn cover_file(&mut self, target: &OwnedFd) -> io::Result<()> {
        let cover = match self
            .placeholder
            .as_ref()
            .map(|placeholder| clone_tree(placeholder, ""))
        {
            Some(Ok(clone)) => clone,
            _ => prepare(&self.daemon, |path| fs::write(path, PLACEHOLDER))?,
        };
        attach(self.placeholder.insert(cover), target)
    }

    fn uncover(&self, path: &Path) -> io::Result<()> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(());
        };
        rustix::process::fchdir(self.open(parent)?)?;
        while self.is_cover(&self.open(path)?)? {
            mount::unmount(name, UnmountFlags::NOFOLLOW | UnmountFlags::DETACH)?;
        }
        Ok(())
    }
}

fn is_read_only_mount(file: &OwnedFd) -> io::Result<bool> {
    let attributes =
        rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::TYPE)?.stx_attributes;
    let is_read_only = rustix::fs::fstatvfs(file)?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY);
    Ok(is_read_only && attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Mounts `source` on `target`, read-only.
fn attach(source: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    namespaces::restrict(
        source,
        MOUNT_ATTR_RDONLY | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOSUID,
        None,
        true,
    )?;
    let by_descriptors =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(source, "", target, "", by_descriptors)?)
}

/// Returns a detached mount of the file or directory that `make` creates.
///
/// Before Linux 6.15, a mount can be cloned only from an attached one. So this works in a temporary mount namespace,
/// where the sandbox cannot see it.
fn prepare(daemon: &OwnedFd, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<OwnedFd> {
    sched::unshare(CloneFlags::CLONE_NEWNS)?;
    mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    mount::mount("tmpfs", SCRATCH, "tmpfs", MountFlags::empty(), None)?;
    let path = Path::new(SCRATCH).join("cover");
    rustix::process::umask(Mode::from_raw_mode(0o022));
    make(&path)?;
    let cover = clone_tree(CWD, &path)?;
    sched::setns(daemon, CloneFlags::CLONE_NEWNS)?;
    Ok(cover)
}

/// Clones a file or directory with the mounts below it.
fn clone_tree(directory: impl std::os::fd::AsFd, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    Ok(mount::open_tree(directory, path.as_ref(), flags)?)
}

fn device(file: &OwnedFd) -> io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_dev)
}
