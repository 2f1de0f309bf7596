//! Decides what a sandbox sees of the repository behind a mounted linked worktree.
//!
//! That git directory lies outside the mount, and is shown read-only. It loses all that a mounted `.git` does. It also serves
//! the other worktrees, so it loses their own directories, and the objects that hold a copy of their credentials.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use sandboxd_proto::{Failure, Result};

use super::{Cover, CredentialBlobs, Plan, Root, Survey, repository, untracked_credentials};

const WORKTREES: &str = "worktrees";
/// The directories that all worktrees share. Any other may be the main worktree's, or even hold a whole worktree.
const SHARED_DIRS: [&str; 7] = [
    "info", "lfs", "logs", "objects", "refs", "reftable", WORKTREES,
];

/// The git directories of a linked worktree, with no symbolic link in their paths.
pub struct LinkedWorktree {
    /// `worktrees/NAME` in the main git directory.
    own_git_dir: PathBuf,
    pub main_git_dir: PathBuf,
}

impl LinkedWorktree {
    /// `None` unless `tree` is a linked worktree.
    ///
    /// A sandbox may have written a `.git` that points to some other repository of the user's. So the repository must point
    /// back at `tree`, from a directory inside itself.
    pub fn find(tree: &Path) -> Option<Self> {
        let dot_git = tree.join(".git");
        let own_git_dir = resolve_pointer(&dot_git, "gitdir:")?;
        let main_git_dir = resolve_pointer(&own_git_dir.join("commondir"), "")?;
        let is_linked = own_git_dir.parent()? == main_git_dir.join(WORKTREES)
            && resolve_pointer(&own_git_dir.join("gitdir"), "")? == dot_git
            && repository::is_git_dir(&main_git_dir);
        // Otherwise the main worktree could be anywhere, and its credentials would not be known.
        let has_known_worktrees = main_git_dir.ends_with(".git")
            || repository::setting(tree, "bare").as_deref() == Some("true");
        (is_linked && has_known_worktrees).then_some(Self {
            own_git_dir,
            main_git_dir,
        })
    }
}

fn resolve_pointer(file: &Path, prefix: &str) -> Option<PathBuf> {
    repository::named_in(file, prefix)?.canonicalize().ok()
}

/// What earlier plans have found in the main git directory of one mounted worktree.
pub struct MainGitDir {
    /// The mounted worktree's directory in it. Absent if the two no longer point at each other.
    own_git_dir: Option<PathBuf>,
    /// The credentials among the objects, for each working tree by its absolute path.
    blobs: BTreeMap<PathBuf, CredentialBlobs>,
    other_worktrees: Vec<OtherWorktree>,
    /// The state of the object store when `other_worktrees` were scanned.
    scanned_at: Option<StoreTimes>,
}

struct OtherWorktree {
    root: Root,
    credentials: BTreeSet<PathBuf>,
}

/// When each directory of an object store last changed.
type StoreTimes = BTreeMap<PathBuf, Option<SystemTime>>;

impl MainGitDir {
    pub fn new(mounted: &Path) -> Self {
        Self {
            own_git_dir: LinkedWorktree::find(mounted).map(|linked| linked.own_git_dir),
            blobs: BTreeMap::new(),
            other_worktrees: Vec::new(),
            scanned_at: None,
        }
    }

