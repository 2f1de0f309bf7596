//! Records the repositories that a new sandbox starts with, so that `diff` shows only later changes.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use prost::Message;
use sandboxctl_host::lock;
use sandboxd_proto::{
    Reason, Result,
    daemon::{MarkAllRequest, MarkAllResponse, Patch},
};

use crate::{
    Clock, Daemon, Sandbox, backend::StopMode, snapshots::Snapshot, spec::Original, with_timeout,
};

/// The daemon reads every file of each repository once.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Bound the memory of [`ImageMarks`].
const MAX_IMAGES: usize = 4096;
const MAX_BYTES_PER_IMAGE: usize = 4096;

/// What the first sandbox of each image found in its workspace, so that later ones need not read the same files.
#[derive(Default)]
pub(crate) struct ImageMarks(Mutex<HashMap<String, MarkAllResponse>>);

impl ImageMarks {
    fn get(&self, key: &str) -> Option<MarkAllResponse> {
        lock(&self.0).get(key).cloned()
    }

    fn insert(&self, key: String, marks: MarkAllResponse) {
        let mut images = lock(&self.0);
        if images.len() == MAX_IMAGES {
            images.clear();
        }
        if marks.encoded_len() <= MAX_BYTES_PER_IMAGE {
            images.insert(key, marks);
        }
    }
}

impl Sandbox {
    /// Tells the daemon, in a request for a patch, which changes are this sandbox's own.
    pub fn describe_origin(&self, patch: &mut Patch) {
        let original = self.current_spec().original;
        // The repository of a mounted directory is read-only, so its HEAD is where the sandbox started.
        patch.from_head = self.spec.machine.mount.is_some();
        patch.sandbox_created_ms = original.patches_since_ms.unwrap_or(self.created_ms);
        patch.ancestors = original.ancestors;
    }

    /// Call this before any request with which the daemon may mark a repository, so that forks accept the mark.
    pub fn expect_marks(&self) -> Result<()> {
        if !lock(&self.settings).spec.original.has_no_own_marks {
            return Ok(());
        }
        self.change_spec(|spec| spec.original.has_no_own_marks = false)
    }

    /// The [`Original`] of a sandbox that starts from this one's files.
    pub(crate) fn as_original(&self) -> Original {
        let own = lock(&self.settings).spec.original.clone();
        let mut ancestors = own.ancestors;
        if !own.has_no_own_marks && !ancestors.contains(&self.id) {
            ancestors.push(self.id.clone());
        }
        let was_mounted = self.spec.machine.mount.is_some();
        let patches_since_ms = own.patches_since_ms.unwrap_or(self.created_ms);
        Original {
            created_ms: Some(self.created_ms),
            was_mounted,
            ancestors,
            patches_since_ms: (!was_mounted).then_some(patches_since_ms),
            has_no_own_marks: !was_mounted,
        }
    }

    #[tracing::instrument(level = "debug", skip_all)]
    pub(super) async fn record_repositories(
        self: &Arc<Self>,
        snapshot: Option<&Snapshot>,
    ) -> Result<()> {
        if let Some(snapshot) = snapshot {
            self.host
                .inherit_applied(&snapshot.facts.id, &self.id)
                .await;
        }
        // A mounted repository is the user's own, and that of an unmanaged machine may be. Nothing is written there.
        if self.capabilities().stop_mode == StopMode::Unmanaged || self.spec.machine.mount.is_some()
        {
            return Ok(());
        }
        if self.spec.machine.bare || snapshot.is_some_and(Snapshot::has_marks) {
            return Ok(());
        }
        let daemon = self.daemon().await?;
        let (Some(key), None) = (self.image_marks_key(), snapshot) else {
            return mark_repositories(&daemon, snapshot).await;
        };
        let request = MarkAllRequest {
            original: None,
            earlier: self.host.image_marks.get(&key),
        };
        if let Some(marks) = mark_all(&daemon, request).await? {
            self.host.image_marks.insert(key, marks);
        }
        Ok(())
    }

    /// All that decides what a new sandbox finds in its workspace. `None` unless that comes from an image alone, and no
    /// command has run.
    fn image_marks_key(&self) -> Option<String> {
        let machine = &self.spec.machine;
        let backend = self.backend();
        let files = backend
            .image_files_id()
            .filter(|_| machine.init.is_none())?;
        let view = (
            &machine.workspace,
            &machine.working_directory,
            &machine.user,
            machine.env.get("HOME"),
        );
        Some(format!("{files} {view:?}"))
    }
}

impl Snapshot {
    /// Whether the snapshot's repositories are read just as in the sandbox that they came from.
    pub(super) fn has_marks(&self) -> bool {
        self.spec.original.patches_since_ms.is_some()
    }
}

pub(super) async fn mark_repositories(daemon: &Daemon, snapshot: Option<&Snapshot>) -> Result<()> {
    let request = MarkAllRequest {
        original: snapshot.map(patch_base),
        earlier: None,
    };
    mark_all(daemon, request).await.map(drop)
}

/// Returns `None` if the daemon fails. That leaves repositories without a record, which `diff` reports.
async fn mark_all(daemon: &Daemon, request: MarkAllRequest) -> Result<Option<MarkAllResponse>> {
    let timed_out = || {
        Reason::TimedOut
            .because("the sandbox did not finish reading the repositories in its workspace")
            .hint("have git ignore their large untracked directories, or choose another --workdir")
    };
    let marking = async {
        let response = daemon.repos().mark_all(request).await;
        Ok(response.ok().map(|response| response.into_inner()))
    };
    with_timeout(Clock::Real, TIMEOUT, marking, timed_out).await
}

/// A sandbox that is created from a snapshot starts its patches where the original did.
fn patch_base(snapshot: &Snapshot) -> Patch {
    let original = &snapshot.spec.original;
    Patch {
        from_head: original.was_mounted,
        sandbox_created_ms: original.created_ms.unwrap_or(snapshot.facts.created_ms),
        ancestors: original.ancestors.clone(),
        ..Default::default()
    }
}
