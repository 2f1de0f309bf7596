//! Decides, from a survey, which files of a folder are withheld and which are read-only.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs, io,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use rustix::fs::OFlags;
use sandboxd_proto::{daemon::SetRulesRequest, host_files::names};

use super::{
    Found, Kind, Root,
    git_config::{self, Reference},
    repository,
    root::Route,
};

/// How far below a hooks or settings folder a symbolic link is looked for.
const LINK_DEPTH: usize = 2;
/// How much of a configuration or log file of git's is read.
const MAX_GIT_FILE: u64 = 16 << 20;

/// The hooks that git runs on a client. They are listed only for a hooks path that is the whole folder.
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
pub(crate) enum Cover {
    Hidden,
    /// The file without its credentials.
    Replaced(Vec<u8>),
}

/// All paths are relative to the folder.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// Git's configuration and hooks. A path here need not exist.
    pub git: BTreeSet<PathBuf>,
    /// Editor, shell and agent settings. A path here need not exist.
    pub settings: BTreeSet<PathBuf>,
    pub withheld: BTreeMap<PathBuf, Cover>,
    /// The top folders of submodules and nested repositories.
    pub work_trees: BTreeSet<PathBuf>,
}

impl Plan {
    /// `shared` lists what the operator has shared by name.
    pub(crate) fn new(root: &Root, found: &[Found], shared: &[PathBuf]) -> Self {
        let mut planner = Planner { root, plan: Self::default(), configs_read: HashSet::new() };
        for path in untracked_credentials(root, found, shared) {
            planner.plan.withheld.insert(path, Cover::Hidden);
        }
        for item in found {
            if item.kind == Kind::DotGit || !is_shared(&item.path, shared) {
                planner.add(item);
            }
        }
        if let Some(enclosing) = root.path.parent().and_then(repository::enclosing_tree) {
            planner.add_repository(enclosing);
        }
        planner.add_user_files();
        planner.plan.settings.retain(|path| !is_shared(path, shared));
        planner.plan
    }

