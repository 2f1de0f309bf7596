//! Copies of a sandbox's files, which outlast it. A snapshot holds no process, and no rights.

use std::{
    fs, io,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use sandboxctl_host::{lock, principal, principal::Principal, stamp, store::SnapshotRow};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{self, CreateRequest},
};
use serde_json::json;
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use super::{Backend, Host, Sandbox, Spec, docker, leftovers, lifecycle::unwritable, local, spec};

/// What one may bring to the host's disk, besides an image.
pub(super) const MAX_BYTES: u64 = 32 << 30;

pub struct Snapshots {
    host: Arc<Host>,
    /// Oldest first.
    kept: Mutex<Vec<Arc<Snapshot>>>,
}

pub struct Snapshot {
    pub facts: controller::Snapshot,
    /// That of a fork.
    pub(super) spec: Spec,
    pub(super) folder: PathBuf,
    /// Held for reading while a sandbox is made from it.
    readers: Arc<RwLock<()>>,
    is_gone: AtomicBool,
    /// Held to copy it by a user who must lend itself the right to read some of it.
    pub(super) lending: tokio::sync::Mutex<()>,
}

impl Snapshot {
    fn new(host: &Host, row: &SnapshotRow) -> Result<Self> {
        let spec: Spec = spec::decode(&row.spec)?;
        let facts = controller::Snapshot {
            id: row.id.clone(),
            name: row.name.clone(),
            team: row.team.clone(),
            sandbox: row.sandbox.clone(),
            profile: spec.profile.clone(),
            backend: spec.backend.name().into(),
            created_ms: row.created_ms,
        };
        let folder = host.home.state.join("snapshots").join(&row.id);
        Ok(Self {
            facts,
            spec,
            folder,
            readers: Arc::default(),
            is_gone: AtomicBool::new(false),
            lending: Default::default(),
        })
    }

    fn row(&self, kept: bool) -> Result<SnapshotRow> {
        let controller::Snapshot {
            id,
            name,
            team,
            sandbox,
            created_ms,
            ..
        } = self.facts.clone();
        Ok(SnapshotRow {
            id,
            name,
            team,
            sandbox,
            spec: spec::encode(&self.spec)?,
            kept,
            created_ms,
        })
    }

    async fn delete_folder(&self) -> Result<()> {
        let folder = self.folder.clone();
        let deleted = blocking(move || sandboxd_archive::remove_tree(&folder)).await;
        deleted.map_err(|error| Failure::io("delete the snapshot", error))
    }

    /// Has a request ask for the backend and the image that this was taken on, so that it needs the right to those.
    pub(super) fn shape(&self, request: &mut CreateRequest) -> Result<()> {
        let CreateRequest {
            backend,
            image,
            mount,
            repo,
            ..
        } = &request;
        if [backend, image, mount, repo]
            .iter()
            .any(|given| given.is_some())
            || request.attach.is_some()
            || request.pull
        {
            return Err(Reason::InvalidInput
                .because("a snapshot brings its own backend, image and workspace")
                .hint("leave those options out"));
        }
        (request.backend, request.image) = (
            Some(self.facts.backend.clone()),
            self.spec.image().map(str::to_owned),
        );
        request.read_only_root |=
            matches!(&self.spec.backend, Backend::Docker(container) if container.read_only_root);
        if *request
            .profile
            .get_or_insert_with(|| self.spec.profile.clone())
            == self.spec.profile
        {
            request.memory_scope = request
                .memory_scope
                .take()
                .or_else(|| self.spec.options.memory_scope.clone());
        }
        request
            .working_directory
            .get_or_insert_with(|| self.spec.working_directory.to_string_lossy().into_owned());
        Ok(())
    }
}

impl Snapshots {
    /// It deletes what an earlier controller left half done.
    pub(super) fn open(host: Arc<Host>) -> Result<Arc<Self>> {
        let snapshots = Arc::new(Self {
            host,
            kept: Mutex::default(),
        });
        for row in snapshots.host.store.snapshots()? {
            let (snapshot, snapshots) = (
                Arc::new(Snapshot::new(&snapshots.host, &row)?),
                snapshots.clone(),
            );
            if row.kept {
                lock(&snapshots.kept).push(snapshot);
            } else {
                tokio::spawn(async move { snapshots.discard_interrupted(&snapshot).await });
            }
        }
        Ok(snapshots)
    }

