//! Finds what needs protecting in a host directory that is shared with `--mount` or `--copy`.
//!
//! A [`Survey`] walks the directory for the names on the list in [`sandboxd_proto::host_files::names`], and can follow later
//! changes with inotify. A [`Plan`] turns what it found into files to withhold and paths to make read-only. For that it
//! reads what git tracks, where git's configuration points, and where symbolic links lead. A [`MainGitDir`] makes the plan
//! for the repository of a linked worktree, which lies outside the directory.
//!
//! A sandbox may have written anything in the directory, so no git command that obeys a repository's hooks or helpers is
//! run in it.

mod copies;
mod git_config;
mod git_index;
mod git_objects;
mod git_reader;
mod git_store;
mod main_git_dir;
mod plan;
pub mod repository;
mod root;
mod survey;
mod watcher;

use std::path::{Component, Path, PathBuf};

use sandboxd_proto::{Reason, Result, host_files::names};

pub use self::{
    git_config::safe_settings,
    git_objects::CredentialBlobs,
    git_reader::PRIVATE_REFS,
    main_git_dir::{LinkedWorktree, MainGitDir},
    plan::{Cover, Plan, path_bytes, untracked_credentials},
    root::Root,
    survey::{Backlog, Found, Kind, Survey, is_package_dir},
};

/// Directories of the home that hold logins, besides those whose names say so anywhere.
const LOGIN_DIRS: [&str; 13] = [
    ".cargo",
    ".claude",
    ".codex",
    ".config",
    ".config/gcloud",
    ".config/gh",
    ".config/git",
    ".docker",
    ".gradle",
    ".local",
    ".local/share",
    ".m2",
    ".mozilla",
];

/// Refuses a directory that is itself a store of credentials, such as `~/.ssh`. `verb` is "mount" or "copy".
pub fn refuse_credential_store(directory: &Path, verb: &str) -> Result<()> {
    let is_login_dir = |home: &PathBuf| {
        LOGIN_DIRS.iter().any(|name| {
            home.join(name)
                .canonicalize()
                .is_ok_and(|path| path == directory)
        })
    };
    if directory.iter().any(names::is_credential_dir)
        || crate::home::user_homes().iter().any(is_login_dir)
    {
        return Err(Reason::Setup
            .because(format!(
                "cannot {verb} {}: it holds credentials",
                directory.display()
            ))
            .hint(
                "share a directory that holds only the work; `sandboxctl cp` copies a single file",
            ));
    }
    Ok(())
}

/// Checks a value of `--share`, and makes it relative to the directory.
pub fn shared_path(given: &Path, directory: &Path) -> Result<PathBuf> {
    let refuse = |problem: &str, hint: &str| {
        Err(Reason::Setup
            .because(format!("cannot share {}: {problem}", given.display()))
            .hint(hint))
    };
    let path = relative_to(given, directory);
    if path.as_os_str().is_empty()
        || !path
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
    {
        return refuse(
            "it is not inside the shared directory",
            "give a path relative to that directory, such as .env",
        );
    }
    if path.iter().any(names::is_dot_git) {
        return refuse(
            "git's configuration and hooks are never shared",
            "give the profile a `git` credential instead",
        );
    }
    if directory.join(&path).symlink_metadata().is_err() && !path.iter().any(names::is_settings) {
        return refuse(
            "there is no such file in the shared directory",
            "give a path relative to that directory",
        );
    }
    Ok(path)
}

/// One spelling for a path that is given either in full or relative to `directory`.
pub fn relative_to(given: &Path, directory: &Path) -> PathBuf {
    let relative = given.strip_prefix(directory).unwrap_or(given);
    relative
        .components()
        .filter(|part| *part != Component::CurDir)
        .collect()
}
