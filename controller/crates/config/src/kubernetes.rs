//! A profile's `sandbox.kubernetes` table.

use serde::Deserialize;

use super::{DurationSetting, Size};

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesSettings {
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub daemon_image: Option<String>,
    /// A table, or the name of a file.
    pub pod_template: Option<serde_json::Value>,
    /// An empty string means no persistent volume claim.
    pub storage_class: Option<String>,
    pub storage_size: Option<Size>,
    pub allow_root: bool,
    pub scheduling_timeout: Option<DurationSetting>,
}
