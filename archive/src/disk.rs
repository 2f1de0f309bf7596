//! Keeps large writes from taking the disk space that the controller needs for its records.

use std::os::fd::AsFd;

const RESERVED_BYTES: u64 = 256 << 20;
const RESERVED_INODES: u64 = 4096;
/// A small disk reserves only one part in this many.
const SMALL_DISK_PARTS: u64 = 20;

/// Whether the disk of `file` keeps its reserve of space and inodes after `bytes` more. True if its size is unknown.
pub fn has_disk_space(file: impl AsFd, bytes: usize) -> bool {
    let Ok(disk) = rustix::fs::fstatvfs(file) else {
        return true;
    };
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let total = disk.f_blocks.saturating_mul(disk.f_frsize);
    free.saturating_sub(bytes as u64) >= RESERVED_BYTES.min(total / SMALL_DISK_PARTS)
        && disk.f_favail >= RESERVED_INODES.min(disk.f_files / SMALL_DISK_PARTS)
}
