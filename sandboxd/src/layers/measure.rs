//! Adds up the disk space of a layer, or of any directory.

use std::{collections::HashSet, ffi::CStr, io, os::fd::OwnedFd, path::Path};

use rustix::fs::{self, AtFlags, CWD, FileType};
use sandboxd_archive::{MAX_DEPTH, list_names};
use sandboxd_proto::daemon::LayerReport;

use super::{files::open_directory, files_of};

/// The unit of `st_blocks`.
pub(super) const BLOCK_BYTES: u64 = 512;
/// The errors for an entry that is deleted or replaced during the walk, or that its owner has made unreadable.
const SKIPPED: [io::ErrorKind; 3] = [
    io::ErrorKind::NotFound,
    io::ErrorKind::NotADirectory,
    io::ErrorKind::PermissionDenied,
];

pub(super) fn measure(layer: &str) -> io::Result<LayerReport> {
    measure_directory(&files_of(layer))
}

/// Leaves out whatever is nested more than [`MAX_DEPTH`] deep, and whatever cannot be read.
pub(crate) fn measure_directory(path: &Path) -> io::Result<LayerReport> {
    let mut total = Total::default();
    total.add_directory(&open_directory(CWD, path)?, 0)?;
    Ok(total.report)
}

#[derive(Default)]
struct Total {
    report: LayerReport,
    /// The inodes of the files with several names that are already counted.
    counted: HashSet<u64>,
}

impl Total {
    fn add_directory(&mut self, directory: &OwnedFd, depth: usize) -> io::Result<()> {
        for name in list_names(directory)? {
            match self.add_entry(directory, &name, depth) {
                Err(error) if SKIPPED.contains(&error.kind()) => {}
                added => added?,
            }
        }
        Ok(())
    }

    fn add_entry(&mut self, directory: &OwnedFd, name: &CStr, depth: usize) -> io::Result<()> {
        let stat = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let is_directory = FileType::from_raw_mode(stat.st_mode).is_dir();
        self.report.entries += 1;
        if is_directory || stat.st_nlink == 1 || self.counted.insert(stat.st_ino) {
            self.report.bytes += stat.st_blocks as u64 * BLOCK_BYTES;
        }
        if is_directory && depth < MAX_DEPTH {
            self.add_directory(&open_directory(directory, name)?, depth + 1)?;
        }
        Ok(())
    }
}
