//! Selects what `--copy` sends of a directory: everything that git does not ignore, except credential files and the
//! credentials in `.git`.

use std::{
    collections::{BTreeSet, HashSet},
    fs, io,
    path::{Path, PathBuf},
    sync::mpsc,
};

use ignore::{Walk, WalkBuilder};
use sandboxctl_build::DockerIgnore;
use sandboxctl_host::{
    directory,
    directory::{CredentialBlobs, Root, Survey, repository},
    home,
    home::Home,
};
use sandboxd_proto::{Failure, Reason, Result};

use crate::{copy::Archive, git_dir};

/// The directory given to `--copy`, or the context of a build.
pub(crate) struct Project {
    pub root: PathBuf,
    /// The controller's own files, which may be inside the directory.
    controller_files: Vec<PathBuf>,
    /// The untracked credential files, relative to `root`. These are not copied.
    pub withheld: BTreeSet<PathBuf>,
    /// The paths given to `--share`. These are copied even if git ignores them.
    shared: Vec<PathBuf>,
    /// For the context of a build, the rules that select its files in place of git's.
    pub docker_ignore: Option<DockerIgnore>,
}

impl Project {
    pub(crate) fn open(directory: &Path, share: &[String], home: &Home) -> Result<Self> {
        let root = resolve_readable_dir(directory).map_err(|error| {
            let message = Failure::io(format_args!("copy {}", directory.display()), error).message;
            Reason::Setup
                .because(message)
                .hint("--copy takes a directory; to copy a single file, use `sandboxctl cp`")
        })?;
        let cannot_copy =
            |cause: &str| Reason::Setup.because(format!("cannot copy {}: {cause}", root.display()));
        let user_homes = home::user_homes();
        if user_homes.iter().any(|home| home.starts_with(&root)) {
            return Err(cannot_copy("it contains your home directory")
                .hint("copy only the project's directory"));
        }
        let controller_files: Vec<_> = home.own_files().into_iter().map(|(path, _)| path).collect();
        if is_inside_any(&root, &controller_files) {
            return Err(
                cannot_copy("it is part of the controller's state").hint("use `sandboxctl cp`")
            );
        }
        directory::refuse_credential_store(&root, "copy")?;
        let mut shared = Vec::new();
        for path in share {
            shared.push(directory::shared_path(path.as_ref(), &root)?);
        }
        let survey = Survey::once(&root)
            .map_err(|error| Failure::io(format_args!("copy {}", root.display()), error))?;
        let mut withheld = directory::untracked_credentials(&survey.root, &survey.found(), &shared);
        withheld.retain(|path| !is_inside_any(&root.join(path), &controller_files));
        Ok(Self {
            root,
            controller_files,
            withheld,
            shared,
            docker_ignore: None,
        })
    }

    /// Whether a path, relative to the directory, is among the controller's own files.
    pub(crate) fn is_controller_file(&self, path: &Path) -> bool {
        is_inside_any(&self.root.join(path), &self.controller_files)
    }

    pub(crate) fn pack(&self, archive: &mut Archive) -> io::Result<()> {
        if repository::is_git_dir(&self.root) {
            return git_dir::pack_bare(archive, &self.root, ".".as_ref(), self);
        }
        if let Some(ignore) = &self.docker_ignore {
            return self.pack_context(archive, ignore);
        }
        let enclosing_tree = repository::enclosing_tree(&self.root);
        let mut working_trees = BTreeSet::new();
        if let Some(tree) = enclosing_tree {
            working_trees.insert(tree.to_owned());
        }
        let mut packed = HashSet::new();
        let (bare_sender, bare_repositories) = mpsc::channel();
        for entry in self.walk(enclosing_tree, bare_sender) {
            let path = entry.map_err(to_io_error)?.into_path();
            let is_dir = self.add(archive, &path)?;
            if is_dir && fs::symlink_metadata(path.join(".git")).is_ok() {
                git_dir::pack(archive, &path, &self.archive_name(&path), self)?;
                working_trees.insert(path.clone());
            }
            packed.insert(path);
        }
        // Ignore rules apply neither to the files that git tracks nor to those that the operator shares.
        for tree in &working_trees {
            for path in repository::tracked(tree) {
                self.add_if_missing(archive, tree.join(path), &mut packed)?;
            }
        }
        for path in &self.shared {
            let mut walk = WalkBuilder::new(self.root.join(path));
            for entry in walk.standard_filters(false).build().flatten() {
                self.add_if_missing(archive, entry.into_path(), &mut packed)?;
            }
        }
        for git_dir in bare_repositories.try_iter() {
            // A bare repository that git tracks, such as a test fixture, has just been packed unchanged.
            if !packed.contains(&git_dir.join("HEAD")) {
                git_dir::pack_bare(archive, &git_dir, &self.archive_name(&git_dir), self)?;
            }
        }
        Ok(())
    }

