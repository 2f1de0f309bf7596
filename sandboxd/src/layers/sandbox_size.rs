//! Adds up the files of a sandbox, which may be changing them.
//!
//! Unlike [`measure`](super::measure), this expects entries to vanish, has no limit on depth, and counts deleted files that
//! are still open. A file in a lower layer never counts as changed.

use std::{
    collections::HashSet,
    ffi::{CStr, CString},
    io,
    os::fd::{AsFd, OwnedFd},
    rc::Rc,
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat},
    io::Errno,
    process::{self, Pid, PidfdFlags, PidfdGetfdFlags},
};
use sandboxd_archive::list_names;
use sandboxd_proto::daemon::{LayerReport, MeasureSandbox, UserMapping};

use super::{
    files::{is_opaque, is_whiteout, open_directory},
    measure::BLOCK_BYTES,
};
use crate::jail::users;

/// An empty file takes an inode, so it is not free.
const MIN_FILE_BYTES: u64 = 4096;

/// The directories that an overlay shows as one.
struct Merged {
    /// From the top down.
    directories: Vec<OwnedFd>,
    /// Whether the first of them is in the top layer.
    has_top: bool,
}

impl Merged {
    fn from_top(directories: Vec<OwnedFd>) -> Self {
        Self {
            directories,
            has_top: true,
        }
    }

    fn layer_at(&self, index: usize) -> Layer {
        if self.has_top && index == 0 {
            Layer::Top
        } else {
            Layer::Lower
        }
    }
}

/// Where a file is. Whatever is outside the overlay counts as `Top`, since the sandbox can change it.
#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Top,
    Lower,
}

pub(super) fn measure(request: &MeasureSandbox, owners: &UserMapping) -> io::Result<LayerReport> {
    let mut total = Total {
        since_ms: request.since_ms,
        ..Total::default()
    };
    // Only the user who created the sandbox's namespace may look at its processes, so they come first.
    let store = fs::stat(".")?;
    for pid in &request.processes {
        total.add_deleted_files(*pid, &store);
    }
    // Root needs no namespace to read everything, and none would have all the users of a container or a mounted directory.
    if !process::geteuid().is_root() {
        users::become_root_of(owners)?;
    }
    let mut layers = Vec::new();
    for layer in &request.layers {
        layers.push(open_directory(CWD, layer)?);
    }
    total.add_tree(Merged::from_top(layers))?;
    for path in &request.paths {
        match unless_gone(fs::lstat(path))? {
            Some(stat) if is_directory(&stat) => {
                total.add_tree(Merged::from_top(vec![open_directory(CWD, path)?]))?
            }
            Some(stat) => total.add_file(&stat, Layer::Top),
            None => {}
        }
    }
    Ok(total.report)
}

#[derive(Default)]
struct Total {
    report: LayerReport,
    since_ms: i64,
    /// The device and inode of each counted file that could be met again.
    counted: HashSet<(u64, u64)>,
}

impl Total {
    /// A directory stays open only while it has subdirectories to visit, so a deep chain costs one descriptor.
    fn add_tree(&mut self, top: Merged) -> io::Result<()> {
        let mut pending = Vec::new();
        self.add_directory(top, &mut pending)?;
        while let Some((parent, name)) = pending.pop() {
            self.add_directory(open_merged(&parent, &name)?, &mut pending)?;
        }
        Ok(())
    }

    fn add_directory(
        &mut self,
        directory: Merged,
        pending: &mut Vec<(Rc<Merged>, CString)>,
    ) -> io::Result<()> {
        let directory = Rc::new(directory);
        let mut shown = HashSet::new();
        for (index, layer) in directory.directories.iter().enumerate() {
            let names = match list_names(layer) {
                Err(error) if Errno::from_io_error(&error).is_some_and(is_gone) => continue,
                names => names?,
            };
            for name in names {
                if directory.directories.len() > 1 && !shown.insert(name.clone()) {
                    continue;
                }
                let stat = fs::statat(layer, &name, AtFlags::SYMLINK_NOFOLLOW);
                let Some(stat) = unless_gone(stat)? else {
                    continue;
                };
                if !is_whiteout(&stat) {
                    self.add_file(&stat, directory.layer_at(index));
                }
                if is_directory(&stat) {
                    pending.push((directory.clone(), name));
                }
            }
        }
        Ok(())
    }

