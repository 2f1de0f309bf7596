//! Packs a repository's `.git` for `--copy` or a build, without anything that may hold a credential. Only the parts that are known
//! to be safe are included.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use sandboxctl_host::{
    directory::{CredentialBlobs, PRIVATE_REFS, repository, safe_settings},
    git::without_credentials,
};

use crate::{copy::Archive, display, project::Project};

/// The parts that are copied unchanged, besides the names that end in `_HEAD` or start with `sharedindex.`.
const VERBATIM_PARTS: [&str; 12] = [
    "HEAD",
    "MERGE_MODE",
    "index",
    "info",
    "lfs/objects",
    "objects",
    "packed-refs",
    "refs",
    "reftable",
    "rr-cache",
    "sequencer",
    "shallow",
];
/// The parts that may contain a remote's URL, and are copied with any credentials removed.
const REDACTED_PARTS: [&str; 5] = [
    "FETCH_HEAD",
    "MERGE_MSG",
    "logs",
    "rebase-apply",
    "rebase-merge",
];

/// Transforms the content of a file on its way into the archive.
type Rewrite = fn(&[u8]) -> Vec<u8>;

/// Packs the repository of the working tree `tree` as a self-contained `name/.git`.
///
/// The git directory of a submodule or a linked worktree is elsewhere, possibly outside the project, and is collected
/// from there.
pub(crate) fn pack(
    archive: &mut Archive,
    tree: &Path,
    name: &Path,
    project: &Project,
) -> io::Result<()> {
    let Some(git_dir) = find_git_dir(tree, &project.root) else {
        display::notice(&format!(
            "Left out {}/.git, because it does not point to that directory's own repository",
            tree.display()
        ));
        return Ok(());
    };
    let common_dir = match read_path_file(&git_dir.join("commondir"), "") {
        Some(common_dir) if git_dir.join("gitdir").exists() => common_dir,
        _ => git_dir.clone(),
    };
    let mut packer = GitDirPacker::new(archive, name.join(".git"), project);
    packer.leave_out_credentials(CredentialBlobs::new(tree), &common_dir)?;
    packer.add_repository(&git_dir, &common_dir, safe_settings)
}

/// Where the submodule `tree` keeps its history, relative to `root`. `None` if that is outside, or for a linked worktree.
pub(crate) fn submodule_objects(tree: &Path, root: &Path) -> Option<PathBuf> {
    let objects = find_git_dir(tree, root)?.join("objects");
    let relative = objects.strip_prefix(root).ok()?;
    objects.is_dir().then(|| relative.to_owned())
}

/// Packs a git directory that is not the `.git` of a working tree.
pub(crate) fn pack_bare(
    archive: &mut Archive,
    git_dir: &Path,
    name: &Path,
    project: &Project,
) -> io::Result<()> {
    let mut packer = GitDirPacker::new(archive, name.to_owned(), project);
    let credentials = CredentialBlobs::of_bare_repository(git_dir, &project.root);
    packer.leave_out_credentials(credentials, git_dir)?;
    packer.add_repository(git_dir, git_dir, safe_bare_settings)
}

fn safe_bare_settings(config: &[u8]) -> Vec<u8> {
    let mut settings = safe_settings(config);
    settings.extend_from_slice(b"[core]\n\tbare = true\n");
    settings
}

/// Returns the user's name and email as git config, since nothing can be committed without them.
fn user_identity() -> Vec<u8> {
    // Git runs in `/`, so that no repository's settings apply.
    let output = Command::new("git")
        .args(["config", "--global", "--includes", "--get-regexp"])
        .arg(r"^user\.(name|email)$")
        .current_dir("/")
        .stdin(Stdio::null())
        .output();
    let Ok(output) = output else {
        return Vec::new();
    };
    let mut config = String::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        if let Some(setting) = line.strip_prefix("user.")
            && let Some((key, value)) = setting.split_once(' ')
        {
            let value = value.replace('\\', r"\\").replace('"', "\\\"");
            config += &format!("[user]\n\t{key} = \"{value}\"\n");
        }
    }
    config.into_bytes()
}

