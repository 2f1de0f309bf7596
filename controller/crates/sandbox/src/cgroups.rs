//! Finds the cgroups that a process of the host is in.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

pub const ROOT: &str = "/sys/fs/cgroup";

/// Whether the host has cgroup v2, with one hierarchy, and not v1, with a hierarchy for each controller.
pub fn is_unified() -> bool {
    static IS_UNIFIED: LazyLock<bool> =
        LazyLock::new(|| Path::new(ROOT).join("cgroup.controllers").exists());
    *IS_UNIFIED
}

/// Where the hierarchy that has `controller` is mounted, by convention.
pub fn mount_point(controller: &str) -> PathBuf {
    if is_unified() {
        ROOT.into()
    } else {
        Path::new(ROOT).join(controller)
    }
}

/// The cgroup of a process in the hierarchy that has `controller`, relative to that hierarchy's root.
pub fn path_of(pid: u32, controller: &str) -> Option<PathBuf> {
    let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    // The one hierarchy of v2 lists no controllers.
    let listed_as = if is_unified() { "" } else { controller };
    find_path(&memberships, listed_as).map(PathBuf::from)
}

fn find_path<'a>(memberships: &'a str, controller: &str) -> Option<&'a str> {
    for line in memberships.lines() {
        let fields: Vec<_> = line.splitn(3, ':').collect();
        if let [_, controllers, path] = fields[..]
            && controllers.split(',').any(|name| name == controller)
        {
            return path.strip_prefix('/');
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_found_by_any_of_its_controllers() {
        let memberships = "4:cpuset:/\n3:cpu,cpuacct:/a:b\n1:name=systemd:/c\n0::/d/e\n";
        assert_eq!(find_path(memberships, "cpu"), Some("a:b"));
        assert_eq!(find_path(memberships, "cpuacct"), Some("a:b"));
        assert_eq!(find_path(memberships, "cpuset"), Some(""));
        assert_eq!(find_path(memberships, "name=systemd"), Some("c"));
        assert_eq!(find_path(memberships, ""), Some("d/e"));
        assert_eq!(find_path(memberships, "memory"), None);
    }
}
