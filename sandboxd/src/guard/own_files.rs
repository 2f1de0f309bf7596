//! Remembers which files with listed names the sandbox made, such as a `.env` that it copied from a template.
//!
//! A credential file counts as the sandbox's own by its content: what the sandbox wrote is no secret from it. The content is
//! hashed as soon as the writer closes the file, so that a later edit by the user does not count.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs::File,
    io::{self, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    sync::{Arc, Mutex},
    thread,
};

use nix::poll::{PollFd, PollFlags, PollTimeout};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};
use sandboxd_proto::{
    daemon::{ListOwnFilesResponse, OwnSettings},
    host_files::{MAX_OWN_CREDENTIAL_BYTES, birth_ns},
};
use sha2::{Digest, Sha256};

use super::resolve::proc_fd_path;
use crate::lock;

/// Each file that is still open for writing holds a descriptor. Past this many, further files count as the user's.
const MAX_OPEN: usize = 128;
/// Past this many hashes the oldest is forgotten. Past this many settings, further ones count as the user's.
const MAX_REMEMBERED: usize = 4096;

#[derive(Default)]
pub(super) struct OwnFiles(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Reports when a writer closes a file. It is made at its first use.
    inotify: Option<Arc<OwnedFd>>,
    /// The credential files that are open for writing, by inotify watch.
    open: BTreeMap<i32, File>,
    hashes: VecDeque<[u8; 32]>,
    /// The inode number and birth time of each settings file or folder.
    settings: BTreeSet<(u64, i64)>,
}

impl OwnFiles {
    pub(super) fn add_settings(&self, file: OwnedFd) {
        let mut state = lock(&self.0);
        if let Ok(metadata) = File::from(file).metadata()
            && state.settings.len() < MAX_REMEMBERED
        {
            state.settings.insert((metadata.ino(), birth_ns(&metadata)));
        }
    }

    /// Records a credential file whose content is complete.
    pub(super) fn add_credential(&self, file: &OwnedFd) {
        lock(&self.0).remember_content(file);
    }

    /// Records a credential file that has just been opened for writing. If this fails, the file counts as the user's.
    pub(super) fn add_open_credential(&self, file: OwnedFd) -> io::Result<()> {
        let mut state = lock(&self.0);
        // An earlier writer's close must not be taken for this one's.
        state.finish_closed();
        if state.open.len() < MAX_OPEN {
            let inotify = match &state.inotify {
                Some(inotify) => inotify.clone(),
                None => state.inotify.insert(self.start_watching()?).clone(),
            };
            let watch =
                inotify::add_watch(inotify, proc_fd_path(&file), WatchFlags::CLOSE_WRITE | WatchFlags::ONESHOT)?;
            state.open.insert(watch, file.into());
        }
        Ok(())
    }

    pub(super) fn list(&self) -> ListOwnFilesResponse {
        let mut state = lock(&self.0);
        state.finish_closed();
        ListOwnFilesResponse {
            credential_hashes: state.hashes.iter().map(|hash| hash.to_vec().into()).collect(),
            open_credential_inodes: state.open.values().flat_map(File::metadata).map(|file| file.ino()).collect(),
            settings: state.settings.iter().map(|&(inode, birth_ns)| OwnSettings { inode, birth_ns }).collect(),
            socket_inodes: Vec::new(),
        }
    }

    fn start_watching(&self) -> io::Result<Arc<OwnedFd>> {
        let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?);
        let watched = inotify.clone();
        let state = self.0.clone();
        thread::Builder::new().spawn(move || {
            loop {
                let _ = nix::poll::poll(&mut [PollFd::new(watched.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                lock(&state).finish_closed();
            }
        })?;
        Ok(inotify)
    }
}

impl State {
    fn finish_closed(&mut self) {
        let Some(inotify) = self.inotify.clone() else { return };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            if let Some(file) = self.open.remove(&event.wd())
                && event.events().contains(ReadFlags::CLOSE_WRITE)
            {
                self.remember_content(&file.into());
            }
        }
    }

    fn remember_content(&mut self, file: &OwnedFd) {
        let mut content = Vec::new();
        let read = File::open(proc_fd_path(file))
            .and_then(|file| file.take(MAX_OWN_CREDENTIAL_BYTES).read_to_end(&mut content));
        let hash = Sha256::digest(&content).into();
        if read.is_ok() && !self.hashes.contains(&hash) {
            self.hashes.push_back(hash);
        }
        if self.hashes.len() > MAX_REMEMBERED {
            self.hashes.pop_front();
        }
    }
}