/// Finds the git directory of `tree`, if it can be trusted.
///
/// A sandbox may have written a `.git` that points to some other repository of the user's. So a git directory outside
/// the project's `root` is accepted only if it points back at `tree`.
fn find_git_dir(tree: &Path, root: &Path) -> Option<PathBuf> {
    let dot_git = tree.join(".git");
    let git_dir = if dot_git.is_dir() {
        dot_git.canonicalize().ok()?
    } else {
        read_path_file(&dot_git, "gitdir:")?
    };
    let is_trusted = if git_dir.starts_with(root) {
        let common_dir = read_path_file(&git_dir.join("commondir"), "");
        common_dir.is_none_or(|common_dir| common_dir.starts_with(root))
    } else {
        configured_worktree(&git_dir).as_deref() == Some(tree)
            || read_path_file(&git_dir.join("gitdir"), "") == Some(dot_git)
    };
    is_trusted.then_some(git_dir)
}

/// Returns the `worktree` setting of a git directory, which a submodule has.
fn configured_worktree(git_dir: &Path) -> Option<PathBuf> {
    let config = fs::read(git_dir.join("config")).ok()?;
    for line in String::from_utf8_lossy(&config).lines() {
        if let Some(path) = line.trim().strip_prefix("worktree = ")
            && let Ok(worktree) = git_dir.join(path).canonicalize()
        {
            return Some(worktree);
        }
    }
    None
}

/// Resolves the path that `file` contains after `prefix`. The path may be relative to the file's directory.
fn read_path_file(file: &Path, prefix: &str) -> Option<PathBuf> {
    repository::named_in(file, prefix)?.canonicalize().ok()
}

/// Returns `None` if `path` is missing, or is anything but a regular file.
fn read_regular_file(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_file() => fs::read(path).map(Some),
        _ => Ok(None),
    }
}

fn without_private_refs(packed_refs: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for line in packed_refs.split_inclusive(|byte| *byte == b'\n') {
        let name = line.split(|byte| *byte == b' ').nth(1).unwrap_or_default();
        let is_private = PRIVATE_REFS
            .iter()
            .any(|prefix| name.starts_with(prefix.as_bytes()));
        if !is_private {
            kept.extend_from_slice(line);
        }
    }
    kept
}

/// Which of a repository's two directories is being packed. They differ only for a linked worktree.
#[derive(Clone, Copy, PartialEq)]
enum DirKind {
    /// The worktree's own git directory.
    Worktree,
    /// The directory that it shares with the main worktree.
    Common,
}

/// Writes one git directory to the archive. A "part" is a path relative to that directory.
struct GitDirPacker<'a> {
    archive: &'a mut Archive,
    project: &'a Project,
    /// The path of the git directory in the archive.
    name: PathBuf,
    packed: HashSet<PathBuf>,
    /// The parts to leave out from now on.
    skipped: Vec<&'static str>,
}

impl<'a> GitDirPacker<'a> {
    fn new(archive: &'a mut Archive, name: PathBuf, project: &'a Project) -> Self {
        Self {
            archive,
            project,
            name,
            packed: HashSet::new(),
            skipped: Vec::new(),
        }
    }

    fn add_repository(
        &mut self,
        git_dir: &Path,
        common_dir: &Path,
        filter_config: Rewrite,
    ) -> io::Result<()> {
        // A worktree's own files come first, so they take the place of the main worktree's.
        self.add_safe_parts(git_dir, DirKind::Worktree)?;
        if common_dir != git_dir {
            self.add_safe_parts(common_dir, DirKind::Common)?;
        }
        let config_path = common_dir.join("config");
        let Some(common_config) = read_regular_file(&config_path)? else {
            return Ok(());
        };
        if self.is_ignored("config".as_ref()) {
            return Ok(());
        }
        // An image may be published, so it gets no identity.
        let mut config = match self.project.docker_ignore {
            Some(_) => Vec::new(),
            None => user_identity(),
        };
        config.extend(filter_config(&common_config));
        let worktree_config = read_regular_file(&git_dir.join("config.worktree"))?;
        config.extend(safe_settings(&worktree_config.unwrap_or_default()));
        self.archive
            .rewritten(&config_path, &self.name.join("config"), &config)
    }

    fn is_ignored(&self, part: &Path) -> bool {
        let name = self.name.join(part);
        let relative = name.strip_prefix(".").unwrap_or(&name);
        let ignore = self.project.docker_ignore.as_ref();
        ignore.is_some_and(|ignore| ignore.ignores(relative))
    }

