//! Keeps the protection of a mounted directory in step with the directory.
//!
//! Two things enforce it. The daemon's guard gets rules, by which it refuses new names and renames. A helper process
//! outside the sandbox adds a read-only or hiding mount for each file that exists. The kernel drops such a mount when the
//! host replaces the file, as editors and git do. So the directory is watched, and both are brought up to date as soon as it
//! changes, and in any case before each call.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures_util::future::BoxFuture;
use sandboxctl_host::{
    blocking,
    directory::{Backlog, Cover},
    lock,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{HelloResponse, ProtectPlan},
    host_files::Rules,
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::OwnedMutexGuard,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    main_git_dir::GitDirTracker,
    tracker::{MountChanges, Tracker},
};
use crate::{Clock, Daemon, Sandbox, with_timeout};

/// The pause between updates while the directory keeps changing, so that a build's events are read in batches.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);
/// How many newly withheld files a notice names.
const MAX_NOTICE_PATHS: usize = 10;
/// The time that the helper has to add its mounts.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

/// The current protection of a sandbox's mounted directory.
#[derive(Default)]
pub(crate) struct MountState {
    /// Absent until a daemon has connected.
    session: Arc<tokio::sync::Mutex<Option<Session>>>,
    rules: Mutex<Option<Arc<Rules>>>,
    withheld: Mutex<BTreeMap<PathBuf, Cover>>,
    /// Absolute paths in the repository of a linked worktree.
    withheld_in_git_dir: Mutex<Vec<PathBuf>>,
}

/// The protection of the directory during one connection to a daemon.
struct Session {
    connection: Weak<HelloResponse>,
    tracker: Tracker,
    /// Present if the directory is a linked worktree whose repository the sandbox sees.
    git_dir: Option<GitDirTracker>,
    /// Ends the tasks that watch the directory's changes.
    _stop_watching: DropGuard,
}

impl Session {
    fn is_for(&self, daemon: &Daemon) -> bool {
        self.connection.as_ptr() == Arc::as_ptr(&daemon.facts)
    }
}

type SessionLock = OwnedMutexGuard<Option<Session>>;

impl Sandbox {
    /// The rules of the sandbox's mounted directory, if it has one.
    pub fn mount_rules(&self) -> Option<Arc<Rules>> {
        let mount = self.spec.machine.mount.as_ref()?;
        let current = lock(&self.mount_state.rules).clone();
        Some(current.unwrap_or_else(|| mount.rules_by_name()))
    }

    /// The files of the mounted directory that the sandbox cannot read, or reads only without their credentials.
    pub(crate) fn withheld(&self) -> BTreeMap<PathBuf, Cover> {
        lock(&self.mount_state.withheld).clone()
    }

    /// The paths of [`Self::withheld`], followed by the absolute paths that are withheld in a linked worktree's repository.
    pub(crate) fn withheld_paths(&self) -> Vec<PathBuf> {
        let mut paths: Vec<_> = lock(&self.mount_state.withheld).keys().cloned().collect();
        paths.extend_from_slice(&lock(&self.mount_state.withheld_in_git_dir));
        paths
    }

    /// Whether the sandbox has only a stand-in for the file at this absolute path.
    pub fn is_withheld(&self, path: &Path) -> bool {
        let relative = path.strip_prefix(&self.spec.machine.workspace);
        relative.is_ok_and(|relative| lock(&self.mount_state.withheld).contains_key(relative))
    }

    /// Brings the protection up to date. No call may use `daemon` unless this has succeeded.
    pub(crate) async fn protect_mount(self: &Arc<Self>, daemon: &Daemon) -> Result<()> {
        let Some(mount) = &self.spec.machine.mount else {
            return Ok(());
        };
        let mut session = self.mount_state.session.clone().lock_owned().await;
        let is_first = !session
            .as_ref()
            .is_some_and(|session| session.is_for(daemon));
        if is_first {
            *session = Some(self.start_session(&mount.path, daemon).await?);
        } else {
            session = self.read_changes(session).await?;
        }
        let is_pending = session
            .as_ref()
            .is_some_and(|session| session.tracker.is_pending);
        if !is_pending {
            return Ok(());
        }
        let newly_withheld = Box::pin(self.apply_changes(session, daemon, &mount.shared)).await?;
        if !is_first && !newly_withheld.is_empty() {
            let named = &newly_withheld[..newly_withheld.len().min(MAX_NOTICE_PATHS)];
            *lock(&self.pending_notice) = Some(format!(
                "these files of the host were withheld from the sandbox: {named:?}"
            ));
        }
        Ok(())
    }

