//! Deletes a tree that a sandbox built.

use std::{
    ffi::{CStr, CString},
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, Dir, Mode, OFlags},
    io::Errno,
};

pub(crate) const DIR_FLAGS: OFlags = OFlags::RDONLY
    .union(OFlags::DIRECTORY)
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);

/// Deletes `path` and all below it, whatever the depth and the modes. It follows no link. A missing path is fine.
///
/// Directories are moved up to the top before they are emptied, so depth costs neither stack nor descriptors.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let top = match fs::open(path, DIR_FLAGS, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        other => other?,
    };
    let mut pending = list_names(&top)?;
    let mut moved = 0_u64;
    while let Some(name) = pending.pop() {
        if unlink(&top, &name)? {
            continue;
        }
        let directory = open_writable(&top, &name)?;
        for child in list_names(&directory)? {
            if unlink(&directory, &child)? {
                continue;
            }
            open_writable(&directory, &child)?;
            let new_name = loop {
                moved += 1;
                let candidate = CString::new(format!(".removing-{moved}"))?;
                if fs::statat(&top, &candidate, AtFlags::SYMLINK_NOFOLLOW).is_err() {
                    break candidate;
                }
            };
            fs::renameat(&directory, &child, &top, &new_name)?;
            pending.push(new_name);
        }
        fs::unlinkat(&top, &name, AtFlags::REMOVEDIR)?;
    }
    std::fs::remove_dir(path)
}

/// The names in an open directory, without `.` and `..`.
pub fn list_names(directory: impl AsFd) -> io::Result<Vec<CString>> {
    let mut entries = Vec::new();
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        if entry.file_name() != c"." && entry.file_name() != c".." {
            entries.push(entry.file_name().to_owned());
        }
    }
    Ok(entries)
}

/// Removes a file. Returns false, and removes nothing, if `name` is a directory.
fn unlink(directory: impl AsFd, name: &CStr) -> io::Result<bool> {
    match fs::unlinkat(directory, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::ISDIR) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Opens a directory and gives its owner every right to it.
fn open_writable(parent: &OwnedFd, name: &CStr) -> io::Result<OwnedFd> {
    let directory = match fs::openat(parent, name, DIR_FLAGS, Mode::empty()) {
        Err(Errno::ACCESS) => {
            fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
            fs::openat(parent, name, DIR_FLAGS, Mode::empty())?
        }
        other => other?,
    };
    fs::fchmod(&directory, Mode::RWXU)?;
    Ok(directory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deep_locked_tree_goes_and_what_its_links_name_stays() {
        let scratch = tempfile::tempdir().unwrap();
        let tree = scratch.path().join("tree");
        let kept = scratch.path().join("kept");
        std::fs::create_dir_all(tree.join(".removing-1/x")).unwrap();
        std::fs::create_dir_all(kept.join("inner")).unwrap();
        let mut directory = fs::open(&tree, DIR_FLAGS, Mode::empty()).unwrap();
        for _ in 0..5000 {
            fs::mkdirat(&directory, "deep", Mode::RWXU).unwrap();
            let next = fs::openat(&directory, "deep", DIR_FLAGS, Mode::empty()).unwrap();
            fs::symlinkat(&kept, &directory, "link").unwrap();
            fs::fchmod(std::mem::replace(&mut directory, next), Mode::empty()).unwrap();
        }
        fs::chmod(&tree, Mode::RWXU).unwrap();

        remove_tree(&tree).unwrap();

        assert!(!tree.exists());
        assert!(kept.join("inner").is_dir());
    }
}
