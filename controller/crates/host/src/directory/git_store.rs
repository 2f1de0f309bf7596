//! Lists the objects of a repository that may lie outside its history, by reading the names in its object store.
//!
//! Asking git for unreachable objects would take a walk through the whole history.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;

use super::Root;

/// The largest index that is searched. A pack with a larger one would hold more than 30 million objects.
const MAX_INDEX_BYTES: u64 = 1 << 30;
/// The signature of a pack index, and its version, 2.
const PACK_INDEX_SIGNATURE: &[u8] = b"\xfftOc\0\0\0\x02";
/// The signature and 256 running counts precede the names in a pack index.
const PACK_INDEX_HEADER_BYTES: usize = 8 + 256 * 4;
/// The types that a pack gives to whole trees and blobs.
const TREE_OR_BLOB: [u8; 2] = [2, 3];

/// An object's name in hexadecimal, of either hash function.
pub(super) type ObjectName = String;

/// Remembers what it has listed, so that each later listing holds only what is new.
#[derive(Clone, Default)]
pub(super) struct StoreListing {
    loose: HashSet<ObjectName>,
    packs: HashSet<PathBuf>,
}

#[derive(Default)]
pub(super) struct NewObjects {
    /// Loose objects, and those that `git gc` has set aside in a cruft pack. They can be of any type.
    pub loose: Vec<ObjectName>,
    /// The commits of the other packs, with some tags.
    pub packed_commits: Vec<ObjectName>,
}

impl StoreListing {
    pub(super) fn list_new(&mut self, objects_dir: &Path, hash_bytes: usize) -> NewObjects {
        let mut new = NewObjects::default();
        for prefix in file_names(objects_dir).filter(|name| is_hex(name, 2)) {
            for rest in file_names(&objects_dir.join(&prefix)) {
                let name = format!("{prefix}{rest}");
                if is_hex(&name, hash_bytes * 2) && self.loose.insert(name.clone()) {
                    new.loose.push(name);
                }
            }
        }
        for index_path in pack_indexes(objects_dir) {
            if self.packs.contains(&index_path) {
                continue;
            }
            let index = read_index(&index_path).unwrap_or_default();
            let Some(entries) = pack_entries(&index, hash_bytes) else {
                continue;
            };
            if index_path.with_extension("mtimes").exists() {
                let names = entries.iter().map(|entry| hex::encode(entry.name));
                new.loose.extend(names);
            } else if let Ok(pack) = open_pack(&index_path) {
                new.packed_commits.extend(leading_commits(&pack, entries));
            } else {
                continue;
            }
            self.packs.insert(index_path);
        }
        new
    }
}

pub(super) fn pack_indexes(objects_dir: &Path) -> Vec<PathBuf> {
    let directory = objects_dir.join("pack");
    file_names(&directory)
        .filter(|name| name.ends_with(".idx"))
        .map(|name| directory.join(name))
        .collect()
}

/// Reads only a regular file, so that a pipe or a device in its place cannot stall the controller.
pub(super) fn read_index(path: &Path) -> io::Result<Vec<u8>> {
    let (directory, name) = open_parent(path)?;
    directory.read(&name, MAX_INDEX_BYTES)
}

/// Whether git's index, or that of a pack, has an entry for an object. Both hold each name as raw bytes.
pub(super) fn lists_object(index: &[u8], object: &str) -> bool {
    hex::decode(object).is_ok_and(|name| memchr::memmem::find(index, &name).is_some())
}

fn open_pack(index_path: &Path) -> io::Result<File> {
    let (directory, name) = open_parent(&index_path.with_extension("pack"))?;
    directory.open_file(&name, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)
}

/// Opens the directory that really holds a file, and returns it with the file's name there.
fn open_parent(path: &Path) -> io::Result<(Root, PathBuf)> {
    let path = path.canonicalize()?;
    let directory = Root::open(path.parent().unwrap_or(&path))?;
    Ok((directory, path.file_name().unwrap_or_default().into()))
}

struct PackEntry<'a> {
    name: &'a [u8],
    /// The object's position in the pack. Past 2 GiB this is only a marker, which sorts after every real position.
    offset: u32,
}

/// Parses a pack index. After the header come all the names, then all the checksums, then all the offsets.
fn pack_entries(index: &[u8], hash_bytes: usize) -> Option<Vec<PackEntry<'_>>> {
    let (header, tables) = index.split_at_checked(PACK_INDEX_HEADER_BYTES)?;
    if !header.starts_with(PACK_INDEX_SIGNATURE) {
        return None;
    }
    let count = u32::from_be_bytes(*header.last_chunk()?) as usize;
    let (names, rest) = tables.split_at_checked(count * hash_bytes)?;
    let (offsets, _) = rest.get(count * 4..count * 8)?.as_chunks();
    let mut entries = Vec::with_capacity(count);
    for (name, offset) in names.chunks(hash_bytes).zip(offsets) {
        let offset = u32::from_be_bytes(*offset);
        entries.push(PackEntry { name, offset });
    }
    Some(entries)
}

/// `git gc` writes all commits and tags at the start of a pack, so the rest of it need not be read.
fn leading_commits(pack: &File, mut entries: Vec<PackEntry>) -> Vec<ObjectName> {
    entries.sort_unstable_by_key(|entry| entry.offset);
    let mut commits = Vec::new();
    for entry in entries {
        let mut first_byte = [0];
        let read = pack.read_exact_at(&mut first_byte, entry.offset.into());
        let object_type = (first_byte[0] >> 4) & 0b111;
        if read.is_err() || TREE_OR_BLOB.contains(&object_type) {
            break;
        }
        commits.push(hex::encode(entry.name));
    }
    commits
}

fn file_names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

fn is_hex(name: &str, length: usize) -> bool {
    name.len() == length && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}
