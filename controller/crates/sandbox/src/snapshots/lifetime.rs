//! When a snapshot is deleted by itself: at the end of its TTL, or of a lease that was not renewed.

use sandboxctl_host::{
    lock,
    principal::Principal,
    time::{add_ms, now_ms},
};
use sandboxd_proto::{Result, controller};
use serde::{Deserialize, Serialize};

use super::{Snapshot, Snapshots, no_such_snapshot};
use crate::{
    lifecycle::{RECHECK_INTERVAL, time_until},
    spec,
};

/// A snapshot's deadlines, in milliseconds since 1970. It is stored as JSON, so a change here is a change of format.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct SnapshotLife {
    ttl_ends: Option<i64>,
    lease_ends: Option<i64>,
    pub lease_ms: Option<u64>,
    /// The snapshot is named after the call that it precedes, and ends with its sandbox at the latest.
    #[serde(default)]
    pub is_checkpoint: bool,
    /// Set until the snapshot's files are on disk. It identifies the boot in which they were written.
    pub unsynced_in_boot: Option<u64>,
}

impl SnapshotLife {
    /// Zero means no limit.
    pub(super) fn starting_now(ttl_ms: u64, lease_ms: u64) -> Self {
        let end_of = |ms| (ms > 0).then(|| add_ms(now_ms(), ms));
        Self {
            ttl_ends: end_of(ttl_ms),
            lease_ends: end_of(lease_ms),
            lease_ms: (lease_ms > 0).then_some(lease_ms),
            ..Self::default()
        }
    }

    pub(super) fn of_checkpoint(unsynced_in_boot: Option<u64>) -> Self {
        Self {
            is_checkpoint: true,
            unsynced_in_boot,
            ..Self::default()
        }
    }

    pub(super) fn deadline(self) -> Option<i64> {
        [self.ttl_ends, self.lease_ends].into_iter().flatten().min()
    }

    pub(super) fn is_expired(self) -> bool {
        self.deadline().is_some_and(|time| time <= now_ms())
    }
}

impl Snapshot {
    pub(super) fn life(&self) -> SnapshotLife {
        *lock(&self.life)
    }
}

impl Snapshots {
    /// Restarts a snapshot's lease, if it has one. Fails only if there is no such snapshot.
    pub fn renew(&self, principal: &Principal, query: &str) -> Result<()> {
        let snapshot = self.find(principal, query, principal.own_team())?;
        let mut life = lock(&snapshot.life);
        if life.is_expired() {
            return Err(no_such_snapshot(query));
        }
        let Some(lease_ms) = life.lease_ms else {
            return Ok(());
        };
        // Memory is changed before the store, so that a full disk does not cost a snapshot that is being renewed.
        life.lease_ends = Some(add_ms(now_ms(), lease_ms));
        let stored = spec::encode(&*life)
            .and_then(|life| self.host.store.set_snapshot_life(&snapshot.facts.id, &life));
        if let Err(failure) = stored {
            tracing::error!("a lease was not recorded: {}", failure.message);
        }
        Ok(())
    }

    /// Whether any snapshot has a TTL or a lease.
    pub fn has_deadlines(&self) -> bool {
        self.next_deadline(i64::MIN).is_some()
    }

    /// Deletes each snapshot as it expires, and passes its description to `on_removed`. Never returns.
    pub async fn enforce_lifetimes(&self, on_removed: impl Fn(controller::Snapshot)) {
        loop {
            let checked_ms = now_ms();
            let mut expired = lock(&self.listed).clone();
            expired.retain(|snapshot| snapshot.life().is_expired());
            for snapshot in expired {
                match self.remove_listed(&snapshot).await {
                    Ok(()) => on_removed(snapshot.describe()),
                    Err(failure) => tracing::error!(
                        "snapshot {} has expired, and was not removed: {}",
                        snapshot.facts.id,
                        failure.message
                    ),
                }
            }
            // A removal that has failed is tried again after the longest wait.
            let wait = match self.next_deadline(checked_ms) {
                Some(time) => time_until(time).min(RECHECK_INTERVAL),
                None => RECHECK_INTERVAL,
            };
            let _ = tokio::time::timeout(wait, self.new_deadline.notified()).await;
        }
    }

    fn next_deadline(&self, after_ms: i64) -> Option<i64> {
        lock(&self.listed)
            .iter()
            .filter_map(|snapshot| snapshot.life().deadline())
            .filter(|time| *time > after_ms)
            .min()
    }
}
