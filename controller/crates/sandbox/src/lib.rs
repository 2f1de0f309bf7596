//! Sandboxes: creating them, finding them, connecting to their daemons, and removing them.
//!
//! [`Sandboxes`] holds every [`Sandbox`] of one controller. To create one, it merges a request with a profile into a
//! [`Spec`], which is stored and is enough to start the sandbox again. The spec's [`MachineSpec`] goes to a
//! [`backend::Backend`], which only starts a daemon and connects to it. From there on the code is the same for every
//! backend: each call goes through a [`Daemon`].
//!
//! This crate knows no particular backend and no particular tool. The program supplies the former as [`Backends`], and the
//! checks of the latter as a [`ToolValidator`].

mod allowed_hosts;
mod applied;
pub mod backend;
mod binary;
pub mod bundled_images;
pub mod cgroups;
mod daemon;
mod describe;
mod desktop;
mod disk;
mod fixed_settings;
mod gateway;
mod group;
mod host;
mod host_paths;
mod labels;
mod layout;
mod lifecycle;
mod mounted;
mod pool;
mod program;
mod provenance;
mod reload;
mod request;
mod reuse;
mod rights;
mod sandbox;
mod sandboxes;
mod snapshots;
mod spec;
pub mod systemd;
mod timeout;
mod tool_validator;
mod usage;
mod validate;

pub use self::{
    allowed_hosts::{HostChanges, granted_default_hosts, parse_hosts},
    backend::Backends,
    binary::EmbeddedDaemon,
    daemon::Daemon,
    disk::release_reserve_if_full,
    gateway::{ConnectionApprover, Endpoint, Refusal},
    lifecycle::{CreateOptions, CreateOutcome, InUse},
    mounted::HostFile,
    program::{
        CommandEvent, CommandEvents, ProgramOutput, RunningProgram, describe_exit, helper_program,
    },
    request::unresolved_spec,
    rights::check_may_build,
    sandbox::Sandbox,
    sandboxes::Sandboxes,
    spec::{MachineSpec, Spec, ToolSettings},
    timeout::{Clock, with_daemon_timeout, with_timeout},
    tool_validator::{SetupError, ToolValidator},
};
