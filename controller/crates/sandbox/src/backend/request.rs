//! The machine that a create asks for, and the helpers with which a backend resolves it.

use std::path::{Path, PathBuf};

use sandboxctl_config::{Origins, SandboxSettings};
use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Attachment, Lifetimes},
};
use serde::de::DeserializeOwned;

use super::HostEnv;
use crate::{MachineSpec, layout};

pub struct MachineRequest {
    /// The profile's `sandbox` table, with the request's options merged in.
    pub settings: SandboxSettings,
    pub pull: bool,
    pub host_env: HostEnv,
    pub attachment: Option<Attachment>,
    /// The machine of the snapshot to start from.
    pub snapshot: Option<MachineSpec>,
    pub lifetimes: Lifetimes,
    /// The profile says `network = "cluster"`.
    pub cluster_network: bool,
    /// If false, any memory limit in `settings` comes from the request.
    pub profile_limits_memory: bool,
    /// If false, any CPU limit in `settings` comes from the request.
    pub profile_limits_cpus: bool,
    pub principal: Principal,
    pub(crate) origins: Origins,
}

impl MachineRequest {
    /// A setup error about the profile key `key`.
    pub fn refuse(
        &self,
        key: &str,
        problem: impl Into<String>,
        hint: impl Into<String>,
    ) -> Failure {
        self.blame(key, Reason::Setup.because(problem).hint(hint))
    }

    /// Makes `failure` a setup error that says where the configuration sets `key`.
    pub fn blame(&self, key: &str, failure: Failure) -> Failure {
        self.origins.locate_error(key, failure)
    }

    /// The settings of the snapshot to start from, if there is one and it was taken on `backend`.
    pub fn snapshot_settings<T: DeserializeOwned>(&self, backend: &str) -> Result<Option<T>> {
        match &self.snapshot {
            Some(machine) if machine.backend.name() == backend => machine.backend.parse().map(Some),
            _ => Ok(None),
        }
    }

    /// Sets the workspace and the working directory.
    ///
    /// The workspace is `default`, unless the working directory is outside that and passes `can_be_workspace`.
    pub fn place_workspace(
        &self,
        spec: &mut MachineSpec,
        default: &Path,
        can_be_workspace: impl Fn(&Path) -> bool,
    ) {
        let requested = self.settings.working_directory.as_deref().unwrap_or("");
        let directory: PathBuf = default.join(requested).components().collect();
        let is_outside = !directory.starts_with(default) && directory.parent().is_some();
        spec.workspace = if is_outside && can_be_workspace(&directory) {
            directory.clone()
        } else {
            default.components().collect()
        };
        spec.working_directory = directory;
    }

    /// Sets the workspace and the working directory of an image whose WORKDIR is `workdir`. The workspace defaults to that,
    /// unless it is `/`. See [`Self::keep_host_path`] for `can_link`.
    pub fn place_image_workspace(
        &self,
        spec: &mut MachineSpec,
        workdir: Option<&str>,
        can_link: impl Fn(&Path) -> bool,
    ) {
        if spec.bare {
            // Any other workspace would have to be created.
            return self.place_workspace(spec, "/".as_ref(), |_| false);
        }
        let default = match workdir.map(Path::new) {
            Some(workdir) if workdir.is_absolute() && workdir.parent().is_some() => workdir,
            _ => Path::new(layout::WORKSPACE),
        };
        self.place_workspace(spec, default, |_| true);
        self.keep_host_path(spec, |path| !self.settings.read_only_root && can_link(path));
    }

    /// Moves a mounted workspace to its host path, and makes its usual path a symbolic link to that.
    ///
    /// Absolute paths in the directory, such as those of a virtual environment, then hold on both sides. `can_link` says whether
    /// the backend can put a link at a path.
    pub fn keep_host_path(&self, spec: &mut MachineSpec, can_link: impl Fn(&Path) -> bool) {
        // A snapshot of a mounted directory keeps both paths.
        if let Some(original) = &self.snapshot
            && original.workspace_alias.is_some()
        {
            spec.workspace = original.workspace.clone();
            spec.workspace_alias = original.workspace_alias.clone();
            return;
        }
        let Some(mount) = &spec.mount else {
            return;
        };
        let host_path = mount.path.clone();
        if spec.workspace.starts_with(&host_path) {
            // The working directory was given by its path on the host.
            spec.workspace = host_path;
            return;
        }
        let usual_path = spec.workspace.clone();
        if layout::would_hide_system_files(&host_path) || !can_link(&usual_path) {
            return;
        }
        if let Ok(inside) = spec.working_directory.strip_prefix(&usual_path) {
            spec.working_directory = host_path.join(inside).components().collect();
        }
        if !host_path.starts_with(&usual_path) {
            spec.workspace_alias = Some(usual_path);
        }
        spec.workspace = host_path;
    }
}
