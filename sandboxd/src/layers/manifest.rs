//! What a copy of a live layer records, so that the next copy can tell which files have changed.
#![allow(unsafe_code, reason = "file leases have no safe wrapper")]

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use nix::{
    sys::signal::{SigSet, Signal},
    unistd,
};
use prost::Message;
use rustix::fs::Stat;

#[derive(Message)]
pub(super) struct Manifest {
    /// By path from the top of the layer. The path is in hex, because a key must be text.
    #[prost(btree_map = "string, message", tag = "1")]
    pub directories: BTreeMap<String, Listing>,
}

#[derive(PartialEq, Message)]
pub(super) struct Listing {
    #[prost(bool, tag = "1")]
    pub opaque: bool,
    /// Sorted by name.
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<ListedFile>,
}

#[derive(PartialEq, Message)]
pub(super) struct ListedFile {
    #[prost(bytes, tag = "1")]
    pub name: Vec<u8>,
    /// Absent if the file could change without a new stamp.
    #[prost(message, optional, tag = "2")]
    pub stamp: Option<Stamp>,
}

/// Identifies one version of a file. No process can set a change time.
#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Stamp {
    #[prost(uint64, tag = "1")]
    inode: u64,
    #[prost(sfixed64, tag = "2")]
    pub changed_ns: i64,
}

impl Stamp {
    pub(super) fn of(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino,
            changed_ns: stat.st_ctime * 1_000_000_000 + stat.st_ctime_nsec as i64,
        }
    }
}

impl Listing {
    pub(super) fn find(&self, name: &[u8]) -> Option<&ListedFile> {
        let index = self
            .entries
            .binary_search_by(|file| file.name[..].cmp(name));
        self.entries.get(index.ok()?)
    }
}

impl Manifest {
    pub(super) fn read(layer: &str) -> io::Result<Self> {
        Self::decode(&fs::read(path(layer))?[..]).map_err(io::Error::other)
    }

    pub(super) fn write(&self, layer: &str) -> io::Result<()> {
        fs::write(path(layer), self.encode_to_vec())
    }
}

fn path(layer: &str) -> PathBuf {
    Path::new(layer).join("manifest")
}

/// Call this before [`may_be_mapped`]. The kernel sends SIGIO to the holder of a lease when another process opens the file.
pub(super) fn ignore_broken_leases() -> io::Result<()> {
    Ok(SigSet::from(Signal::SIGIO).thread_block()?)
}

/// Whether a process may have the file mapped for writing, which changes it without a new change time.
///
/// The kernel refuses a read lease on a file that is open for writing, and a shared mapping keeps its file open.
pub(super) fn may_be_mapped(file: &File, stat: &Stat) -> bool {
    // SAFETY: this command takes a number, and touches no memory.
    let set_lease = |kind: i32| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) };
    // Only a file's owner can take a lease.
    let own_user = unistd::setfsuid(stat.st_uid.into());
    let is_leased = set_lease(libc::F_RDLCK) == 0;
    set_lease(libc::F_UNLCK);
    unistd::setfsuid(own_user);
    !is_leased
}
