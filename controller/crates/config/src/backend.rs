//! The names of the backends, and the profile keys that only some of them take.
//!
//! A profile is valid or not whichever backends the program was built with, so this table lists them all.

use serde::Deserialize;

use super::SandboxSettings;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendName {
    Local,
    Docker,
    Kubernetes,
}

impl BackendName {
    pub const ALL: &[Self] = &[Self::Local, Self::Docker, Self::Kubernetes];
    /// The backend of a profile that names neither a backend nor an image.
    pub const DEFAULT: Self = Self::Local;
    const DEFAULT_FOR_IMAGES: Self = Self::Docker;

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Docker => "docker",
            Self::Kubernetes => "kubernetes",
        }
    }

    /// Whether the backend takes `key`, which is one of those that not every backend takes.
    pub fn accepts(self, key: &str) -> bool {
        let keys: &[&str] = match self {
            Self::Local => &["host_paths", "toolchains"],
            Self::Docker => &["image", "runtime", "pull"],
            Self::Kubernetes => &["image", "runtime", "pull", "kubernetes", "network"],
        };
        keys.contains(&key)
    }
}

impl SandboxSettings {
    /// The backend that these settings name or imply.
    pub fn effective_backend(&self) -> BackendName {
        match self.backend {
            Some(backend) => backend,
            None if self.image.is_some() => BackendName::DEFAULT_FOR_IMAGES,
            None => BackendName::DEFAULT,
        }
    }

    /// The backend for an image that a request names.
    pub fn backend_for_images(&self) -> BackendName {
        match self.backend {
            Some(backend) if backend.accepts("image") => backend,
            _ => BackendName::DEFAULT_FOR_IMAGES,
        }
    }
}
