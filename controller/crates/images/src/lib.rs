//! The container images that `local` sandboxes run.
//!
//! [`Images`] is the store. An [`Image`] is an [`ImageConfig`] and a stack of unpacked layers.

mod config;
mod store;

pub use self::{
    config::{ImageConfig, RunConfig},
    store::{Image, ImageRequest, Images, SCRATCH},
};
