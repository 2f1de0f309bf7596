//! Phrases that the daemon writes and the controller looks for, in the places where no typed value can travel.
//!
//! A sandbox may still run the daemon of an earlier release, so do not reword them.

// A daemon's setup error reaches the controller through a backend's `connect`, as a plain `Failure`.

/// Part of the setup error for an unknown user.
pub const NO_USER: &str = "no user";
/// Part of the setup error for an unknown group.
pub const NO_GROUP: &str = "no group";
/// Part of the setup error for a missing shell.
pub const NO_SHELL: &str = "no shell";
/// The action in the setup error for an unusable directory: "cannot work in PATH".
pub const WORK_IN: &str = "work in";

/// Part of what the shell prints, in a command's own output, when the profile's `init` fails.
pub const INIT_FAILED: &str = "init ended with status";
