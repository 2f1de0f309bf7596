//! Decides, from a survey, which files of a directory are withheld and which are read-only.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs, io,
    os::{
        fd::AsRawFd,
        unix::{fs::MetadataExt, net::UnixDatagram},
    },
    path::{Path, PathBuf},
};

use bytes::Bytes;
use ignore::WalkBuilder;
use rustix::fs::OFlags;
use sandboxd_proto::{Result, daemon::SetRulesRequest, host_files::names};

use super::{
    CredentialBlobs, Found, Kind, Root,
    copies::Fingerprints,
    git_config::{self, Reference},
    repository::{self, TrackedFiles},
    root::ResolvedPath,
};

/// How far below a hooks or settings directory a symbolic link is looked for.
const LINK_DEPTH: usize = 2;
/// How much of a configuration or log file of git's is read.
const MAX_GIT_FILE: u64 = 16 << 20;

/// The hooks that git runs on a client. They are listed only for a hooks path that is the whole directory.
const HOOKS: [&str; 17] = [
    "applypatch-msg",
    "commit-msg",
    "fsmonitor-watchman",
    "post-applypatch",
    "post-checkout",
    "post-commit",
    "post-index-change",
    "post-merge",
    "post-rewrite",
    "pre-applypatch",
    "pre-auto-gc",
    "pre-commit",
    "pre-merge-commit",
    "pre-push",
    "pre-rebase",
    "prepare-commit-msg",
    "reference-transaction",
];

/// What the sandbox sees in place of a withheld file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cover {
    Hidden,
    /// The file without its credentials.
    Replaced(Vec<u8>),
}

/// All paths are relative to the directory.
#[derive(Debug, Default)]
pub struct Plan {
    /// Git's configuration and hooks. A path here need not exist.
    pub git: BTreeSet<PathBuf>,
    /// Editor, shell and agent settings. A path here need not exist.
    pub settings: BTreeSet<PathBuf>,
    pub withheld: BTreeMap<PathBuf, Cover>,
    /// The top directories of submodules and nested repositories.
    pub work_trees: BTreeSet<PathBuf>,
    /// The bare repositories, except those that are checked in, such as test fixtures.
    bare_repositories: BTreeSet<PathBuf>,
    /// The withheld files that are credentials, each with the symbolic links that give it a credential's name.
    pub credentials: BTreeMap<PathBuf, Vec<PathBuf>>,
    /// The files with a credential's name, and the git objects with its content, that are shared because git tracks them.
    pub tracked_credentials: BTreeSet<PathBuf>,
}

impl Plan {
    /// `shared` lists what the operator has shared by name.
    pub fn new(root: &Root, found: &[Found], shared: &[PathBuf]) -> Self {
        let mut planner = Planner::new(root, shared);
        for item in found {
            if item.kind == Kind::DotGit || !is_shared(&item.path, shared) {
                planner.add(item);
            }
        }
        planner.add_hard_links();
        planner.add_copies(found);
        planner.add_nested_settings(Path::new(""));
        for enclosing in root
            .path
            .ancestors()
            .filter(|directory| directory.join(".git").exists())
        {
            planner.add_repository(enclosing);
        }
        planner.add_user_files();
        planner
            .plan
            .settings
            .retain(|path| !is_shared(path, shared));
        planner.plan
    }

    /// Withholds the git objects that hold a copy of a credential. `repositories` keeps what earlier plans have found.
    ///
    /// This blocks, and must be called from a blocking thread of the runtime.
    pub fn withhold_git_objects(
        &mut self,
        root: &Root,
        shared: &[PathBuf],
        repositories: &mut BTreeMap<PathBuf, CredentialBlobs>,
    ) -> Result<()> {
        let mut files_before = BTreeSet::new();
        let mut files = BTreeSet::new();
        for path in self.work_trees.union(&self.bare_repositories) {
            let absolute = root.path.join(path);
            let blobs = repositories.entry(path.clone()).or_insert_with(|| {
                if self.work_trees.contains(path) {
                    CredentialBlobs::new(&absolute)
                } else {
                    CredentialBlobs::of_bare_repository(&absolute, &root.path)
                }
            });
            if !blobs.objects_dir().starts_with(&root.path) {
                continue;
            }
            files_before.extend(blobs.files());
            blobs.update(root, self.credentials.keys(), shared)?;
            files.extend(blobs.files());
        }
        self.withhold_object_files(root, &files_before, &files);
        Ok(())
    }

