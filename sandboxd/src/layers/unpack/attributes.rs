//! The owner, mode, time and extended attributes of an archive's entry.

use std::{
    ffi::OsStr,
    io::{self, Read},
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    fs::{self, AtFlags, Mode, Timespec, Timestamps, XattrFlags},
    process::{Gid, Uid},
};
use tar::Entry;

use super::{content::Sparse, invalid};
use crate::layers::files::{PAX_XATTR_PREFIX, is_portable_attribute};

pub(super) struct Attributes {
    uid: Uid,
    gid: Gid,
    mode: Mode,
    modified: Timespec,
    extended: Vec<(Vec<u8>, Vec<u8>)>,
    pub sparse: Sparse,
}

impl Attributes {
    /// With no `other_users`, everything belongs to root.
    pub(super) fn read(entry: &mut Entry<'_, impl Read>, other_users: u32) -> io::Result<Self> {
        let header = entry.header();
        // Some writers leave these fields blank.
        let mut attributes = Self {
            uid: Uid::from_raw(mapped_id(header.uid().unwrap_or(0), other_users)?),
            gid: Gid::from_raw(mapped_id(header.gid().unwrap_or(0), other_users)?),
            mode: Mode::from_raw_mode(header.mode().unwrap_or(0) & 0o7777),
            modified: Timespec {
                tv_sec: header.mtime().unwrap_or(0) as i64,
                tv_nsec: 0,
            },
            extended: Vec::new(),
            sparse: Sparse::default(),
        };
        for record in entry.pax_extensions()?.into_iter().flatten() {
            // The tar reader ends a record at any line break, and would go on with a wrong name or owner.
            let record = record.map_err(|_| {
                invalid("its long name or one of its extended attributes has a line break")
            })?;
            let key = record.key_bytes();
            let value = record.value_bytes();
            if key == b"mtime" {
                attributes.modified = parse_time(value).unwrap_or(attributes.modified);
            } else if let Some(field) = key.strip_prefix(b"GNU.sparse.") {
                attributes.sparse.set(field, value)?;
            } else if let Some(name) = key.strip_prefix(PAX_XATTR_PREFIX.as_bytes())
                && is_portable_attribute(name)
            {
                attributes.extended.push((name.into(), value.into()));
            }
        }
        Ok(attributes)
    }

    /// Gives all the attributes to a file or a directory.
    pub(super) fn apply(&self, file: impl AsFd) -> io::Result<()> {
        for (name, value) in &self.extended {
            fs::fsetxattr(&file, &name[..], value, XattrFlags::empty())?;
        }
        self.apply_owner_and_mode(&file)?;
        Ok(fs::futimens(&file, &self.times())?)
    }

    /// Gives the owner and the time to a symbolic link.
    pub(super) fn apply_at(&self, directory: &OwnedFd, name: &OsStr) -> io::Result<()> {
        fs::chownat(
            directory,
            name,
            Some(self.uid),
            Some(self.gid),
            AtFlags::SYMLINK_NOFOLLOW,
        )?;
        self.apply_time_at(directory, name)
    }

    pub(super) fn apply_owner_and_mode(&self, file: impl AsFd) -> io::Result<()> {
        // A change of owner clears the setuid bits, so it comes first.
        fs::fchown(&file, Some(self.uid), Some(self.gid))?;
        Ok(fs::fchmod(&file, self.mode)?)
    }

    pub(super) fn apply_time_at(&self, directory: &OwnedFd, name: &OsStr) -> io::Result<()> {
        Ok(fs::utimensat(
            directory,
            name,
            &self.times(),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    fn times(&self) -> Timestamps {
        Timestamps {
            last_access: self.modified,
            last_modification: self.modified,
        }
    }
}

fn mapped_id(id: u64, other_users: u32) -> io::Result<u32> {
    if other_users == 0 {
        return Ok(0);
    }
    match u32::try_from(id) {
        Ok(id) if id <= other_users => Ok(id),
        _ => Err(invalid(format!(
            "it belongs to the user or group {id}, and this controller maps only those up to {other_users}"
        ))),
    }
}

/// Parses seconds with an optional decimal fraction.
fn parse_time(text: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec {
        tv_sec: seconds.parse().ok()?,
        tv_nsec: nanoseconds.into(),
    })
}
