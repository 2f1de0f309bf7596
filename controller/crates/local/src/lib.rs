//! The `local` backend: a daemon in its own Linux namespaces, which sees the host's programs and nothing else of the host.
//!
//! [`LocalFactory`] resolves a request into `LocalSettings`: the host user to run as, and the host paths and `Toolchains` to
//! share read-only. A `LocalBackend` is loaded from those settings, and keeps the sandbox's files in its state directory
//! (`storage`). To start the sandbox, `machine` creates its cgroups, has `jail` plan its file system, and passes that plan to
//! `sandboxd jail`. The result is a `DaemonProcess`, which a later controller finds again through a PID file.

mod backend;
mod cgroup;
mod doctor;
mod host_user;
mod jail;
mod machine;
mod process;
mod resolve;
mod settings;
mod storage;
mod symlinks;
mod toolchains;
mod venv;

pub use self::backend::LocalFactory;
