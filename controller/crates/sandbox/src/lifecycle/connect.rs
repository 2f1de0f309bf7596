//! Starting a sandbox's daemon, staying connected to it, and stopping it.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::BoxFuture;
use sandboxctl_host::lock;
use sandboxd_proto::{Detail, Failure, Reason, Result};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    Clock, Daemon, Sandbox,
    backend::{MachineSource, StopMode},
    with_timeout,
};

/// The seconds between the first attempts to reconnect a dropped stream.
const FIRST_RECONNECT_DELAYS: [u64; 4] = [1, 2, 5, 10];
const LATER_RECONNECT_DELAY: u64 = 30;
const LATER_RECONNECTS: usize = 120;
/// How long after a call has failed its stream may still be noticed to have closed.
const STREAM_CLOSE_GRACE: Duration = Duration::from_millis(200);

/// Where a new sandbox's machine comes from.
pub(crate) enum Origin<'a> {
    New(MachineSource<'a>),
    /// The new sandbox takes the place of this pooled one.
    Pool(Arc<Sandbox>),
}

#[derive(Default)]
pub(crate) struct Connection {
    /// `None` before the first connection and after a deliberate stop. A daemon whose stream has dropped stays here.
    daemon: Mutex<Option<Daemon>>,
}

impl Connection {
    /// Forgets the daemon, so that the next use connects again.
    pub(crate) fn clear(&self) {
        *lock(&self.daemon) = None;
    }

    fn has_dropped(&self) -> bool {
        lock(&self.daemon)
            .as_ref()
            .is_some_and(|daemon| !daemon.is_connected())
    }

    fn stream_closed(&self) -> Option<CancellationToken> {
        lock(&self.daemon).as_ref()?.stream_closed.clone()
    }
}