    pub async fn create(
        &self,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
    ) -> Result<Arc<Snapshot>> {
        let is_free = |kept: &[Arc<Snapshot>]| {
            let is_same = |other: &Arc<Snapshot>, name| {
                other.facts.team == sandbox.team()
                    && [&other.facts.name, &other.facts.id].contains(&name)
            };
            match name
                .as_ref()
                .filter(|name| kept.iter().any(|other| is_same(other, name)))
            {
                Some(name) => Err(Reason::AlreadyExists
                    .because(format!("there is already a snapshot named {name}"))
                    .hint(format!(
                        "choose another name, or run `sandboxctl snapshot rm {name}`"
                    ))),
                None => Ok(()),
            }
        };
        name.iter()
            .try_for_each(|name| principal::check_name("snapshot", name))?;
        is_free(&lock(&self.kept))?;
        let snapshot = Arc::new(self.take(principal, sandbox, name.clone()).await?);
        let keep = async {
            let folder = snapshot.folder.clone();
            blocking(move || Ok(rustix::fs::syncfs(fs::File::open(folder)?)?))
                .await
                .map_err(unwritable)?;
            let mut kept = lock(&self.kept);
            is_free(&kept)?;
            self.host
                .store
                .put_snapshot(&snapshot.row(true)?)
                .and_then(|()| self.host.store.sync())?;
            kept.push(snapshot.clone());
            Ok(())
        };
        if let Err(failure) = keep.await {
            self.discard(&snapshot).await;
            return Err(failure);
        }
        Ok(snapshot)
    }

    /// One that is not listed, and that goes with this controller.
    pub(super) async fn take(
        &self,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
    ) -> Result<Snapshot> {
        if !matches!(sandbox.spec.backend, Backend::Local(_) | Backend::Docker(_)) {
            return Err(Reason::Setup
                .because(format!(
                    "the backend {} has no snapshots",
                    sandbox.spec.backend.name()
                ))
                .hint("copy files out with `sandboxctl cp`"));
        }
        let id = stamp::new_id(6)?;
        let mut ancestors = sandbox.spec.original.ancestors.clone();
        ancestors.push(sandbox.id.clone());
        let original = spec::Original {
            created_ms: Some(sandbox.created_ms),
            was_mounted: sandbox.spec.mount.is_some(),
            ancestors,
        };
        let row = SnapshotRow {
            name: name.unwrap_or_else(|| id.clone()),
            id,
            team: sandbox.team().into(),
            sandbox: sandbox.id.clone(),
            spec: spec::encode(&Spec {
                mount: None,
                original,
                ephemeral: false,
                ..sandbox.current_spec()
            })?,
            kept: false,
            created_ms: stamp::now_ms(),
        };
        let mut snapshot = Snapshot::new(&self.host, &row)?;
        let entry = sandbox.recorder.command(
            principal,
            "snapshot",
            &row.name,
            &json!({"snapshot": row.id}),
        )?;
        self.host.store.put_snapshot(&row)?;
        let save = async {
            // Another sandbox may have put a link in the place of a mounted folder.
            sandbox
                .spec
                .mount
                .iter()
                .try_for_each(|mount| mount.repository().map(drop))?;
            fs::create_dir_all(&snapshot.folder).map_err(unwritable)?;
            match &mut snapshot.spec.backend {
                Backend::Docker(container) => {
                    docker::save(sandbox, container, &row.id, &snapshot.folder).await
                }
                _ => local::save(sandbox, &snapshot.folder).await,
            }
        };
        let saved = sandbox.holding_still(save).await;
        // The row now names the image, which tells a later controller that the engine is done with it.
        let saved = saved.and_then(|()| self.host.store.put_snapshot(&snapshot.row(false)?));
        self.host
            .store
            .conclude(entry, saved.as_ref().map(|()| "taken"));
        if saved.is_err() {
            self.discard_interrupted(&snapshot).await;
        }
        saved.map(|()| snapshot)
    }

