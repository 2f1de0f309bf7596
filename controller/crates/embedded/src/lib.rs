//! The daemon's executable, which the build script builds.
//!
//! This is a separate crate, low in the dependency graph, so that cargo starts that long build early.

pub static DAEMON: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sandboxd"));

/// A short hash of [`DAEMON`].
pub const DAEMON_HASH: &str = env!("SANDBOXD_HASH");
