//! The intercepted system calls, decoded into one form for each operation.

use std::ffi::OsString;

use libc::{AT_FDCWD, c_long, seccomp_data};
use rustix::{
    fs::{AtFlags, Mode, OFlags, RenameFlags},
    io::Errno,
};

use super::caller::Caller;

/// The calls that rename. Only x86-64 still has the forms without `at`.
pub(crate) const RENAME_CALLS: &[c_long] = &[
    libc::SYS_renameat2,
    #[cfg(not(target_arch = "riscv64"))]
    SYS_RENAMEAT,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
];

/// The other calls that always make a name or change a file.
pub(crate) const NAMING_CALLS: &[c_long] = &[
    libc::SYS_linkat,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_symlinkat,
    libc::SYS_truncate,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_creat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_link,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mkdir,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mknod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_symlink,
];

/// The calls that open a file, each with the position of its flags.
pub(crate) const OPEN_CALLS: &[(c_long, usize)] = &[
    (libc::SYS_openat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
];

/// The `libc` crate lacks this number on some ARM targets.
#[cfg(not(target_arch = "riscv64"))]
const SYS_RENAMEAT: c_long = if cfg!(target_arch = "x86_64") {
    264
} else {
    38
};

/// A path, and the caller's descriptor of the directory that it is relative to.
pub(crate) struct PathAt {
    pub directory: i32,
    pub path: OsString,
}

pub(crate) enum Request {
    Open {
        at: PathAt,
        flags: OFlags,
        mode: Mode,
    },
    Truncate {
        at: PathAt,
        length: i64,
    },
    MakeDirectory {
        at: PathAt,
        mode: Mode,
    },
    MakeNode {
        at: PathAt,
        type_and_mode: u32,
        device: u64,
    },
    Symlink {
        target: OsString,
        at: PathAt,
    },
    Link {
        from: PathAt,
        to: PathAt,
        flags: AtFlags,
    },
    Rename {
        from: PathAt,
        to: PathAt,
        flags: RenameFlags,
    },
}

impl Request {
    pub(crate) fn decode(call: &seccomp_data, caller: Caller) -> Result<Self, Errno> {
        let args = call.args;
        let path = |index: usize| {
            Ok::<_, Errno>(PathAt {
                directory: AT_FDCWD,
                path: caller.read_path(args[index])?,
            })
        };
        let path_at = |index: usize| {
            Ok::<_, Errno>(PathAt {
                directory: args[index] as i32,
                ..path(index + 1)?
            })
        };
        let mode = |index: usize| Mode::from_raw_mode(args[index] as u32);
        let bits = |index: usize| args[index] as u32;
        Ok(match c_long::from(call.nr) {
            libc::SYS_openat => Self::Open {
                at: path_at(0)?,
                flags: OFlags::from_bits_retain(bits(2)),
                mode: mode(3),
            },
            libc::SYS_truncate => Self::Truncate {
                at: path(0)?,
                length: args[1] as i64,
            },
            libc::SYS_mkdirat => Self::MakeDirectory {
                at: path_at(0)?,
                mode: mode(2),
            },
            libc::SYS_mknodat => Self::MakeNode {
                at: path_at(0)?,
                type_and_mode: bits(2),
                device: args[3],
            },
            libc::SYS_symlinkat => Self::Symlink {
                target: path(0)?.path,
                at: path_at(1)?,
            },
            libc::SYS_linkat => Self::Link {
                from: path_at(0)?,
                to: path_at(2)?,
                flags: AtFlags::from_bits_retain(bits(4)),
            },
            libc::SYS_renameat2 => Self::Rename {
                from: path_at(0)?,
                to: path_at(2)?,
                flags: RenameFlags::from_bits_retain(bits(4)),
            },
            #[cfg(not(target_arch = "riscv64"))]
            SYS_RENAMEAT => Self::Rename {
                from: path_at(0)?,
                to: path_at(2)?,
                flags: RenameFlags::empty(),
            },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open => Self::Open {
                at: path(0)?,
                flags: OFlags::from_bits_retain(bits(1)),
                mode: mode(2),
            },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_creat => Self::Open {
                at: path(0)?,
                flags: OFlags::CREATE | OFlags::WRONLY | OFlags::TRUNC,
                mode: mode(1),
            },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_mkdir => Self::MakeDirectory {
                at: path(0)?,
                mode: mode(1),
            },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_mknod => Self::MakeNode {
                at: path(0)?,
                type_and_mode: bits(1),
                device: args[2],
            },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_symlink => Self::Symlink {
                target: path(0)?.path,
                at: path(1)?,
            },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_link => Self::Link {
                from: path(0)?,
                to: path(1)?,
                flags: AtFlags::empty(),
            },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_rename => Self::Rename {
                from: path(0)?,
                to: path(1)?,
                flags: RenameFlags::empty(),
            },
            _ => return Err(Errno::NOSYS),
        })
    }
}
