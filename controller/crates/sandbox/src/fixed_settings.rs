//! The settings that take effect only when a sandbox is created. A reload cannot apply them, so it names those that differ.

use std::collections::{BTreeMap, BTreeSet};

use sandboxctl_config::{BackendName, DurationSetting, KubernetesSettings, SandboxSettings};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Sandbox,
    backend::StopMode,
    host_paths::{expand_home, toolchain_program},
    request::SandboxRequest,
    reuse::has_read_only_root,
};

/// Values by their key in the profile, with the creation options laid over them. A setting that is not set has no entry.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct FixedSettings(BTreeMap<String, Value>);

impl FixedSettings {
    pub(crate) fn requested(request: &SandboxRequest) -> Self {
        // No `..`, so that a new setting must be given its place here.
        let SandboxSettings {
            backend: _,
            ttl: _,
            idle: _,
            images: _,
            pool: _,
            image,
            runtime,
            read_only_root,
            working_directory,
            user,
            shell,
            init,
            env,
            memory,
            cpus,
            pids,
            host_paths,
            toolchains,
            kubernetes,
        } = &request.machine.settings;
        let mut fixed = Self::default();
        fixed.set("sandbox.backend", request.backend.map(BackendName::as_str));
        fixed.set("sandbox.ttl", request.machine.lifetimes.ttl_ms);
        fixed.set("sandbox.idle", request.machine.lifetimes.idle_ms);
        fixed.set("sandbox.image", image);
        fixed.set("sandbox.runtime", runtime);
        fixed.set("sandbox.read_only_root", read_only_root);
        fixed.set("sandbox.working_directory", working_directory);
        fixed.set("sandbox.user", user);
        fixed.set("sandbox.shell", shell);
        fixed.set("sandbox.init", init);
        fixed.set("sandbox.memory", memory.map(|size| size.0));
        fixed.set("sandbox.cpus", cpus);
        fixed.set("sandbox.pids", pids);
        fixed.set(
            "sandbox.host_paths",
            BTreeSet::from_iter(host_paths.iter().map(|path| expand_home(path))),
        );
        fixed.set(
            "sandbox.toolchains",
            BTreeSet::from_iter(toolchains.iter().copied().map(toolchain_program)),
        );
        fixed.set("network.cluster", request.spec.network.cluster);
        fixed.set_env(env);
        if let Some(kubernetes) = kubernetes {
            fixed.set_kubernetes(kubernetes);
        }
        fixed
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
        inferred.set("network.cluster", spec.network.cluster);
        if sandbox.capabilities().stop_mode == StopMode::Unmanaged {
            return inferred;
        }
        let has_toolchains = requested.0.contains_key("sandbox.toolchains");
        if let Some(host_paths) = sandbox.backend.host_paths(has_toolchains) {
            inferred.set("sandbox.host_paths", BTreeSet::from_iter(host_paths));
        }
        inferred.set("sandbox.backend", spec.machine.backend.name());
        inferred.set("sandbox.runtime", sandbox.backend.stored_settings().runtime);
        if !has_read_only_root(sandbox) {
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

    fn set_kubernetes(&mut self, settings: &KubernetesSettings) {
        let KubernetesSettings {
            context,
            namespace,
            daemon_image,
            pod_template,
            storage_class,
            storage_size,
            allow_root,
            scheduling_timeout,
        } = settings;
        self.set("sandbox.kubernetes.context", context);
        self.set("sandbox.kubernetes.namespace", namespace);
        self.set("sandbox.kubernetes.daemon_image", daemon_image);
        self.set("sandbox.kubernetes.pod_template", pod_template);
        self.set("sandbox.kubernetes.storage_class", storage_class);
        self.set(
            "sandbox.kubernetes.storage_size",
            storage_size.map(|size| size.0),
        );
        self.set("sandbox.kubernetes.allow_root", allow_root);
        self.set(
            "sandbox.kubernetes.scheduling_timeout",
            scheduling_timeout.map(DurationSetting::ms),
        );
    }
}
