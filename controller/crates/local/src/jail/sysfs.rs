//! The parts of the host's `/sys` that a sandbox sees.

use std::path::Path;

use sandboxd_proto::daemon::Node;

use super::nodes::bind_read_only;

/// Runtimes size their thread pools and heaps by these. None of them describes a disk, a network or the firmware.
const VISIBLE: [&str; 3] = [
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/sys/kernel/mm/transparent_hugepage",
];

pub(super) fn nodes() -> impl Iterator<Item = Node> {
    VISIBLE
        .into_iter()
        .filter(|path| Path::new(path).is_dir())
        .map(|path| bind_read_only(path, path))
}
