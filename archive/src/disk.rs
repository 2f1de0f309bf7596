//! Keeps large writes from taking the disk space that the controller needs for its records.

use std::{io, os::fd::AsFd, path::Path};

use rustix::fs::StatVfs;

const RESERVED_BYTES: u64 = 256 << 20;
const RESERVED_INODES: u64 = 4096;
/// A small disk reserves only one part in this many.
const SMALL_DISK_PARTS: u64 = 20;

/// What a disk has left of its bytes or of its inodes.
#[derive(Clone, Copy, Debug)]
pub struct Supply {
    pub free: u64,
    /// The disk is low once less than this is free.
    pub floor: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub bytes: Supply,
    /// Both numbers are zero on a file system that has no fixed number of inodes.
    pub inodes: Supply,
}

impl DiskSpace {
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self::new(&rustix::fs::statvfs(path)?))
    }

    fn new(disk: &StatVfs) -> Self {
        let total = disk.f_blocks.saturating_mul(disk.f_frsize);
        Self {
            bytes: Supply {
                free: disk.f_bavail.saturating_mul(disk.f_frsize),
                floor: RESERVED_BYTES.min(total / SMALL_DISK_PARTS),
            },
            inodes: Supply {
                free: disk.f_favail,
                floor: RESERVED_INODES.min(disk.f_files / SMALL_DISK_PARTS),
            },
        }
    }

    /// Whether the disk is not low after this many more bytes and inodes.
    pub fn has_room_for(&self, bytes: u64, inodes: u64) -> bool {
        self.bytes.free.saturating_sub(bytes) >= self.bytes.floor
            && self.inodes.free.saturating_sub(inodes) >= self.inodes.floor
    }
}

/// Whether the disk of `file` keeps its reserve of space and inodes after `bytes` more. True if its size is unknown.
pub fn has_disk_space(file: impl AsFd, bytes: usize) -> bool {
    let Ok(disk) = rustix::fs::fstatvfs(file) else {
        return true;
    };
    DiskSpace::new(&disk).has_room_for(bytes as u64, 0)
}
