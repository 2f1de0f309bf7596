//! Remembers which files with listed names the sandbox wrote, such as a `.env` that it copied from a template.
//!
//! A file is the sandbox's own only as the sandbox left it. Once the user has edited it, it may hold a real credential.

use std::{collections::BTreeMap, fs::File, os::fd::OwnedFd, os::unix::fs::MetadataExt, sync::Mutex};

use sandboxd_proto::daemon::OwnFile;

use crate::lock;

/// Each file that is still being written holds a descriptor. Past this many, the rest are recorded as they are now.
const MAX_IN_PROGRESS: usize = 128;
/// Past this many, further files count as the user's.
const MAX_FINISHED: usize = 16_384;

struct OwnFiles {
    /// Files that a running command may still be writing, by inode.
    in_progress: BTreeMap<u64, File>,
    /// The final modification time of each file, by inode. A folder has none.
    finished: BTreeMap<u64, Option<i64>>,
}

static OWN_FILES: Mutex<OwnFiles> = Mutex::new(OwnFiles { in_progress: BTreeMap::new(), finished: BTreeMap::new() });

impl OwnFiles {
    fn finish(&mut self, file: &File) {
        if let Ok(metadata) = file.metadata()
            && self.finished.len() < MAX_FINISHED
        {
            self.finished.insert(metadata.ino(), sandboxd_proto::host_files::modified_ns(&metadata));
        }
    }
}

/// `is_complete` says that the writer will not change the file any more.
pub(super) fn record(file: OwnedFd, is_complete: bool) {
    let file = File::from(file);
    let Ok(metadata) = file.metadata() else { return };
    let mut own = lock(&OWN_FILES);
    if is_complete || !metadata.is_file() || own.in_progress.len() >= MAX_IN_PROGRESS {
        own.finish(&file);
    } else {
        own.in_progress.insert(metadata.ino(), file);
    }
}

/// Takes the files that were being written to be complete. Any later change to one is then the user's.
pub(crate) fn command_ended() {
    let mut own = lock(&OWN_FILES);
    for file in std::mem::take(&mut own.in_progress).values() {
        own.finish(file);
    }
}

pub(super) fn list() -> Vec<OwnFile> {
    let own = lock(&OWN_FILES);
    let finished = own.finished.iter().map(|(inode, modified_ns)| OwnFile { inode: *inode, modified_ns: *modified_ns });
    let in_progress = own.in_progress.keys().map(|inode| OwnFile { inode: *inode, modified_ns: None });
    finished.chain(in_progress).collect()
}
