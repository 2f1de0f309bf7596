//! Turns a `disk` limit into the limits of a quota.
//!
//! A quota covers only the top layer. So it is set to what the files of snapshots leave of the limit, and is raised as the
//! sandbox deletes or replaces those.

use sandboxctl_layers::{Quota, QuotaAmount};
use sandboxd_proto::Result;

use super::CLEANUP_ALLOWANCE;

/// The least that a measurement counts for a file.
const MIN_FILE_BYTES: u64 = 4096;

/// The limits of a top layer that lies on `snapshot_bytes` of visible files.
///
/// They always leave some room, because an overlay records the deletion of a lower file by creating an upper one.
pub(super) fn limits(limit: u64, snapshot_bytes: u64) -> QuotaAmount {
    let bytes = limit.saturating_sub(snapshot_bytes).max(CLEANUP_ALLOWANCE);
    QuotaAmount {
        bytes,
        inodes: bytes / MIN_FILE_BYTES,
    }
}

/// How far a measurement of `inodes` files can exceed the limit, although the sandbox has kept to its quota.
///
/// A measurement rounds each small file up, whereas a quota limits bytes and inodes separately.
pub(super) fn tolerance(inodes: u64) -> u64 {
    inodes * MIN_FILE_BYTES + CLEANUP_ALLOWANCE
}

/// Makes room for a machine to start, since an overlay whose quota is used up would be mounted read-only.
///
/// The watchdog sets the real limits before the daemon gets any call.
pub fn raise_quota_for_start(quota: &Quota, limit: u64) -> Result<()> {
    let usage = quota.usage()?;
    let room = limits(limit, 0);
    quota.set_limits(QuotaAmount {
        bytes: usage.bytes.saturating_add(room.bytes),
        inodes: usage.inodes + room.inodes,
    })
}
