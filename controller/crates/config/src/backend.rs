//! The names of the backends, and the profile keys that only some of them take.
//!
//! A profile is valid or not whichever backends the program was built with, so this table lists them all.

use serde::Deserialize;

use super::{NetworkSettings, SandboxSettings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendName {
    Local,
    Docker,
    Kubernetes,
}

/// A setting that the chosen backend does not take.
pub struct RefusedKey {
    pub key: &'static str,
    /// Says which backends do take it.
    pub problem: String,
}

impl BackendName {
    pub const ALL: &[Self] = &[Self::Local, Self::Docker, Self::Kubernetes];
    /// The backend of a profile that names neither a backend nor an image.
    pub const DEFAULT: Self = Self::Local;
    /// The backend that runs an image by default, where its container engine is installed.
    pub const ENGINE: Self = Self::Docker;

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Docker => "docker",
            Self::Kubernetes => "kubernetes",
        }
    }

    /// Whether the backend takes `key`, which is one of those that not every backend takes.
    fn accepts(self, key: &str) -> bool {
        let keys: &[&str] = match self {
            Self::Local => &["image", "pull", "host_paths", "toolchains", "checkpoints"],
            Self::Docker => &["image", "runtime", "pull", "checkpoints"],
            Self::Kubernetes => &["image", "runtime", "pull", "kubernetes", "network"],
        };
        keys.contains(&key)
    }

    /// The first setting that only other backends take. `pull` is the option of that name.
    pub fn first_refused_key(
        self,
        settings: &SandboxSettings,
        network: &NetworkSettings,
        pull: bool,
    ) -> Option<RefusedKey> {
        let keys = [
            ("host_paths", !settings.host_paths.is_empty()),
            ("toolchains", !settings.toolchains.is_empty()),
            ("image", settings.image.is_some()),
            ("runtime", settings.runtime.is_some()),
            ("pull", pull),
            ("checkpoints", settings.checkpoints > 0),
            ("kubernetes", settings.kubernetes.is_some()),
            ("network", network.cluster),
        ];
        for (key, is_set) in keys {
            if is_set && !self.accepts(key) {
                let problem = describe_backends_for(key);
                return Some(RefusedKey { key, problem });
            }
        }
        None
    }
}

fn describe_backends_for(key: &str) -> String {
    let setting = if key == "network" {
        r#"network = "cluster""#
    } else {
        key
    };
    let mut text = format!("`{setting}` works only with");
    let backends = BackendName::ALL
        .iter()
        .filter(|backend| backend.accepts(key));
    for (index, backend) in backends.enumerate() {
        if index == 0 {
            text += &format!(" the {} backend", backend.as_str());
        } else {
            text += &format!(", or with {}", backend.as_str());
        }
    }
    text
}

impl SandboxSettings {
    /// The backend that these settings name or imply.
    pub fn effective_backend(&self) -> BackendName {
        match self.image {
            Some(_) => self.backend_for_images(),
            None => self.backend.unwrap_or(BackendName::DEFAULT),
        }
    }

    /// The backend for an image. A `runtime` asks for isolation that only an engine has, so it never falls back.
    pub fn backend_for_images(&self) -> BackendName {
        match self.backend {
            Some(backend) => backend,
            None if self.lacks_engine && self.runtime.is_none() => BackendName::DEFAULT,
            None => BackendName::ENGINE,
        }
    }
}
