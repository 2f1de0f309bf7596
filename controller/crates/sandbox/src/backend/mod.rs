//! The interface between a sandbox's lifecycle and whatever runs its daemon.
//!
//! [`Backends`] is the registry. Each entry is a [`BackendFactory`], which resolves a [`MachineRequest`] into a
//! [`MachineSpec`] and later loads a [`Backend`] from the settings that it stored there. A `Backend` drives the machine of
//! one sandbox: a process tree, a container or a pod. Its [`Capabilities`] say where it differs from the others, so that no
//! caller needs its name.
//!
//! The lifecycle calls a backend, and a backend never calls back. All that it gets is a [`SandboxContext`].

pub(crate) mod attached;
mod context;
#[cfg(test)]
pub(crate) mod fake;
mod missing;
mod no_machine;
mod registry;
mod request;
mod types;

use std::{path::Path, sync::Arc};

use sandboxctl_host::{home::Home, progress::ProgressReporter};
use sandboxd_proto::{
    Failure, Reason, Result, controller::StorageWarning, daemon::ProtectPlan, usage::ResourceUsage,
};
pub use tonic::async_trait;

pub use self::{
    context::{DaemonListener, SandboxContext},
    registry::Backends,
    request::MachineRequest,
    types::{
        Capabilities, HostCheck, HostEnv, ImageBuilder, Location, MachineSource, MachineStatus,
        Probe, SavedFiles, SnapshotDirectory, StopMode, StoredSettings, WorkspaceCopy,
        copy_variables,
    },
};
use crate::{Daemon, EmbeddedDaemon, MachineSpec};
pub use crate::{
    binary::{Binary, architecture, require_architecture},
    disk::{Footprint, raise_quota_for_start},
    host::{Host, blocking_io, state_write_error},
    host_paths::{expand_home, resolve_shareable, toolchain_program},
    layout::{
        DAEMON, DEFAULT_PIDS, HOME, LINUX_CAPABILITIES, RUN, SOCKET, SYSTEM_DIRS, is_reserved,
        is_system, resolver_file,
    },
    snapshots::MAX_SNAPSHOT_BYTES,
    spec::{BackendSpec, Mount, Owner},
};

/// One kind of backend, with what all its sandboxes share, such as connections to an engine.
#[async_trait]
pub trait BackendFactory: Send + Sync {
    /// The name in profiles, in `--backend` and in stored specs.
    fn name(&self) -> &'static str;

    /// Refuses what the backend cannot enforce, and completes `spec` for the sandbox `id`, `spec.backend` included.
    /// An image is pulled here.
    async fn resolve(
        &self,
        request: &MachineRequest,
        spec: MachineSpec,
        id: &str,
        host: &Host,
        progress: &ProgressReporter,
    ) -> Result<MachineSpec>;

    /// Parses the settings that `resolve` stored. Does no I/O.
    fn load(&self, spec: &BackendSpec) -> Result<Arc<dyn Backend>>;

    /// Adds the variables of this process that the backend needs from a caller, such as an engine's address.
    fn collect_host_env(&self, _env: &mut HostEnv) {}

    /// Whether a caller's variables must be used alone, with none of the controller's own as defaults.
    fn is_host_env_complete(&self, _env: &HostEnv) -> bool {
        false
    }

    /// Whether a caller with these variables has installed or configured what the backend needs, working or not.
    fn is_installed(&self, _env: &HostEnv) -> bool {
        true
    }

    /// The trial sandboxes with which `doctor` tests the backend.
    fn probes(&self, _home: &Home, _env: &HostEnv) -> Vec<Probe> {
        Vec::new()
    }

    /// What `doctor` reports of the host's settings, besides its trial sandboxes.
    fn check_host(&self) -> Vec<HostCheck> {
        Vec::new()
    }

    /// Describes the service behind the backend, if `doctor` can test that without a controller.
    async fn probe_service(&self, _env: &HostEnv) -> Option<Result<String>> {
        None
    }

    /// Returns `None` if the backend cannot build images.
    async fn image_builder(
        &self,
        _daemon: EmbeddedDaemon,
        _env: &HostEnv,
        _progress: &ProgressReporter,
    ) -> Option<Result<Box<dyn ImageBuilder>>> {
        None
    }