    /// The process may end, or close a file, at any point. What is gone then takes no space.
    fn add_deleted_files(&mut self, pid: i32, store: &Stat) {
        let Ok(descriptors) = std::fs::read_dir(format!("/proc/{pid}/fdinfo")) else {
            return;
        };
        for entry in descriptors.flatten() {
            if let Ok(number) = entry.file_name().to_string_lossy().parse()
                && let Some(file) = open_descriptor(pid, number)
                && let Ok(stat) = fs::fstat(&file)
                && stat.st_nlink == 0
                && FileType::from_raw_mode(stat.st_mode).is_file()
                && (stat.st_dev == store.st_dev || !is_in_memory(&file))
            {
                self.add_file(&stat, Layer::Top);
            }
        }
    }

    #[allow(
        clippy::unnecessary_cast,
        reason = "the types of these fields depend on the architecture"
    )]
    fn add_file(&mut self, stat: &Stat, layer: Layer) {
        let may_repeat = !is_directory(stat) && stat.st_nlink != 1;
        if may_repeat && !self.counted.insert((stat.st_dev, stat.st_ino)) {
            return;
        }
        let bytes = (stat.st_blocks as u64 * BLOCK_BYTES).max(MIN_FILE_BYTES);
        self.report.bytes += bytes;
        self.report.entries += 1;
        // A program can set a file's other times, but not this one.
        let changed_ms = stat.st_ctime as i64 * 1000 + stat.st_ctime_nsec as i64 / 1_000_000;
        if layer == Layer::Top && changed_ms >= self.since_ms {
            self.report.changed_bytes += bytes;
            self.report.changed_entries += 1;
        }
    }
}

/// Opens a subdirectory in each layer, down to the first that hides those below it.
fn open_merged(parent: &Merged, name: &CStr) -> io::Result<Merged> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut merged = Merged {
        directories: Vec::new(),
        has_top: false,
    };
    for (index, layer) in parent.directories.iter().enumerate() {
        let directory = match fs::openat2(layer, name, flags, Mode::empty(), ResolveFlags::NO_XDEV)
        {
            Err(Errno::NOENT) => continue,
            Err(error) if is_gone(error) => break,
            directory => directory?,
        };
        let hides_the_rest = parent.directories.len() > 1 && is_opaque(&directory);
        merged.directories.push(directory);
        merged.has_top |= parent.layer_at(index) == Layer::Top;
        if hides_the_rest {
            break;
        }
    }
    Ok(merged)
}

/// An ordinary user cannot open `/proc/PID/fd` of a process that is not dumpable or has another user, but can copy its descriptors.
fn open_descriptor(pid: i32, number: i32) -> Option<OwnedFd> {
    let link = format!("/proc/{pid}/fd/{number}");
    match fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::ACCESS) => {
            let owner = process::pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
            process::pidfd_getfd(owner, number, PidfdGetfdFlags::empty()).ok()
        }
        file => file.ok(),
    }
}

fn is_in_memory(file: impl AsFd) -> bool {
    use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
    fstatfs(file).is_ok_and(|disk| disk.filesystem_type() == TMPFS_MAGIC)
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_dir()
}

/// Whether an entry has been deleted or replaced. A mounted directory may also hold other disks, and other users' files.
fn is_gone(error: Errno) -> bool {
    matches!(
        error,
        Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV | Errno::ACCESS
    )
}

fn unless_gone<T>(result: Result<T, Errno>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_gone(error) => Ok(None),
        other => Ok(Some(other?)),
    }
}
