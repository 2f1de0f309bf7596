//! The values that pass between a backend and its callers.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    Failure, Result,
    controller::{CreateRequest, Sandbox},
};
use tonic::async_trait;

/// A caller's environment variables that locate its engine, cluster and toolchains. None enters a sandbox.
pub type HostEnv = BTreeMap<String, String>;

/// Copies each of these variables that is set, and not empty, from this process.
pub fn copy_variables(names: &[&str], env: &mut HostEnv) {
    for name in names {
        if let Ok(value) = std::env::var(name)
            && !value.is_empty()
        {
            env.insert((*name).into(), value);
        }
    }
}

/// How one machine differs from another, as far as the lifecycle is concerned.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The backend implements `save_files`, so its sandboxes can be snapshotted and forked.
    pub snapshots: bool,
    /// What happens to the processes when the lease ends.
    pub stop_mode: StopMode,
    /// `stop` fails for a machine that does not run.
    pub stop_requires_running: bool,
    /// `rm --force` may forget the sandbox when `remove` fails. False if its processes would still use its directory.
    pub forcible_removal: bool,
    /// Someone else started the daemon, so the controller must not stop it when it is idle.
    pub external_daemon: bool,
    /// The root filesystem is read-only, whatever the profile says.
    pub always_read_only_root: bool,
    /// How long `connect` may take.
    pub start_timeout: Duration,
    /// `connect` can wait for minutes and is safe to drop, so a removal or a caller that has gone cancels it.
    pub cancellable_start: bool,
    /// The backend can say why a connection dropped, and its hint says what became of the files.
    pub explains_disconnects: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            snapshots: false,
            stop_mode: StopMode::Kill,
            stop_requires_running: false,
            forcible_removal: true,
            external_daemon: false,
            always_read_only_root: false,
            start_timeout: Duration::from_secs(60),
            cancellable_start: false,
            explains_disconnects: false,
        }
    }
}

/// How a machine's processes are stopped when its lease ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopMode {
    /// The files outlast the processes, so `stop` kills those.
    Kill,
    /// The running machine holds the only copy of its files, so its processes are only frozen.
    Freeze,
    /// The controller owns neither the processes nor the files, and leaves both alone.
    Unmanaged,
}

/// What a backend can tell about a machine without its daemon.
#[derive(Default)]
pub struct MachineStatus {
    /// `None` if the backend does not answer.
    pub running: Option<bool>,
    pub daemon_pid: Option<u32>,
    /// The daemon is reached through a relay, and not through a shared socket.
    pub relayed: bool,
    /// The machine is gone, with all its files.
    pub lost: bool,
}

/// The profile settings that a backend keeps in its part of the spec.
#[derive(Default)]
pub struct StoredSettings<'a> {
    pub image: Option<&'a str>,
    pub runtime: Option<&'a str>,
    pub read_only_root: bool,
    /// Where the users of a `local` sandbox's image come from.
    pub user_mode: Option<&'static str>,
}

/// The API's fields that say where a machine is.
#[derive(Default)]
pub struct Location {
    pub container: Option<String>,
    pub pod: Option<String>,
    pub claim: Option<String>,
    pub address: Option<String>,
}

/// What a new machine starts from.
#[derive(Clone, Copy)]
pub enum MachineSource<'a> {
    Empty,
    Snapshot(&'a SnapshotDirectory),
    /// A daemon that already runs.
    Attachment {
        token: Option<&'a str>,
    },
}

/// A snapshot's directory in the controller's state.
pub struct SnapshotDirectory {
    /// The snapshot's ID.
    pub id: String,
    pub path: PathBuf,
    /// Held during a copy by a user other than root, who must briefly change modes to read some files.
    pub copy_lock: tokio::sync::Mutex<()>,
}

/// What `Backend::save_files` has written.
#[derive(Default)]
pub struct SavedFiles {
    /// The lifecycle removes a mounted directory's withheld files from this copy.
    pub workspace: Option<WorkspaceCopy>,
    /// The machine's directories that were archived one by one.
    pub volumes: Vec<PathBuf>,
    /// Nothing had to be copied after all.
    pub is_shared: bool,
}

#[derive(Clone)]
pub enum WorkspaceCopy {
    Directory(PathBuf),
    TarArchive(PathBuf),
}

/// A check that `doctor` makes by creating a sandbox and removing it.
pub struct Probe {
    /// The name of the check. The backend counts as working if a check with its own name passes.
    pub check: &'static str,
    pub request: CreateRequest,
    /// Says what to report if the sandbox starts.
    pub success: Box<dyn Fn(&Sandbox) -> String>,
    /// Adds context or a fix to the failure if it does not.
    pub diagnose: Box<dyn Fn(Failure) -> Failure>,
    /// Checks to make only if this one's sandbox starts.
    pub follow_ups: Vec<Probe>,
}

/// A finding of `doctor` that needs no sandbox.
pub struct HostCheck {
    pub check: &'static str,
    pub outcome: Result<String>,
}

/// The work behind `sandboxctl image`.
#[async_trait]
pub trait ImageBuilder: Send + Sync {
    /// Builds one of the images that come with the program.
    async fn build(&self, name: &str, tag: &str, arguments: HashMap<String, String>) -> Result<()>;

    /// Adds the daemon to an image, and changes nothing else: not its user, its entrypoint or its variables.
    async fn add_daemon(&self, name: &str, tag: &str) -> Result<()>;

    /// The labels of an image, which is pulled if need be.
    async fn labels(&self, name: &str) -> Result<BTreeMap<String, String>>;

    /// The ID of an image that `principal` wants to build on, which is pulled if need be, or always with `pull`.
    async fn base_id(&self, name: &str, pull: bool, principal: &Principal) -> Result<String>;

    async fn has(&self, name: &str) -> Result<bool>;

    /// Adds the images of an archive to the engine.
    async fn load(&self, archive: BoxStream<'static, Bytes>) -> Result<()>;

    /// Streams an image that the engine has, as an archive.
    async fn save(&self, name: &str) -> Result<BoxStream<'static, Result<Bytes>>>;
}
