//! A NixOS host, whose programs are in the Nix store and not in `/usr`.
//!
//! A sandbox sees the store, and links to the profiles in it. The rest of `/nix` stays hidden, because it holds the socket
//! of the Nix daemon, which builds and downloads on request.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

pub(crate) const STORE: &str = "/nix/store";
const SYSTEM_PROFILE: &str = "/run/current-system/sw";
const DEFAULT_PROFILE: &str = "/nix/var/nix/profiles/default";
/// Where a sandbox sees the packages that the controller's user has installed with `nix profile` or `nix-env`.
const OWN_PROFILE: &str = "/nix/var/nix/profiles/per-user/sandbox/profile";
/// Where a sandbox sees the packages that the system's configuration gives the controller's user.
const DECLARED_PROFILE: &str = "/etc/profiles/per-user/sandbox";
/// The profiles in a sandbox, in the order in which NixOS searches them.
pub(crate) const PROFILES: [&str; 4] = [
    OWN_PROFILE,
    DECLARED_PROFILE,
    DEFAULT_PROFILE,
    SYSTEM_PROFILE,
];
/// The files of `/etc` link to the store through this.
const STATIC_ETC: &str = "/etc/static";

/// Whether the system itself runs from the store. Another distribution's store is the user's data, and is not shown.
pub(crate) fn is_host() -> bool {
    ["/bin/sh", "/usr/bin/env"]
        .into_iter()
        .any(|program| resolve_in_store(program).is_some())
}

/// Whether every sandbox without an image sees this host path at the same place.
pub(crate) fn is_visible(path: &Path) -> bool {
    let visible = [STORE, SYSTEM_PROFILE, DEFAULT_PROFILE];
    visible.iter().any(|directory| path.starts_with(directory)) && is_host()
}

/// The links into the store that a sandbox needs, each with its target.
pub(crate) fn links() -> Vec<(&'static str, PathBuf)> {
    let home = env::home_dir().unwrap_or_default();
    let own_profile = resolve_in_store(home.join(".nix-profile"))
        .or_else(|| resolve_in_store(home.join(".local/state/nix/profile")));
    let declared_profile = env::var_os("USER")
        .and_then(|user| resolve_in_store(Path::new("/etc/profiles/per-user").join(user)));
    let candidates = [
        (OWN_PROFILE, own_profile),
        (DECLARED_PROFILE, declared_profile),
        (DEFAULT_PROFILE, resolve_in_store(DEFAULT_PROFILE)),
        (SYSTEM_PROFILE, resolve_in_store(SYSTEM_PROFILE)),
        (STATIC_ETC, resolve_in_store(STATIC_ETC)),
    ];
    candidates
        .into_iter()
        .filter_map(|(path, target)| Some((path, target?)))
        .collect()
}

fn resolve_in_store(path: impl AsRef<Path>) -> Option<PathBuf> {
    let real = fs::canonicalize(path).ok()?;
    real.starts_with(STORE).then_some(real)
}
