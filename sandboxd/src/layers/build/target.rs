//! Writes files over those that the process's root already has.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Stat, Timespec, Timestamps};
use sandboxd_proto::daemon::{Ids, LayerReport};

use crate::files::resolve::resolve;

/// The most that one job may write.
const MAX_BYTES: u64 = 32 << 30;
const MAX_ENTRIES: u64 = 2_000_000;

#[derive(Clone, Copy)]
pub(super) struct Attributes {
    pub owner: Ids,
    pub mode: u32,
    /// `None` for the time of writing.
    pub modified: Option<Timespec>,
}

impl Attributes {
    pub(super) fn of(stat: &Stat) -> Self {
        Self {
            owner: Ids {
                uid: stat.st_uid,
                gid: stat.st_gid,
            },
            mode: stat.st_mode,
            modified: Some(Timespec {
                tv_sec: stat.st_mtime,
                tv_nsec: stat.st_mtime_nsec as _,
            }),
        }
    }
}

pub(super) struct Target {
    /// If false, every file belongs to root.
    has_users: bool,
    /// Replaces the owner of each file.
    owner: Option<Ids>,
    /// Replaces the mode of each file.
    mode: Option<u32>,
    written: LayerReport,
    /// A directory's time is set last, because each new entry changes it.
    directory_times: Vec<(PathBuf, Option<Timespec>)>,
}

impl Target {
    pub(super) fn new(has_users: bool, owner: Option<Ids>, mode: Option<u32>) -> Self {
        Self {
            has_users,
            owner,
            mode,
            written: LayerReport::default(),
            directory_times: Vec::new(),
        }
    }

    /// Creates whichever of a directory and its parents are missing. The others keep their attributes.
    pub(super) fn create_directories(&mut self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        let mut directory = PathBuf::new();
        for component in &resolve(path)? {
            directory.push(component);
            if directory.is_dir() {
                continue;
            }
            if directory.exists() {
                return Err(conflict(&directory, "is not a directory"));
            }
            self.count(0)?;
            fs::create_dir(&directory)?;
            self.set_owner(&directory, Ids::default())?;
            fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
        }
        Ok(())
    }

    /// A link to a directory stays as it is, so that copying a `bin` does not cut `/bin` off from `/usr/bin`.
    pub(super) fn directory(&mut self, path: &Path, attributes: Attributes) -> io::Result<()> {
        if !path.is_dir() {
            self.make_room(path, 0)?;
            fs::create_dir(path)?;
        } else if path.is_symlink() {
            return Ok(());
        } else {
            self.count(0)?;
        }
        self.directory_times
            .push((path.into(), attributes.modified));
        self.set_attributes(path, attributes)
    }

    /// `fill` writes the `size` bytes of content.
    pub(super) fn file(
        &mut self,
        path: &Path,
        size: u64,
        attributes: Attributes,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        self.make_room(path, size)?;
        fill(&File::create_new(path)?)?;
        self.set_attributes(path, attributes)
    }

    pub(super) fn symlink(
        &mut self,
        path: &Path,
        destination: &Path,
        attributes: Attributes,
    ) -> io::Result<()> {
        self.make_room(path, 0)?;
        symlink(destination, path)?;
        self.set_owner(path, attributes.owner)?;
        set_time(path, attributes.modified)
    }

    pub(super) fn hard_link(&mut self, path: &Path, original: &Path) -> io::Result<()> {
        self.make_room(path, 0)?;
        fs::hard_link(original, path)
    }

    pub(super) fn pipe(&mut self, path: &Path, attributes: Attributes) -> io::Result<()> {
        self.make_room(path, 0)?;
        rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?;
        self.set_attributes(path, attributes)
    }

    pub(super) fn finish(self) -> io::Result<LayerReport> {
        for (path, modified) in &self.directory_times {
            set_time(path, *modified)?;
        }
        Ok(self.written)
    }

    /// Counts a new entry, and deletes the file that it replaces.
    fn make_room(&mut self, path: &Path, size: u64) -> io::Result<()> {
        self.count(size)?;
        match path.symlink_metadata() {
            Ok(existing) if existing.is_dir() => Err(conflict(
                path,
                "is a directory, which a file cannot replace",
            )),
            Ok(_) => fs::remove_file(path),
            Err(_) => Ok(()),
        }
    }

    fn count(&mut self, size: u64) -> io::Result<()> {
        self.written.entries += 1;
        self.written.bytes = self.written.bytes.saturating_add(size);
        if self.written.entries > MAX_ENTRIES {
            let problem = format!("there are more than {MAX_ENTRIES} files");
            return Err(io::Error::new(ErrorKind::QuotaExceeded, problem));
        }
        check_size(self.written.bytes)
    }

    fn set_attributes(&self, path: &Path, attributes: Attributes) -> io::Result<()> {
        // A change of owner clears the setuid bits, so it comes first.
        self.set_owner(path, attributes.owner)?;
        let mode = self.mode.unwrap_or(attributes.mode);
        fs::set_permissions(path, Permissions::from_mode(mode & 0o7777))?;
        set_time(path, attributes.modified)
    }

    fn set_owner(&self, path: &Path, original: Ids) -> io::Result<()> {
        if !self.has_users {
            return Ok(());
        }
        let Ids { uid, gid } = self.owner.unwrap_or(original);
        lchown(path, Some(uid), Some(gid)).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => conflict(
                path,
                &format!(
                    "would belong to {uid}:{gid}, which is beyond the IDs that images have here"
                ),
            ),
            _ => error,
        })
    }
}

pub(super) fn check_size(bytes: u64) -> io::Result<()> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let problem = format!("the files are larger than {} GiB", MAX_BYTES >> 30);
    Err(io::Error::new(ErrorKind::QuotaExceeded, problem))
}

fn set_time(path: &Path, modified: Option<Timespec>) -> io::Result<()> {
    let Some(time) = modified else {
        return Ok(());
    };
    let times = Timestamps {
        last_access: time,
        last_modification: time,
    };
    Ok(rustix::fs::utimensat(
        CWD,
        path,
        &times,
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}

fn conflict(path: &Path, problem: &str) -> io::Error {
    io::Error::new(
        ErrorKind::InvalidInput,
        format!("{} {problem}", path.display()),
    )
}
