//! Profiles and declared tools, from the operator's `config.toml` and from nowhere else.

mod declared;
mod file;
mod git;
mod kubernetes;
mod lsp;
mod network;
mod options;
mod profile;
mod values;
mod web;

pub use self::{
    declared::{Auth, BodyType, Declared, JOINT, OAuth, Program, Rate, ToolSafety, ToolType},
    file::{BUILT_IN, Declarations, Origins, closest, load, names},
    git::{Author, ForgeKind, GitSettings, RepositoryPattern, SecretName, ServiceUrl},
    kubernetes::KubernetesSettings,
    lsp::LspSettings,
    network::{HeaderSetting, HostPattern, NetworkSettings, Route},
    options::{
        Activity, Endpoint, Folders, MemorySettings, Options, Peer, Selection, SelectionMode,
        ToolExposure,
    },
    profile::{Outline, Permissions, Profile, SandboxSettings},
    values::{
        Approver, BackendName, ImagePattern, Mode, Size, Span, Toolchain, is_name,
        is_repository_pattern, names_tool, parse_choice, wildcard,
    },
    web::{Engine, EngineSettings, SearchSettings, WebSettings},
};
