//! Notices changes to sources that the [`Watch`] does not follow: installed packages, and what lies behind a link that
//! leaves the workspace.
//!
//! Only a fingerprint of them is kept. inotify says when to recompute it. If there are so many directories that they would
//! use up the user's inotify watches, it is recomputed before each query instead.

use std::{
    collections::BTreeSet,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::fs::inotify::{self, CreateFlags};
use sandboxd_proto::daemon::LanguageServer;

use super::{
    project,
    watch::{self, Watch},
};

const MAX_ENTRIES: usize = 500_000;
const MAX_WATCHES: usize = 2000;

pub(super) struct ExternalSources {
    /// Directories of installed packages.
    libraries: Vec<PathBuf>,
    server: LanguageServer,
    /// Changes when a source is added, changed or deleted.
    fingerprint: u64,
    /// Watches all that the fingerprint covers. `None` if that was not possible.
    inotify: Option<OwnedFd>,
    watches: usize,
}

impl ExternalSources {
    pub(super) fn scan(libraries: Vec<PathBuf>, server: LanguageServer, watch: &Watch) -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let mut external = Self {
            libraries,
            server,
            fingerprint: 0,
            inotify,
            watches: 0,
        };
        external.fingerprint = external.take_fingerprint(watch);
        external
    }

    /// `links_changed` says that a link in the workspace may lead elsewhere than at the last call.
    pub(super) fn has_changed(&mut self, watch: &Watch, links_changed: bool) -> bool {
        let mut may_have_changed = links_changed || self.inotify.is_none();
        if let Some(inotify) = &self.inotify {
            while rustix::io::read(inotify, &mut [0; 4096]).is_ok() {
                may_have_changed = true;
            }
        }
        may_have_changed && self.take_fingerprint(watch) != self.fingerprint
    }

    pub(super) fn is_watched(&self) -> bool {
        self.inotify.is_some()
    }

    fn take_fingerprint(&mut self, watch: &Watch) -> u64 {
        let mut pending = watch.link_targets();
        pending.extend_from_slice(&self.libraries);
        let mut fingerprint = 0_u64;
        let mut listed = BTreeSet::new();
        let mut entries = 0;
        self.watches = 0;
        while let Some(path) = pending.pop() {
            let Ok(metadata) = path.metadata() else {
                continue;
            };
            if metadata.is_file()
                && project::language(&path, &self.server).is_some()
                && !watch.follows(&path)
            {
                self.watch(&path);
                fingerprint = fingerprint.wrapping_add(hash_file(&path));
            }
            if !metadata.is_dir() || watch.follows_dir(&path) || is_build_output(&path) {
                continue;
            }
            if entries > MAX_ENTRIES || !listed.insert((metadata.dev(), metadata.ino())) {
                continue;
            }
            self.watch(&path);
            for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
                entries += 1;
                let child = entry.path();
                match entry.file_type() {
                    Ok(kind) if kind.is_symlink() => {
                        if let Ok(target) = child.canonicalize() {
                            pending.push(target);
                        }
                    }
                    Ok(kind) if kind.is_dir() => pending.push(child),
                    _ if project::language(&child, &self.server).is_some() => {
                        fingerprint = fingerprint.wrapping_add(hash_file(&child));
                    }
                    _ => {}
                }
            }
        }
        fingerprint
    }

    /// Must run before `path` is read, so that no change is missed in between.
    fn watch(&mut self, path: &Path) {
        let Some(inotify) = &self.inotify else { return };
        self.watches += 1;
        if self.watches > MAX_WATCHES
            || watch::is_shared(path)
            || inotify::add_watch(inotify, path, watch::EVENTS).is_err()
        {
            self.inotify = None;
        }
    }
}

fn is_build_output(directory: &Path) -> bool {
    directory.ends_with("__pycache__")
        || directory.join("CACHEDIR.TAG").exists() && !directory.join("pyvenv.cfg").exists()
}

fn hash_file(file: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    file.hash(&mut hasher);
    if let Ok(metadata) = file.metadata() {
        (
            metadata.ino(),
            metadata.len(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        )
            .hash(&mut hasher);
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_to_a_source_counts_with_or_without_inotify() {
        for is_watched in [true, false] {
            let top = tempfile::tempdir().unwrap();
            let package = top.path().join("node_modules/package");
            fs::create_dir_all(&package).unwrap();
            fs::write(package.join("index.ts"), "one").unwrap();
            let server = LanguageServer {
                extensions: [("ts".into(), "typescript".into())].into(),
                ..Default::default()
            };
            let watch = Watch::new(top.path()).unwrap();
            let mut external =
                ExternalSources::scan(vec![top.path().join("node_modules")], server, &watch);
            if !is_watched {
                external.inotify = None;
            }
            fs::write(package.join("notes.txt"), "").unwrap();
            assert!(!external.has_changed(&watch, false));
            fs::write(package.join("index.ts"), "another").unwrap();
            assert!(external.has_changed(&watch, false));
        }
    }
}
