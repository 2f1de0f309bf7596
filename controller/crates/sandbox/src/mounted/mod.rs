//! A host directory that a sandbox has mounted.
//!
//! [`protection`] keeps the directory's credentials hidden and the files that the host runs read-only, while both sides change
//! the directory. It follows the plan of the [`tracker`]. [`approved_write`] changes a protected file once an operator has
//! agreed. [`snapshot`] keeps withheld files out of snapshots, and [`replaced`] notices when the directory itself is replaced.
//! [`main_git_dir`] follows the repository of a linked worktree, which lies outside the directory.

mod approved_write;
mod main_git_dir;
mod protection;
mod replaced;
mod snapshot;
mod tracker;

pub use self::approved_write::HostFile;
pub(crate) use self::{protection::MountState, snapshot::remove_withheld_files};
