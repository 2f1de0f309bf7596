//! Copies of a sandbox's files, which outlast the sandbox. A snapshot holds no process and no rights.

mod checkpoints;
mod lifetime;
mod size;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use sandboxctl_host::{
    id::new_id, lock, principal, principal::Principal, store::SnapshotRow, time::now_ms,
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{self, CreateRequest, CreateSnapshotRequest},
};
use serde_json::json;
use tokio::sync::{Notify, OnceCell, OwnedRwLockReadGuard, RwLock};

use self::lifetime::SnapshotLife;
use crate::{
    Sandbox, Spec,
    backend::{Backend, SnapshotDirectory},
    host::{Host, blocking_io, state_write_error},
    labels,
    lifecycle::Activity,
    mounted, spec,
};

/// How much one snapshot may write to the host's disk, besides an image.
pub const MAX_SNAPSHOT_BYTES: u64 = 32 << 30;

pub struct Snapshots {
    host: Arc<Host>,
    /// Oldest first. The temporary snapshot of a fork is not here.
    listed: Mutex<Vec<Arc<Snapshot>>>,
    /// The checkpoints of each sandbox, by its ID, oldest first. They are not listed.
    checkpoints: Mutex<HashMap<String, VecDeque<Arc<Snapshot>>>>,
    /// Notified when a snapshot with a TTL or a lease is listed.
    new_deadline: Notify,
}

pub struct Snapshot {
    /// The part of [`Self::describe`] that never changes.
    pub(crate) facts: controller::Snapshot,
    life: Mutex<SnapshotLife>,
    size_bytes: OnceCell<u64>,
    /// The spec of a sandbox that is forked from the snapshot.
    pub(crate) spec: Spec,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) directory: SnapshotDirectory,
    /// This controller has copied the files, rather than shared them with their sandbox.
    is_copy: bool,
    /// Shared while a sandbox is created from the snapshot, and exclusive for its removal.
    in_use: Arc<RwLock<()>>,
    is_removed: AtomicBool,
}

/// A snapshot that cannot be removed until this is dropped.
pub(crate) struct BorrowedSnapshot {
    pub snapshot: Arc<Snapshot>,
    _in_use: OwnedRwLockReadGuard<()>,
}

impl Snapshot {
    fn load(host: &Host, row: &SnapshotRow) -> Result<Self> {
        let spec: Spec = spec::decode(&row.spec)?;
        Ok(Self {
            facts: controller::Snapshot {
                id: row.id.clone(),
                name: row.name.clone(),
                team: row.team.clone(),
                sandbox: row.sandbox.clone(),
                profile: spec.profile.clone(),
                backend: spec.machine.backend.name().into(),
                created_ms: row.created_ms,
                labels: spec::decode(&row.labels)?,
                ..Default::default()
            },
            life: Mutex::new(spec::decode(&row.life)?),
            size_bytes: OnceCell::new(),
            backend: host.backends.load(&spec.machine.backend)?,
            spec,
            directory: SnapshotDirectory {
                id: row.id.clone(),
                path: host.home.state.join("snapshots").join(&row.id),
                copy_lock: Default::default(),
            },
            is_copy: false,
            in_use: Arc::default(),
            is_removed: AtomicBool::new(false),
        })
    }

    /// A later controller deletes a snapshot whose row is not `kept`.
    fn row(&self, kept: bool) -> Result<SnapshotRow> {
        Ok(SnapshotRow {
            id: self.facts.id.clone(),
            name: self.facts.name.clone(),
            team: self.facts.team.clone(),
            sandbox: self.facts.sandbox.clone(),
            spec: spec::encode(&self.spec)?,
            kept,
            created_ms: self.facts.created_ms,
            labels: spec::encode(&self.facts.labels)?,
            life: spec::encode(&self.life())?,
        })
    }

    /// Returns `None` if the snapshot has been removed.
    async fn borrow(self: Arc<Self>) -> Option<BorrowedSnapshot> {
        let in_use = self.in_use.clone().read_owned().await;
        let is_removed = self.is_removed.load(Ordering::Acquire);
        (!is_removed).then_some(BorrowedSnapshot {
            snapshot: self,
            _in_use: in_use,
        })
    }

    /// Everything but the size, which [`Snapshots::size`] measures.
    pub fn describe(&self) -> controller::Snapshot {
        let life = self.life();
        controller::Snapshot {
            expires_ms: life.deadline(),
            lease_ms: life.lease_ms,
            ..self.facts.clone()
        }
    }

    /// `label` is NAME=VALUE, or NAME for any value.
    pub fn has_label(&self, label: &str) -> bool {
        labels::matches(&self.facts.labels, label)
    }

