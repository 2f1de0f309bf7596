//! The settings that take effect only when a sandbox is created. A reload cannot apply them, so it names those that differ.

use std::collections::{BTreeMap, BTreeSet};

use sandboxctl_config::{BackendName, Toolchain};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Sandbox,
    backend::StopMode,
    host_paths::{expand_home, toolchain_program},
    request::SandboxRequest,
};

/// Values by their key in the profile, with the creation options laid over them. A setting that is not set has no entry.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct FixedSettings(BTreeMap<String, Value>);

impl FixedSettings {
    pub(crate) fn requested(request: &SandboxRequest) -> Self {
        let settings = &request.machine.settings;
        let mut fixed = Self::default();
        for (key, value) in settings.fixed_values() {
            fixed.set(&format!("sandbox.{key}"), value);
        }
        fixed.set("sandbox.backend", request.backend.map(BackendName::as_str));
        fixed.set("sandbox.ttl", request.machine.lifetimes.ttl_ms);
        fixed.set("sandbox.idle", request.machine.lifetimes.idle_ms);
        let host_paths = settings.host_paths.iter().map(|path| expand_home(path));
        fixed.set("sandbox.host_paths", BTreeSet::from_iter(host_paths));
        let toolchains = settings.toolchains.iter().copied().map(toolchain_program);
        fixed.set("sandbox.toolchains", BTreeSet::from_iter(toolchains));
        fixed.set("network.cluster", request.spec.network.cluster);
        fixed.set_env(&settings.env);
        fixed
    }

    pub(crate) fn has_toolchain(&self, toolchain: Toolchain) -> bool {
        let programs = self.0.get("sandbox.toolchains").and_then(Value::as_array);
        programs.is_some_and(|programs| programs.contains(&toolchain_program(toolchain).into()))
    }

    /// For a sandbox that recorded no settings. Whatever its spec does not contradict is taken to be as `requested`.
    pub(crate) fn inferred(sandbox: &Sandbox, requested: &Self) -> Self {
        let spec = &sandbox.spec;
        let mut actual = Self::default();
        actual.set("sandbox.image", sandbox.image());
        actual.set("sandbox.user", &spec.machine.user);
        actual.set("sandbox.memory", spec.machine.memory);
        actual.set("sandbox.cpus", spec.machine.cpus);
        actual.set("sandbox.pids", spec.machine.pids);
        actual.set_env(&spec.machine.env);

        // An option, an image or a default may have set these, so they count only where the profile sets them.
        let mut inferred = requested.clone();
        let comparable = [
            "sandbox.image",
            "sandbox.user",
            "sandbox.memory",
            "sandbox.cpus",
            "sandbox.pids",
        ];
        for (key, value) in &mut inferred.0 {
            if comparable.contains(&key.as_str()) || key.starts_with("sandbox.env.") {
                *value = actual.0.get(key).cloned().unwrap_or_default();
            }
        }
        let directory = requested
            .0
            .get("sandbox.working_directory")
            .and_then(Value::as_str);
        if directory.is_some_and(|directory| !spec.machine.working_directory.ends_with(directory)) {
            inferred.set("sandbox.working_directory", &spec.machine.working_directory);
        }

        inferred.set("sandbox.shell", &spec.machine.shell);
        inferred.set("sandbox.init", &spec.machine.init);
        inferred.set("sandbox.disk", spec.machine.disk);
        inferred.set("network.cluster", spec.network.cluster);
        if sandbox.capabilities().stop_mode == StopMode::Unmanaged {
            return inferred;
        }
        let has_toolchains = requested.0.contains_key("sandbox.toolchains");
        let backend = sandbox.backend();
        if let Some(host_paths) = backend.host_paths(has_toolchains) {
            inferred.set("sandbox.host_paths", BTreeSet::from_iter(host_paths));
        }
        inferred.set("sandbox.backend", spec.machine.backend.name());
        inferred.set("sandbox.runtime", backend.stored_settings().runtime);
        if !sandbox.has_read_only_root() {
            inferred.set("sandbox.read_only_root", false);
        }
        inferred
    }

    /// The keys whose values differ, in order.
    pub(crate) fn differences(&self, other: &Self) -> Vec<String> {
        let keys = BTreeSet::from_iter(self.0.keys().chain(other.0.keys()));
        keys.into_iter()
            .filter(|key| self.0.get(*key) != other.0.get(*key))
            .cloned()
            .collect()
    }

    fn set(&mut self, key: &str, value: impl Serialize) {
        // Only a path that is not UTF-8 has no JSON form, and a sandbox with such a path cannot be stored.
        let value = serde_json::to_value(value).unwrap_or_default();
        if [Value::Null, json!(false), json!([])].contains(&value) {
            self.0.remove(key);
        } else {
            self.0.insert(key.into(), value);
        }
    }

    fn set_env(&mut self, env: &BTreeMap<String, String>) {
        for (name, value) in env {
            self.set(&format!("sandbox.env.{name}"), value);
        }
    }
}