    /// Scans the directory, and starts the task that watches it.
    async fn start_session(self: &Arc<Self>, directory: &Path, daemon: &Daemon) -> Result<Session> {
        let directory = directory.to_owned();
        let git_dir = self.spec.machine.main_git_dir().map(Path::to_owned);
        let scan = move || {
            let git_dir = git_dir.map(|git_dir| GitDirTracker::start(&git_dir, &directory));
            Ok((Tracker::start(&directory)?, git_dir.transpose()?))
        };
        let (tracker, git_dir) = blocking(scan).await?;
        let stop = self.removed.child_token();
        let git_dir_tracker = git_dir.as_ref().map(|git_dir| &git_dir.tracker);
        for watched in git_dir_tracker.into_iter().chain([&tracker]) {
            if let Some(signal) = watched.survey.change_signal() {
                tokio::spawn(self.clone().watch_changes(signal, stop.clone()));
            }
        }
        Ok(Session {
            connection: Arc::downgrade(&daemon.facts),
            tracker,
            git_dir,
            _stop_watching: stop.drop_guard(),
        })
    }

    /// Feeds the directory's pending changes to the tracker. A small backlog is handled on this thread, since moving to
    /// another would take longer than the work.
    async fn read_changes(&self, mut session: SessionLock) -> Result<SessionLock> {
        if let Some(Session {
            tracker,
            git_dir: Some(git_dir),
            ..
        }) = session.as_mut()
            && git_dir.has_changed()
        {
            tracker.is_pending = true;
            let update = |current: &mut Session| {
                current
                    .git_dir
                    .as_mut()
                    .map(GitDirTracker::update)
                    .transpose()
            };
            (session, _) = with_session(session, update).await?;
        }
        let Some(Session { tracker, .. }) = session.as_mut() else {
            return Ok(session);
        };
        let rules = self.mount_rules().unwrap_or_default();
        match tracker.survey.backlog() {
            Backlog::None => {}
            Backlog::Small => tracker.update(&rules)?,
            Backlog::Large => {
                let update = move |tracker: &mut Tracker| {
                    tracker.survey.read_backlog();
                    tracker.update(&rules)
                };
                (session, ()) = with_tracker(session, update).await?;
            }
        }
        Ok(session)
    }

    /// Makes a new plan and enforces it. Returns the files that were not withheld before.
    async fn apply_changes(
        &self,
        session: SessionLock,
        daemon: &Daemon,
        shared: &[PathBuf],
    ) -> Result<Vec<PathBuf>> {
        let (mut session, changes) = replan(session, daemon, shared.to_vec()).await?;
        if self.spec.machine.main_git_dir().is_some() {
            session = self.protect_git_dir(session).await?;
        }
        let Some(Session { tracker, .. }) = session.as_mut() else {
            return Ok(Vec::new());
        };
        let request = tracker.plan.rules(shared);
        *lock(&self.mount_state.rules) = Some(Arc::new(Rules::new(&request)));
        daemon.set_guard_rules(request).await?;
        if !changes.steps.is_empty() {
            let workspace = daemon.facts.workspace.clone();
            self.run_helper(ProtectPlan {
                workspace,
                paths: changes.steps.clone(),
                ..Default::default()
            })
            .await?;
        }
        tracker.commit(changes);
        let before = std::mem::replace(
            &mut *lock(&self.mount_state.withheld),
            tracker.plan.withheld.clone(),
        );
        let withheld = tracker.plan.withheld.keys();
        let newly_withheld = withheld.filter(|path| !before.contains_key(*path));
        Ok(newly_withheld.cloned().collect())
    }

    /// Makes and enforces a new plan for the repository of a linked worktree. Call this once the worktree has its own.
    async fn protect_git_dir(&self, session: SessionLock) -> Result<SessionLock> {
        let replan = |current: &mut Session| match &mut current.git_dir {
            Some(git_dir) => git_dir.replan(&current.tracker).map(Some),
            None => Ok(None),
        };
        let (mut session, changes) = with_session(session, replan).await?;
        if let Some(changes) = changes
            && let Some(Session {
                git_dir: Some(git_dir),
                ..
            }) = session.as_mut()
        {
            if !changes.steps.is_empty() {
                let path = &git_dir.tracker.survey.root.path;
                let plan = ProtectPlan {
                    workspace: path.to_string_lossy().into_owned(),
                    paths: changes.steps.clone(),
                    ..Default::default()
                };
                self.run_helper(plan).await?;
            }
            git_dir.tracker.commit(changes);
            *lock(&self.mount_state.withheld_in_git_dir) = git_dir.withheld_files();
        }
        Ok(session)
    }

    async fn run_helper(&self, plan: ProtectPlan) -> Result<()> {
        let backend = self.backend();
        let run = backend.protect_mount(&self.context, plan);
        let timed_out = || {
            Reason::TimedOut
                .because("protecting the mounted directory took too long")
                .hint("try again")
        };
        with_timeout(Clock::Real, HELPER_TIMEOUT, run, timed_out).await
    }

