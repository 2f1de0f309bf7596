//! Walks a directory for the files that may need protecting, and keeps that list current.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    mem::MaybeUninit,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{FileType, OFlags, RawDir};
use sandboxd_proto::host_files::names;

use super::{
    Root,
    copies::Fingerprints,
    repository::{self, TrackedFiles},
    watcher::{Changes, Watcher},
};

/// Installed packages bring test keys and editor settings of their own, which are neither the user's nor run by the host.
const PACKAGE_DIRS: [&str; 2] = ["node_modules", "site-packages"];
/// Room for a few dozen events.
const FEW_EVENT_BYTES: u64 = 2048;
/// Past this many files, reading git's index is quicker than looking up the size of each file.
const MANY_FILES: usize = 1000;
/// Bounds the memory that a sandbox can take by rewriting a credential file.
const MAX_OLD_FINGERPRINTS: usize = 10_000;
/// The large parts of a git directory, which hold no configuration.
const GIT_DATA_DIRS: [&str; 4] = ["lfs", "objects", "refs", "rr-cache"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Credential,
    /// A file with another name that has the content of a `Credential`, or had it when it was found.
    Copy,
    Settings,
    /// A `.git` file or directory, which marks the top of a working tree.
    DotGit,
    /// A git directory with another name.
    BareRepository,
    GitConfig,
    /// A file of git's that may quote the URL of a remote.
    GitLog,
    Socket,
    /// A directory that the controller cannot list, but that the sandbox could enter or make readable.
    Unlistable,
}

/// The changes that a survey has yet to take in.
pub enum Backlog {
    None,
    /// A few files, each of which takes one lookup.
    Small,
    /// Many files, or directories to walk.
    Large,
}

pub struct Found {
    pub path: PathBuf,
    pub kind: Kind,
    /// Absent if a directory above the file has been made unreadable since it was found.
    pub metadata: Option<Metadata>,
}

pub struct Survey {
    pub root: Root,
    found: BTreeMap<PathBuf, Kind>,
    watcher: Option<Watcher>,
    /// Changes that have been read from the watcher, and not yet taken in.
    changes: Changes,
    /// A directory was closed when it was to be listed. It is tried again when the mode of any directory changes.
    has_unwatched_dirs: bool,
    /// Every content that a credential file has had. Git may restore a copy of one before it restores the file itself.
    credentials: Fingerprints,
    /// The names of the regular files that have yet to be compared with the credentials, by directory.
    uncompared: Vec<(PathBuf, Vec<OsString>)>,
}

impl Survey {
    /// Scans a directory once.
    pub fn once(directory: &Path) -> io::Result<Self> {
        Self::scan(directory, None)
    }

    /// Scans a directory and watches it. If inotify's limits do not allow that, every backlog is the whole directory.
    pub fn watching(directory: &Path) -> io::Result<Self> {
        let warn = |error: &io::Error| {
            tracing::warn!(
                "{} is not watched, so each call scans it: {error}",
                directory.display()
            )
        };
        Self::scan(directory, Watcher::new().inspect_err(warn).ok())
    }

    fn scan(directory: &Path, watcher: Option<Watcher>) -> io::Result<Self> {
        let mut survey = Self {
            root: Root::open(directory)?,
            found: BTreeMap::new(),
            watcher,
            changes: Changes::default(),
            has_unwatched_dirs: false,
            credentials: Fingerprints::default(),
            uncompared: Vec::new(),
        };
        survey.walk(PathBuf::new(), true)?;
        survey.fingerprint_credentials();
        survey.find_copies();
        Ok(survey)
    }

    /// A descriptor that becomes readable when the directory changes.
    pub fn change_signal(&self) -> Option<Arc<OwnedFd>> {
        self.watcher
            .as_ref()
            .map(|watcher| watcher.descriptor.clone())
    }

    /// Says how much work an update would be. This takes no time to speak of.
    pub fn backlog(&mut self) -> Backlog {
        let Some(watcher) = &mut self.watcher else {
            return Backlog::Large;
        };
        match watcher.waiting_bytes() {
            0 => {}
            1..=FEW_EVENT_BYTES => {
                self.changes = watcher.add_changes(std::mem::take(&mut self.changes))
            }
            _ => return Backlog::Large,
        }
        if self.changes.has_dir
            || self
                .changes
                .paths
                .iter()
                .any(|path| path.ends_with(names::GIT_HEAD))
        {
            Backlog::Large
        } else if self.changes.paths.is_empty() {
            Backlog::None
        } else {
            Backlog::Small
        }
    }

