//! The contracts between the programs, and what both ends of a connection share.
//!
//! [`daemon`] is the gRPC API that `sandboxd` serves, and [`controller`] is the one that `sandboxctl` serves. Both run
//! over any byte stream through [`transport`], and report errors as a [`Failure`], whose [`Reason`] and hint survive
//! the trip. [`pipe`] tunnels a TCP connection through a call. The other modules are formats and rules that both
//! programs need.

pub mod address;
pub mod clock;
mod failure;
pub mod host_files;
pub mod layers;
pub mod lfs;
pub mod network;
pub mod packets;
pub mod pipe;
pub mod transport;
pub mod trust;
pub mod unauthenticated;
pub mod usage;

pub use failure::{Detail, Failure, Reason, Result};
pub use generated::{sandboxctl::v1 as controller, sandboxd::v1 as daemon};

/// Rises with each change to [`daemon`] that an older peer cannot follow.
pub const PROTOCOL_VERSION: u32 = 1;
/// The value of `StatusResponse.api_level`.
pub const API_LEVEL: u32 = 1;

/// Where `sandboxd pod` listens and dials to test a network policy.
pub const PROBE_PORT: u16 = 7071;

/// The shell variable that holds the exit status of the profile's `init`. It is set only if that has failed.
pub const INIT_STATUS_VARIABLE: &str = "SANDBOXD_INIT_STATUS";

/// Every `.proto` file, encoded for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!("generated/descriptors.bin");

/// The descriptors of the error details that a [`Failure`] is sent with.
pub const ERROR_DESCRIPTORS: &[u8] = tonic_types::pb::FILE_DESCRIPTOR_SET;

#[allow(clippy::large_enum_variant, reason = "generated")]
mod generated {
    pub(crate) mod sandboxd {
        pub mod v1 {
            include!("generated/sandboxd.v1.rs");
        }
    }

    pub(crate) mod sandboxctl {
        pub mod v1 {
            include!("generated/sandboxctl.v1.rs");
        }
    }
}
