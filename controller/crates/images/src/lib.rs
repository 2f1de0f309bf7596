//! The container images that `local` sandboxes run.
//!
//! [`Images`] is the store. An [`Image`] is an [`ImageConfig`] and a stack of unpacked layers. A team can use an image only
//! while it has a claim on it, which a pull, an import or a build gives. An image is deleted with its last claim.
//!
//! A pull and an import both turn their source into one stream for each layer. A stream is read only if the store lacks its
//! layer, and then goes through decompression and a hash to the helper that unpacks it. No archive is kept.

mod build_cache;
mod compression;
mod config;
mod export;
mod import;
mod manifest;
mod name;
mod pull;
mod registry;
mod remove;
mod store;
mod unpack;

pub use self::{
    config::{ImageConfig, RunConfig},
    name::ImageName,
    store::{Image, ImageHost, ImageRequest, Images, SCRATCH},
};
