//! Project quotas, with which the kernel bounds what a sandbox writes to its top layer.
//!
//! A layer that is to have a quota gets a project of its own while it is empty. All that is created in it inherits the
//! project, including the overlay's work directory. Only a process in the host's user namespace can change a file's project
//! or its inheritance, so a sandbox cannot leave.
//!
//! The file system is the only record: a project is taken for as long as it has a file or a limit.

use std::{fs::File, io, ops::Range, path::Path};

use sandboxctl_host::id::new_id;
use sandboxd_proto::{Failure, Reason, Result};

use crate::{Layers, Stack};

/// Administrators, Docker and the kubelet count up from far lower IDs. The range is small, because XFS never frees the
/// record of a project.
const PROJECTS: Range<u32> = 0x7000_0000..0x7004_0000;
const MAX_ATTEMPTS: usize = 100;

/// Why the layers in a directory cannot have quotas.
#[derive(Clone, Copy)]
pub enum NoQuotas {
    NotEnforced,
    NotRoot,
    /// A layer with a project of its own would escape the limit that an administrator has put on the whole directory.
    InProject,
}

/// Checks that layers that are created below `directory` can have quotas.
pub fn check_quotas(directory: &Path) -> Result<(), NoQuotas> {
    let directory = File::open(directory).map_err(|_| NoQuotas::NotEnforced)?;
    if !kernel::is_enforced(&directory) {
        return Err(NoQuotas::NotEnforced);
    }
    // Root of a user namespace is refused too.
    kernel::get_quota(&directory, PROJECTS.start).map_err(|_| NoQuotas::NotRoot)?;
    match kernel::get_project(&directory) {
        Ok(0) => Ok(()),
        _ => Err(NoQuotas::InProject),
    }
}

/// The usage of a project, or its limits.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct QuotaAmount {
    pub bytes: u64,
    pub inodes: u64,
}

/// The quota of one layer.
pub struct Quota {
    directory: File,
    project: u32,
    /// A limit that was set after the layer's deletion would keep its project taken.
    _layer: Stack,
}

impl Quota {
    /// What the layer takes, including deleted files that are still open.
    pub fn usage(&self) -> Result<QuotaAmount> {
        let record = kernel::get_quota(&self.directory, self.project).map_err(quota_error)?;
        Ok(record.usage)
    }

    /// Sets the hard limits. They may be below the usage.
    pub fn set_limits(&self, limits: QuotaAmount) -> Result<()> {
        kernel::set_limits(&self.directory, self.project, limits).map_err(quota_error)
    }
}

impl Layers {
    /// Gives an empty layer a project without limits. Does nothing where layers cannot have quotas.
    pub fn add_quota(&self, layer: &str) -> Result<()> {
        if check_quotas(&self.directory).is_err() {
            return Ok(());
        }
        let directory = File::open(self.path(layer)).map_err(quota_error)?;
        let files = File::open(self.files(layer)).map_err(quota_error)?;
        for _ in 0..MAX_ATTEMPTS {
            let project = random_project()?;
            if claim(&directory, project).map_err(quota_error)? {
                return kernel::set_project(&files, project).map_err(quota_error);
            }
        }
        let (first, last) = (PROJECTS.start, PROJECTS.end - 1);
        Err(Reason::Setup
            .because(format!(
                "cannot set a disk quota: nearly all project IDs from {first} to {last} are taken"
            ))
            .hint("remove some snapshots, or clear the limits of unused projects in that range"))
    }

    /// The quota of the top layer of `stack`, if it has one that the kernel enforces.
    pub fn quota(&self, stack: &Stack) -> Option<Quota> {
        check_quotas(&self.directory).ok()?;
        let (directory, project) = self.open_project(stack.top())?;
        Some(Quota {
            directory,
            project,
            _layer: stack.part(stack.len() - 1..),
        })
    }

    /// Clears the limits of a layer that is about to be deleted. Its project is then free once its last file is gone.
    pub(crate) fn release_quota(&self, layer: &str) {
        let Some((directory, project)) = self.open_project(layer) else {
            return;
        };
        if let Err(error) = kernel::set_limits(&directory, project, QuotaAmount::default()) {
            tracing::warn!("the limits of project {project} were not cleared: {error}");
        }
    }

    /// Opens a layer's directory, if [`Self::add_quota`] has given it its project.
    fn open_project(&self, layer: &str) -> Option<(File, u32)> {
        let directory = File::open(self.path(layer)).ok()?;
        let project = kernel::get_project(&directory).ok()?;
        if !PROJECTS.contains(&project) {
            return None;
        }
        let store = File::open(&self.directory).ok()?;
        let is_inherited = kernel::get_project(&store).ok()? == project;
        (!is_inherited).then_some((directory, project))
    }
}

fn random_project() -> Result<u32> {
    let random = u32::from_str_radix(&new_id(4)?, 16).unwrap_or_default();
    Ok(PROJECTS.start + random % (PROJECTS.end - PROJECTS.start))
}

/// Puts `directory` in `project`. Returns false if the project is someone else's.
fn claim(directory: &File, project: u32) -> io::Result<bool> {
    let record = kernel::get_quota(directory, project)?;
    if record.has_limits || record.usage != QuotaAmount::default() {
        return Ok(false);
    }
    kernel::set_project(directory, project)?;
    // Of two that claim a project at once, at least one sees the other's directory. That holds across controllers too.
    Ok(kernel::get_quota(directory, project)?.usage.inodes == 1)
}

fn quota_error(error: io::Error) -> Failure {
    Failure::io("use the project quota of the state's disk", error)
}

