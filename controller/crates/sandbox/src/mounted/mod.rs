//! A host folder that a sandbox has mounted.
//!
//! [`protection`] keeps the folder's credentials hidden and the files that the host runs read-only, while both sides change
//! the folder. It follows the plan of the [`tracker`]. [`approved_write`] changes a protected file once an operator has
//! agreed. [`snapshot`] keeps withheld files out of snapshots, and [`replaced`] notices when the folder itself is replaced.

mod approved_write;
mod protection;
mod replaced;
mod snapshot;
mod tracker;

pub use self::approved_write::HostFile;
pub(crate) use self::{protection::MountState, snapshot::remove_withheld_files};
