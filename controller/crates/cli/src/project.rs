//! What `--copy` sends of a folder: all that git does not ignore, less credential files and the credentials in `.git`.

use std::{
    collections::{BTreeSet, HashSet},
    fs, io,
    path::{Path, PathBuf},
    sync::mpsc,
};

use ignore::WalkBuilder;
use sandboxctl_host::{
    folder,
    folder::{CredentialBlobs, Root, Survey, repository},
    home,
    home::Home,
};
use sandboxd_proto::{Failure, Reason, Result};

use super::{copy::Archive, git_folder};

pub(super) struct Project {
    pub root: PathBuf,
    /// The controller's own files, which may lie inside the folder.
    private: Vec<PathBuf>,
    /// The untracked credential files, which stay behind. They are relative to the folder.
    pub withheld: BTreeSet<PathBuf>,
    /// The files that the operator has shared by name. They are copied even if git ignores them.
    shared: Vec<PathBuf>,
}

impl Project {
    pub(super) fn open(folder: &Path, share: &[String], home: &Home) -> Result<Self> {
        let root = fs::canonicalize(folder)
            .and_then(|root| fs::read_dir(&root).map(|_| root))
            .map_err(|error| {
                let message = Failure::io(format_args!("copy {}", folder.display()), error).message;
                Reason::Setup
                    .because(message)
                    .hint("--copy takes a folder; `sandboxctl cp` copies single files")
            })?;
        if home::user_homes()
            .iter()
            .any(|home| home.starts_with(&root))
        {
            return Err(Reason::Setup
                .because(format!(
                    "cannot copy {}: it holds your home folder",
                    root.display()
                ))
                .hint("copy a folder that holds only the work"));
        }
        let private: Vec<_> = home.own_files().into_iter().map(|(path, _)| path).collect();
        if private.iter().any(|private| root.starts_with(private)) {
            return Err(Reason::Setup
                .because(format!(
                    "cannot copy {}: it is part of the controller's state",
                    root.display()
                ))
                .hint("use `sandboxctl cp`"));
        }
        folder::refuse_credential_store(&root, "copy")?;
        let shared = share
            .iter()
            .map(|path| folder::shared_path(path.as_ref(), &root))
            .collect::<Result<Vec<_>>>()?;
        let survey = Survey::once(&root)
            .map_err(|error| Failure::io(format_args!("copy {}", root.display()), error))?;
        let mut withheld = folder::untracked_credentials(&survey.root, &survey.found(), &shared);
        withheld.retain(|path| !private.iter().any(|own| root.join(path).starts_with(own)));
        Ok(Self {
            root,
            private,
            withheld,
            shared,
        })
    }

    pub(super) fn pack(&self, archive: &mut Archive) -> io::Result<()> {
        if repository::is_git_folder(&self.root) {
            return git_folder::pack_bare(archive, &self.root, ".".as_ref());
        }
        let enclosing = repository::enclosing_tree(&self.root);
        let mut walk = WalkBuilder::new(&self.root);
        walk.hidden(false)
            .ignore(false)
            .require_git(enclosing.is_some())
            .parents(enclosing.is_some())
            .current_dir(&self.root);
        if let Some((tree, file)) =
            enclosing.and_then(|tree| Some((tree, repository::setting(tree, "excludesfile")?)))
        {
            let in_home = file
                .strip_prefix("~/")
                .and_then(|inside| Some(std::env::home_dir()?.join(inside)));
            // Git passes over one that is missing.
            walk.current_dir(tree)
                .add_ignore(in_home.unwrap_or_else(|| tree.join(file)));
        }
        let (private, (found, bare)) = (self.private.clone(), mpsc::channel());
        walk.filter_entry(move |entry| {
            let wanted =
                entry.file_name() != ".git" && !private.iter().any(|own| own == entry.path());
            let is_bare = || {
                entry.file_type().is_some_and(|kind| kind.is_dir())
                    && repository::is_git_folder(entry.path())
            };
            wanted && !(is_bare() && found.send(entry.path().to_owned()).is_ok())
        });
        let (mut packed, mut trees) = (
            HashSet::new(),
            BTreeSet::from_iter(enclosing.map(Path::to_owned)),
        );
        for entry in walk.build() {
            let path = entry
                .map_err(|error| {
                    io::Error::new(
                        error
                            .io_error()
                            .map_or(io::ErrorKind::Other, io::Error::kind),
                        error,
                    )
                })?
                .into_path();
            if self.add(archive, &path)? && fs::symlink_metadata(path.join(".git")).is_ok() {
                git_folder::pack(archive, &path, &self.name(&path), self)?;
                trees.insert(path.clone());
            }
            packed.insert(path);
        }
        // Ignore rules hold neither for what git tracks nor for what the operator shares.
        let tracked = trees.iter().flat_map(|tree| {
            repository::tracked(tree)
                .into_iter()
                .map(|path| tree.join(path))
        });
        for path in tracked.chain(self.shared_files()) {
            if !packed.contains(&path) && self.holds(&path) {
                self.add(archive, &path)?;
                packed.insert(path);
            }
        }
        // One that is tracked, as a test's fixture may be, has just been packed as it is.
        let untracked = bare
            .try_iter()
            .filter(|folder| !packed.contains(&folder.join("HEAD")));
        untracked
            .into_iter()
            .try_for_each(|folder| git_folder::pack_bare(archive, &folder, &self.name(&folder)))
    }

    /// The copies of credential files among the git objects of a working tree in the project.
    pub(super) fn credential_blobs(&self, tree: &Path) -> io::Result<CredentialBlobs> {
        let mut blobs = CredentialBlobs::new(tree);
        blobs
            .update(&Root::open(&self.root)?, &self.withheld, &self.shared)
            .map_err(io::Error::other)?;
        Ok(blobs)
    }

    fn shared_files(&self) -> impl Iterator<Item = PathBuf> {
        let walks = self.shared.iter().map(|path| {
            WalkBuilder::new(self.root.join(path))
                .standard_filters(false)
                .build()
        });
        walks.flatten().flatten().map(ignore::DirEntry::into_path)
    }

    /// Whether a path from an index is really one of the project's files.
    fn holds(&self, path: &Path) -> bool {
        path.strip_prefix(&self.root)
            .is_ok_and(|inside| inside.iter().all(|part| part != ".git" && part != ".."))
            && path
                .parent()
                .is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent))
            && path
                .symlink_metadata()
                .is_ok_and(|metadata| !metadata.is_dir())
            && !self.private.iter().any(|own| path.starts_with(own))
    }

    /// Returns whether it is a folder.
    fn add(&self, archive: &mut Archive, path: &Path) -> io::Result<bool> {
        if path
            .strip_prefix(&self.root)
            .is_ok_and(|relative| self.withheld.contains(relative))
        {
            return Ok(false);
        }
        Ok(archive.entry(path, &self.name(path))?.is_dir())
    }

    fn name(&self, path: &Path) -> PathBuf {
        Path::new(".").join(path.strip_prefix(&self.root).unwrap_or(path))
    }
}
