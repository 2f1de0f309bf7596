//! The rig of the end-to-end tests and the benchmarks.
//!
//! A [`Rig`] is a home of its own for the real `sandboxctl`, run in a cleared environment. A [`Target`] picks the
//! backend, the image and the user, and gives a [`Sandbox`]. Dropping the rig removes all that it made.
#![allow(clippy::unwrap_used, reason = "a rig that fails has failed its test")]

mod api;
mod chat;
pub mod cluster;
pub mod endurance;
mod gitea;
pub mod host;
mod images;
pub mod loopback;
mod registry;
mod rig;
mod rpc;
mod sandbox;
mod served;
mod service;
mod shared_images;
mod target;
mod terminal;
mod tls;

pub use api::Api;
pub use chat::Chat;
pub use gitea::Gitea;
pub use images::saved_image;
pub use registry::Registry;
pub use rig::{Ran, Rig, eventually};
pub use rpc::{Replies, Rpc, methods};
pub use sandbox::Sandbox;
pub use served::Served;
pub use service::Service;
pub use target::{Target, UserMode, image};
pub use terminal::Terminal;
pub use tls::Authority;