    /// Gives the snapshot the sandbox's files. The caller has frozen the sandbox, and found its `activity`.
    async fn save(&mut self, sandbox: &Arc<Sandbox>, activity: Activity) -> Result<()> {
        // A rollback or an upload may have changed the spec while this snapshot waited for it.
        self.spec = spec_for_forks(sandbox);
        fs::create_dir_all(&self.directory.path).map_err(state_write_error)?;
        if sandbox.share_files(&self.directory, activity).await? {
            return Ok(());
        }
        // Another sandbox may have put a link in the place of a mounted directory.
        if let Some(mount) = &sandbox.spec.machine.mount {
            mount.repository()?;
        }
        let files = sandbox
            .backend()
            .save_files(&sandbox.context, &self.directory)
            .await?;
        self.is_copy = !files.is_shared;
        if let Some(copy) = &files.workspace {
            mounted::remove_withheld_files(sandbox, copy).await?;
        }
        let settings = sandbox
            .backend()
            .commit_snapshot(&sandbox.context, &self.facts.id, files)
            .await?;
        self.backend = sandbox.host.backends.load(&settings)?;
        self.spec.machine.backend = settings;
        Ok(())
    }

    async fn delete_dir(&self) -> Result<()> {
        let directory = self.directory.path.clone();
        blocking_io(move || sandboxd_archive::remove_tree(&directory))
            .await
            .map_err(|error| Failure::io("delete the snapshot", error))
    }

    /// Makes a request ask for the snapshot's backend and image, so that its principal needs the right to those.
    pub(crate) fn fill_request(&self, request: &mut CreateRequest) -> Result<()> {
        let has_own_source = request.backend.is_some()
            || request.image.is_some()
            || request.mount.is_some()
            || request.repo.is_some()
            || request.attach.is_some()
            || request.pull;
        if has_own_source {
            return Err(Reason::InvalidInput
                .because("a snapshot brings its own backend, image and workspace")
                .hint("leave those options out"));
        }
        let stored = self.backend.stored_settings();
        request.backend = Some(self.facts.backend.clone());
        request.image = stored.image.map(str::to_owned);
        request.read_only_root |= stored.read_only_root;
        let profile = request
            .profile
            .get_or_insert_with(|| self.spec.profile.clone());
        if *profile == self.spec.profile && request.memory_scope.is_none() {
            request.memory_scope = self.spec.tools.options.memory_scope.clone();
        }
        if request.working_directory.is_none() {
            request.working_directory = Some(
                self.spec
                    .machine
                    .working_directory
                    .to_string_lossy()
                    .into_owned(),
            );
        }
        Ok(())
    }
}

impl Snapshots {
    /// Loads the stored snapshots, and deletes those that an earlier controller left half done.
    pub(crate) fn open(host: Arc<Host>, sandbox_ids: &HashSet<String>) -> Result<Arc<Self>> {
        let snapshots = Arc::new(Self {
            host,
            listed: Mutex::default(),
            checkpoints: Mutex::default(),
            new_deadline: Notify::new(),
        });
        for row in snapshots.host.store.snapshots()? {
            let snapshot = Snapshot::load(&snapshots.host, &row)?;
            let is_checkpoint = snapshot.life().is_checkpoint;
            if row.kept && !is_checkpoint {
                lock(&snapshots.listed).push(Arc::new(snapshot));
            } else if row.kept && sandbox_ids.contains(&row.sandbox) && snapshot.is_whole() {
                snapshots.add_checkpoint(Arc::new(snapshot));
            } else {
                let snapshots = snapshots.clone();
                tokio::spawn(async move { snapshots.discard_interrupted(snapshot).await });
            }
        }
        Ok(snapshots)
    }

    pub async fn create(
        &self,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
        request: CreateSnapshotRequest,
    ) -> Result<Arc<Snapshot>> {
        let CreateSnapshotRequest {
            sandbox: _,
            name,
            labels,
            ttl_ms,
            lease_ms,
        } = request;
        labels::validate(&labels)?;
        let _snapshotting = sandbox.begin_snapshot();
        if let Some(name) = &name {
            principal::validate_name("snapshot", name)?;
            check_name_is_free(&lock(&self.listed), sandbox.team(), name)?;
        }
        let mut snapshot = self.take(principal, sandbox, name.clone()).await?;
        snapshot.facts.labels = labels;
        let snapshot = Arc::new(snapshot);
        let persist = self.persist(&snapshot, name.as_deref(), ttl_ms, lease_ms);
        if let Err(failure) = persist.await {
            self.discard(&snapshot).await;
            return Err(failure);
        }
        Ok(snapshot)
    }

