//! The backend's part of a stored spec. A change here is a change of format.

use std::path::PathBuf;

use sandboxctl_sandbox::backend::Owner;
use serde::{Deserialize, Serialize};

use crate::toolchains::Toolchains;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct LocalSettings {
    /// The host user that the sandbox's one user maps to.
    pub host_user: Owner,
    pub shares: Vec<Share>,
    /// The shares and variables that came from toolchains. Absent in state that an earlier release wrote.
    #[serde(default)]
    pub toolchains: Option<Toolchains>,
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
