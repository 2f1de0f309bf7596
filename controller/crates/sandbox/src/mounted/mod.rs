//! A host folder that a sandbox has mounted.
//!
//! [`placement`] chooses where the folder appears. [`protection`] keeps its credentials hidden and the files that the host
//! runs read-only, while both sides change it, by the plan of the [`tracker`].
//! [`approved_write`] changes a protected file once an operator has agreed.
//! [`snapshot`] keeps withheld files out of snapshots, and [`replaced`] notices when the folder itself is replaced.

mod approved_write;
pub(super) mod placement;
mod protection;
mod replaced;
pub(super) mod snapshot;
mod tracker;

pub use self::approved_write::HostFile;
pub(super) use self::protection::MountState;
