//! Remembers which files with listed names the sandbox made, such as a `.env` that it copied from a template.
//!
//! A file counts as the sandbox's own by its content: what the sandbox wrote is no secret from it. The content is
//! hashed as soon as the writer closes the file, so that a later edit by the user does not count.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs::{self, File},
    io::{self, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    sync::{Arc, Mutex},
    thread,
};

use ignore::WalkBuilder;
use nix::poll::{PollFd, PollFlags, PollTimeout};
use rustix::fs::{
    FileType, Mode, OFlags,
    inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags},
};
use sandboxd_proto::{
    daemon::{ListOwnFilesResponse, OwnSettings},
    host_files::{MAX_OWN_FILE_BYTES, MAX_OWN_SETTINGS_ENTRIES, birth_ns},
};
use sha2::{Digest, Sha256};

use crate::{
    intercept::resolve::{file_type, proc_fd_path},
    lock,
};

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
    /// The files that are open for writing, by inotify watch.
    open: BTreeMap<i32, OpenFile>,
    hashes: VecDeque<[u8; 32]>,
    /// The inode number and birth time of each settings file or directory.
    settings: BTreeSet<(u64, i64)>,
}

struct OpenFile {
    file: File,
    /// How many times the sandbox has opened the file for writing, and not yet closed it.
    writers: usize,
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

    /// Records a file whose content is complete.
    pub(super) fn add_complete_file(&self, file: &OwnedFd) {
        lock(&self.0).remember_content(file);
    }

    /// Records the files of a settings directory that the sandbox filled under another name.
    pub(super) fn add_complete_dir(&self, directory: &Path) {
        let walk = WalkBuilder::new(directory).standard_filters(false).build();
        for entry in walk.take(MAX_OWN_SETTINGS_ENTRIES).flatten() {
            if let Ok(file) = rustix::fs::open(
                entry.path(),
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            ) && file_type(&file).is_ok_and(FileType::is_file)
            {
                self.add_complete_file(&file);
            }
        }
    }

    /// Records a file that has just been opened for writing. If this fails, the file counts as the user's.
    pub(super) fn add_open_file(&self, file: OwnedFd) -> io::Result<()> {
        let mut state = lock(&self.0);
        // An earlier writer's close must not be taken for this one's.
        state.finish_closed();
        if state.open.len() < MAX_OPEN {
            let inotify = match &state.inotify {
                Some(inotify) => inotify.clone(),
                None => state.inotify.insert(self.start_watching()?).clone(),
            };
            let watch = inotify::add_watch(inotify, proc_fd_path(&file), WatchFlags::CLOSE_WRITE)?;
            state
                .open
                .entry(watch)
                .or_insert(OpenFile {
                    file: file.into(),
                    writers: 0,
                })
                .writers += 1;
        }
        Ok(())
    }

    pub(super) fn list(&self) -> ListOwnFilesResponse {
        let mut state = lock(&self.0);
        state.finish_closed();
        ListOwnFilesResponse {
            content_hashes: state
                .hashes
                .iter()
                .map(|hash| hash.to_vec().into())
                .collect(),
            open_inodes: state
                .open
                .values()
                .flat_map(|open| open.file.metadata())
                .map(|file| file.ino())
                .collect(),
            settings: state
                .settings
                .iter()
                .map(|&(inode, birth_ns)| OwnSettings { inode, birth_ns })
                .collect(),
            socket_inodes: Vec::new(),
        }
    }

    fn start_watching(&self) -> io::Result<Arc<OwnedFd>> {
        let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?);
        let watched = inotify.clone();
        let state = self.0.clone();
        thread::Builder::new().spawn(move || {
            loop {
                let _ = nix::poll::poll(
                    &mut [PollFd::new(watched.as_fd(), PollFlags::POLLIN)],
                    PollTimeout::NONE,
                );
                lock(&state).finish_closed();
            }
        })?;
        Ok(inotify)
    }
}

impl State {
    fn finish_closed(&mut self) {
        let Some(inotify) = self.inotify.clone() else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = Reader::new(&inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let Some(mut open) = self.open.remove(&event.wd()) else {
                continue;
            };
            if !event.events().contains(ReadFlags::CLOSE_WRITE) {
                continue;
            }
            open.writers -= 1;
            let is_still_open = is_open_for_writing_in_a_command(&open.file);
            if is_still_open && open.writers > 0 {
                self.open.insert(event.wd(), open);
                continue;
            }
            let _ = inotify::remove_watch(&inotify, event.wd());
            // If the last writer still has the file open, it was the user who closed it, and the content is theirs.
            if !is_still_open {
                self.remember_content(&open.file.into());
            }
        }
    }

    fn remember_content(&mut self, file: &OwnedFd) {
        let mut content = Vec::new();
        let read = File::open(proc_fd_path(file))
            .and_then(|file| file.take(MAX_OWN_FILE_BYTES).read_to_end(&mut content));
        let hash = Sha256::digest(&content).into();
        if read.is_ok() && !self.hashes.contains(&hash) {
            self.hashes.push_back(hash);
        }
        if self.hashes.len() > MAX_REMEMBERED {
            self.hashes.pop_front();
        }
    }
}

fn is_open_for_writing_in_a_command(file: &File) -> bool {
    let Ok(expected) = file.metadata() else {
        return false;
    };
    let daemon = std::process::id().to_string();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let name = process.file_name();
        if name == *daemon || !name.as_encoded_bytes().iter().all(u8::is_ascii_digit) {
            continue;
        }
        for descriptor in fs::read_dir(process.path().join("fd"))
            .into_iter()
            .flatten()
            .flatten()
        {
            // The mode of the link itself says how the file was opened.
            let is_writable = descriptor
                .metadata()
                .is_ok_and(|link| link.mode() & 0o200 != 0);
            let is_this_file =
                |open: fs::Metadata| open.dev() == expected.dev() && open.ino() == expected.ino();
            if is_writable && fs::metadata(descriptor.path()).is_ok_and(is_this_file) {
                return true;
            }
        }
    }
    false
}
