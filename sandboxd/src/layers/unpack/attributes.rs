//! The owner, mode, time and extended attributes of an archive's entry.

use std::{
    ffi::OsStr,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::PathBuf,
};

use rustix::{
    fs::{self, AtFlags, Mode, Timespec, Timestamps, XattrFlags},
    process::{Gid, Uid},
};
use tar::Header;

use super::{content::Sparse, headers::Record, invalid, parse_number};
use crate::layers::files::{PAX_XATTR_PREFIX, is_portable_attribute};

pub(super) struct Attributes {
    uid: Uid,
    gid: Gid,
    mode: Mode,
    modified: Timespec,
    extended: Vec<(Vec<u8>, Vec<u8>)>,
    pub sparse: Sparse,
    /// These two take the place of the header's own fields.
    pub path: Option<PathBuf>,
    pub link_target: Option<PathBuf>,
}

impl Attributes {
    /// With no `other_users`, everything belongs to root.
    pub(super) fn read(
        header: &Header,
        records: Vec<Record>,
        other_users: u32,
    ) -> io::Result<Self> {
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
            path: None,
            link_target: None,
        };
        let parse_id = |value| mapped_id(parse_number(value)?, other_users);
        for (key, value) in &records {
            match &key[..] {
                // An empty value leaves the header's field in effect.
                _ if value.is_empty() => {}
                b"path" => attributes.path = Some(OsStr::from_bytes(value).into()),
                b"linkpath" => attributes.link_target = Some(OsStr::from_bytes(value).into()),
                b"uid" => attributes.uid = Uid::from_raw(parse_id(value)?),
                b"gid" => attributes.gid = Gid::from_raw(parse_id(value)?),
                b"mtime" => attributes.modified = parse_time(value).unwrap_or(attributes.modified),
                _ => {}
            }
            if let Some(field) = key.strip_prefix(b"GNU.sparse.") {
                attributes.sparse.set(field, value)?;
            } else if let Some(name) = key.strip_prefix(PAX_XATTR_PREFIX.as_bytes())
                && is_portable_attribute(name)
            {
                attributes.extended.push((name.into(), value.clone()));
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
