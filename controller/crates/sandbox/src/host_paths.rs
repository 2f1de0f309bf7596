//! Which files of the host a sandbox may be shown.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use sandboxctl_config::Toolchain;
use sandboxctl_host::directory::{self, LinkedWorktree};
use sandboxd_proto::{
    Failure, Reason, Result,
    host_files::{Rules, names},
};

use crate::{
    host::Host,
    spec::{Mount, Owner},
};

/// The host's sockets, devices and processes live below these. A read-only mount does not stop a connection.
const RUNTIME_DIRS: [&str; 4] = ["/dev", "/proc", "/run", "/sys"];
/// Ordinary files live here, although it is below one of those.
const REMOVABLE_MEDIA: &str = "/run/media";
/// Every program leaves sockets and secrets directly in these.
const PUBLIC_DIRS: [&str; 3] = ["/tmp", "/var/tmp", "/etc"];

/// Resolves a path, and refuses it if it would show a sandbox something private.
pub fn resolve_shareable(given: &Path, host: &Host) -> Result<PathBuf> {
    let refuse = |problem: String, hint: &str| {
        Reason::Setup
            .because(format!("cannot share {}: {problem}", given.display()))
            .hint(hint)
    };
    if !given.is_absolute() {
        return Err(refuse(
            "it is a relative path".into(),
            "give the whole path",
        ));
    }
    let path = fs::canonicalize(given).map_err(|error| {
        Reason::Setup
            .because(Failure::io(format_args!("share {}", given.display()), error).message)
            .hint("check the path")
    })?;
    if let Some((_, name)) = host
        .private
        .iter()
        .find(|(private, _)| private.starts_with(&path))
    {
        return Err(refuse(
            format!("it holds {name}"),
            "share a directory that holds only the work",
        ));
    }
    if path.starts_with(&host.home.state) {
        return Err(refuse(
            "it is part of the controller's state".into(),
            "use `sandboxctl cp`",
        ));
    }
    let is_runtime_path = RUNTIME_DIRS.iter().any(|live| path.starts_with(live))
        && !path.starts_with(REMOVABLE_MEDIA);
    let holds_public_dir = PUBLIC_DIRS
        .iter()
        .any(|public| Path::new(public).starts_with(&path));
    let is_special_file = !path.is_dir() && !path.is_file();
    if is_runtime_path || holds_public_dir || is_special_file {
        return Err(refuse(
            "it is or holds the host's sockets, devices or keys".into(),
            "share a directory that holds only the work",
        ));
    }
    Ok(path)
}

/// Checks the directory of `--mount`.
pub(crate) fn resolve_mount(directory: &Path, share: &[String], host: &Host) -> Result<Mount> {
    let path = resolve_shareable(directory, host)?;
    let metadata = fs::metadata(&path)
        .ok()
        .filter(fs::Metadata::is_dir)
        .ok_or_else(|| {
            Reason::Setup
                .because(format!(
                    "cannot mount {}: it is not a directory",
                    directory.display()
                ))
                .hint("mount the directory that holds it")
        })?;
    directory::refuse_credential_store(&path, "mount")?;
    if path.iter().any(names::is_dot_git) || directory::repository::is_git_dir(&path) {
        return Err(Reason::Setup
            .because(format!(
                "cannot mount {}: it holds git's configuration or hooks",
                path.display()
            ))
            .hint("mount a working tree, or use --copy"));
    }
    let shared = share
        .iter()
        .map(|given| directory::shared_path(given.as_ref(), &path))
        .collect::<Result<_>>()?;
    let mount = Mount {
        main_git_dir: find_main_git_dir(&path, metadata.uid(), host),
        path,
        owner: Owner {
            uid: metadata.uid(),
            gid: metadata.gid(),
        },
        shared,
    };
    mount.repository()?;
    Ok(mount)
}

