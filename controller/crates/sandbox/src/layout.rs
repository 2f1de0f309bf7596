//! The paths and defaults that are the same inside every sandbox.

use std::path::Path;

use sandboxd_proto::network::RESOLVER;

/// The directory that holds the daemon and its socket.
pub const RUN: &str = "/.sandboxd";
pub const DAEMON: &str = "/.sandboxd/sandboxd";
pub const SOCKET: &str = "/.sandboxd/controller.sock";
pub const HOME: &str = "/home/sandbox";
pub(crate) const WORKSPACE: &str = "/workspace";

/// The process limit of a sandbox whose profile sets none.
pub const DEFAULT_PIDS: u64 = 4096;

/// The Linux capabilities that a package manager needs to work as root, and the daemon to run commands as another user.
pub const LINUX_CAPABILITIES: [&str; 7] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "KILL",
    "NET_BIND_SERVICE",
    "SETGID",
    "SETUID",
];

/// The directories that hold the system's programs and libraries.
pub const SYSTEM_DIRS: [&str; 7] = [
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32",
];

/// The content of a sandbox's `/etc/resolv.conf`.
pub fn resolver_file() -> String {
    format!("nameserver {RESOLVER}\n")
}

pub fn is_system(path: &Path) -> bool {
    SYSTEM_DIRS.iter().any(|system| path.starts_with(system))
}

/// Whether a sandbox needs this path for files of its own.
pub fn is_reserved(path: &Path) -> bool {
    let reserved = ["/etc", "/dev", "/proc", "/sys", RUN];
    is_system(path)
        || reserved.iter().any(|directory| path.starts_with(directory))
        || Path::new(HOME).starts_with(path)
}

/// Whether a host directory, mounted at its own path, would hide something that a sandbox needs.
pub(crate) fn would_hide_system_files(path: &Path) -> bool {
    let is_project_in_system = path.starts_with("/usr/src") || path.starts_with("/usr/local/src");
    (is_reserved(path) && !is_project_in_system) || path == Path::new("/var")
}
