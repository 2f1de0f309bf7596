//! Keeps the protection of a mounted folder in step with the folder.
//!
//! Two things enforce it. The daemon's guard gets rules, by which it refuses new names and renames. A helper process
//! outside the sandbox adds a read-only or hiding mount for each file that exists. The kernel drops such a mount when the
//! host replaces the file, as editors and git do. So the folder is watched, and both are brought up to date as soon as it
//! changes, and in any case before each call.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::Metadata,
    io,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::{Duration, SystemTime},
};

use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{HelloResponse, ListOwnFilesResponse, ProtectPlan, ProtectedPath, protected_path::Mount},
    host_files::{self, Rules},
};
use tokio::{io::Interest, io::unix::AsyncFd, sync::OwnedMutexGuard};

use crate::{
    blocking,
    folder::{Cover, Found, Kind, Plan, Survey, path_bytes},
    lock,
    sandbox::{Backend, Daemon, Sandbox, docker, local, spec},
};

/// Each protected path takes a mount, and the kernel allows 100,000 in a namespace.
const MAX_MOUNTS: usize = 10_000;
/// The pause between updates while the folder keeps changing, so that a build's events are read in batches.
const BATCH: Duration = Duration::from_millis(10);
/// The time that the helper has to add its mounts.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(in crate::sandbox) struct Protection {
    /// Absent until a daemon has connected.
    tracker: Arc<tokio::sync::Mutex<Option<Tracker>>>,
    rules: Mutex<Option<Arc<Rules>>>,
    withheld: Mutex<BTreeMap<PathBuf, Cover>>,
}

/// What is known of the folder, and what has been done to protect it, for one connection to a daemon.
struct Tracker {
    connection: Weak<HelloResponse>,
    survey: Survey,
    plan: Plan,
    /// The file that each mount was put on.
    mounted: BTreeMap<PathBuf, FileIdentity>,
    /// The survey has changed, and the sandbox does not reflect that yet.
    is_pending: bool,
}

/// The inode number and birth time of a file. Absent for one that the controller may not look at.
type FileIdentity = Option<(u64, Option<SystemTime>)>;

type TrackerLock = OwnedMutexGuard<Option<Tracker>>;

impl Sandbox {
    /// The rules of its mounted folder, if it has one.
    pub(crate) fn mount_rules(&self) -> Option<Arc<Rules>> {
        let mount = self.spec.mount.as_ref()?;
        Some(lock(&self.protection.rules).clone().unwrap_or_else(|| mount.rules_by_name()))
    }

    /// The files of its mounted folder that it cannot read, or reads only without their credentials.
    pub(in crate::sandbox) fn withheld(&self) -> BTreeMap<PathBuf, Cover> {
        lock(&self.protection.withheld).clone()
    }

    /// Brings the protection up to date. No call may use `daemon` unless this has succeeded.
    pub(in crate::sandbox) async fn protect_mount(self: &Arc<Self>, daemon: &Daemon) -> Result<()> {
        let Some(mount) = &self.spec.mount else { return Ok(()) };
        let mut slot = self.protection.tracker.clone().lock_owned().await;
        let is_first = !slot.as_ref().is_some_and(|tracker| tracker.is_for(daemon));
        if is_first {
            let folder = mount.path.clone();
            let survey =
                blocking(move || Survey::watching(&folder).map_err(|error| unlistable(&folder, error))).await?;
            if let Some(signal) = survey.change_signal() {
                tokio::spawn(self.clone().follow_changes(signal));
            }
            let connection = Arc::downgrade(&daemon.facts);
            *slot =
                Some(Tracker { connection, survey, plan: Plan::default(), mounted: BTreeMap::new(), is_pending: true });
        } else if slot.as_ref().is_some_and(|tracker| tracker.survey.may_be_outdated()) {
            let rules = self.mount_rules().unwrap_or_default();
            (slot, ()) = with_tracker(slot, move |tracker| tracker.update(&rules)).await?;
        }
        if slot.as_ref().is_some_and(|tracker| tracker.is_pending) {
            Box::pin(self.apply_changes(slot, daemon, mount, !is_first)).await?;
        }
        Ok(())
    }