    /// The plan in the form that `Rules` are made from.
    pub(crate) fn rules(&self, shared: &[PathBuf]) -> SetRulesRequest {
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

pub(crate) fn path_bytes(path: impl AsRef<Path>) -> Bytes {
    Bytes::copy_from_slice(path.as_ref().as_os_str().as_encoded_bytes())
}

/// The credential files that git does not track, and that the operator has not shared.
pub(crate) fn untracked_credentials(root: &Root, found: &[Found], shared: &[PathBuf]) -> BTreeSet<PathBuf> {
    let mut tracked_by_tree = HashMap::new();
    let mut credentials = BTreeSet::new();
    for item in found.iter().filter(|item| item.kind == Kind::Credential && !is_shared(&item.path, shared)) {
        // For a symbolic link, the secret is in its target. A target outside the folder is out of the sandbox's reach.
        let file = Route::of(&root.path.join(&item.path)).end;
        let Some(path) = root.relative(&file).filter(|path| !is_shared(path, shared)) else { continue };
        let is_tracked = file.parent().and_then(repository::enclosing_tree).is_some_and(|tree| {
            let read_index = || HashSet::<PathBuf>::from_iter(repository::tracked(tree));
            tracked_by_tree.entry(tree.to_owned()).or_insert_with(read_index).contains(&file)
        });
        if !is_tracked && may_hold_secret(root, &path) {
            credentials.insert(path);
        }
    }
    credentials
}

fn is_shared(path: &Path, shared: &[PathBuf]) -> bool {
    shared.iter().any(|shared| path.starts_with(shared))
}

/// Most `.pem` files are public certificates, so their content decides.
fn may_hold_secret(root: &Root, path: &Path) -> bool {
    match root.read(path, 1 << 20) {
        Ok(content) if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pem")) => {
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
    plan: Plan,
    /// Each configuration file that has been read, with the working tree that it was read for.
    configs_read: HashSet<(PathBuf, PathBuf)>,
}

impl Planner<'_> {
    fn add(&mut self, item: &Found) {
        let absolute = self.root.path.join(&item.path);
        match item.kind {
            Kind::Credential => {}
            Kind::Settings => self.protect(&absolute, Class::Settings, LINK_DEPTH),
            Kind::DotGit => {
                self.plan.work_trees.extend(item.path.parent().map(Path::to_owned));
                self.add_repository(absolute.parent().unwrap_or(&absolute));
            }
            Kind::BareRepository => self.add_git_folder(&absolute, &absolute),
            Kind::GitConfig => self.sanitize(&item.path, git_config::without_private_settings),
            Kind::GitLog => self.sanitize(&item.path, git_config::without_url_passwords),
            Kind::Socket if !self.is_bound(&item.path) => {}
            Kind::Socket | Kind::Unlistable => {
                self.plan.withheld.insert(item.path.clone(), Cover::Hidden);
            }
        }
    }

    fn add_repository(&mut self, tree: &Path) {
        self.protect(&tree.join(".git"), Class::Git, 0);
        let own = repository::git_folder(tree);
        self.add_git_folder(&own, tree);
        self.add_git_folder(&repository::common_folder(&own), tree);
    }

    fn add_git_folder(&mut self, folder: &Path, tree: &Path) {
        self.protect(folder, Class::Git, 0);
        self.protect(&folder.join("hooks"), Class::Git, LINK_DEPTH);
        let own_configs = ["config", "config.worktree"].map(|name| folder.join(name));
        for config in own_configs.into_iter().chain(git_config::user_files()) {
            self.add_config(&config, tree);
        }
    }

    /// Protects a configuration file, and the files that it makes git load or run in the working tree `tree`.
    fn add_config(&mut self, config: &Path, tree: &Path) {
        self.protect(config, Class::Git, 0);
        let real_path = Route::of(config).end;
        if !self.configs_read.insert((real_path, tree.to_owned())) {
            return;
        }
        for reference in git_config::references(config) {
            match reference {
                Reference::Include(path) => self.add_config(&config.with_file_name("").join(path), tree),
                Reference::HooksPath(path) => {
                    let folder = tree.join(path);
                    self.protect(&folder, Class::Git, LINK_DEPTH);
                    if Route::of(&folder).end == self.root.path {
                        for hook in HOOKS {
                            self.protect(&folder.join(hook), Class::Git, 0);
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

    /// The user's own `~/.bashrc` or `~/.gitconfig` may be a link into the folder.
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

    /// Protects a path, each link on the way to it, and the targets of the links up to `depth` folders below it.
    fn protect(&mut self, absolute: &Path, class: Class, depth: usize) {
        let route = Route::of(absolute);
        let paths = match class {
            Class::Git => &mut self.plan.git,
            Class::Settings => &mut self.plan.settings,
        };
        paths.extend(route.links.iter().filter_map(|link| self.root.relative(link)));
        // A link to the project itself must not make all of it read-only.
        if self.root.path.starts_with(&route.end) || route.links.iter().any(|link| link.starts_with(&route.end)) {
            return;
        }
        paths.extend(self.root.relative(&route.end));
        if depth > 0 {
            self.protect_link_targets(&route.end, class, depth);
        }
    }

    fn protect_link_targets(&mut self, folder: &Path, class: Class, depth: usize) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_symlink() => self.protect(&entry.path(), class, depth - 1),
                Ok(kind) if kind.is_dir() && depth > 1 => self.protect_link_targets(&entry.path(), class, depth - 1),
                _ => {}
            }
        }
    }

    /// `clean` returns the file without its credentials, if it has any.
    fn sanitize(&mut self, path: &Path, clean: fn(&[u8]) -> Option<Vec<u8>>) {
        let Some(path) = self.root.relative(&Route::of(&self.root.path.join(path)).end) else { return };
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
