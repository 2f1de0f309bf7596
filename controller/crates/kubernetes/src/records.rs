//! The files in a sandbox's state directory that record what the controller knows of its pod and volume.

use std::{fs, io, path::PathBuf};

use sandboxctl_sandbox::backend::SandboxContext;

/// The pod that the controller last connected to.
pub(crate) struct LastPod {
    pub uid: String,
    /// How many restarts of the pod's daemon have been accounted for.
    pub restarts: u64,
}

impl LastPod {
    pub(crate) fn load(sandbox: &SandboxContext) -> Option<Self> {
        let text = fs::read_to_string(Self::path(sandbox)).ok()?;
        let (uid, restarts) = text.split_once(' ')?;
        Some(Self {
            uid: uid.to_owned(),
            restarts: restarts.parse().ok()?,
        })
    }

    pub(crate) fn save(&self, sandbox: &SandboxContext) -> io::Result<()> {
        fs::write(
            Self::path(sandbox),
            format!("{} {}", self.uid, self.restarts),
        )
    }

    /// Forgets the pod, so that the next connection may start another on its claim.
    pub(crate) fn clear(sandbox: &SandboxContext) {
        let _ = fs::remove_file(Self::path(sandbox));
    }

    fn path(sandbox: &SandboxContext) -> PathBuf {
        sandbox.directory.join("pod")
    }
}

/// The file that holds the ID of the sandbox's original volume.
pub(crate) fn volume_id_file(sandbox: &SandboxContext) -> PathBuf {
    sandbox.directory.join("volume-id")
}

/// An empty file that exists while the sandbox's files are known to be lost.
pub(crate) fn lost_marker(sandbox: &SandboxContext) -> PathBuf {
    sandbox.directory.join("lost")
}
