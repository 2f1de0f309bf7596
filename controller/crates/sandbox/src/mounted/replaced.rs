//! Detects that the host has replaced a mounted directory. A running sandbox would keep the directory that it started with.

use std::{fs, path::PathBuf};

use sandboxctl_host::principal::Principal;
use sandboxd_proto::Result;
use serde_json::json;

use crate::{Sandbox, host::state_write_error};

impl Sandbox {
    /// The file that records which directory the daemon was started on.
    fn mount_record(&self) -> PathBuf {
        self.context.directory.join("mounted")
    }

    /// Records the directory's identity. Call this before a daemon starts on it.
    pub(crate) fn record_mount(&self) -> Result<()> {
        if let Some(mount) = &self.spec.machine.mount
            && !self.mount_record().exists()
        {
            fs::write(self.mount_record(), mount.identity()?).map_err(state_write_error)?;
        }
        Ok(())
    }

    fn is_mount_replaced(&self) -> Result<bool> {
        let Some(mount) = &self.spec.machine.mount else {
            return Ok(false);
        };
        let current = mount.identity()?;
        Ok(fs::read_to_string(self.mount_record()).is_ok_and(|recorded| recorded != current))
    }

    /// Stops the sandbox if its directory has been replaced, so that it starts again on the new one.
    pub(crate) async fn stop_if_mount_replaced(&self) -> Result<()> {
        if !self.is_mount_replaced()? {
            return Ok(());
        }
        let _stopping = self.locks.daemon.lock().await;
        if !self.is_mount_replaced()? {
            return Ok(());
        }
        let entry = self.recorder.command(
            &Principal::controller(),
            "stop",
            "its mounted directory was replaced",
            &json!({}),
        )?;
        let stopped = self.backend().stop_for_remount(&self.context).await;
        self.host
            .store
            .conclude(entry, stopped.as_ref().map(|()| "stopped"));
        stopped?;
        self.connection.clear();
        fs::remove_file(self.mount_record()).map_err(state_write_error)
    }
}
