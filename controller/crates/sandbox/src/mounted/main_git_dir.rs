//! Follows the repository behind a mounted linked worktree, and the mounts that hide its credentials.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use sandboxctl_host::directory::{Backlog, MainGitDir};
use sandboxd_proto::{Result, host_files::Rules};

use super::tracker::{MountChanges, Tracker};

pub(super) struct GitDirTracker {
    pub tracker: Tracker,
    planner: MainGitDir,
}

impl GitDirTracker {
    pub(super) fn start(git_dir: &Path, worktree: &Path) -> Result<Self> {
        Ok(Self {
            tracker: Tracker::start(git_dir)?,
            planner: MainGitDir::new(worktree),
        })
    }

    /// Only the host can change the repository, and that is rare enough for every change to call for a new plan.
    pub(super) fn has_changed(&mut self) -> bool {
        !matches!(self.tracker.survey.backlog(), Backlog::None)
    }

    /// Takes in the repository's changes. Call this before the worktree's plan is made, which depends on the index.
    pub(super) fn update(&mut self) -> Result<()> {
        self.tracker.survey.read_backlog();
        self.tracker.update(&Rules::default())
    }

    /// Makes a plan that follows from the worktree's current one. Returns the changes that enforce it.
    pub(super) fn replan(&mut self, worktree: &Tracker) -> Result<MountChanges> {
        let mut plan =
            self.planner
                .plan(&self.tracker.survey, &worktree.survey.root, &worktree.plan)?;
        self.tracker.keep_covers(&mut plan);
        self.tracker.adopt(plan, BTreeSet::new())
    }

    /// The absolute paths of the withheld files. Hidden directories are left out, since every repository has some.
    pub(super) fn withheld_files(&self) -> Vec<PathBuf> {
        let git_dir = &self.tracker.survey.root.path;
        let paths = self.tracker.plan.withheld.keys();
        paths
            .map(|path| git_dir.join(path))
            .filter(|path| !path.is_dir())
            .collect()
    }
}
