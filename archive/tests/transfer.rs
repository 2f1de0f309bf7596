//! Trees that go through an archive, and archives that try to get out of their destination.
#![cfg(test)]

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use sandboxd_archive::{Packer, SplitLinks, Staged, item_name};
use tar::EntryType::{self, Directory, Fifo, GNULongName, Link, Regular, Symlink};

/// Builds an archive from (kind, name, content or link target) entries, without the checks of a tar writer.
fn raw(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o6755);
        let content = if matches!(kind, Symlink | Link) {
            ""
        } else {
            text
        };
        if content != text {
            header.set_link_name(text).unwrap();
        }
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn land(archive: &[u8], name: &str, destination: &Path) -> io::Result<SplitLinks> {
    Staged::unpack(archive, name, destination, 1 << 20)?.commit()
}

fn listing(directory: &Path) -> Vec<PathBuf> {
    let mut all = Vec::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        all.push(entry.path());
        if entry.file_type().unwrap().is_dir() {
            all.extend(listing(&entry.path()));
        }
    }
    all.sort();
    all
}

#[test]
fn a_tree_keeps_its_content_modes_times_and_links() {
    let scratch = tempfile::tempdir().unwrap();
    let source = scratch.path().join("src");
    let long = "é".repeat(100);
    fs::create_dir_all(source.join("empty")).unwrap();
    fs::write(source.join(&long), b"\xff\0").unwrap();
    fs::set_permissions(source.join(&long), fs::Permissions::from_mode(0o4750)).unwrap();
    fs::File::open(source.join(&long))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    symlink(".//a/./b/", source.join("short")).unwrap();
    symlink(format!("/{long}"), source.join("long")).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(source.join("socket")).unwrap();
    let mut archive = Vec::new();
    let mut packer = Packer::new(&mut archive);
    packer.tree(&source, "src".as_ref()).unwrap();
    assert_eq!(packer.finish().unwrap(), 1);

    let copy = scratch.path().join("copy");
    land(&archive, "src", &copy).unwrap();

    assert_eq!(fs::read(copy.join(&long)).unwrap(), b"\xff\0");
    let metadata = fs::metadata(copy.join(&long)).unwrap();
    assert_eq!((metadata.mode() & 0o7777, metadata.mtime()), (0o750, 0));
    assert_eq!(
        fs::read_link(copy.join("short")).unwrap().as_os_str(),
        ".//a/./b/"
    );
    assert_eq!(
        fs::read_link(copy.join("long")).unwrap(),
        Path::new("/").join(&long)
    );
    assert_eq!(listing(&copy).len(), 4);

    land(&archive, "src", &copy).unwrap();
    assert!(
        copy.join("src/empty").is_dir(),
        "an existing directory takes the item"
    );
}

#[test]
fn a_hostile_archive_changes_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    let inside = scratch.path().join("inside");
    let outside = scratch.path().join("outside");
    fs::create_dir_all(inside.join("item")).unwrap();
    fs::create_dir(&outside).unwrap();
    symlink(&outside, inside.join("item/planted")).unwrap();
    let before = listing(scratch.path());
    let away = outside.to_str().unwrap();
    let absolute = format!("{away}/x");
    let huge = "x".repeat(2 << 20);
    let good = (Regular, "item/good", "fine");
    let mut truncated = raw(&[(Regular, "item/cut", &huge[..5000])]);
    truncated.truncate(2000);

    for (archive, cause) in [
        (
            raw(&[good, (Regular, "item/../../outside/x", "")]),
            "leads out",
        ),
        (raw(&[good, (Regular, &absolute, "")]), "not part of item"),
        (raw(&[good, (Regular, ".bashrc", "")]), "not part of item"),
        (
            raw(&[good, (Symlink, "item/l", away), (Regular, "item/l/x", "")]),
            "Not a directory",
        ),
        (
            raw(&[
                good,
                (Symlink, "item/l", &absolute),
                (Regular, "item/l", ""),
            ]),
            "File exists",
        ),
        (
            raw(&[good, (Symlink, "item/l", away), (Directory, "item/l", "")]),
            "Not a directory",
        ),
        (raw(&[good, (Regular, "item/planted/x", "")]), "in the way"),
        (raw(&[good, (Link, "item/l", &absolute)]), "not a file"),
        (raw(&[good, (Fifo, "item/f", "")]), "not a file"),
        (raw(&[good, (Regular, "item/big", &huge)]), "larger than"),
        (
            raw(&[good, (GNULongName, "././@LongLink", &huge), good]),
            "oversized header",
        ),
        (raw(&[]), "empty"),
        (truncated, "ends inside"),
    ] {
        let error = land(&archive, "item", &inside).unwrap_err().to_string();
        assert!(error.contains(cause), "{error} should say {cause}");
        assert_eq!(listing(scratch.path()), before, "{cause}");
    }
}

#[test]
fn setuid_bits_are_dropped() {
    let scratch = tempfile::tempdir().unwrap();
    land(
        &raw(&[(Directory, "d", ""), (Regular, "d/tool", "x")]),
        ".",
        scratch.path(),
    )
    .unwrap();
    for name in ["d", "d/tool"] {
        assert_eq!(
            fs::metadata(scratch.path().join(name)).unwrap().mode() & 0o7777,
            0o755
        );
    }
}

#[test]
fn a_read_only_file_refuses_the_whole_copy_unless_it_already_has_the_content() {
    let scratch = tempfile::tempdir().unwrap();
    let locked = scratch.path().join("locked");
    fs::write(&locked, "old").unwrap();
    fs::set_permissions(&locked, fs::Permissions::from_mode(0o444)).unwrap();

    for clash in [
        (Regular, "locked", "new"),
        (Regular, "locked", "longer"),
        (Symlink, "locked", "a"),
    ] {
        let error = land(
            &raw(&[(Regular, "a", "1"), clash, (Regular, "z", "2")]),
            ".",
            scratch.path(),
        )
        .unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied, "{error}");
        assert_eq!(listing(scratch.path()), [locked.as_path()]);
    }

    land(
        &raw(&[(Regular, "a", "1"), (Regular, "locked", "old")]),
        ".",
        scratch.path(),
    )
    .unwrap();
    assert_eq!(listing(scratch.path()).len(), 2);
    assert_eq!(fs::read(&locked).unwrap(), b"old");
    assert_eq!(fs::metadata(&locked).unwrap().mode() & 0o7777, 0o444);
}

#[test]
fn a_path_travels_under_its_last_part() {
    for (path, name) in [
        ("a/b", "b"),
        ("a/b/", "b"),
        ("a/.", "."),
        (".", "."),
        ("..", "."),
        ("/", "."),
        ("", "."),
    ] {
        assert_eq!(item_name(path), name, "{path}");
    }
}
