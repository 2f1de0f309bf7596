//! The attributes of the files in a layer, and the marks with which overlayfs hides lower files.

use std::{
    ffi::CStr,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Stat, Timespec, Timestamps, XattrFlags},
    io::Errno,
    path::Arg,
    process::{Gid, Uid},
};

/// The extended attributes that overlayfs keeps for itself start with this.
pub(super) const OVERLAY_PREFIX: &[u8] = b"user.overlay.";
const OPAQUE: &CStr = c"user.overlay.opaque";
const ORIGIN: &CStr = c"user.overlay.origin";

/// In an image's archive, an empty file with this prefix hides the rest of its name.
pub(super) const WHITEOUT_PREFIX: &str = ".wh.";
/// In an image's archive, an empty file with this name makes its directory opaque.
pub(super) const OPAQUE_MARKER: &str = ".wh..wh..opq";
/// In an image's archive, a PAX record with this prefix is an extended attribute.
pub(super) const PAX_XATTR_PREFIX: &str = "SCHILY.xattr.";

/// The name and the value of an extended attribute.
pub(super) type Attribute = (Vec<u8>, Vec<u8>);

/// Whether an extended attribute is kept on the way into or out of an image's archive.
pub(super) fn is_portable_attribute(name: &[u8]) -> bool {
    name.starts_with(b"user.") && !name.starts_with(OVERLAY_PREFIX)
}

pub(crate) fn open_directory(parent: impl AsFd, name: impl Arg) -> Result<OwnedFd, Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat(parent, name, flags, Mode::empty())
}

pub(super) fn is_whiteout(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_char_device() && stat.st_rdev == 0
}

/// Hides `name` of the lower layers.
pub(super) fn add_whiteout(directory: &OwnedFd, name: impl Arg) -> Result<(), Errno> {
    fs::mknodat(directory, name, FileType::CharacterDevice, Mode::empty(), 0)?;
    // If no other layer has this directory, overlayfs lists its whiteouts as files unless it has this attribute.
    fs::fsetxattr(directory, ORIGIN, b"", XattrFlags::empty())
}

/// Whether a directory hides all that the lower layers have in it.
pub(super) fn is_opaque(directory: &OwnedFd) -> bool {
    let mut value = [0];
    fs::fgetxattr(directory, OPAQUE, &mut value) == Ok(1) && value == *b"y"
}

pub(super) fn make_opaque(directory: &OwnedFd) -> Result<(), Errno> {
    fs::fsetxattr(directory, OPAQUE, b"y", XattrFlags::empty())
}

/// Gives `to` the owner, extended attributes, mode and times of `from`, whose status is `stat`.
pub(crate) fn copy_attributes(from: impl AsFd, stat: &Stat, to: impl AsFd) -> Result<(), Errno> {
    // A change of owner clears the setuid bits and the file's capabilities, so it comes first.
    let (uid, gid) = owner(stat);
    fs::fchown(&to, Some(uid), Some(gid))?;
    copy_extended_attributes(from, &to)?;
    fs::fchmod(&to, Mode::from_raw_mode(stat.st_mode))?;
    fs::futimens(&to, &times(stat))
}

/// Gives a symbolic link, a pipe or a socket the owner and times in `stat`.
pub(super) fn copy_attributes_at(
    directory: &OwnedFd,
    name: &CStr,
    stat: &Stat,
) -> Result<(), Errno> {
    let (uid, gid) = owner(stat);
    fs::chownat(
        directory,
        name,
        Some(uid),
        Some(gid),
        AtFlags::SYMLINK_NOFOLLOW,
    )?;
    fs::utimensat(directory, name, &times(stat), AtFlags::SYMLINK_NOFOLLOW)
}

pub(super) fn copy_extended_attributes(from: impl AsFd, to: impl AsFd) -> Result<(), Errno> {
    // Security labels are the host's to assign.
    let is_files_own =
        |name: &[u8]| is_portable_attribute(name) || name.starts_with(b"system.posix_acl_");
    for (name, value) in extended_attributes(from, is_files_own)? {
        fs::fsetxattr(&to, name, &value, XattrFlags::empty())?;
    }
    Ok(())
}

/// Reads the extended attributes of a file whose names `is_wanted` accepts.
pub(super) fn extended_attributes(
    file: impl AsFd,
    is_wanted: fn(&[u8]) -> bool,
) -> Result<Vec<Attribute>, Errno> {
    let mut names = match fs::flistxattr_query(&file) {
        Ok(0) | Err(Errno::NOTSUP) => return Ok(Vec::new()),
        length => vec![0_u8; length?],
    };
    let length = fs::flistxattr(&file, &mut names[..])?;
    let mut attributes = Vec::new();
    for name in names[..length].split(|byte| *byte == 0) {
        if is_wanted(name) {
            let mut value = vec![0_u8; fs::fgetxattr_query(&file, name)?];
            let length = fs::fgetxattr(&file, name, &mut value[..])?;
            value.truncate(length);
            attributes.push((name.into(), value));
        }
    }
    Ok(attributes)
}

fn owner(stat: &Stat) -> (Uid, Gid) {
    (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid))
}

pub(super) fn times(stat: &Stat) -> Timestamps {
    let modified = Timespec {
        tv_sec: stat.st_mtime,
        tv_nsec: stat.st_mtime_nsec as _,
    };
    Timestamps {
        last_access: modified,
        last_modification: modified,
    }
}