    /// Reads all waiting events, for a backlog that is large.
    pub fn read_backlog(&mut self) {
        self.changes = match &mut self.watcher {
            Some(watcher) => watcher.add_changes(std::mem::take(&mut self.changes)),
            None => Changes::whole_dir(),
        };
    }

    /// Takes in the changes that have been read. Returns whether any could change the plan.
    ///
    /// `is_relevant` says which paths the plan depends on, besides those with listed names.
    pub fn update(&mut self, is_relevant: impl Fn(&Path) -> bool) -> io::Result<bool> {
        let changes = std::mem::take(&mut self.changes);
        let mut affects_plan = false;
        for mut path in changes.paths {
            let is_in_git_dir = self.is_in_git_dir(&path);
            if path.ends_with(names::GIT_HEAD) && !is_in_git_dir {
                path.pop();
            }
            let kind = match self.root.metadata(&path) {
                Ok(metadata) => {
                    affects_plan |= self.is_hard_link_to_credential(&metadata);
                    Some(FileType::from_raw_mode(metadata.mode()))
                }
                // The sandbox may have closed a directory above it. What was found there must stay protected.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    self.has_unwatched_dirs = true;
                    continue;
                }
                Err(_) => None,
            };
            let is_whole_dir = path.as_os_str().is_empty();
            affects_plan |= is_whole_dir | self.forget(&path);
            if is_whole_dir {
                self.walk(path, true)?;
                continue;
            }
            // Git changes its own files all the time, and few changes matter: the index says what is tracked, a new link may
            // lead to a hook, and a new pack may hold a stashed credential.
            affects_plan |= match is_in_git_dir {
                true if path.ends_with("index") => self.has_credentials(),
                true => kind == Some(FileType::Symlink) || path.extension() == Some("idx".as_ref()),
                false => is_relevant(&path),
            };
            let count_before = self.found.len();
            if kind.is_some_and(|kind| self.visit(&path, kind, is_in_git_dir)) {
                self.walk(path, false)?;
            } else if kind == Some(FileType::RegularFile)
                && !is_in_git_dir
                && let Some(directory) = path.parent()
                && let Some(name) = path.file_name()
            {
                self.uncompared
                    .push((directory.to_owned(), vec![name.to_owned()]));
            }
            affects_plan |= self.found.len() > count_before;
        }
        if changes.has_dir_mode && std::mem::take(&mut self.has_unwatched_dirs) {
            let count_before = self.found.len();
            self.walk(PathBuf::new(), false)?;
            affects_plan |= self.found.len() > count_before;
        }
        if affects_plan {
            self.fingerprint_credentials();
        }
        affects_plan |= self.find_copies();
        Ok(affects_plan)
    }

    fn has_credentials(&self) -> bool {
        self.found
            .values()
            .any(|kind| matches!(kind, Kind::Credential | Kind::Copy))
    }

    fn fingerprint_credentials(&mut self) {
        if self.credentials.len() > self.found.len() + MAX_OLD_FINGERPRINTS {
            self.credentials = Fingerprints::default();
        }
        for (path, kind) in &self.found {
            if *kind == Kind::Credential {
                self.credentials.add(&self.root, path);
            }
        }
    }

    /// Compares the files that have been listed with the credentials. Returns whether any is a copy.
    fn find_copies(&mut self) -> bool {
        let mut uncompared = std::mem::take(&mut self.uncompared);
        if self.credentials.is_empty() {
            return false;
        }
        let count: usize = uncompared.iter().map(|(_, names)| names.len()).sum();
        if count > MANY_FILES {
            self.remove_tracked(&mut uncompared);
        }
        let mut has_copy = false;
        for (directory, file_names) in uncompared {
            for name in file_names {
                let path = directory.join(&name);
                if let Ok(metadata) = fs::symlink_metadata(self.root.path.join(&path))
                    && self.credentials.matches(&self.root, &path, &metadata)
                    && !names::is_public(&name)
                    && matches!(self.found.get(&path), None | Some(Kind::Settings))
                {
                    self.found.insert(path, Kind::Copy);
                    has_copy = true;
                }
            }
        }
        has_copy
    }

    /// A tracked file is shared whatever it holds, so it need not be compared.
    fn remove_tracked(&self, files: &mut [(PathBuf, Vec<OsString>)]) {
        let mut tracked = TrackedFiles::default();
        let enclosing_tree = repository::enclosing_tree(&self.root.path);
        for (directory, names) in files {
            let nested_tree = directory
                .ancestors()
                .find(|ancestor| self.found.contains_key(&ancestor.join(".git")))
                .map(|tree| self.root.path.join(tree));
            if let Some(tree) = nested_tree.as_deref().or(enclosing_tree)
                && let Ok(directory) = self.root.path.join(directory).strip_prefix(tree)
            {
                tracked.remove_from(names, tree, directory);
            }
        }
    }

    fn is_hard_link_to_credential(&self, file: &Metadata) -> bool {
        if !file.is_file() || file.nlink() == 1 {
            return false;
        }
        let mut credentials = self
            .found
            .iter()
            .filter(|(_, kind)| **kind == Kind::Credential);
        credentials.any(|(path, _)| {
            fs::metadata(self.root.path.join(path)).is_ok_and(|other| other.ino() == file.ino())
        })
    }

    /// What has been found, with each file's metadata as it is now.
    pub fn found(&self) -> Vec<Found> {
        let mut all = Vec::new();
        for (path, kind) in &self.found {
            match self.root.metadata(path) {
                Err(error) if error.kind() != ErrorKind::PermissionDenied => {}
                metadata => all.push(Found {
                    path: path.clone(),
                    kind: *kind,
                    metadata: metadata.ok(),
                }),
            }
        }
        all
    }

    /// Forgets what was found at and below a path. Returns whether there was anything.
    fn forget(&mut self, path: &Path) -> bool {
        let below = self.found.range(path.to_owned()..).map(|(found, _)| found);
        let stale: Vec<PathBuf> = below
            .take_while(|found| found.starts_with(path))
            .cloned()
            .collect();
        for found in &stale {
            self.found.remove(found);
        }
        !stale.is_empty()
    }

    fn is_in_git_dir(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|directory| {
            matches!(
                self.found.get(directory),
                Some(Kind::DotGit | Kind::BareRepository)
            )
        })
    }

    /// A directory that cannot be listed is recorded only in a full scan. One that a command has just made holds nothing.
    fn walk(&mut self, top: PathBuf, is_full_scan: bool) -> io::Result<()> {
        let mut buffer = vec![MaybeUninit::uninit(); 64 * 1024];
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            let entries = match self.list(&directory, &mut buffer) {
                Ok(entries) => entries,
                Err(error) if directory.as_os_str().is_empty() => return Err(error),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    if self.could_be_entered(&directory)
                        && self.found.get(&directory) != Some(&Kind::Unlistable)
                    {
                        if is_full_scan {
                            self.found.insert(directory, Kind::Unlistable);
                        } else {
                            self.has_unwatched_dirs = true;
                        }
                    }
                    continue;
                }
                // The directory has been deleted or replaced, or lies deeper than any path can reach.
                Err(error) if is_gone(&error) => continue,
                Err(error) => return Err(error),
            };
            let has_head = entries
                .iter()
                .any(|(name, kind)| name == names::GIT_HEAD && !kind.is_dir());
            let mut is_git_dir =
                self.is_in_git_dir(&directory) || self.found.get(&directory) == Some(&Kind::DotGit);
            if has_head && !is_git_dir && self.has_valid_head(&directory) {
                self.found.insert(directory.clone(), Kind::BareRepository);
                is_git_dir = true;
            }
            let is_in_credential_dir = directory.iter().any(names::is_credential_dir);
            let mut files = Vec::new();
            for (name, kind) in entries {
                let is_file = kind.is_file() && !is_git_dir;
                if is_file && !is_in_credential_dir && !is_listed(&name) {
                    files.push(name);
                    continue;
                }
                let path = directory.join(&name);
                if is_file {
                    files.push(name);
                }
                if self.visit(&path, kind, is_git_dir) {
                    pending.push(path);
                } else if is_git_dir && path.ends_with("objects") {
                    // Packs are watched because `git gc` can move a withheld object into a new one.
                    pending.push(path.join("pack"));
                }
            }
            self.uncompared.push((directory, files));
        }
        Ok(())
    }

    /// Watches a directory before listing it, so that no new file is missed by both.
    fn list(
        &mut self,
        path: &Path,
        buffer: &mut [MaybeUninit<u8>],
    ) -> io::Result<Vec<(OsString, FileType)>> {
        let directory = self
            .root
            .open_file(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        self.watch(&directory, path)?;
        let mut entries = Vec::new();
        let mut listing = RawDir::new(&directory, buffer);
        while let Some(entry) = listing.next() {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                _ if name == "." || name == ".." => continue,
                FileType::Unknown => match self.root.metadata(&path.join(name)) {
                    Ok(metadata) => FileType::from_raw_mode(metadata.mode()),
                    Err(_) => FileType::RegularFile,
                },
                known => known,
            };
            entries.push((name.to_owned(), kind));
        }
        Ok(entries)
    }

    fn watch(&mut self, directory: &File, path: &Path) -> io::Result<()> {
        let Some(watcher) = &mut self.watcher else {
            return Ok(());
        };
        match watcher.watch(directory, path) {
            Err(error) if error.kind() == ErrorKind::StorageFull => {
                let root = self.root.path.display();
                tracing::warn!(
                    "{root} has more directories than fs.inotify.max_user_watches, so each call scans it again"
                );
                self.watcher = None;
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Records a path if it may need protecting. Returns whether it is a directory to walk.
    fn visit(&mut self, path: &Path, file_type: FileType, is_in_git_dir: bool) -> bool {
        let name = path.file_name().unwrap_or_default();
        let is_dir = file_type.is_dir();
        let kind = match name.as_bytes() {
            _ if file_type.is_socket() => Some(Kind::Socket),
            _ if names::is_dot_git(name) => Some(Kind::DotGit),
            _ if is_in_git_dir && is_dir => None,
            b"FETCH_HEAD" | b"MERGE_MSG" if is_in_git_dir => Some(Kind::GitLog),
            _ if is_in_git_dir && self.is_reflog(path) => Some(Kind::GitLog),
            // Backups count too. The lock file lasts only for a moment.
            bytes
                if is_in_git_dir && bytes.starts_with(b"config") && !bytes.ends_with(b".lock") =>
            {
                Some(Kind::GitConfig)
            }
            _ if !is_dir && names::is_credential(path) => Some(Kind::Credential),
            _ if names::is_settings(name) => Some(Kind::Settings),
            _ => None,
        };
        if let Some(kind) = kind {
            self.found.insert(path.to_owned(), kind);
        }
        let is_skipped = match is_in_git_dir {
            true => GIT_DATA_DIRS.iter().any(|data| name == *data) && self.is_beside_head(path),
            false => is_package_dir(name),
        };
        is_dir && !is_skipped
    }

    fn is_reflog(&self, path: &Path) -> bool {
        path.ancestors()
            .skip(1)
            .any(|directory| directory.ends_with("logs") && self.is_beside_head(directory))
    }

    /// Tells git's own `logs` or `refs` from a submodule or a branch of that name.
    fn is_beside_head(&self, path: &Path) -> bool {
        let is_in_logs = path.parent().is_some_and(|parent| parent.ends_with("logs"));
        !is_in_logs
            && self
                .root
                .metadata(&path.with_file_name(names::GIT_HEAD))
                .is_ok()
    }

    /// As git decides it. A `HEAD` that cannot be read, or is a link, may be valid too.
    fn has_valid_head(&self, directory: &Path) -> bool {
        match self.root.read(&directory.join(names::GIT_HEAD), 40) {
            Ok(head) => {
                head.starts_with(b"ref:")
                    || (head.len() == 40 && head.iter().all(u8::is_ascii_hexdigit))
            }
            Err(_) => true,
        }
    }

    fn could_be_entered(&self, directory: &Path) -> bool {
        let own_user = nix::unistd::geteuid().as_raw();
        match self.root.metadata(directory) {
            Ok(metadata) => metadata.uid() == own_user || metadata.mode() & 0o011 != 0,
            Err(error) => error.kind() == ErrorKind::PermissionDenied,
        }
    }
}

pub fn is_package_dir(name: &OsStr) -> bool {
    PACKAGE_DIRS.iter().any(|packages| name == *packages)
}

fn is_listed(name: &OsStr) -> bool {
    names::is_credential_name(name) || names::is_settings(name) || names::is_dot_git(name)
}

fn is_gone(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG)
    )
}