/// The system calls, from `linux/quota.h`, `linux/dqblk_xfs.h` and `linux/fs.h`. They all work on both XFS and ext4.
#[allow(unsafe_code)]
mod kernel {
    use std::{fs::File, io, os::fd::AsRawFd, ptr};

    use nix::{errno::Errno, libc};
    use rustix::ioctl::{Getter, Opcode, Setter, ioctl, opcode};

    use super::QuotaAmount;

    const PRJQUOTA: libc::c_int = 2;
    const QIF_DQBLKSIZE: u64 = 1024;
    const Q_XGETQSTATV: libc::c_int = 0x5808;
    const FS_QSTATV_VERSION1: i8 = 1;
    const FS_QUOTA_PDQ_ENFD: u16 = 1 << 5;
    const FS_IOC_FSGETXATTR: Opcode = opcode::read::<Fsxattr>(b'X', 31);
    const FS_IOC_FSSETXATTR: Opcode = opcode::write::<Fsxattr>(b'X', 32);
    const FS_XFLAG_PROJINHERIT: u32 = 0x200;

    #[repr(C)]
    #[derive(Default)]
    struct IfDqblk {
        block_hard_limit: u64,
        block_soft_limit: u64,
        bytes: u64,
        inode_hard_limit: u64,
        inode_soft_limit: u64,
        inodes: u64,
        grace_times: [u64; 2],
        valid: u32,
    }

    #[repr(C)]
    #[derive(Default)]
    struct FsQuotaStatv {
        version: i8,
        flags: u16,
        rest: [u64; 19],
    }

    #[repr(C)]
    struct Fsxattr {
        flags: u32,
        extents: [u32; 2],
        project: u32,
        rest: [u32; 3],
    }

    const _: () = assert!(size_of::<FsQuotaStatv>() == 160 && size_of::<Fsxattr>() == 28);

    pub(super) struct Record {
        pub usage: QuotaAmount,
        pub has_limits: bool,
    }

    /// A file system can also count the usage of projects, and accept limits, without enforcing them.
    pub(super) fn is_enforced(disk: &File) -> bool {
        let mut state = FsQuotaStatv {
            version: FS_QSTATV_VERSION1,
            ..Default::default()
        };
        // SAFETY: This command takes a `struct fs_quota_statv`.
        let outcome = unsafe { quotactl(disk, Q_XGETQSTATV, 0, &mut state) };
        outcome.is_ok() && state.flags & FS_QUOTA_PDQ_ENFD != 0
    }

    pub(super) fn get_quota(disk: &File, project: u32) -> io::Result<Record> {
        let mut quota = IfDqblk::default();
        // SAFETY: This command takes a `struct if_dqblk`.
        match unsafe { quotactl(disk, libc::Q_GETQUOTA, project, &mut quota) } {
            // XFS reports an unused project as missing.
            Ok(()) | Err(Errno::ENOENT) => {}
            Err(error) => return Err(error.into()),
        }
        let limits = [
            quota.block_hard_limit,
            quota.block_soft_limit,
            quota.inode_hard_limit,
            quota.inode_soft_limit,
        ];
        Ok(Record {
            usage: QuotaAmount {
                bytes: quota.bytes,
                inodes: quota.inodes,
            },
            has_limits: limits != [0; 4],
        })
    }

    /// Zero means no limit.
    pub(super) fn set_limits(disk: &File, project: u32, limits: QuotaAmount) -> io::Result<()> {
        // ext4 refuses a larger limit.
        let max = i64::MAX.unsigned_abs();
        let mut quota = IfDqblk {
            block_hard_limit: limits.bytes.min(max) / QIF_DQBLKSIZE,
            inode_hard_limit: limits.inodes.min(max),
            valid: libc::QIF_LIMITS,
            ..Default::default()
        };
        // SAFETY: This command takes a `struct if_dqblk`.
        Ok(unsafe { quotactl(disk, libc::Q_SETQUOTA, project, &mut quota) }?)
    }

    /// # Safety
    ///
    /// `T` must have the layout of the structure that `command` takes.
    unsafe fn quotactl<T>(
        disk: &File,
        command: libc::c_int,
        project: u32,
        data: &mut T,
    ) -> Result<(), Errno> {
        let command = libc::QCMD(command, PRJQUOTA);
        let data = ptr::from_mut(data);
        // SAFETY: The kernel accesses only `data`, whose layout the caller vouches for.
        let result = unsafe {
            libc::syscall(
                libc::SYS_quotactl_fd,
                disk.as_raw_fd(),
                command,
                project,
                data,
            )
        };
        Errno::result(result).map(drop)
    }

    pub(super) fn get_project(directory: &File) -> io::Result<u32> {
        Ok(get_attributes(directory)?.project)
    }

    /// Puts a directory in a project, along with all that is later created in it.
    pub(super) fn set_project(directory: &File, project: u32) -> io::Result<()> {
        let mut attributes = get_attributes(directory)?;
        attributes.project = project;
        attributes.flags |= FS_XFLAG_PROJINHERIT;
        // SAFETY: This request reads a `struct fsxattr`.
        Ok(unsafe { ioctl(directory, Setter::<FS_IOC_FSSETXATTR, _>::new(attributes)) }?)
    }

    fn get_attributes(directory: &File) -> io::Result<Fsxattr> {
        // SAFETY: This request fills in a `struct fsxattr`.
        Ok(unsafe { ioctl(directory, Getter::<FS_IOC_FSGETXATTR, Fsxattr>::new()) }?)
    }
}
