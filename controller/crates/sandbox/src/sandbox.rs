//! One sandbox's data. What happens to it over time is in [`crate::lifecycle`].

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex},
};

use sandboxctl_host::{
    lock,
    store::{Key, Recorder, SandboxRow},
};
use sandboxctl_policy::Policy;
use sandboxd_proto::{Result, clock::StoppableClock};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    Spec,
    backend::{Backend, Capabilities, Host, MachineStatus, SandboxContext},
    disk::DiskState,
    gateway::Gateway,
    lifecycle::{Connection, Life, Locks, State, Usage},
    mounted::MountState,
    spec,
    usage::DiskMeasurement,
};

pub struct Sandbox {
    pub id: String,
    pub name: String,
    pub created_ms: i64,
    /// The spec as it was at load time. Read rules, network settings, tool settings and the backend's own from [`Self::current_spec`].
    pub spec: Spec,
    pub labels: BTreeMap<String, String>,
    pub recorder: Recorder,
    pub gateway: Arc<Gateway>,
    /// The clock for the deadlines of calls. It stops while the sandbox is paused or being copied.
    pub clock: StoppableClock,
    /// Fires when the sandbox is committed, and so no longer depends on the request that created it.
    pub committed: CancellationToken,
    /// Fires when the sandbox's removal starts.
    pub removed: CancellationToken,
    /// Something that happened between calls, for the next result to report.
    pub pending_notice: Arc<Mutex<Option<String>>>,

    pub(crate) idempotency_key: Option<Key>,
    pub(crate) host: Arc<Host>,
    /// A rollback can replace the machine, and with it the backend's settings.
    pub(crate) backend: Mutex<Arc<dyn Backend>>,
    pub(crate) context: SandboxContext,
    pub(crate) settings: Mutex<CurrentSettings>,
    pub(crate) mount_state: MountState,
    pub(crate) disk_measurement: DiskMeasurement,
    pub(crate) disk: DiskState,

    /// Changed only by [`Self::transition`].
    pub(crate) state: watch::Sender<State>,
    pub(crate) life: watch::Sender<Life>,
    pub(crate) usage: watch::Sender<Usage>,
    /// The target of the latest rollback, worded to follow "to". It is sent as that rollback begins.
    pub(crate) rollbacks: watch::Sender<String>,
    pub(crate) connection: Connection,
    pub(crate) locks: Locks,
}

/// The spec with every update applied, and the policy that is compiled from it.
pub(crate) struct CurrentSettings {
    pub spec: Spec,
    pub policy: Arc<Policy>,
}

impl Sandbox {
    pub(crate) fn load(host: Arc<Host>, row: &SandboxRow) -> Result<Self> {
        let spec: Spec = spec::decode(&row.spec)?;
        let backend = host.backends.load(&spec.machine.backend)?;
        let recorder = Recorder {
            sandbox: row.id.clone(),
            team: row.team.clone(),
            secrets: host.vault.for_team(&row.team)?,
        };
        let policy = Arc::new(Policy::new(spec.permissions.clone())?);
        let labels: BTreeMap<String, String> = spec::decode(&row.labels)?;
        let life = watch::Sender::new(spec::decode(&row.life)?);
        let state = watch::Sender::new(State::default());
        let pending_notice = Arc::new(Mutex::new(None));
        let gateway = Gateway::new(
            recorder.clone(),
            host.clone(),
            &row.name,
            &spec,
            state.subscribe(),
        );
        let context = SandboxContext {
            id: row.id.clone(),
            name: row.name.clone(),
            profile: spec.profile.clone(),
            labels: labels.clone(),
            spec: spec.machine.clone(),
            directory: host.home.state.join("sandboxes").join(&row.id),
            host: host.clone(),
            recorder: recorder.clone(),
            life: life.subscribe(),
            pending_notice: pending_notice.clone(),
        };
        Ok(Self {
            id: row.id.clone(),
            name: row.name.clone(),
            created_ms: row.created_ms,
            settings: Mutex::new(CurrentSettings {
                spec: spec.clone(),
                policy,
            }),
            spec,
            labels,
            recorder,
            gateway: Arc::new(gateway),
            clock: StoppableClock::default(),
            committed: CancellationToken::new(),
            removed: CancellationToken::new(),
            pending_notice,
            idempotency_key: row.key.clone(),
            host,
            backend: Mutex::new(backend),
            context,
            mount_state: MountState::default(),
            disk_measurement: DiskMeasurement::default(),
            disk: DiskState::default(),
            state,
            life,
            usage: watch::Sender::default(),
            rollbacks: watch::Sender::default(),
            connection: Connection::default(),
            locks: Locks::default(),
        })
    }

    pub fn team(&self) -> &str {
        &self.recorder.team
    }

    /// The spec with every update and reload applied.
    pub fn current_spec(&self) -> Spec {
        lock(&self.settings).spec.clone()
    }

    /// The controller's directory for this sandbox, which is deleted with it. The sandbox cannot write there.
    pub fn state_directory(&self) -> &Path {
        &self.context.directory
    }

    pub fn set_copied_from(&self, directory: String) -> Result<()> {
        self.change_spec(|spec| spec.copied_from = Some(directory))
    }

    pub fn tools_revision(&self) -> u32 {
        lock(&self.settings).spec.provenance.tools_revision
    }

    pub fn policy(&self) -> Arc<Policy> {
        lock(&self.settings).policy.clone()
    }

    pub fn capabilities(&self) -> Capabilities {
        self.backend().capabilities()
    }

    pub fn has_read_only_root(&self) -> bool {
        self.capabilities().always_read_only_root || self.backend().stored_settings().read_only_root
    }

    pub(crate) fn backend(&self) -> Arc<dyn Backend> {
        lock(&self.backend).clone()
    }

    /// Stores a change to the spec that affects neither rules nor network settings.
    pub(crate) fn change_spec(&self, change: impl FnOnce(&mut Spec)) -> Result<()> {
        let _updating = lock(&self.locks.update);
        let mut spec = self.current_spec();
        change(&mut spec);
        self.host.store.set_spec(&self.id, &spec::encode(&spec)?)?;
        lock(&self.settings).spec = spec;
        Ok(())
    }

    pub(crate) fn image(&self) -> Option<String> {
        self.backend().stored_settings().image.map(str::to_owned)
    }

    pub(crate) async fn observe(&self) -> MachineStatus {
        self.backend().observe(&self.context).await
    }
}