    async fn apply_changes(
        &self,
        slot: TrackerLock,
        daemon: &Daemon,
        mount: &spec::Mount,
        announce: bool,
    ) -> Result<()> {
        // The files are looked at before the daemon is asked, so that its answer covers all that they show.
        let (slot, mut found) = with_tracker(slot, |tracker| Ok(tracker.survey.found())).await?;
        let own_files = daemon.list_own_files().await?;
        let shared = mount.shared.clone();
        let (mut slot, new_mounts) = with_tracker(slot, move |tracker| {
            found.retain(|item| tracker.plan.withheld.contains_key(&item.path) || !is_own(item, &own_files));
            tracker.replan(&found, &shared)
        })
        .await?;
        let Some(tracker) = slot.as_mut() else { return Ok(()) };

        let request = tracker.plan.rules(&mount.shared);
        *lock(&self.protection.rules) = Some(Arc::new(Rules::new(&request)));
        daemon.set_guard_rules(request).await?;
        if !new_mounts.is_empty() {
            let paths = new_mounts.iter().map(|(protected, _)| protected.clone()).collect();
            self.run_helper(ProtectPlan { workspace: daemon.facts.workspace.clone(), paths, ..Default::default() })
                .await?;
        }
        for (protected, identity) in new_mounts {
            tracker.mounted.insert(std::ffi::OsStr::from_bytes(&protected.path).into(), identity);
        }
        tracker.is_pending = false;

        let before = std::mem::replace(&mut *lock(&self.protection.withheld), tracker.plan.withheld.clone());
        let added: Vec<_> = tracker.plan.withheld.keys().filter(|path| !before.contains_key(*path)).take(10).collect();
        if announce && !added.is_empty() {
            *lock(&self.news) = Some(format!("these files of the host were withheld from the sandbox: {added:?}"));
        }
        Ok(())
    }

    async fn run_helper(&self, plan: ProtectPlan) -> Result<()> {
        let run = async {
            match &self.spec.backend {
                Backend::Local(_) => local::protect(self, plan).await,
                Backend::Docker(container) => docker::protect(self, container, plan).await,
                other => Err(Reason::Internal.because(format!("the backend {} cannot mount", other.name()))),
            }
        };
        let timed_out = || Reason::TimedOut.because("protecting the mounted folder took too long").hint("try again");
        tokio::time::timeout(HELPER_TIMEOUT, run).await.unwrap_or_else(|_| Err(timed_out()))
    }

    /// Updates the protection whenever the folder changes, so that background processes are held to it between calls.
    fn follow_changes(self: Arc<Self>, signal: Arc<OwnedFd>) -> futures_util::future::BoxFuture<'static, ()> {
        Box::pin(async move {
            let signal = match register(signal) {
                Ok(signal) => signal,
                Err(error) => return tracing::warn!("the mounted folder of {} is not watched: {error}", self.id),
            };
            while let Some(Ok(mut ready)) = self.removed.run_until_cancelled(signal.readable()).await {
                ready.clear_ready();
                let Some(daemon) = self.watched_daemon(signal.get_ref()).await else { break };
                if let Err(failure) = self.protect_mount(&daemon).await {
                    tracing::warn!(
                        "{} is stopped, since its mounted folder is not protected: {}",
                        self.id,
                        failure.message
                    );
                    self.stop_unprotected(&daemon).await;
                    break;
                }
                tokio::time::sleep(BATCH).await;
            }
            let mut slot = self.protection.tracker.lock().await;
            let tracker = slot.take_if(|tracker| tracker.has_signal(signal.get_ref()));
            // Closing an inotify descriptor blocks for several milliseconds.
            let descriptor = signal.into_inner();
            tokio::task::spawn_blocking(move || drop((tracker, descriptor)));
        })
    }

    /// The connected daemon, if `signal` belongs to the current tracker.
    async fn watched_daemon(&self, signal: &Arc<OwnedFd>) -> Option<Daemon> {
        // A daemon that is starting is not yet published.
        drop(self.changing.lock().await);
        let is_current =
            self.protection.tracker.lock().await.as_ref().is_some_and(|tracker| tracker.has_signal(signal));
        if is_current { self.connected() } else { None }
    }

    async fn stop_unprotected(&self, daemon: &Daemon) {
        let _sole = self.changing.lock().await;
        if self.connected().is_some_and(|current| Arc::ptr_eq(&current.facts, &daemon.facts)) {
            self.kill_daemon().await;
            *lock(&self.news) =
                Some("the sandbox was restarted, because its mounted folder could not be protected".into());
        }
    }
}

impl Tracker {
    fn is_for(&self, daemon: &Daemon) -> bool {
        self.connection.as_ptr() == Arc::as_ptr(&daemon.facts)
    }

    fn has_signal(&self, signal: &Arc<OwnedFd>) -> bool {
        self.survey.change_signal().is_some_and(|own| Arc::ptr_eq(&own, signal))
    }

