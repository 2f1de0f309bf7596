//! The directory trees that images, snapshots and `local` sandboxes are made of, and share.
//!
//! [`Layers`] is the store. Each [`Holder`] has a stack of layers there, which overlayfs shows as one tree. Only the top layer
//! of a sandbox ever changes, so a snapshot or a fork copies a list and no files.
//!
//! A layer is deleted once no holder lists it and no [`Stack`] value pins it. So whatever is interrupted, by an error or by the
//! death of the controller, leaves nothing behind for long.
//!
//! A layer's files are hostile and belong to its [`Owners`]. The controller does not read them itself, but gives jobs to a
//! [`helper`] process in a user namespace.

mod collect;
mod compact;
pub mod helper;
mod jobs;
mod overlay;
mod owners;
mod quota;
mod stack;
mod store;
mod subuid;

pub use self::{
    compact::MAX_SNAPSHOT_LAYERS,
    overlay::{MAX_IMAGE_LAYERS, OverlaySupport},
    owners::{Owners, UserMode, is_mapped},
    quota::{NoQuotas, Quota, QuotaAmount, check_quotas},
    stack::Stack,
    store::{Holder, Layers},
};