    /// Oldest first.
    pub fn list(&self, principal: &Principal) -> Vec<Arc<Snapshot>> {
        lock(&self.kept)
            .iter()
            .filter(|snapshot| principal.sees_team(&snapshot.facts.team))
            .cloned()
            .collect()
    }

    /// It is not deleted while the guard lasts. It must be of the team that the new sandbox is to be of.
    pub(super) async fn borrow(
        &self,
        principal: &Principal,
        wanted: &str,
    ) -> Result<(Arc<Snapshot>, OwnedRwLockReadGuard<()>)> {
        let snapshot = self.find(principal, wanted)?;
        if snapshot.facts.team != principal.own_team() {
            let team = &snapshot.facts.team;
            return Err(Reason::InvalidInput
                .because(format!("that snapshot is of the team {team}"))
                .hint(format!("add --team {team}")));
        }
        let reading = snapshot.readers.clone().read_owned().await;
        if snapshot.is_gone.load(Ordering::Acquire) {
            Err(unknown(wanted))
        } else {
            Ok((snapshot, reading))
        }
    }

    pub async fn remove(&self, principal: &Principal, wanted: &str) -> Result<()> {
        let snapshot = self.find(principal, wanted)?;
        let _sole = snapshot.readers.write().await;
        // On a full disk this cannot be recorded until the files are gone.
        let _ = self.host.store.put_snapshot(&snapshot.row(false)?);
        snapshot.is_gone.store(true, Ordering::Release);
        self.delete(&snapshot).await?;
        lock(&self.kept).retain(|other| !Arc::ptr_eq(other, &snapshot));
        Ok(())
    }

    pub(super) async fn discard(&self, snapshot: &Snapshot) {
        if let Err(failure) = self.delete(snapshot).await {
            tracing::error!(
                "snapshot {} was not removed: {}",
                snapshot.facts.id,
                failure.message
            );
        }
    }

    /// For a snapshot whose making or removal was cut off. An engine may still be writing its image.
    async fn discard_interrupted(&self, snapshot: &Snapshot) {
        let controller::Snapshot { id, created_ms, .. } = &snapshot.facts;
        match &snapshot.spec.backend {
            Backend::Docker(container)
                if container
                    .snapshot
                    .as_ref()
                    .is_none_or(|saved| saved.id != *id) =>
            {
                if let Err(failure) = snapshot.delete_folder().await {
                    tracing::error!("snapshot {id} was not removed: {}", failure.message);
                }
                tokio::spawn(leftovers::remove_late_image(
                    self.host.clone(),
                    container.clone(),
                    id.clone(),
                    *created_ms,
                ));
            }
            _ => self.discard(snapshot).await,
        }
    }

    async fn delete(&self, snapshot: &Snapshot) -> Result<()> {
        let id = &snapshot.facts.id;
        snapshot.delete_folder().await?;
        let Backend::Docker(container) = &snapshot.spec.backend else {
            return self.host.store.forget_snapshot(id);
        };
        docker::remove_saved(&self.host, container, id).await?;
        self.host.store.forget_snapshot(id)?;
        // The last container of the image leaves it alone while the row exists, and may have gone just now.
        docker::remove_saved(&self.host, container, id).await
    }

    /// A name is looked for in their own team only.
    fn find(&self, principal: &Principal, wanted: &str) -> Result<Arc<Snapshot>> {
        let is_it = |snapshot: &Arc<Snapshot>| {
            snapshot.facts.id == wanted
                || snapshot.facts.name == wanted && snapshot.facts.team == principal.own_team()
        };
        let seen = self.list(principal);
        seen.iter()
            .find(|snapshot| is_it(snapshot))
            .cloned()
            .ok_or_else(
                || match seen.iter().find(|other| other.facts.name == wanted) {
                    Some(other) => unknown(wanted).hint(format!(
                        "a team has one of that name; add --team {}",
                        other.facts.team
                    )),
                    None => unknown(wanted),
                },
            )
    }
}

fn unknown(wanted: &str) -> Failure {
    Reason::NotFound
        .because(format!("there is no snapshot {wanted:?}"))
        .hint("`sandboxctl snapshot ls` lists them")
}

pub(super) async fn blocking(
    work: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(io::Error::other)
        .flatten()
}