    /// Syncs a snapshot to disk, and lists it if its name is still free. Its lifetimes count from then.
    async fn persist(
        &self,
        snapshot: &Arc<Snapshot>,
        name: Option<&str>,
        ttl_ms: u64,
        lease_ms: u64,
    ) -> Result<()> {
        // A power cut could empty the files of a copy. Shared files are as safe as they were in the sandbox.
        if snapshot.is_copy {
            self.host.layers.sync().await?;
        }
        let mut listed = lock(&self.listed);
        if let Some(name) = name {
            check_name_is_free(&listed, &snapshot.facts.team, name)?;
        }
        *lock(&snapshot.life) = SnapshotLife::starting_now(ttl_ms, lease_ms);
        self.host.store.put_snapshot(&snapshot.row(true)?)?;
        if snapshot.is_copy {
            self.host.store.sync()?;
        } else {
            self.host.layers.sync_in_background();
        }
        listed.push(snapshot.clone());
        if snapshot.life().deadline().is_some() {
            self.new_deadline.notify_one();
        }
        Ok(())
    }

    /// Takes a snapshot that is not listed, and that does not outlast this controller.
    pub(crate) async fn take(
        &self,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
    ) -> Result<Snapshot> {
        let snapshot = self.begin(sandbox, name)?;
        let facts = &snapshot.facts;
        let entry = sandbox.recorder.command(
            principal,
            "snapshot",
            &facts.name,
            &json!({"snapshot": facts.id}),
        )?;
        let filled = self.fill(snapshot, sandbox).await;
        if let Ok(snapshot) = &filled {
            self.host
                .inherit_applied(&sandbox.id, &snapshot.facts.id)
                .await;
        }
        self.host
            .store
            .conclude(entry, filled.as_ref().map(|_| "taken"));
        filled
    }

    /// Returns a snapshot that has no files yet.
    fn begin(&self, sandbox: &Sandbox, name: Option<String>) -> Result<Snapshot> {
        sandbox.require_snapshots()?;
        let id = new_id(6)?;
        let row = SnapshotRow {
            name: name.unwrap_or_else(|| id.clone()),
            id,
            team: sandbox.team().into(),
            sandbox: sandbox.id.clone(),
            spec: spec::encode(&spec_for_forks(sandbox))?,
            kept: false,
            created_ms: now_ms(),
            labels: "{}".into(),
            life: "{}".into(),
        };
        Snapshot::load(&self.host, &row)
    }

    async fn fill(&self, mut snapshot: Snapshot, sandbox: &Arc<Sandbox>) -> Result<Snapshot> {
        self.host.store.put_snapshot(&snapshot.row(false)?)?;
        if let Err(failure) = self.save_and_store(&mut snapshot, sandbox).await {
            self.discard_interrupted(snapshot).await;
            return Err(failure);
        }
        Ok(snapshot)
    }

    async fn save_and_store(&self, snapshot: &mut Snapshot, sandbox: &Arc<Sandbox>) -> Result<()> {
        sandbox
            .while_frozen(|activity| snapshot.save(sandbox, activity))
            .await?;
        // The row now has the committed settings, which tell a later controller that the backend has finished.
        self.host.store.put_snapshot(&snapshot.row(false)?)
    }

    /// The snapshots that the principal can see, oldest first. One that has expired is gone, even before it is deleted.
    pub fn list(&self, principal: &Principal) -> Vec<Arc<Snapshot>> {
        let listed = lock(&self.listed);
        listed
            .iter()
            .filter(|snapshot| {
                principal.sees_team(&snapshot.facts.team) && !snapshot.life().is_expired()
            })
            .cloned()
            .collect()
    }

    /// Finds a snapshot whose files a sandbox of `team` is to get. It must belong to that team.
    pub(crate) async fn borrow(
        &self,
        principal: &Principal,
        query: &str,
        team: &str,
    ) -> Result<BorrowedSnapshot> {
        let snapshot = self.find(principal, query, team)?;
        let owner = &snapshot.facts.team;
        if owner != team {
            return Err(Reason::InvalidInput
                .because(format!("that snapshot is of the team {owner}"))
                .hint(format!(
                    "add --team {owner}, and use it for a sandbox of that team"
                )));
        }
        snapshot
            .borrow()
            .await
            .ok_or_else(|| no_such_snapshot(query))
    }

    /// Returns the description of the snapshot that was removed.
    pub async fn remove(&self, principal: &Principal, query: &str) -> Result<controller::Snapshot> {
        let snapshot = self.find(principal, query, principal.own_team())?;
        self.remove_listed(&snapshot).await?;
        Ok(snapshot.describe())
    }

    async fn remove_listed(&self, snapshot: &Arc<Snapshot>) -> Result<()> {
        // Without its backend, only a part of the snapshot could be deleted.
        self.host.backends.factory(&snapshot.facts.backend)?;
        let _removing = snapshot.in_use.write().await;
        // On a full disk this cannot be recorded until the files are gone.
        let _ = self.host.store.put_snapshot(&snapshot.row(false)?);
        snapshot.is_removed.store(true, Ordering::Release);
        self.delete(snapshot).await?;
        lock(&self.listed).retain(|other| !Arc::ptr_eq(other, snapshot));
        Ok(())
    }