    /// Releases what the factory holds, as the controller ends.
    async fn close(&self) {}
}

/// The machine of one sandbox. The lifecycle never runs two of `connect`, `stop` and `remove` at once.
#[async_trait]
pub trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Creates the machine. Called once, before the first `connect`.
    async fn create(&self, sandbox: &SandboxContext, source: MachineSource<'_>) -> Result<()>;

    /// Connects to the daemon, and first starts it if it does not run.
    async fn connect(&self, sandbox: &SandboxContext) -> Result<Daemon>;

    /// Reports the machine's state without starting it.
    async fn observe(&self, sandbox: &SandboxContext) -> MachineStatus;

    /// What the machine has used since it was created, if the host counts that. Does not start the machine.
    async fn resource_usage(&self, _sandbox: &SandboxContext) -> Option<ResourceUsage> {
        None
    }

    /// Stops the machine if something on the host has removed its memory or CPU limit. Returns whether it has.
    async fn stop_if_limits_lapsed(&self, _sandbox: &SandboxContext) -> Result<bool> {
        Ok(false)
    }

    /// The disk space that the sandbox has taken, in bytes, if the backend can measure it. Does not start the machine.
    async fn disk_usage(&self, sandbox: &SandboxContext) -> Option<u64> {
        let footprint = self.footprint(sandbox).await.ok()??;
        footprint.size(&sandbox.host).await.ok()
    }

    /// Where the machine's files and processes are on this host, for the disk watchdogs. `None` if the controller cannot see
    /// them. Does not start the machine.
    async fn footprint(&self, _sandbox: &SandboxContext) -> Result<Option<Footprint>> {
        Ok(None)
    }

    /// Ends the machine's processes and keeps its files.
    async fn stop(&self, sandbox: &SandboxContext) -> Result<()>;

    /// Like `stop`, but the machine may be stopped or gone already, and its processes have ended when this returns.
    async fn ensure_stopped(&self, sandbox: &SandboxContext) -> Result<()> {
        self.stop(sandbox).await
    }

    /// Deletes the machine, which may be half created or already gone. The lifecycle then deletes `sandbox.directory`.
    async fn remove(&self, sandbox: &SandboxContext) -> Result<()>;

    /// Follows `remove` when an earlier controller died during `create`, whose effects may still arrive.
    async fn remove_leftovers(&self, _sandbox: &SandboxContext) {}

    /// The profile settings that the machine was created with.
    fn stored_settings(&self) -> StoredSettings<'_> {
        StoredSettings::default()
    }

    /// The `host_paths` that the machine was created with, if the backend has that setting.
    fn host_paths(&self, _has_toolchains: bool) -> Option<Vec<&Path>> {
        None
    }

    /// Where an operator finds the machine.
    fn location(&self, _sandbox: &SandboxContext) -> Location {
        Location::default()
    }

    /// The directories that the daemon measures where `disk_usage` has no answer. They may be relative to the workspace.
    fn directories_to_measure(&self, _sandbox: &SandboxContext) -> Vec<String> {
        Vec::new()
    }

    /// What to tell the user if the workspace can be lost before the sandbox is removed.
    fn storage_warning(&self) -> Option<StorageWarning> {
        None
    }

    /// Refuses an idle timeout or an end of the TTL that the machine could not honour.
    async fn validate_lifetimes(
        &self,
        _sandbox: &SandboxContext,
        _idle_ms: Option<u64>,
        _ttl_ends_ms: Option<i64>,
    ) -> Result<()> {
        Ok(())
    }

    /// Says why the daemon's connection has just dropped. Needs [`Capabilities::explains_disconnects`].
    async fn explain_disconnect(&self, _sandbox: &SandboxContext) -> Option<Failure> {
        None
    }

    /// The part of the settings that must match for a pooled machine to serve a request. `None` means all of them.
    fn pool_key(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Gives a pooled machine the identity of the sandbox that it becomes.
    async fn claim_from_pool(&self, _sandbox: &SandboxContext, _started_ms: i64) -> Result<()> {
        Ok(())
    }

    /// Adds the read-only and hiding mounts of `plan` to the running machine.
    async fn protect_mount(&self, sandbox: &SandboxContext, _plan: ProtectPlan) -> Result<()> {
        let name = sandbox.spec.backend.name();
        Err(Reason::Internal.because(format!("the backend {name} cannot mount")))
    }

    /// Has the running daemon catch connections to every port, if it did not start that way. Returns whether the backend can.
    async fn redirect(&self, _sandbox: &SandboxContext) -> Result<bool> {
        Ok(false)
    }

    /// Stops the machine, so that it starts again on the directory that has replaced its mounted one.
    async fn stop_for_remount(&self, sandbox: &SandboxContext) -> Result<()> {
        self.stop(sandbox).await
    }

    /// Identifies the files that a new machine starts with, if they are an image's and no others.
    fn image_files_id(&self) -> Option<&str> {
        None
    }

    /// Whether `share_files` would work, and be quicker than `save_files`.
    async fn can_share_files(&self, _sandbox: &SandboxContext) -> bool {
        false
    }

    /// Gives a snapshot the files of a machine that is stopped, without copying them. They reach the disk in the background.
    async fn share_files(
        &self,
        _sandbox: &SandboxContext,
        _snapshot: &SnapshotDirectory,
    ) -> Result<()> {
        Err(Reason::Internal.because("the backend cannot share its files"))
    }

    /// Copies the files of a machine whose processes are frozen into a snapshot. Needs [`Capabilities::snapshots`].
    async fn save_files(
        &self,
        _sandbox: &SandboxContext,
        _snapshot: &SnapshotDirectory,
    ) -> Result<SavedFiles> {
        Err(Reason::Internal.because("the backend cannot save its files"))
    }

    /// Completes the snapshot `id` after `save_files`, and returns the settings of a machine that starts from it.
    async fn commit_snapshot(
        &self,
        sandbox: &SandboxContext,
        _id: &str,
        _files: SavedFiles,
    ) -> Result<BackendSpec> {
        Ok(sandbox.spec.backend.clone())
    }

    /// Restores those files of a snapshot that `create` could not, now that the daemon runs.
    async fn restore_files(&self, _sandbox: &SandboxContext, _directory: &Path) -> Result<()> {
        Ok(())
    }

    /// What must be equal for two machines to have the same image. The default is the image's name.
    fn image_key(&self) -> Option<&str> {
        self.stored_settings().image
    }

    /// The settings of a new machine that takes this one's place in a rollback to a snapshot with the settings `snapshot`.
    /// The two machines exist side by side for a while. `None` means that the backend has `replace_files` instead.
    fn replacement_settings(&self, _snapshot: &BackendSpec) -> Result<Option<BackendSpec>> {
        Ok(None)
    }

    /// Gives a machine that is stopped the files of a snapshot, in one step that no crash can divide.
    async fn replace_files(
        &self,
        _sandbox: &SandboxContext,
        _snapshot: &SnapshotDirectory,
    ) -> Result<()> {
        Err(Reason::Internal.because("the backend cannot replace its files"))
    }

    /// The disk space of what a snapshot holds outside its directory, without the image that its sandbox started from.
    async fn snapshot_size(&self, _host: &Host, _id: &str) -> Result<u64> {
        Ok(0)
    }

    /// The settings of the fork `id`, if they differ from those of its snapshot.
    fn fork_settings(&self, _id: &str) -> Result<Option<BackendSpec>> {
        Ok(None)
    }

    /// Deletes what the snapshot `id` holds outside its directory. Safe to repeat.
    async fn remove_snapshot(&self, _host: &Host, _id: &str) -> Result<()> {
        Ok(())
    }

    /// Whether an interrupted `commit_snapshot` may still be running outside the controller.
    fn may_still_commit(&self, _id: &str) -> bool {
        false
    }

    /// Waits for such a commit, and deletes its result.
    async fn remove_unfinished_snapshot(&self, _id: &str, _began_ms: i64) -> Result<()> {
        Ok(())
    }
}
