//! The backend's part of a stored spec. A change here is a change of format.

use std::path::PathBuf;

use sandboxctl_layers::UserMode;
use sandboxctl_sandbox::backend::Owner;
use sandboxd_proto::daemon::Ids;
use serde::{Deserialize, Serialize};

use crate::toolchains::Toolchains;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct LocalSettings {
    /// The host user that the sandbox's one user maps to, or that its image's root does.
    pub host_user: Owner,
    pub shares: Vec<Share>,
    /// The shares and variables that came from toolchains. Absent in state that an earlier release wrote.
    #[serde(default)]
    pub toolchains: Option<Toolchains>,
    /// Absent if the sandbox sees the host's programs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageSettings>,
}

/// What a sandbox needs of its image besides the layers. It outlasts the image's removal.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct ImageSettings {
    /// The image as it was named.
    pub name: String,
    pub id: String,
    /// How many layers at the bottom of the sandbox's stack are the image's.
    pub layer_count: usize,
    /// The image's ENV, as `NAME=VALUE`.
    pub env: Vec<String>,
    /// The image's USER.
    pub user: Option<String>,
    pub user_mode: UserMode,
    pub read_only_root: bool,
}

impl LocalSettings {
    pub(crate) fn host_ids(&self) -> Ids {
        Ids {
            uid: self.host_user.uid,
            gid: self.host_user.gid,
        }
    }

    /// How many layers at the bottom of the sandbox's stack are the image's.
    pub(crate) fn image_layer_count(&self) -> usize {
        self.image.as_ref().map_or(0, |image| image.layer_count)
    }
}

/// A path of the host that the sandbox sees read-only.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Share {
    pub source: PathBuf,
    pub path: PathBuf,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn stored_settings_are_read_and_written_back_unchanged() {
        let share = json!({"source": "/opt/go", "path": "/opt/go"});
        let stored = json!({
            "host_user": {"uid": 1000, "gid": 1000},
            "shares": [share],
            "toolchains": {"programs": ["go"], "shares": [share], "folders": ["/opt/go/bin"], "variables": {}},
        });
        let settings: LocalSettings = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(settings).unwrap(), stored);
    }
}
