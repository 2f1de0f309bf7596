//! What a backend may know of a sandbox, and do with it.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use sandboxctl_host::{home::Socket, lock, principal::Principal, store::Recorder};
use sandboxd_proto::{Failure, Result, network::HOSTNAME_ADDRESS};
use serde_json::json;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
};

use super::{Host, state_write_error};
use crate::{MachineSpec, lifecycle::Life, pool::POOL_TEAM};

/// A backend's view of one sandbox. Nothing here takes a lifecycle lock or changes the lifecycle's state.
pub struct SandboxContext {
    pub id: String,
    pub name: String,
    pub profile: String,
    pub labels: BTreeMap<String, String>,
    pub spec: MachineSpec,
    /// The sandbox's own directory in the controller's state.
    pub directory: PathBuf,
    pub host: Arc<Host>,
    pub(crate) recorder: Recorder,
    pub(crate) life: watch::Receiver<Life>,
    pub(crate) pending_notice: Arc<Mutex<Option<String>>>,
}

impl SandboxContext {
    pub fn hostname(&self) -> &str {
        self.spec.hostname.as_deref().unwrap_or(&self.id)
    }

    /// The content of the sandbox's `/etc/hosts`.
    pub fn hosts_file(&self) -> String {
        let own_names = match &self.spec.hostname {
            Some(name) => format!("127.0.0.1 localhost\n{HOSTNAME_ADDRESS} {name}"),
            None => format!("127.0.0.1 localhost {}", self.id),
        };
        format!("{own_names}\n::1 localhost\n")
    }

    pub fn team(&self) -> &str {
        &self.recorder.team
    }

    /// When the TTL ends, in milliseconds since 1970. A sandbox that waits in a pool has none.
    pub fn ttl_ends_ms(&self) -> Option<i64> {
        if self.team() == POOL_TEAM {
            return None;
        }
        self.life.borrow().ttl_ends
    }

    /// The directory that the sandbox sees, read-only, as `/.sandboxd`.
    pub fn run_dir(&self) -> PathBuf {
        self.directory.join("run")
    }

    pub fn create_run_dir(&self) -> Result<()> {
        let directory = self.run_dir();
        fs::create_dir_all(&directory).map_err(state_write_error)?;
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).map_err(state_write_error)
    }

    /// Listens for the daemon. Drop the listener once it connects, so that no second connection can displace it.
    pub fn listen(&self) -> Result<DaemonListener> {
        let socket = Socket(self.run_dir().join("controller.sock"));
        Ok(DaemonListener(socket.listen().map_err(state_write_error)?))
    }

    /// Leaves a notice that the result of the next call will carry.
    pub fn set_notice(&self, notice: String) {
        *lock(&self.pending_notice) = Some(notice);
    }

    /// Writes in the history that something other than the controller stopped the machine.
    pub fn record_external_stop(&self, summary: &str, failure: &Failure) {
        let entry = self
            .recorder
            .command(&Principal::controller(), "stop", summary, &json!({}));
        if let Ok(entry) = entry {
            self.host.store.conclude(entry, Err(failure));
        }
    }

    /// Has `secret` redacted from every result.
    pub fn redact(&self, secret: &str) -> Result<()> {
        self.recorder.secrets.redact_value(secret)
    }
}

/// The socket that one sandbox's daemon connects to.
pub struct DaemonListener(UnixListener);

impl DaemonListener {
    /// Accepts the first peer whose PID passes `is_daemon`. A process outside the controller's PID namespace shows as 0.
    pub async fn accept(&self, is_daemon: impl Fn(i32) -> bool) -> Result<UnixStream> {
        loop {
            let (stream, _) = self
                .0
                .accept()
                .await
                .map_err(|error| Failure::io("accept the daemon", error))?;
            if let Ok(peer) = stream.peer_cred()
                && is_daemon(peer.pid().unwrap_or(0))
            {
                return Ok(stream);
            }
        }
    }
}
