//! A running sandbox holds on to the folder that it started with, even after another has taken its place.

use std::{fs, path::PathBuf};

use sandboxctl_host::{lock, principal::Principal};
use sandboxd_proto::Result;
use serde_json::json;

use crate::{Backend, Sandbox, docker, lifecycle::unwritable, local};

impl Sandbox {
    /// The file that records which folder the daemon was started on.
    fn mount_record(&self) -> PathBuf {
        self.folder.join("mounted")
    }

    /// Records the folder, before a daemon starts on it.
    pub(crate) fn note_mount(&self) -> Result<()> {
        let Some(mount) = self
            .spec
            .mount
            .as_ref()
            .filter(|_| !self.mount_record().exists())
        else {
            return Ok(());
        };
        fs::write(self.mount_record(), mount.identity()?).map_err(unwritable)
    }

    fn is_mount_stale(&self) -> Result<bool> {
        let Some(mount) = &self.spec.mount else {
            return Ok(false);
        };
        let now = mount.identity()?;
        Ok(fs::read_to_string(self.mount_record()).is_ok_and(|then| then != now))
    }

    /// Stops the sandbox if its folder has been replaced, so that it starts again on the new one.
    pub(crate) async fn follow_mount(&self) -> Result<()> {
        if !self.is_mount_stale()? {
            return Ok(());
        }
        let _sole = self.changing.lock().await;
        if !self.is_mount_stale()? {
            return Ok(());
        }
        let entry = self.recorder.command(
            &Principal::controller(),
            "stop",
            "its mounted folder was replaced",
            &json!({}),
        )?;
        let stopped = match &self.spec.backend {
            Backend::Docker(container) => docker::stop_for_remount(self, container).await,
            _ => local::stop(self).await,
        };
        self.host
            .store
            .conclude(entry, stopped.as_ref().map(|()| "stopped"));
        stopped?;
        lock(&self.daemon).take();
        fs::remove_file(self.mount_record()).map_err(unwritable)
    }
}
