//! The life of a controller that serves clients: its periodic pruning, what makes it stop, and the order of its shutdown.

use std::{future::pending, io, sync::Arc, time::Duration};

use futures_util::future::join_all;
use sandboxctl_host::{principal::Principal, store::RETENTION};
use sandboxctl_sandbox::systemd;
use sandboxd_proto::{Failure, Result};
use serde_json::json;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{self, Instant},
};

use super::{Change, Controller};

/// How long a controller that started by itself stays with no sandbox, no client and no snapshot that will expire.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
/// How long a controller that is stopping waits for the calls that run.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The transport through which clients reach a controller.
pub trait FrontEnd {
    /// Waits for one connection, and serves it in the background. The future is safe to drop.
    fn accept(&mut self) -> impl Future<Output = ()>;

    /// The present if a client is connected, or else when the latest one connected.
    fn last_client_seen(&self) -> Instant;

    /// Whether a new client could still connect.
    fn is_reachable(&self) -> bool;

    fn stop_listening(&mut self);

    fn close_connections(self) -> impl Future<Output = ()>;
}

impl Controller {
    /// Serves until the controller is stopped or signalled.
    ///
    /// A controller that `is_automatic` was started by another command. It leaves that command's terminal, and exits when it has had
    /// nothing to do.
    ///
    /// `listen` runs once the signal handlers are installed, so a controller that a client can reach always stops cleanly.
    pub async fn serve(
        self: &Arc<Self>,
        listen: impl Future<Output = Result<impl FrontEnd>>,
        is_automatic: bool,
    ) -> Result<()> {
        let mut signals =
            StopSignals::register().map_err(|error| Failure::io("handle signals", error))?;
        if is_automatic
            && let Err(failure) =
                systemd::detach_controller(&self.sandboxes.host().binary.path).await
        {
            tracing::warn!(
                "the controller will end with its terminal: {}",
                failure.message
            );
        }
        let mut front_end = listen.await?;
        tokio::spawn(self.clone().remove_expired_snapshots());
        self.serve_until_stopped(&mut front_end, &mut signals, is_automatic)
            .await;
        front_end.stop_listening();
        self.shut_down(&mut signals).await;
        front_end.close_connections().await;
        Ok(())
    }

    /// Records who stops the controller, and makes it stop. With `now`, it does not wait for the calls that run.
    pub(crate) fn request_stop(&self, principal: &Principal, now: bool) {
        let change = Change {
            command: "shutdown",
            team: None,
            summary: "the controller",
            arguments: json!({"now": now}),
        };
        self.record_change(principal, change);
        if now {
            self.skip_drain.cancel();
        }
        self.stopping.cancel();
    }

    async fn serve_until_stopped(
        self: &Arc<Self>,
        front_end: &mut impl FrontEnd,
        signals: &mut StopSignals,
        exit_when_idle: bool,
    ) {
        let mut last_busy = Instant::now();
        let mut idle_check = time::interval(IDLE_CHECK_INTERVAL);
        let mut prune = time::interval(PRUNE_INTERVAL);
        loop {
            tokio::select! {
                () = front_end.accept() => {}
                _ = idle_check.tick() => {
                    if !self.sandboxes.is_empty() || self.sandboxes.snapshots.has_deadlines() {
                        last_busy = Instant::now();
                    }
                    last_busy = last_busy.max(front_end.last_client_seen());
                    let is_idle = last_busy.elapsed() >= IDLE_TIMEOUT;
                    if !front_end.is_reachable() || (exit_when_idle && is_idle) {
                        return;
                    }
                }
                _ = prune.tick() => {
                    tokio::spawn(self.clone().prune_expired_records());
                }
                () = self.stopping.cancelled() => return,
                () = signals.next() => return self.request_stop(&Principal::controller(), false),
            }
        }
    }

    async fn remove_expired_snapshots(self: Arc<Self>) {
        let record = |snapshot| self.record_snapshot_removal(&Principal::controller(), &snapshot);
        let enforce = self.sandboxes.snapshots.enforce_lifetimes(record);
        self.stopping.run_until_cancelled(enforce).await;
    }

    async fn prune_expired_records(self: Arc<Self>) {
        if let Err(failure) = self
            .prune_records(&Principal::controller(), RETENTION)
            .await
        {
            tracing::error!("{failure}");
        }
    }

    /// Refuses new work, and lets the calls that run finish unless another signal comes.
    async fn shut_down(&self, signals: &mut StopSignals) {
        self.stopping.cancel();
        tracing::info!("stopping");
        let skip_drain_on_signal = async {
            signals.next().await;
            self.skip_drain.cancel();
            pending().await
        };
        tokio::select! {
            () = self.close() => {}
            never = skip_drain_on_signal => never,
        }
    }

    /// Waits for the calls that run, then removes the ephemeral sandboxes and the pools. The other sandboxes keep running,
    /// for the next controller.
    async fn close(&self) {
        let remove_ephemeral = async {
            let drain = self.skip_drain.run_until_cancelled(self.drain());
            let _ = time::timeout(DRAIN_TIMEOUT, drain).await;
            let sandboxes = self.sandboxes.list(&Principal::controller());
            let ephemeral = sandboxes
                .iter()
                .filter(|sandbox| sandbox.spec.machine.ephemeral);
            join_all(ephemeral.map(|sandbox| self.sandboxes.discard(sandbox))).await;
        };
        let close_pools = time::timeout(DRAIN_TIMEOUT, self.sandboxes.close_pools());
        let _ = tokio::join!(remove_ephemeral, close_pools);
        self.sandboxes.close_backends().await;
        self.telemetry.flush().await;
    }

    /// Waits until the only work left is calls that wait for approval.
    async fn drain(&self) {
        while self.sandboxes.count_work() > self.approvals.count_calls() {
            time::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn register() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
