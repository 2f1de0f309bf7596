//! Clones and fetches into a sandbox.
//!
//! `clone` and `fetch` decide which refs and objects the sandbox needs, and `transfer` streams them to its daemon.

mod clone;
mod fetch;
mod transfer;

use sandboxctl_host::progress::ProgressReporter;
use sandboxctl_sandbox::Daemon;

pub use self::fetch::find_remote;
use super::{GitHost, ObjectId, RefName};

/// Sends repositories to one sandbox.
pub struct Delivery<'a> {
    pub host: &'a GitHost,
    pub daemon: &'a Daemon,
    pub progress: &'a ProgressReporter,
}

/// What to clone or fetch, and where to put it.
#[derive(Clone, Default)]
pub struct DeliveryRequest {
    /// The root of the working tree in the sandbox.
    pub path: String,
    pub reference: Option<RefName>,
    pub depth: Option<u32>,
}

/// The result of a clone or a fetch.
#[derive(Default)]
pub struct DeliveryReport {
    /// The requested branch, or else the default one. `None` if a tag or a commit was requested.
    pub branch: Option<RefName>,
    /// `None` in an empty repository.
    pub commit: Option<ObjectId>,
    pub shallow: bool,
    /// How many bytes were sent to the sandbox.
    pub bytes: u64,
    /// The paths of the submodules that were cloned.
    pub submodules: Vec<String>,
    /// Each submodule or LFS file that was not delivered, and the reason.
    pub missing: Vec<(String, String)>,
    /// The name of the remote that a fetch updated.
    pub remote: String,
    /// Each remote branch that a fetch moved, and its new commit. The commit is `None` for a deleted branch.
    pub moved: Vec<(String, Option<ObjectId>)>,
    /// The tags that differ on the remote, and were left unchanged in the sandbox.
    pub kept_tags: Vec<String>,
}