    fn update(&mut self, rules: &Rules) -> Result<()> {
        let was_pending = std::mem::replace(&mut self.is_pending, true);
        let affects_plan = self.survey.update(rules).map_err(|error| unlistable(&self.survey.root.path, error))?;
        self.is_pending = was_pending || affects_plan;
        Ok(())
    }

    /// Makes a new plan. Returns the mounts that it needs and the sandbox may lack, in the order to add them.
    fn replan(&mut self, found: &[Found], shared: &[PathBuf]) -> Result<Vec<(ProtectedPath, FileIdentity)>> {
        let mut plan = Plan::new(&self.survey.root, found, shared);
        // The sandbox could drop a hooks path from the plan by making the folder of its repository unreadable for a moment.
        plan.git.append(&mut self.plan.git);
        self.plan = plan;

        let read_only: BTreeSet<&Path> = self.plan.git.union(&self.plan.settings).map(PathBuf::as_path).collect();
        let outermost =
            read_only.iter().filter(|path| !path.ancestors().skip(1).any(|above| read_only.contains(above)));
        let mut wanted: Vec<(&Path, Mount)> = outermost.map(|path| (*path, Mount::ReadOnly(true))).collect();
        for (path, cover) in &self.plan.withheld {
            let mount = match cover {
                Cover::Hidden => Mount::Hidden(true),
                Cover::Replaced(content) => Mount::Replacement(content.clone().into()),
            };
            wanted.push((path, mount));
        }
        if wanted.len() > MAX_MOUNTS {
            return Err(Reason::LimitExceeded
                .because(format!("{} has more than {MAX_MOUNTS} files to protect", self.survey.root.path.display()))
                .hint("mount a smaller folder, or use --copy"));
        }

        let mut still_mounted = BTreeMap::new();
        let mut new_mounts = Vec::new();
        for (path, mount) in wanted {
            let identity = match self.survey.root.metadata(path) {
                Ok(metadata) => Some((metadata.ino(), metadata.created().ok())),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
                Err(_) => continue,
            };
            if identity.is_some() && self.mounted.get(path) == Some(&identity) {
                still_mounted.insert(path.to_owned(), identity);
            } else {
                new_mounts.push((ProtectedPath { path: path_bytes(path), mount: Some(mount) }, identity));
            }
        }
        self.mounted = still_mounted;
        Ok(new_mounts)
    }
}

/// Runs blocking work on the tracker. The work keeps the lock, so it ends whole even if its caller gives up.
async fn with_tracker<T: Send + 'static>(
    mut slot: TrackerLock,
    work: impl FnOnce(&mut Tracker) -> Result<T> + Send + 'static,
) -> Result<(TrackerLock, T)> {
    blocking(move || {
        let tracker =
            slot.as_mut().ok_or_else(|| Reason::Internal.because("the mounted folder has not been scanned"))?;
        let outcome = work(tracker)?;
        Ok((slot, outcome))
    })
    .await
}

/// Whether the sandbox made this file itself, and the user has not changed it since.
fn is_own(item: &Found, own: &ListOwnFilesResponse) -> bool {
    let Some(metadata) = &item.metadata else { return false };
    match item.kind {
        Kind::Socket => own.socket_inodes.contains(&(metadata.ino() as u32)),
        Kind::Credential | Kind::Settings => own.files.iter().any(|file| {
            file.inode == metadata.ino() && file.modified_ns.is_none_or(|time| is_unchanged_since(metadata, time))
        }),
        _ => false,
    }
}

fn is_unchanged_since(metadata: &Metadata, modified_ns: i64) -> bool {
    // The second case is a file that the command went on writing after `metadata` was taken.
    let changed_ns = metadata.ctime().wrapping_mul(1_000_000_000).wrapping_add(metadata.ctime_nsec());
    host_files::modified_ns(metadata) == Some(modified_ns) || changed_ns < modified_ns
}

#[allow(unsafe_code)]
fn register(signal: Arc<OwnedFd>) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    // SAFETY: an `OwnedFd` stays open and keeps its number for as long as the `AsyncFd` holds a reference to it.
    Ok(unsafe { AsyncFd::register_with_interest(signal, Interest::READABLE) }?)
}

pub(super) fn unlistable(folder: &Path, error: io::Error) -> Failure {
    let cause = Failure::io(format_args!("look for credentials in {}", folder.display()), error).message;
    Reason::Setup.because(cause).hint("make the folder readable, or mount another")
}