    /// Withholds `files`, and releases the rest of `files_before`. Both hold absolute paths.
    pub(super) fn withhold_object_files(
        &mut self,
        root: &Root,
        files_before: &BTreeSet<PathBuf>,
        files: &BTreeSet<PathBuf>,
    ) {
        for released in files_before.difference(files) {
            self.tracked_credentials.extend(root.relative(released));
        }
        for path in files.iter().filter_map(|file| root.relative(file)) {
            self.withheld.insert(path, Cover::Hidden);
        }
    }

    /// Stops withholding a credential file.
    pub fn release(&mut self, path: &Path) {
        self.withheld.remove(path);
        for link in self.credentials.remove(path).into_iter().flatten() {
            self.settings.remove(&link);
        }
    }

    /// The plan in the form that `Rules` are made from.
    pub fn rules(&self, shared: &[PathBuf]) -> SetRulesRequest {
        let mut request = SetRulesRequest {
            git_paths: self.git.iter().map(path_bytes).collect(),
            settings_paths: self.settings.iter().map(path_bytes).collect(),
            withheld_paths: Vec::new(),
            work_trees: self.work_trees.iter().map(path_bytes).collect(),
            shared_paths: shared.iter().map(path_bytes).collect(),
        };
        for (path, cover) in &self.withheld {
            match cover {
                Cover::Hidden => request.withheld_paths.push(path_bytes(path)),
                Cover::Replaced(_) => request.git_paths.push(path_bytes(path)),
            }
        }
        request
    }
}

pub fn path_bytes(path: impl AsRef<Path>) -> Bytes {
    Bytes::copy_from_slice(path.as_ref().as_os_str().as_encoded_bytes())
}

/// The credential files that git does not track, and that the operator has not shared.
pub fn untracked_credentials(
    root: &Root,
    found: &[Found],
    shared: &[PathBuf],
) -> BTreeSet<PathBuf> {
    let mut planner = Planner::new(root, shared);
    for item in found
        .iter()
        .filter(|item| item.kind == Kind::Credential && !is_shared(&item.path, shared))
    {
        planner.add_credential(&root.path.join(&item.path));
    }
    planner.add_hard_links();
    planner.add_copies(found);
    planner.plan.credentials.into_keys().collect()
}

fn is_shared(path: &Path, shared: &[PathBuf]) -> bool {
    shared.iter().any(|shared| path.starts_with(shared))
}

/// Most `.pem` files are public certificates, so their content decides.
fn may_hold_secret(root: &Root, path: &Path) -> bool {
    match root.read(path, 1 << 20) {
        Ok(content)
            if path
                .extension()
                .is_some_and(|extension| extension.eq_ignore_ascii_case("pem")) =>
        {
            let text = encoding_rs::UTF_8.decode(&content).0;
            text.contains("PRIVATE KEY") || !text.contains("-----BEGIN ")
        }
        Ok(_) => true,
        Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
    }
}

#[derive(Clone, Copy)]
enum Class {
    Git,
    Settings,
}

struct Planner<'a> {
    root: &'a Root,
    shared: &'a [PathBuf],
    plan: Plan,
    /// Each configuration file that has been read, with the working tree that it was read for.
    configs_read: HashSet<(PathBuf, PathBuf)>,
    tracked: TrackedFiles,
}

impl<'a> Planner<'a> {
    fn new(root: &'a Root, shared: &'a [PathBuf]) -> Self {
        Self {
            root,
            shared,
            plan: Plan::default(),
            configs_read: HashSet::new(),
            tracked: TrackedFiles::default(),
        }
    }

