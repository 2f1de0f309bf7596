//! What `--copy` sends of a folder: all that git does not ignore, and its repositories without their credentials.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use ignore::WalkBuilder;
use sandboxd_proto::{Failure, Reason, Result};

use super::{copy::Archive, display, git_folder};
use crate::home::{self, Home};

/// Where git's `store` helper keeps passwords.
const CREDENTIAL_FILE: &str = ".git-credentials";

pub(super) struct Project {
    root: PathBuf,
    /// The controller's own files, which may lie inside the folder.
    private: Vec<PathBuf>,
}

impl Project {
    pub(super) fn open(folder: &Path, home: &Home) -> Result<Self> {
        let root = fs::canonicalize(folder).and_then(|root| fs::read_dir(&root).map(|_| root)).map_err(|error| {
            let message = Failure::io(format_args!("copy {}", folder.display()), error).message;
            Reason::Setup.because(message).hint("--copy takes a folder; `sandboxctl cp` copies single files")
        })?;
        if home::user_homes().iter().any(|home| home.starts_with(&root)) {
            return Err(Reason::Setup
                .because(format!("cannot copy {}: it holds your home folder", root.display()))
                .hint("copy a folder that holds only the work"));
        }
        let private: Vec<_> = home.own_files().into_iter().map(|(path, _)| path).collect();
        if private.iter().any(|private| root.starts_with(private)) {
            return Err(Reason::Setup
                .because(format!("cannot copy {}: it is part of the controller's state", root.display()))
                .hint("use `sandboxctl cp`"));
        }
        Ok(Self { root, private })
    }

    pub(super) fn pack(&self, archive: &mut Archive) -> io::Result<()> {
        let in_repository = self.root.ancestors().any(|folder| folder.join(".git").exists());
        let mut walk = WalkBuilder::new(&self.root);
        walk.hidden(false).ignore(false).require_git(in_repository).parents(in_repository).current_dir(&self.root);
        let (mut packed, mut repositories) = (HashSet::new(), Vec::from_iter(in_repository.then(|| self.root.clone())));
        let private = self.private.clone();
        for entry in walk
            .filter_entry(move |entry| entry.file_name() != ".git" && !private.iter().any(|own| own == entry.path()))
            .build()
        {
            let path = entry
                .map_err(|error| io::Error::new(error.io_error().map_or(io::ErrorKind::Other, io::Error::kind), error))?
                .into_path();
            if self.add(archive, &path)? && fs::symlink_metadata(path.join(".git")).is_ok() {
                git_folder::pack(archive, &path, &self.name(&path), &self.root)?;
                repositories.extend(Some(path.clone()).filter(|path| *path != self.root));
            }
            packed.insert(path);
        }
        for path in repositories.iter().flat_map(|repository| tracked_but_ignored(repository)) {
            let in_place = path.starts_with(&self.root)
                && path.parent().is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent));
            if in_place
                && path.symlink_metadata().is_ok()
                && !self.private.iter().any(|own| path.starts_with(own))
                && packed.insert(path.clone())
            {
                self.add(archive, &path)?;
            }
        }
        Ok(())
    }

    /// Returns whether it is a folder.
    fn add(&self, archive: &mut Archive, path: &Path) -> io::Result<bool> {
        if path.ends_with(CREDENTIAL_FILE) {
            display::tell(&format!("Left out {}, which holds credentials", path.display()));
            return Ok(false);
        }
        Ok(archive.entry(path, &self.name(path))?.is_dir())
    }

    fn name(&self, path: &Path) -> PathBuf {
        Path::new(".").join(path.strip_prefix(&self.root).unwrap_or(path))
    }
}

/// Git does not ignore what it tracks, and only its index knows which files those are. Without git there are none.
fn tracked_but_ignored(folder: &Path) -> Vec<PathBuf> {
    let mut git = Command::new("git");
    // The folder may have come from a sandbox, and this is the one setting through which `ls-files` runs a program.
    git.args(["-c", "core.fsmonitor=false", "-c", "safe.directory=*", "-c", "protocol.allow=never"]);
    git.args(["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"])
        .env("GIT_NO_LAZY_FETCH", "1")
        .env("GIT_ALLOW_PROTOCOL", "");
    let listed = git.current_dir(folder).stdin(Stdio::null()).output().map(|output| output.stdout).unwrap_or_default();
    listed
        .split(|byte| *byte == 0)
        .filter(|name| !name.is_empty())
        .map(|name| folder.join(OsStr::from_bytes(name)))
        .collect()
}