    /// Deletes a snapshot when there is no caller to report a failure to.
    pub(crate) async fn discard(&self, snapshot: &Snapshot) {
        if let Err(failure) = self.delete(snapshot).await {
            tracing::error!(
                "snapshot {} was not removed: {}",
                snapshot.facts.id,
                failure.message
            );
        }
    }

    /// Deletes a snapshot whose creation or removal was cut off.
    async fn discard_interrupted(&self, snapshot: Snapshot) {
        let id = &snapshot.facts.id;
        if !snapshot.backend.may_still_commit(id) {
            return self.discard(&snapshot).await;
        }
        if let Err(failure) = snapshot.delete_dir().await {
            tracing::error!("snapshot {id} was not removed: {}", failure.message);
        }
        tokio::spawn(forget_unfinished(self.host.clone(), snapshot));
    }

    async fn delete(&self, snapshot: &Snapshot) -> Result<()> {
        let id = &snapshot.facts.id;
        snapshot.delete_dir().await?;
        let applied = self.host.home.applied(id);
        if applied.exists() {
            blocking_io(move || sandboxd_archive::remove_tree(&applied))
                .await
                .map_err(state_write_error)?;
        }
        snapshot.backend.remove_snapshot(&self.host, id).await?;
        self.host.store.delete_snapshot(id)?;
        // The last machine that uses the snapshot's image leaves it alone while the row exists, and may have gone just now.
        snapshot.backend.remove_snapshot(&self.host, id).await
    }

    /// Finds a snapshot by its ID, or by its name in `team`.
    fn find(&self, principal: &Principal, query: &str, team: &str) -> Result<Arc<Snapshot>> {
        let visible = self.list(principal);
        for snapshot in &visible {
            let facts = &snapshot.facts;
            if facts.id == query || (facts.name == query && facts.team == team) {
                return Ok(snapshot.clone());
            }
        }
        let failure = no_such_snapshot(query);
        match visible.iter().find(|other| other.facts.name == query) {
            Some(other) => Err(failure.hint(format!(
                "a team has one of that name; add --team {}",
                other.facts.team
            ))),
            None => Err(failure),
        }
    }
}

/// The row stays until the backend has dealt with the commit, so that a later controller carries on if this one ends first.
async fn forget_unfinished(host: Arc<Host>, snapshot: Snapshot) {
    let id = &snapshot.facts.id;
    if let Err(failure) = snapshot
        .backend
        .remove_unfinished_snapshot(id, snapshot.facts.created_ms)
        .await
    {
        tracing::error!(
            "the image of snapshot {id} was not removed: {}",
            failure.message
        );
        return;
    }
    if let Err(failure) = host.store.delete_snapshot(id) {
        tracing::error!("snapshot {id} was not forgotten: {}", failure.message);
    }
}

impl Sandbox {
    pub(crate) fn require_snapshots(&self) -> Result<()> {
        let backend = &self.spec.machine.backend;
        if let Some(name) = backend.factory_name() {
            // A backend that this build lacks is reported as that, and not as one without snapshots.
            self.host.backends.factory(name)?;
        }
        if !self.capabilities().snapshots {
            return Err(Reason::Setup
                .because(format!("the backend {} has no snapshots", backend.name()))
                .hint("copy files out with `sandboxctl cp`"));
        }
        Ok(())
    }
}

fn spec_for_forks(sandbox: &Sandbox) -> Spec {
    let mut spec = sandbox.current_spec();
    spec.original = sandbox.as_original();
    spec.spare_machine = None;
    if let Some(mount) = spec.machine.mount.take() {
        spec.copied_from = mount.path.to_str().map(str::to_owned);
    }
    spec.machine.hostname = None;
    spec.machine.ephemeral = false;
    spec
}

fn check_name_is_free(listed: &[Arc<Snapshot>], team: &str, name: &str) -> Result<()> {
    for other in listed {
        let has_name = other.facts.name == name || other.facts.id == name;
        if other.facts.team == team && has_name && !other.life().is_expired() {
            return Err(Reason::AlreadyExists
                .because(format!("there is already a snapshot named {name}"))
                .hint(format!(
                    "choose another name, or run `sandboxctl snapshot rm {name}`"
                )));
        }
    }
    Ok(())
}

fn no_such_snapshot(query: &str) -> Failure {
    Reason::NotFound
        .because(format!("there is no snapshot {query:?}"))
        .hint("`sandboxctl snapshot ls` lists them")
}