    fn add(&mut self, item: &Found) {
        let absolute = self.root.path.join(&item.path);
        match item.kind {
            Kind::Credential => {
                self.add_credential(&absolute);
                if absolute.file_name().is_some_and(names::is_settings) {
                    self.protect(&absolute, Class::Settings, 0);
                }
            }
            Kind::Copy if absolute.file_name().is_some_and(names::is_settings) => {
                self.protect(&absolute, Class::Settings, 0);
            }
            Kind::Copy => {}
            Kind::Settings => self.protect(&absolute, Class::Settings, LINK_DEPTH),
            Kind::DotGit => {
                let tree = item.path.parent().unwrap_or(&item.path);
                self.plan.work_trees.insert(tree.to_owned());
                self.add_nested_settings(tree);
                self.add_repository(absolute.parent().unwrap_or(&absolute));
            }
            Kind::BareRepository => {
                self.add_git_dir(&absolute, &absolute);
                if !self.tracked.contains(&absolute.join(names::GIT_HEAD)) {
                    self.plan.bare_repositories.insert(item.path.clone());
                }
            }
            Kind::GitConfig => self.sanitize(&absolute, git_config::without_private_settings),
            Kind::GitLog => self.sanitize(&absolute, git_config::without_url_passwords),
            Kind::Socket if !self.is_bound(&item.path) => {}
            Kind::Socket | Kind::Unlistable => {
                self.plan.withheld.insert(item.path.clone(), Cover::Hidden);
            }
        }
    }

    /// For a symbolic link, the secret is in its target. A target outside the directory is out of the sandbox's reach.
    fn add_credential(&mut self, absolute: &Path) {
        let resolved = ResolvedPath::of(absolute);
        let Some(path) = self
            .root
            .relative(&resolved.end)
            .filter(|path| !is_shared(path, self.shared))
        else {
            return;
        };
        if self.tracked.contains(&resolved.end) {
            self.plan.tracked_credentials.insert(path);
        } else if may_hold_secret(self.root, &path) {
            // Without its link, the target would look like any other file at the next start.
            let links: Vec<_> = resolved
                .links
                .iter()
                .filter_map(|link| self.root.relative(link))
                .collect();
            self.plan.settings.extend(links.iter().cloned());
            self.plan
                .credentials
                .entry(path.clone())
                .or_default()
                .extend(links);
            self.plan.withheld.insert(path, Cover::Hidden);
        }
    }

    /// Withholds the other names that a credential has in the directory. Few have any, so the walk is seldom needed.
    fn add_hard_links(&mut self) {
        let mut inodes = HashSet::new();
        for path in self.plan.credentials.keys() {
            if let Ok(metadata) = self.root.metadata(path)
                && metadata.nlink() > 1
            {
                inodes.insert((metadata.dev(), metadata.ino()));
            }
        }
        if inodes.is_empty() {
            return;
        }
        for entry in WalkBuilder::new(&self.root.path)
            .standard_filters(false)
            .build()
            .flatten()
        {
            if entry
                .metadata()
                .is_ok_and(|metadata| inodes.contains(&(metadata.dev(), metadata.ino())))
            {
                self.add_credential(entry.path());
            }
        }
    }

    /// Withholds the files that have the content of a withheld credential. Call this after those have been added.
    fn add_copies(&mut self, found: &[Found]) {
        let copies: Vec<_> = found
            .iter()
            .filter(|item| item.kind == Kind::Copy)
            .collect();
        if copies.is_empty() {
            return;
        }
        let mut credentials = Fingerprints::default();
        for path in self.plan.credentials.keys() {
            credentials.add(self.root, path);
        }
        for copy in copies {
            let absolute = self.root.path.join(&copy.path);
            let is_copy_of_withheld = copy
                .metadata
                .as_ref()
                .is_some_and(|metadata| credentials.matches(self.root, &copy.path, metadata));
            // A copy that git has come to track is recorded as such, so that it is uncovered.
            if is_copy_of_withheld || self.tracked.contains(&absolute) {
                self.add_credential(&absolute);
            }
        }
    }

    fn add_nested_settings(&mut self, tree: &Path) {
        for path in names::NESTED_SETTINGS {
            self.protect(
                &self.root.path.join(tree).join(path),
                Class::Settings,
                LINK_DEPTH,
            );
        }
    }

    fn add_repository(&mut self, tree: &Path) {
        self.protect(&tree.join(".git"), Class::Git, 0);
        let own = repository::git_dir(tree);
        self.add_git_dir(&own, tree);
        self.add_git_dir(&repository::common_dir(&own), tree);
    }

