//! Profiles and declared tools, from the operator's `config.toml` and from nowhere else.
//!
//! [`load`] reads one [`Profile`]. [`Profile::options`] derives the [`Options`] that a sandbox stores, which decide its
//! tools. [`Declarations`] holds the file's `[tool.NAME]` tables, which are read afresh as they are used. [`Origins`]
//! remembers the line of each key, so that a later check can point at it.
//!
//! This crate checks only the form of each value. The crates that use the values check whether they fit together.

mod backend;
mod declared;
mod file;
mod git;
mod images;
mod kubernetes;
mod lsp;
mod macros;
mod network;
mod options;
mod origins;
mod patterns;
mod permissions;
mod profile;
mod sandbox;
mod users;
mod values;
mod web;

pub use self::{
    backend::{BackendName, RefusedKey},
    declared::{
        Auth, BodyType, DeclaredTool, OAuth, PROVIDER_SEPARATOR, Program, Rate, ToolSafety,
        ToolSummary, ToolType,
    },
    file::{BUILT_IN, Declarations, load, load_image_settings, profile_names},
    git::{Author, ForgeKind, GitSettings, RepositoryPattern, SecretName, ServiceUrl},
    images::ImageStoreSettings,
    kubernetes::KubernetesSettings,
    lsp::LspSettings,
    network::{HeaderSetting, HostPattern, NetworkSettings, Route, WEB_PORTS},
    options::{
        Activity, Directories, Endpoint, MemorySettings, Peer, Selection, SelectionMode,
        ToolExposure,
    },
    origins::Origins,
    patterns::{
        closest, is_repository_pattern, is_valid_tool_name, matches_tool, matches_wildcard,
    },
    permissions::Permissions,
    profile::{BUILT_IMAGE_PREFIX, Options, Profile},
    sandbox::SandboxSettings,
    users::UserPatterns,
    values::{Approver, DurationSetting, ImagePattern, Mode, Size, Toolchain, parse_choice},
    web::{Engine, EngineSettings, SearchSettings, WebSettings},
};