    /// Updates the protection whenever the directory changes, so that it also binds background processes between calls.
    fn watch_changes(
        self: Arc<Self>,
        signal: Arc<OwnedFd>,
        stop: CancellationToken,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let signal = match register(signal) {
                Ok(signal) => signal,
                Err(error) => {
                    return tracing::warn!(
                        "the mounted directory of {} is not watched: {error}",
                        self.id
                    );
                }
            };
            while let Some(Ok(mut ready)) = stop.run_until_cancelled(signal.readable()).await {
                ready.clear_ready();
                // A daemon that is still starting is not yet in `connected`.
                let start_finished = self.locks.daemon.lock().await;
                drop(start_finished);
                let Some(daemon) = self.connected() else {
                    break;
                };
                if let Err(failure) = self.protect_mount(&daemon).await {
                    tracing::warn!(
                        "{} is stopped, since its mounted directory is not protected: {}",
                        self.id,
                        failure.message
                    );
                    self.stop_unprotected(&daemon).await;
                    break;
                }
                tokio::time::sleep(BATCH_INTERVAL).await;
            }
            let session = {
                let mut current = self.mount_state.session.lock().await;
                let is_replaced = stop.is_cancelled() && !self.is_being_removed();
                if is_replaced { None } else { current.take() }
            };
            // Closing an inotify descriptor blocks for several milliseconds.
            let descriptor = signal.into_inner();
            tokio::task::spawn_blocking(move || drop((session, descriptor)));
        })
    }

    /// Stops `daemon`, unless another has replaced it, and leaves a notice for the next call.
    async fn stop_unprotected(&self, daemon: &Daemon) {
        let _stopping = self.locks.daemon.lock().await;
        if self.is_connected_to(daemon) {
            self.stop_daemon_or_warn().await;
            *lock(&self.pending_notice) = Some(
                "the sandbox was restarted, because its mounted directory could not be protected"
                    .into(),
            );
        }
    }
}

/// Makes a plan that leaves the files that the sandbox itself wrote unprotected.
async fn replan(
    session: SessionLock,
    daemon: &Daemon,
    shared: Vec<PathBuf>,
) -> Result<(SessionLock, MountChanges)> {
    // The files are looked at before the daemon is asked, so that its answer covers all that were found.
    let (session, observation) = with_tracker(session, |tracker| Ok(tracker.observe())).await?;
    let own = daemon.list_own_files().await?;
    let find_settings = move |tracker: &mut Tracker| {
        let has_foreign_content = tracker.find_own_settings(&observation, &own);
        Ok((has_foreign_content, observation, own))
    };
    let (session, (has_foreign_content, observation, own)) =
        with_tracker(session, find_settings).await?;
    // Here and below, a command may have opened a file again since the daemon answered. So a mismatch is checked twice.
    let own = if has_foreign_content {
        daemon.list_own_files().await?
    } else {
        own
    };
    let draft = move |tracker: &mut Tracker| {
        if has_foreign_content {
            tracker.find_own_settings(&observation, &own);
        }
        let plan = tracker.draft(observation, &own, &shared)?;
        let candidates = tracker.newly_withheld(&plan).into_iter();
        let (own_credentials, unconfirmed): (BTreeSet<_>, BTreeSet<_>) =
            candidates.partition(|path| tracker.is_own_file(path, &own));
        Ok((plan, own_credentials, unconfirmed))
    };
    let (session, (plan, mut own_credentials, unconfirmed)) = with_tracker(session, draft).await?;
    let own = if unconfirmed.is_empty() {
        Default::default()
    } else {
        daemon.list_own_files().await?
    };
    with_tracker(session, move |tracker| {
        for path in unconfirmed {
            if tracker.is_own_file(&path, &own) {
                own_credentials.insert(path);
            }
        }
        tracker.adopt(plan, own_credentials)
    })
    .await
}

async fn with_tracker<T: Send + 'static>(
    session: SessionLock,
    work: impl FnOnce(&mut Tracker) -> Result<T> + Send + 'static,
) -> Result<(SessionLock, T)> {
    with_session(session, |current| work(&mut current.tracker)).await
}

/// Runs blocking work on the session. The work keeps the lock, so it runs to its end even if the caller is cancelled.
async fn with_session<T: Send + 'static>(
    mut session: SessionLock,
    work: impl FnOnce(&mut Session) -> Result<T> + Send + 'static,
) -> Result<(SessionLock, T)> {
    blocking(move || {
        let current = session.as_mut().ok_or_else(|| {
            Reason::Internal.because("the mounted directory has not been scanned")
        })?;
        let outcome = work(current)?;
        Ok((session, outcome))
    })
    .await
}

#[allow(unsafe_code)]
fn register(signal: Arc<OwnedFd>) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    // SAFETY: an `OwnedFd` stays open and keeps its number for as long as the `AsyncFd` holds a reference to it.
    Ok(unsafe { AsyncFd::register_with_interest(signal, Interest::READABLE) }?)
}
