//! The `local` backend: a daemon in its own Linux namespaces. It runs an image, or sees the host's programs and nothing else
//! of the host.
//!
//! [`LocalFactory`] resolves a request into `LocalSettings`: the host user to run as, the image, and the host paths and
//! `Toolchains` to share read-only. A `LocalBackend` is loaded from those settings, and keeps the sandbox's files in layers
//! (`storage`), which it shares with its snapshots (`snapshot`). To start the sandbox, `machine` creates its cgroups, has `jail`
//! plan its file system, and passes that plan to `sandboxd jail`. The result is a `DaemonProcess`, which a later controller finds
//! again through a PID file.

mod apparmor;
mod backend;
mod cgroup;
mod doctor;
mod footprint;
mod host_user;
mod installations;
mod jail;
mod machine;
mod nixos;
mod process;
mod resolve;
mod search;
mod settings;
mod snapshot;
mod storage;
mod symlinks;
mod toolchains;
mod venv;

pub use self::backend::LocalFactory;
