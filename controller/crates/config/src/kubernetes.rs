//! A profile's `sandbox.kubernetes` table.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{DurationSetting, Size};

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesSettings {
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub daemon_image: Option<String>,
    /// A table, or the name of a file.
    pub pod_template: Option<Value>,
    /// An empty string means no persistent volume claim.
    pub storage_class: Option<String>,
    pub storage_size: Option<Size>,
    pub allow_root: bool,
    pub scheduling_timeout: Option<DurationSetting>,
}

impl KubernetesSettings {
    /// This table's part of [`SandboxSettings::fixed_values`](super::SandboxSettings::fixed_values).
    pub(crate) fn fixed_values(&self) -> Vec<(&'static str, Value)> {
        let Self {
            context,
            namespace,
            daemon_image,
            pod_template,
            storage_class,
            storage_size,
            allow_root,
            scheduling_timeout,
        } = self;
        let storage_bytes = storage_size.map(|size| size.0);
        let scheduling_ms = scheduling_timeout.map(DurationSetting::ms);
        vec![
            ("kubernetes.context", json!(context)),
            ("kubernetes.namespace", json!(namespace)),
            ("kubernetes.daemon_image", json!(daemon_image)),
            ("kubernetes.pod_template", json!(pod_template)),
            ("kubernetes.storage_class", json!(storage_class)),
            ("kubernetes.storage_size", json!(storage_bytes)),
            ("kubernetes.allow_root", json!(allow_root)),
            ("kubernetes.scheduling_timeout", json!(scheduling_ms)),
        ]
    }
}
