//! One sandbox: made once, started whenever it is needed and not running, and destroyed.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use sandboxctl_host::{
    home::Socket,
    lock,
    stamp::now_ms,
    store::{Key, Recorder, SandboxRow},
};
use sandboxctl_policy::Policy;
use sandboxd_proto::{Failure, Reason, Result, clock::StoppableClock};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
};
use tokio_util::sync::CancellationToken;

use super::{
    Backend, Daemon, Host, Spec, attached, docker,
    gateway::Gateway,
    kubernetes,
    lifetimes::{Life, Usage},
    local,
    mounted::MountState,
    snapshots::Snapshot,
    spec,
};

const START: Duration = Duration::from_secs(60);

/// What a new sandbox starts as.
pub(super) enum Origin<'a> {
    Empty,
    Snapshot(&'a Snapshot),
    /// One that was warm in a pool, and whose place it takes.
    Warm(Arc<Sandbox>),
    /// With the daemon's token.
    Attached(Option<&'a str>),
}

pub struct Sandbox {
    pub id: String,
    pub name: String,
    pub created_ms: i64,
    /// The spec as it was at load time. Read rules, network settings and tool settings from [`Self::current_spec`].
    pub spec: Spec,
    pub(super) updated_spec: Mutex<Spec>,
    pub labels: BTreeMap<String, String>,
    pub recorder: Recorder,
    pub(super) key: Option<Key>,
    pub(super) life: watch::Sender<Life>,
    /// True from when it is stopped for its lease until that is renewed.
    pub(super) suspended: watch::Sender<bool>,
    pub(super) usage: watch::Sender<Usage>,
    /// Held for writing while it is being paused, resumed or copied. Calls wait for that.
    pub(super) still: tokio::sync::RwLock<()>,
    /// Stands still while the sandbox is paused or being copied. The deadlines of calls are measured on it.
    pub clock: StoppableClock,
    /// Held for reading by each change that the daemon itself makes to files. It is taken before `still`.
    pub(super) writes: tokio::sync::RwLock<()>,
    /// Cancelled as its removal begins.
    pub removed: CancellationToken,
    /// Cancelled once it is whole, and no longer provisional.
    pub kept: CancellationToken,
    pub(super) host: Arc<Host>,
    /// Its own folder in the state.
    pub(super) folder: PathBuf,
    pub(super) removal: tokio::sync::Mutex<()>,
    pub gateway: Arc<Gateway>,
    pub(super) policy: Mutex<Arc<Policy>>,
    pub(super) updating: Mutex<()>,
    /// What has befallen it between calls, for the next one to say.
    pub news: Mutex<Option<String>>,
    pub(super) mount_state: MountState,
    ready: AtomicBool,
    is_given_up: AtomicBool,
    pub(super) daemon: Mutex<Option<Daemon>>,
    /// Held while its daemon is started or ended.
    pub(super) changing: tokio::sync::Mutex<()>,
}

impl Sandbox {
    pub(super) fn new(host: Arc<Host>, row: &SandboxRow) -> Result<Self> {
        let spec: Spec = spec::decode(&row.spec)?;
        let recorder = Recorder {
            sandbox: row.id.clone(),
            team: row.team.clone(),
            secrets: host.vault.of(&row.team)?,
        };
        let suspended = watch::Sender::new(false);
        Ok(Self {
            updated_spec: Mutex::new(spec.clone()),
            policy: Mutex::new(Arc::new(Policy::new(spec.permissions.clone())?)),
            gateway: Arc::new(Gateway::new(
                recorder.clone(),
                host.clone(),
                spec.network.clone(),
                suspended.subscribe(),
            )),
            suspended,
            recorder,
            labels: spec::decode(&row.labels)?,
            key: row.key.clone(),
            life: watch::Sender::new(spec::decode(&row.life)?),
            usage: watch::Sender::default(),
            still: Default::default(),
            clock: StoppableClock::default(),
            writes: Default::default(),
            updating: Mutex::default(),
            news: Mutex::default(),
            mount_state: MountState::default(),
            id: row.id.clone(),
            name: row.name.clone(),
            created_ms: row.created_ms,
            spec,
            removed: CancellationToken::new(),
            kept: CancellationToken::new(),
            folder: host.home.state.join("sandboxes").join(&row.id),
            host,
            removal: tokio::sync::Mutex::new(()),
            ready: AtomicBool::new(false),
            is_given_up: AtomicBool::new(false),
            daemon: Mutex::new(None),
            changing: tokio::sync::Mutex::new(()),
        })
    }

    pub fn team(&self) -> &str {
        &self.recorder.team
    }

    pub(super) fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Acquire)
    }

    pub(super) fn mark_ready(&self) {
        self.ready.store(true, Ordering::Release);
    }

    /// Its spec, with what has been changed since it was read.
    pub fn current_spec(&self) -> Spec {
        lock(&self.updated_spec).clone()
    }

    pub fn tools_revision(&self) -> u32 {
        lock(&self.updated_spec).provenance.tools_revision
    }

    /// Connects to a sandbox that cannot wait for its next use: one that has a way out, a deadline to be told of, or a
    /// mounted folder to watch.
    pub(super) async fn adopt(self: Arc<Self>) {
        let has_deadline = self.life.borrow().deadline().is_some();
        if (self.gateway.is_open() || has_deadline || self.spec.mount.is_some())
            && let Err(failure) = self.running_daemon().await
        {
            tracing::warn!(
                "sandbox {} is not connected until its next use: {}",
                self.id,
                failure.message
            );
        }
    }

    /// One that has stopped stays so.
    pub(super) async fn running_daemon(self: &Arc<Self>) -> Result<Option<Daemon>> {
        if self.lease_has_ended() {
            return Ok(None);
        }
        let unknown = || {
            Reason::Unavailable
                .because(format!("whatever runs {} does not answer", self.name))
                .hint("try again")
        };
        let runs = self.connected().is_some()
            || self.spec.has_files() && self.observe().await.running.ok_or_else(unknown)?;
        if runs {
            self.daemon_even_if_paused().await.map(Some)
        } else {
            Ok(None)
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        lock(&self.policy).clone()
    }

    /// The folder that the sandbox sees, read-only, as `/.sandboxd`.
    pub(super) fn run_folder(&self) -> PathBuf {
        self.folder.join("run")
    }

    /// Makes the sandbox and starts it for the first time.
    pub(super) async fn build(self: &Arc<Self>, origin: Origin<'_>) -> Result<()> {
        let make_folder = || {
            fs::create_dir_all(self.run_folder())?;
            fs::set_permissions(self.run_folder(), Permissions::from_mode(0o755))
        };
        let saved = if let Origin::Snapshot(snapshot) = origin {
            Some(snapshot)
        } else {
            None
        };
        match (&self.spec.backend, origin) {
            (Backend::None, _) => return Ok(()),
            (backend, Origin::Warm(warm)) => {
                if let Backend::Kubernetes(pod) = backend {
                    kubernetes::hand_out(self, pod, warm.created_ms).await?;
                }
                if let Some(daemon) = warm.connected() {
                    self.tell_deadline(&daemon).await?;
                    return self.welcome(daemon).await.map(drop);
                }
            }
            (_, Origin::Attached(token)) => attached::create(self, token)?,
            (Backend::Attached { .. }, _) => {}
            (Backend::Local(settings), _) => {
                make_folder().map_err(unwritable)?;
                local::create(self, settings, saved).await?;
            }
            (Backend::Docker(container), _) => {
                make_folder().map_err(unwritable)?;
                docker::create(self, container).await?;
            }
            (Backend::Kubernetes(pod), _) => {
                make_folder().map_err(unwritable)?;
                kubernetes::create(self, pod).await?;
            }
        }
        let daemon = self.daemon().await?;
        if let (Backend::Docker(container), Some(snapshot)) = (&self.spec.backend, saved) {
            docker::restore(self, container, &snapshot.folder).await?;
        }
        daemon.hello(true).await.map(drop)
    }

    /// The connection to its daemon. A sandbox that has stopped is started again, with its files.
    pub async fn daemon(self: &Arc<Self>) -> Result<Daemon> {
        self.refuse_if_lease_ended()?;
        let still = self.still.read().await;
        self.refuse_if_paused()?;
        self.follow_mount().await?;
        drop(still);
        self.daemon_even_if_paused().await
    }

    /// For looking at its files.
    pub async fn daemon_even_if_paused(self: &Arc<Self>) -> Result<Daemon> {
        self.refuse_if_lease_ended()?;
        let daemon = self.connect_if_needed().await?;
        self.thaw_after_renewal(&daemon).await?;
        Ok(daemon)
    }

    async fn connect_if_needed(self: &Arc<Self>) -> Result<Daemon> {
        if let Some(daemon) = self.connected() {
            self.protect_mount(&daemon).await?;
            return Ok(daemon);
        }
        // A task of its own, so that a caller that gives up leaves no start half done.
        let sandbox = self.clone();
        tokio::spawn(async move { sandbox.connect().await })
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))?
    }

    pub(super) fn connected(&self) -> Option<Daemon> {
        lock(&self.daemon).clone().filter(Daemon::is_connected)
    }

    pub(super) async fn connect(self: &Arc<Self>) -> Result<Daemon> {
        let _sole = self.changing.lock().await;
        if self.removed.is_cancelled() {
            return Err(self.gone());
        }
        self.note_mount()?;
        if let Some(daemon) = self.connected() {
            return Ok(daemon);
        }
        // Such a pod must be reached in order to be frozen, and connecting to it starts nothing.
        if !self.files_end_with_pod() {
            self.refuse_if_lease_ended()?;
        }
        let mut daemon = self.reach_daemon().await?;
        // A daemon that an earlier release started has no guard, so it is replaced.
        if self.spec.mount.is_some() && !daemon.facts.guards_workspace {
            self.kill_daemon().await;
            daemon = self.reach_daemon().await?;
        }
        if self.life.borrow().has_had_deadline {
            self.tell_deadline(&daemon).await?;
        }
        self.welcome(daemon).await
    }

    /// Connects to the daemon that runs, or starts one.
    async fn reach_daemon(self: &Arc<Self>) -> Result<Daemon> {
        let started = async {
            match &self.spec.backend {
                Backend::Local(settings) => local::connect(self, settings).await,
                Backend::Docker(container) => docker::connect(self, container).await,
                Backend::Kubernetes(pod) => {
                    let connected = self
                        .removed
                        .run_until_cancelled(kubernetes::connect(self, pod))
                        .await;
                    connected.unwrap_or_else(|| Err(self.gone()))
                }
                Backend::Attached { address } => attached::connect(self, address).await,
                Backend::None => Err(Reason::Setup
                    .because(format!(
                        "{} has no sandbox: its profile says `sandbox = false`",
                        self.name
                    ))
                    .hint("create one from another profile")),
            }
        };
        let silent =
            || Reason::TimedOut.because(format!("the daemon of {} did not connect", self.name));
        // A pod's own waits end sooner, with the cluster's words.
        let patience = if matches!(self.spec.backend, Backend::Kubernetes(_)) {
            3 * kubernetes::START
        } else {
            START
        };
        match tokio::time::timeout(patience, started)
            .await
            .unwrap_or_else(|_| Err(silent()))
        {
            Err(failure) if failure.reason == Reason::TimedOut => {
                self.kill_daemon().await;
                Err(failure.hint("try again, or run `sandboxctl doctor`"))
            }
            reached => reached,
        }
    }

    async fn welcome(self: &Arc<Self>, mut daemon: Daemon) -> Result<Daemon> {
        daemon.workspace_alias = self.spec.workspace_alias.as_deref().map(Arc::from);
        if let Err(failure) = self.protect_mount(&daemon).await {
            self.kill_daemon().await;
            return Err(failure);
        }
        self.gateway.open(&daemon).await?;
        // Commands must find it there. A failure shows at `create`, and at each use of it.
        if self.current_spec().options.computer && self.refuse_if_paused().is_ok() {
            let _ = daemon.start_desktop().await;
        }
        *lock(&self.daemon) = Some(daemon.clone());
        if let Some(cut) = daemon.cut.clone() {
            tokio::spawn(
                self.removed
                    .clone()
                    .run_until_cancelled_owned(self.clone().reconnect(cut)),
            );
        }
        Ok(daemon)
    }

    /// Once a stream is `cut`, a sandbox's way out must come back without waiting for the next call.
    fn reconnect(self: Arc<Self>, cut: CancellationToken) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            cut.cancelled().await;
            for seconds in [1, 2, 5, 10]
                .into_iter()
                .chain(std::iter::repeat_n(30, 120))
            {
                tokio::time::sleep(Duration::from_secs(seconds)).await;
                // One that was stopped on purpose has none.
                let is_cut_off = lock(&self.daemon)
                    .as_ref()
                    .is_some_and(|daemon| !daemon.is_connected());
                if !is_cut_off || !self.gateway.is_open() || self.running_daemon().await.is_ok() {
                    return;
                }
            }
        })
    }

    /// Adds the backend's reason to the failure of a call whose connection has dropped.
    pub async fn explain(&self, failure: Failure) -> Failure {
        if self.lease_has_ended() {
            return self.blame_lease(failure);
        }
        match &self.spec.backend {
            Backend::Kubernetes(pod)
                if failure.reason == Reason::Unavailable
                    && !failure.message.contains(&kubernetes::pod_name(self)) =>
            {
                let cut = lock(&self.daemon)
                    .as_ref()
                    .and_then(|daemon| daemon.cut.clone())
                    .unwrap_or_default();
                let is_cut = tokio::time::timeout(Duration::from_millis(200), cut.cancelled())
                    .await
                    .is_ok();
                let cause = if is_cut {
                    kubernetes::explain(self, pod).await
                } else {
                    None
                };
                cause.map_or(failure, |cause| Failure {
                    reason: Reason::Unavailable,
                    ..cause
                })
            }
            _ => failure,
        }
    }

    /// For after a missed deadline. A daemon that no longer answers at all is killed, so that the next use starts another.
    pub async fn end_if_hung(&self) {
        if let Some(daemon) = self.connected()
            && daemon.hello(false).await.is_err()
        {
            let _sole = self.changing.lock().await;
            // Another call may have replaced it meanwhile.
            if self
                .connected()
                .is_some_and(|current| Arc::ptr_eq(&current.facts, &daemon.facts))
            {
                if daemon.cut.is_some() {
                    // The stream may be at fault. If a new one is silent too, the daemon is killed then.
                    return drop(lock(&self.daemon).take());
                }
                self.kill_daemon().await;
            }
        }
    }

    pub(super) async fn kill_daemon(&self) {
        if let Err(failure) = self.stop_daemon().await {
            tracing::warn!(
                "the daemon of {} was not killed: {}",
                self.id,
                failure.message
            );
        }
    }

    pub(super) async fn stop_daemon(&self) -> Result<()> {
        lock(&self.daemon).take();
        match &self.spec.backend {
            Backend::Docker(container) => docker::kill(self, container).await,
            Backend::Kubernetes(pod) => kubernetes::stop(self, pod).await,
            Backend::Local(_) => local::stop(self).await,
            Backend::Attached { .. } | Backend::None => Ok(()),
        }
    }

    /// The socket exists only while a daemon is awaited, so a second connection can never displace a live one.
    pub(super) fn listen(&self) -> Result<Doorway> {
        Ok(Doorway(
            Socket(self.run_folder().join("controller.sock"))
                .listen()
                .map_err(unwritable)?,
        ))
    }

    pub fn gone(&self) -> Failure {
        let cause = self
            .life
            .borrow()
            .expiry_cause(now_ms())
            .map(|cause| format!(" {cause}"))
            .unwrap_or_default();
        Reason::Cancelled.because(format!("the sandbox {} was removed{cause}", self.name))
    }

    /// Its removal is to succeed even if its engine or its cluster does not.
    pub fn give_up_on(&self) {
        self.is_given_up.store(true, Ordering::Release);
    }

    /// Ends its processes and deletes its files. A mounted folder was never among them.
    pub(super) async fn destroy(&self) -> Result<()> {
        self.removed.cancel();
        self.gateway.closed.cancel();
        let _sole = self.changing.lock().await;
        let elsewhere = match &self.spec.backend {
            Backend::None | Backend::Attached { .. } => Ok(()),
            Backend::Local(_) => Ok(local::stop(self).await?),
            Backend::Docker(container) => docker::remove(self, container).await,
            Backend::Kubernetes(pod) => kubernetes::remove(self, pod).await,
        };
        if let Some(failure) = elsewhere
            .err()
            .filter(|_| !self.is_given_up.load(Ordering::Acquire))
        {
            let first = failure
                .hint
                .clone()
                .map(|hint| hint + ", and ")
                .unwrap_or_default();
            return Err(failure.hint(format!(
                "{first}remove it again; `sandboxctl rm --force {}` forgets it",
                self.name
            )));
        }
        lock(&self.daemon).take();
        let folder = self.folder.clone();
        let removed =
            tokio::task::spawn_blocking(move || sandboxd_archive::remove_tree(&folder)).await;
        removed
            .map_err(io::Error::other)
            .flatten()
            .map_err(|error| Failure::io(format_args!("delete {}", self.folder.display()), error))
    }
}

/// The listening socket of one sandbox.
pub(super) struct Doorway(UnixListener);

impl Doorway {
    /// Turns away every process but the one that `is_daemon`. A process in another PID namespace's tree shows as 0.
    pub(super) async fn admit(&self, is_daemon: impl Fn(i32) -> bool) -> Result<UnixStream> {
        loop {
            let (stream, _) = self
                .0
                .accept()
                .await
                .map_err(|error| Failure::io("accept the daemon", error))?;
            if stream
                .peer_cred()
                .is_ok_and(|peer| is_daemon(peer.pid().unwrap_or(0)))
            {
                return Ok(stream);
            }
        }
    }
}

pub(super) fn unwritable(error: io::Error) -> Failure {
    Failure::io("write the sandbox's state", error)
}