    fn add_git_dir(&mut self, directory: &Path, tree: &Path) {
        self.protect(directory, Class::Git, 0);
        self.protect(&directory.join("hooks"), Class::Git, LINK_DEPTH);
        // This file names another git directory, whose configuration and hooks git then uses.
        self.protect(&directory.join("commondir"), Class::Git, 0);
        let own_configs = ["config", "config.worktree"].map(|name| directory.join(name));
        for config in own_configs.into_iter().chain(git_config::user_files()) {
            self.add_config(&config, tree);
        }
    }

    /// Protects a configuration file, and the files that it makes git load or run in the working tree `tree`.
    fn add_config(&mut self, config: &Path, tree: &Path) {
        self.protect(config, Class::Git, 0);
        let real_path = ResolvedPath::of(config).end;
        if !self.configs_read.insert((real_path, tree.to_owned())) {
            return;
        }
        for reference in git_config::references(config) {
            match reference {
                Reference::Include(path) => {
                    let included = config.with_file_name("").join(path);
                    self.add_config(&included, tree);
                    let included = ResolvedPath::of(&included).end;
                    if included.starts_with(&self.root.path) && !self.tracked.contains(&included) {
                        self.sanitize(&included, git_config::without_private_settings);
                    }
                }
                Reference::HooksPath(path) => {
                    let directory = tree.join(path);
                    self.protect(&directory, Class::Git, LINK_DEPTH);
                    if ResolvedPath::of(&directory).end == self.root.path {
                        for hook in HOOKS {
                            self.protect(&directory.join(hook), Class::Git, 0);
                        }
                    }
                }
                Reference::CommandWord(word) if tree.join(&word).is_file() => {
                    self.protect(&tree.join(word), Class::Git, 0);
                }
                Reference::CommandWord(_) => {}
            }
        }
    }

    /// The user's own `~/.bashrc` or `~/.gitconfig` may be a link into the directory.
    fn add_user_files(&mut self) {
        for config in git_config::user_files() {
            self.add_config(&config, &self.root.path);
        }
        let entries = std::env::home_dir().and_then(|home| fs::read_dir(home).ok());
        for entry in entries.into_iter().flatten().flatten() {
            if names::is_settings(&entry.file_name()) {
                self.protect(&entry.path(), Class::Settings, 0);
            }
        }
    }

    /// Protects a path, each link on the way to it, and the targets of the links up to `depth` directories below it.
    fn protect(&mut self, absolute: &Path, class: Class, depth: usize) {
        let resolved = ResolvedPath::of(absolute);
        let paths = match class {
            Class::Git => &mut self.plan.git,
            Class::Settings => &mut self.plan.settings,
        };
        paths.extend(
            resolved
                .links
                .iter()
                .filter_map(|link| self.root.relative(link)),
        );
        // A link to the project itself must not make all of it read-only.
        if self.root.path.starts_with(&resolved.end)
            || resolved
                .links
                .iter()
                .any(|link| link.starts_with(&resolved.end))
        {
            return;
        }
        paths.extend(self.root.relative(&resolved.end));
        if depth > 0 {
            self.protect_link_targets(&resolved.end, class, depth);
        }
    }

    fn protect_link_targets(&mut self, directory: &Path, class: Class, depth: usize) {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_symlink() => self.protect(&entry.path(), class, depth - 1),
                Ok(kind) if kind.is_dir() && depth > 1 => {
                    self.protect_link_targets(&entry.path(), class, depth - 1)
                }
                _ => {}
            }
        }
    }

    /// `clean` returns the file without its credentials, if it has any.
    fn sanitize(&mut self, absolute: &Path, clean: fn(&[u8]) -> Option<Vec<u8>>) {
        let Some(path) = self.root.relative(&ResolvedPath::of(absolute).end) else {
            return;
        };
        let cover = match self.root.read(&path, MAX_GIT_FILE) {
            Ok(content) => clean(&content).map(Cover::Replaced),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Some(Cover::Hidden),
            Err(_) => None,
        };
        if let Some(cover) = cover {
            self.plan.withheld.insert(path, cover);
        }
    }

    /// Whether any process has this socket open. A server in the sandbox must be able to delete the one that it left behind.
    ///
    /// Connecting a datagram socket sends nothing, and a stream server does not notice the attempt.
    fn is_bound(&self, path: &Path) -> bool {
        let connect = || {
            let socket = self.root.open_file(path, OFlags::PATH)?;
            UnixDatagram::unbound()?.connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))
        };
        !connect().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }
}