    /// Makes the plan for the git directory of `survey`. It only withholds, since all of that directory is read-only.
    ///
    /// `mounted_plan` is that of the worktree `mounted`. Sharing a file there releases no stashed file of that name, which
    /// could be another worktree's. This blocks, and must be called from a blocking thread of the runtime.
    pub fn plan(&mut self, survey: &Survey, mounted: &Root, mounted_plan: &Plan) -> Result<Plan> {
        let root = &survey.root;
        let mut plan = Plan::default();
        plan.withheld = Plan::new(root, &survey.found(), &[]).withheld;

        let files_before = self.object_files();
        // The git directory is named directly, since the sandbox could make the worktree's `.git` unreadable.
        let own_git_dir = self.own_git_dir.as_ref().unwrap_or(&root.path);
        self.blobs
            .entry(mounted.path.clone())
            .or_insert_with(|| CredentialBlobs::of_bare_repository(own_git_dir, &mounted.path))
            .update(mounted, mounted_plan.credentials.keys(), &[])?;
        // The worktree's submodules keep their objects here too.
        for tree in &mounted_plan.work_trees {
            if tree.as_os_str().is_empty() {
                continue;
            }
            let blobs = blobs_of(&mut self.blobs, &mounted.path.join(tree));
            if blobs.objects_dir().starts_with(&root.path) {
                blobs.update(mounted, mounted_plan.credentials.keys(), &[])?;
            }
        }
        self.scan_other_worktrees(&root.path, &mounted.path)?;
        for other in &self.other_worktrees {
            let blobs = blobs_of(&mut self.blobs, &other.root.path);
            if !other.credentials.is_empty() || !blobs.is_empty() {
                blobs.update(&other.root, &other.credentials, &[])?;
            }
        }
        plan.withhold_object_files(root, &files_before, &self.object_files());

        for directory in self.private_dirs(&root.path) {
            if let Some(directory) = root.relative(&directory) {
                plan.withheld
                    .retain(|path, _| !path.starts_with(&directory));
                plan.withheld.insert(directory, Cover::Hidden);
            }
        }
        Ok(plan)
    }

    fn object_files(&self) -> BTreeSet<PathBuf> {
        self.blobs
            .values()
            .flat_map(CredentialBlobs::files)
            .collect()
    }

    fn private_dirs(&self, git_dir: &Path) -> Vec<PathBuf> {
        let mut directories = subdirectories(git_dir);
        directories.retain(|path| !SHARED_DIRS.iter().any(|name| path.ends_with(name)));
        directories.extend(subdirectories(&git_dir.join(WORKTREES)));
        directories.retain(|path| Some(path) != self.own_git_dir.as_ref());
        directories
    }

    /// Lists the credentials of the other worktrees. Those are not watched, so they are scanned whenever git has stored objects.
    fn scan_other_worktrees(&mut self, git_dir: &Path, mounted: &Path) -> Result<()> {
        let times = store_times(&git_dir.join("objects"));
        if self.scanned_at.as_ref() == Some(&times) {
            return Ok(());
        }
        self.other_worktrees.clear();
        for tree in worktrees(git_dir) {
            if tree == mounted {
                continue;
            }
            let survey = match Survey::once(&tree) {
                Ok(survey) => survey,
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                Err(error) => {
                    let action = format!("look for credentials in the worktree {}", tree.display());
                    return Err(Failure::io(action, error).hint("make it readable, or use --copy"));
                }
            };
            self.other_worktrees.push(OtherWorktree {
                credentials: untracked_credentials(&survey.root, &survey.found(), &[]),
                root: survey.root,
            });
        }
        self.scanned_at = Some(times);
        Ok(())
    }
}

fn blobs_of<'a>(
    blobs: &'a mut BTreeMap<PathBuf, CredentialBlobs>,
    tree: &Path,
) -> &'a mut CredentialBlobs {
    blobs
        .entry(tree.to_owned())
        .or_insert_with(|| CredentialBlobs::new(tree))
}

/// The working trees that use a git directory, including the main one.
fn worktrees(git_dir: &Path) -> Vec<PathBuf> {
    let mut dot_gits = Vec::new();
    if git_dir.ends_with(".git") {
        dot_gits.push(git_dir.to_owned());
    }
    for directory in subdirectories(&git_dir.join(WORKTREES)) {
        dot_gits.extend(resolve_pointer(&directory.join("gitdir"), ""));
    }
    let trees = dot_gits.iter().filter_map(|dot_git| dot_git.parent());
    trees.map(Path::to_owned).collect()
}

fn store_times(objects: &Path) -> StoreTimes {
    let mut times = StoreTimes::new();
    for directory in subdirectories(objects) {
        let modified = fs::metadata(&directory).and_then(|metadata| metadata.modified());
        times.insert(directory, modified.ok());
    }
    times
}

fn subdirectories(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .collect()
}
