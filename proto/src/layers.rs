//! The layout of a layer on disk, which the controller and the daemon's helpers share. A change here is a change of format.
//!
//! A layer is a directory in the layer store. Its files are in the form that overlayfs reads with `userxattr`: a deleted
//! name is a character device 0:0, and a directory that hides those below it has the attribute `user.overlay.opaque`.

/// The subdirectory with the layer's files.
pub const FILES: &str = "diff";
/// The subdirectory that overlayfs works in while the layer is its upper one.
pub const WORK: &str = "work";
/// The subdirectory that [`crate::daemon::Graft`] moves into the layer's files.
pub const STAGED: &str = "staged";

/// The directories that a jail mounts on in every image.
pub const IMAGE_MOUNT_POINTS: [&str; 4] = ["/.sandboxd", "/dev", "/proc", "/sys"];