impl Sandbox {
    /// Creates the machine and starts it for the first time.
    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = self.id))]
    pub(crate) async fn build(self: &Arc<Self>, origin: Origin<'_>) -> Result<()> {
        if !self.spec.has_files() {
            return Ok(());
        }
        match &origin {
            Origin::New(source) => self.backend().create(&self.context, *source).await?,
            Origin::Pool(warm) => {
                self.backend()
                    .claim_from_pool(&self.context, warm.created_ms)
                    .await?;
                if let Some(daemon) = warm.connected() {
                    self.send_deadline(&daemon).await?;
                    self.on_connected(daemon).await?;
                    return Ok(());
                }
            }
        }
        let daemon = self.daemon().await?;
        if let Origin::New(MachineSource::Snapshot(directory)) = origin {
            self.backend()
                .restore_files(&self.context, &directory.path)
                .await?;
        }
        daemon.check_setup().await
    }

    /// The connection to the daemon. A sandbox that has stopped is started again, with its files.
    pub async fn daemon(self: &Arc<Self>) -> Result<Daemon> {
        self.refuse_if_lease_ended()?;
        {
            let _not_pausing = self.locks.pause.read().await;
            self.refuse_if_paused()?;
            self.stop_if_mount_replaced().await?;
        }
        self.daemon_even_if_paused().await
    }

    /// Like [`Self::daemon`], for work that only looks at files.
    pub async fn daemon_even_if_paused(self: &Arc<Self>) -> Result<Daemon> {
        self.refuse_if_lease_ended()?;
        let daemon = self.connect_if_needed().await?;
        self.thaw_after_renewal(&daemon).await?;
        Ok(daemon)
    }

    /// The connection to the daemon if that runs. A sandbox that has stopped stays stopped.
    pub(crate) async fn running_daemon(self: &Arc<Self>) -> Result<Option<Daemon>> {
        if self.lease_has_ended() || !self.is_running().await? {
            return Ok(None);
        }
        Ok(Some(self.daemon_even_if_paused().await?))
    }

    async fn is_running(&self) -> Result<bool> {
        if self.connected().is_some() {
            return Ok(true);
        }
        if !self.spec.has_files() {
            return Ok(false);
        }
        self.observe().await.running.ok_or_else(|| {
            Reason::Unavailable
                .because(format!("whatever runs {} does not answer", self.name))
                .hint("try again")
        })
    }

    /// The live connection, if there is one.
    pub(crate) fn connected(&self) -> Option<Daemon> {
        lock(&self.connection.daemon)
            .clone()
            .filter(Daemon::is_connected)
    }

    pub(crate) fn is_connected_to(&self, daemon: &Daemon) -> bool {
        self.connected()
            .is_some_and(|current| Arc::ptr_eq(&current.facts, &daemon.facts))
    }

    /// Connects to a stored sandbox that cannot wait for its next use: one with egress to serve, a deadline to be told, or a
    /// mounted directory or a disk limit to watch.
    pub(crate) async fn connect_after_restart(self: Arc<Self>) {
        let needs_connection = self.gateway.is_open()
            || self.life().deadline().is_some()
            || self.spec.machine.mount.is_some()
            || self.spec.machine.disk.is_some();
        if needs_connection && let Err(failure) = self.running_daemon().await {
            tracing::warn!(
                "sandbox {} is not connected until its next use: {}",
                self.id,
                failure.message
            );
        }
    }

    async fn connect_if_needed(self: &Arc<Self>) -> Result<Daemon> {
        if let Some(daemon) = self.connected() {
            self.protect_mount(&daemon).await?;
            return Ok(daemon);
        }
        // The start runs in its own task, so that a caller that gives up does not leave it half done.
        let sandbox = self.clone();
        let start = tokio::spawn(async move { sandbox.connect().await }.in_current_span());
        start
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))?
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = self.id))]
    pub(super) async fn connect(self: &Arc<Self>) -> Result<Daemon> {
        let _starting = self.locks.daemon.lock().await;
        if self.is_being_removed() {
            return Err(self.removed_error());
        }
        self.record_mount()?;
        if let Some(daemon) = self.connected() {
            return Ok(daemon);
        }
        // With `StopMode::Freeze`, connect even after the lease has ended: the daemon does the freezing, and
        // connecting starts nothing.
        if self.capabilities().stop_mode != StopMode::Freeze {
            self.refuse_if_lease_ended()?;
        }
        self.remove_spare_machine().await?;
        let mut daemon = self.connect_with_timeout().await?;
        // A daemon that an earlier release started has no guard, so it is replaced.
        if self.spec.machine.mount.is_some() && !daemon.facts.guards_workspace {
            self.stop_daemon_or_warn().await;
            daemon = self.connect_with_timeout().await?;
        }
        self.adopt(daemon).await
    }

    /// Makes a daemon that has just connected the sandbox's own. The caller holds `locks.daemon`.
    pub(super) async fn adopt(self: &Arc<Self>, daemon: Daemon) -> Result<Daemon> {
        if self.life().has_had_deadline {
            self.send_deadline(&daemon).await?;
        }
        self.on_connected(daemon).await
    }

    async fn connect_with_timeout(&self) -> Result<Daemon> {
        let limit = self.capabilities().start_timeout;
        let timed_out =
            || Reason::TimedOut.because(format!("the daemon of {} did not connect", self.name));
        match with_timeout(Clock::Real, limit, self.connect_backend(), timed_out).await {
            Ok(daemon) => Ok(daemon),
            Err(failure) if failure.reason == Reason::TimedOut => {
                self.stop_daemon_or_warn().await;
                Err(failure.hint("try again, or run `sandboxctl doctor`"))
            }
            Err(failure) if failure.reason == Reason::Unavailable => {
                Err(failure.detail(Detail::ExplainedByBackend))
            }
            Err(failure) => Err(failure),
        }
    }

    async fn connect_backend(&self) -> Result<Daemon> {
        let backend = self.backend();
        let connect = backend.connect(&self.context);
        if !self.capabilities().cancellable_start {
            return connect.await;
        }
        match self.removed.run_until_cancelled(connect).await {
            Some(connected) => connected,
            None => Err(self.removed_error()),
        }
    }

    /// Prepares a newly connected daemon for calls, and then makes it the current one.
    async fn on_connected(self: &Arc<Self>, mut daemon: Daemon) -> Result<Daemon> {
        daemon.workspace_alias = self.spec.machine.workspace_alias.as_deref().map(Arc::from);
        let guard = async {
            self.protect_mount(&daemon).await?;
            self.watch_disk().await
        };
        if let Err(failure) = guard.await {
            self.stop_daemon_or_warn().await;
            return Err(failure);
        }
        // Even a sandbox with no network reports what it was refused, unless its network is not ours to watch.
        if self.gateway.is_open() || !self.capabilities().external_daemon {
            self.open_gateway(&daemon).await?;
        }
        // Commands expect the desktop to run. A failure shows at `create`, and at each use of the desktop.
        let has_desktop = lock(&self.settings).spec.tools.options.computer;
        if has_desktop && !self.life().paused {
            let _ = daemon.start_desktop().await;
        }
        *lock(&self.connection.daemon) = Some(daemon.clone());
        if let Some(stream_closed) = daemon.stream_closed.clone() {
            let reconnect = self.clone().reconnect_after(stream_closed);
            tokio::spawn(self.removed.clone().run_until_cancelled_owned(reconnect));
        }
        Ok(daemon)
    }

    /// Restores a sandbox's egress after its stream has dropped, without waiting for the next call.
    fn reconnect_after(
        self: Arc<Self>,
        stream_closed: CancellationToken,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            stream_closed.cancelled().await;
            let later_delays = std::iter::repeat_n(LATER_RECONNECT_DELAY, LATER_RECONNECTS);
            for seconds in FIRST_RECONNECT_DELAYS.into_iter().chain(later_delays) {
                tokio::time::sleep(Duration::from_secs(seconds)).await;
                if !self.connection.has_dropped() || !self.gateway.is_open() {
                    return;
                }
                if self.running_daemon().await.is_ok() {
                    return;
                }
            }
        })
    }

    /// Replaces the failure of a call whose connection has dropped with its cause, if that is known.
    pub async fn explain(&self, failure: Failure) -> Failure {
        if self.lease_has_ended() {
            return self.blame_lease(failure);
        }
        if failure.reason == Reason::Unavailable
            && failure.detail != Some(Detail::ExplainedByBackend)
            && let Some(cause) = self.disk_stop_failure().await
        {
            return cause;
        }
        if !self.capabilities().explains_disconnects
            || failure.reason != Reason::Unavailable
            || failure.detail == Some(Detail::ExplainedByBackend)
        {
            return failure;
        }
        let stream_closed = self.connection.stream_closed().unwrap_or_default();
        if tokio::time::timeout(STREAM_CLOSE_GRACE, stream_closed.cancelled())
            .await
            .is_err()
        {
            return failure;
        }
        let Some(mut cause) = self.backend().explain_disconnect(&self.context).await else {
            return failure;
        };
        cause.reason = Reason::Unavailable;
        cause.detail(Detail::ExplainedByBackend)
    }

    /// Kills a daemon that no longer answers at all, so that the next use starts another. Call it after a missed deadline.
    pub async fn kill_if_hung(&self) {
        let Some(daemon) = self.connected() else {
            return;
        };
        if daemon.ping().await.is_ok() {
            return;
        }
        let _stopping = self.locks.daemon.lock().await;
        if !self.is_connected_to(&daemon) {
            // Another call has replaced the daemon meanwhile.
            return;
        }
        if daemon.stream_closed.is_some() {
            // The stream may be at fault. If a new one is silent too, the daemon is killed then.
            self.connection.clear();
        } else {
            self.stop_daemon_or_warn().await;
        }
    }

    /// Stops a sandbox that has lost a limit. Its next use starts it within its limits again.
    pub(crate) async fn stop_if_limits_lapsed(&self) {
        let machine = &self.spec.machine;
        if machine.memory.is_none() && machine.cpus.is_none() {
            return;
        }
        // A daemon that is being started is checked then.
        let Ok(_stopping) = self.locks.daemon.try_lock() else {
            return;
        };
        match self.backend().stop_if_limits_lapsed(&self.context).await {
            Ok(true) => self.connection.clear(),
            Ok(false) => {}
            Err(failure) => tracing::warn!(
                "the limits of {} were not checked: {}",
                self.id,
                failure.message
            ),
        }
    }

    /// The caller holds `locks.daemon`.
    pub(super) async fn stop_daemon(&self) -> Result<()> {
        self.connection.clear();
        self.backend().stop(&self.context).await
    }

    /// The caller holds `locks.daemon`.
    pub(crate) async fn stop_daemon_or_warn(&self) {
        if let Err(failure) = self.stop_daemon().await {
            tracing::warn!(
                "the daemon of {} was not killed: {}",
                self.id,
                failure.message
            );
        }
    }
}