    fn pack_context(&self, archive: &mut Archive, ignore: &DockerIgnore) -> io::Result<()> {
        let mut packed = HashSet::from([self.root.clone()]);
        let mut directories = vec![self.root.clone()];
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(&directory)? {
                let entry = entry?;
                let path = entry.path();
                let relative = path.strip_prefix(&self.root).unwrap_or(&path);
                let is_dir = entry.file_type()?.is_dir();
                // A `.git` file must not bring history that is outside the context, or ignored, into an image.
                let has_history_in_context = || {
                    git_dir::submodule_objects(&directory, &self.root)
                        .is_some_and(|objects| !ignore.ignores(&objects))
                };
                let is_git = entry.file_name() == ".git" && (is_dir || has_history_in_context());
                let is_bare = is_dir && !is_git && repository::is_git_dir(&path);
                if self.controller_files.contains(&path) {
                    continue;
                }
                if ignore.ignores(relative) {
                    if !is_dir || !ignore.may_keep_below(relative) {
                        continue;
                    }
                    // A repository is never walked, because some of its files hold credentials.
                    if !is_git && !is_bare {
                        directories.push(path);
                        continue;
                    }
                }
                // A file that an exception has kept brings its ignored parents along.
                let missing_parents = directory
                    .ancestors()
                    .take_while(|parent| packed.insert(parent.to_path_buf()));
                for parent in missing_parents.collect::<Vec<_>>().into_iter().rev() {
                    self.add(archive, parent)?;
                }
                if is_git {
                    git_dir::pack(archive, &directory, &self.archive_name(&directory), self)?;
                } else if is_bare {
                    git_dir::pack_bare(archive, &path, &self.archive_name(&path), self)?;
                } else if self.add(archive, &path)? {
                    packed.insert(path.clone());
                    directories.push(path);
                }
            }
        }
        Ok(())
    }

    /// Walks the files that git does not ignore. Skips `.git`, the controller's files and bare repositories, and sends
    /// the last to `bare_repositories`.
    fn walk(
        &self,
        enclosing_tree: Option<&Path>,
        bare_repositories: mpsc::Sender<PathBuf>,
    ) -> Walk {
        let mut walk = WalkBuilder::new(&self.root);
        walk.hidden(false)
            .ignore(false)
            .require_git(enclosing_tree.is_some())
            .parents(enclosing_tree.is_some())
            .current_dir(&self.root);
        if let Some(tree) = enclosing_tree
            && let Some(file) = excludes_file(tree)
        {
            // The error for a missing file is ignored, as in git.
            walk.current_dir(tree).add_ignore(file);
        }
        let controller_files = self.controller_files.clone();
        walk.filter_entry(move |entry| {
            let path = entry.path();
            if entry.file_name() == ".git" || controller_files.iter().any(|file| file == path) {
                return false;
            }
            let is_dir = entry.file_type().is_some_and(|kind| kind.is_dir());
            if is_dir && repository::is_git_dir(path) {
                let _ = bare_repositories.send(path.to_owned());
                return false;
            }
            true
        });
        walk.build()
    }

    /// Finds the copies of the project's credential files among the objects of one of its repositories.
    pub(crate) fn find_credential_blobs(&self, blobs: &mut CredentialBlobs) -> io::Result<()> {
        let root = Root::open(&self.root)?;
        blobs
            .update(&root, &self.withheld, &self.shared)
            .map_err(io::Error::other)
    }

    fn add_if_missing(
        &self,
        archive: &mut Archive,
        path: PathBuf,
        packed: &mut HashSet<PathBuf>,
    ) -> io::Result<()> {
        if !packed.contains(&path) && self.contains_file(&path) {
            self.add(archive, &path)?;
            packed.insert(path);
        }
        Ok(())
    }

    /// Whether `path` is really one of the project's files. A git index can name any path.
    fn contains_file(&self, path: &Path) -> bool {
        let Ok(relative) = path.strip_prefix(&self.root) else {
            return false;
        };
        if relative.iter().any(|part| part == ".git" || part == "..") {
            return false;
        }
        let Some(parent) = path.parent() else {
            return false;
        };
        let has_no_links = parent.canonicalize().is_ok_and(|real| real == parent);
        has_no_links
            && path.symlink_metadata().is_ok_and(|file| !file.is_dir())
            && !is_inside_any(path, &self.controller_files)
    }

    /// Adds one entry, unless it is withheld. Returns whether a directory was added.
    fn add(&self, archive: &mut Archive, path: &Path) -> io::Result<bool> {
        if let Ok(relative) = path.strip_prefix(&self.root)
            && self.withheld.contains(relative)
        {
            return Ok(false);
        }
        Ok(archive.entry(path, &self.archive_name(path))?.is_dir())
    }

    fn archive_name(&self, path: &Path) -> PathBuf {
        Path::new(".").join(path.strip_prefix(&self.root).unwrap_or(path))
    }
}

fn resolve_readable_dir(path: &Path) -> io::Result<PathBuf> {
    let resolved = fs::canonicalize(path)?;
    fs::read_dir(&resolved)?;
    Ok(resolved)
}

fn is_inside_any(path: &Path, roots: &[PathBuf]) -> bool {
    roots.iter().any(|root| path.starts_with(root))
}

/// Resolves the `core.excludesFile` setting of the repository at `tree`.
fn excludes_file(tree: &Path) -> Option<PathBuf> {
    let setting = repository::setting(tree, "excludesfile")?;
    if let Some(relative) = setting.strip_prefix("~/")
        && let Some(home) = std::env::home_dir()
    {
        return Some(home.join(relative));
    }
    Some(tree.join(setting))
}

fn to_io_error(error: ignore::Error) -> io::Error {
    let kind = error.io_error().map(io::Error::kind);
    io::Error::new(kind.unwrap_or(io::ErrorKind::Other), error)
}