/// The repository of the linked worktree `tree`, if a sandbox may see it. Git does not work in the sandbox otherwise.
fn find_main_git_dir(tree: &Path, owner: u32, host: &Host) -> Option<PathBuf> {
    let git_dir = LinkedWorktree::find(tree)?.main_git_dir;
    let is_shareable = resolve_shareable(&git_dir, host).is_ok()
        && fs::metadata(&git_dir).is_ok_and(|metadata| metadata.uid() == owner)
        && !git_dir.iter().any(names::is_credential_dir)
        && !tree.starts_with(&git_dir)
        && git_dir.to_str().is_some();
    is_shareable.then_some(git_dir)
}

impl Mount {
    /// The rules that hold before the directory has been scanned.
    pub(crate) fn rules_by_name(&self) -> Arc<Rules> {
        Arc::new(Rules::new(&directory::Plan::default().rules(&self.shared)))
    }

    fn holds_its_own_git_directory(&self, pointer: &Path) -> bool {
        let text = fs::read_to_string(pointer).unwrap_or_default();
        let directory = self.path.join(text.trim_start_matches("gitdir:").trim());
        fs::canonicalize(&directory)
            .unwrap_or(directory)
            .starts_with(&self.path)
    }

    /// The directory's device and inode, which tell it from any directory that takes its place while it is in use.
    pub(crate) fn identity(&self) -> Result<String> {
        let directory = fs::symlink_metadata(&self.path)
            .ok()
            .filter(fs::Metadata::is_dir)
            .ok_or_else(|| self.moved())?;
        if directory.uid() != self.owner.uid {
            return Err(Reason::Setup
                .because(format!(
                    "cannot mount {}: it now has another owner",
                    self.path.display()
                ))
                .hint("change that back, or remove the sandbox"));
        }
        let mut identity = format!("{} {}", directory.dev(), directory.ino());
        if let Some(git_dir) = &self.main_git_dir {
            let metadata = fs::symlink_metadata(git_dir).map_err(|_| self.unlinked(git_dir))?;
            identity += &format!(" {} {}", metadata.dev(), metadata.ino());
        }
        Ok(identity)
    }

    fn unlinked(&self, git_dir: &Path) -> Failure {
        Reason::Setup
            .because(format!(
                "cannot mount {}: it is no longer a worktree of {}",
                self.path.display(),
                git_dir.display()
            ))
            .hint("put the repository back, or remove the sandbox")
    }

    fn moved(&self) -> Failure {
        Reason::Setup
            .because(format!(
                "cannot mount {}: it has been moved or deleted",
                self.path.display()
            ))
            .hint("put it back, or remove the sandbox")
    }

    /// The `.git` to show read-only, if there is one. Call it at each start: another sandbox may share a directory above.
    pub fn repository(&self) -> Result<Option<PathBuf>> {
        let refuse = |problem: &str| {
            Reason::Setup.because(format!("cannot mount {}: {problem}", self.path.display()))
        };
        if fs::canonicalize(&self.path).ok().as_ref() != Some(&self.path) {
            return Err(self.moved());
        }
        if let Some(git_dir) = &self.main_git_dir
            && LinkedWorktree::find(&self.path).is_none_or(|linked| linked.main_git_dir != *git_dir)
        {
            return Err(self.unlinked(git_dir));
        }
        let git = self.path.join(".git");
        match fs::symlink_metadata(&git) {
            Ok(metadata) if metadata.is_symlink() => {
                Err(refuse("its .git is a link, which cannot be made read-only").hint("use --copy"))
            }
            Ok(metadata) if metadata.is_file() && self.holds_its_own_git_directory(&git) => Err(
                refuse("its .git leads to a directory inside it, which cannot be made read-only")
                    .hint("use --copy, or mount a worktree"),
            ),
            found => Ok(found.ok().map(|_| git)),
        }
    }
}

/// Replaces a leading `~` with the home directory of the controller's user.
pub fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(inside), Some(home)) => home.join(inside),
        _ => path.to_owned(),
    }
}

/// The program by which a toolchain is found.
pub fn toolchain_program(toolchain: Toolchain) -> &'static str {
    match toolchain {
        Toolchain::Rust => "rustc",
        Toolchain::Python => "python3",
        Toolchain::Node => "node",
        Toolchain::Go => "go",
        Toolchain::Java => "java",
    }
}