    fn add_safe_parts(&mut self, dir: &Path, kind: DirKind) -> io::Result<()> {
        let is_worktree = kind == DirKind::Worktree;
        let mut verbatim = Vec::from(VERBATIM_PARTS.map(str::to_owned));
        for entry in fs::read_dir(dir)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with("sharedindex.") || (is_worktree && name.ends_with("_HEAD")) {
                verbatim.push(name);
            }
        }
        for part in REDACTED_PARTS {
            if is_worktree || part == "logs" {
                self.add(&dir.join(part), part.as_ref(), Some(without_credentials))?;
            }
        }
        for part in &verbatim {
            self.add(&dir.join(part), part.as_ref(), None)?;
        }
        Ok(())
    }

    /// Looks for copies of credential files among the objects. If there are any, only the history is sent.
    fn leave_out_credentials(
        &mut self,
        mut credentials: CredentialBlobs,
        git_dir: &Path,
    ) -> io::Result<()> {
        self.project.find_credential_blobs(&mut credentials)?;
        if credentials.is_empty() {
            return Ok(());
        }
        let cause = "git has stored a credential file outside the commit history";
        if git_dir.join("reftable").exists() {
            return Err(io::Error::other(format!(
                "{cause} of {}, and a reftable cannot be copied without the stash; drop that stash, and run \
                 `git reflog expire --expire-unreachable=now --all && git gc --prune=now`",
                git_dir.display()
            )));
        }
        display::notice(&format!(
            "Left out the stash and the reflogs of {}, because {cause}.",
            git_dir.display()
        ));
        self.add_history_only(&credentials, git_dir)
    }

    /// Adds the commit history as one new pack, in place of the object store. The parts that could refer to other
    /// objects are skipped from then on.
    fn add_history_only(
        &mut self,
        credentials: &CredentialBlobs,
        git_dir: &Path,
    ) -> io::Result<()> {
        let scratch = tempfile::tempdir()?;
        credentials
            .pack_history(&scratch.path().join("pack-history.pack"))
            .map_err(io::Error::other)?;
        // In a partial clone, this marker tells git that the objects that the pack refers to may be absent.
        let mut packs = fs::read_dir(git_dir.join("objects/pack"))
            .into_iter()
            .flatten()
            .flatten();
        if packs.any(|entry| entry.path().extension() == Some("promisor".as_ref())) {
            fs::write(scratch.path().join("pack-history.promisor"), "")?;
        }
        self.add(scratch.path(), "objects/pack".as_ref(), None)?;
        self.add(
            &git_dir.join("packed-refs"),
            "packed-refs".as_ref(),
            Some(without_private_refs),
        )?;
        self.skipped.extend(["objects", "logs"]);
        self.skipped.extend(PRIVATE_REFS);
        Ok(())
    }

    /// Adds a file or a whole directory as `part`, if it exists. Never follows a symbolic link.
    fn add(&mut self, source: &Path, part: &Path, rewrite: Option<Rewrite>) -> io::Result<()> {
        if self.skipped.iter().any(|skipped| part.starts_with(skipped)) {
            return Ok(());
        }
        // `lfs/objects` is the one part whose parent has not been checked on the way down.
        if part.starts_with("lfs") && source.parent().is_some_and(Path::is_symlink) {
            return Ok(());
        }
        let Ok(metadata) = fs::symlink_metadata(source) else {
            return Ok(());
        };
        if part.ends_with("info/alternates") || part.ends_with("info/http-alternates") {
            display::notice(&format!(
                "{} borrows objects from another repository, and those are not copied. To include them, run \
                 `git repack -a` first",
                source.display()
            ));
            return Ok(());
        }
        if !self.is_ignored(part) && self.packed.insert(part.to_owned()) {
            let name = self.name.join(part);
            if metadata.is_file()
                && let Some(rewrite) = rewrite
            {
                let content = rewrite(&fs::read(source)?);
                self.archive.rewritten(source, &name, &content)?;
            } else {
                self.archive.entry(source, &name)?;
            }
        }
        if metadata.is_dir() {
            for child in fs::read_dir(source)? {
                let child = child?;
                self.add(&child.path(), &part.join(child.file_name()), rewrite)?;
            }
        }
        Ok(())
    }
}
