//! Gives a sandbox the files of a snapshot, in place.
//!
//! A backend either replaces the files of the stopped machine in one step, or builds a second machine. In that case the stored
//! spec names both, one as the sandbox's and one as the spare, and a single write swaps them. So wherever a controller dies,
//! the sandbox has its old files or the snapshot's, and the next controller only removes the spare.

use std::sync::Arc;

use sandboxctl_host::{lock, principal::Principal};
use sandboxd_proto::{Reason, Result, controller::RollbackRequest};
use serde_json::json;

use super::repositories::mark_repositories;
use crate::{
    Clock, Daemon, Sandbox, Sandboxes, Spec,
    backend::{Backend, BackendSpec, MachineSource},
    snapshots::Snapshot,
    with_timeout,
};

impl Sandboxes {
    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = sandbox.id))]
    pub async fn roll_back(
        &self,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
        request: &RollbackRequest,
    ) -> Result<()> {
        // Like a snapshot, a rollback that waits for its turn holds no connection.
        let _waiting = sandbox.begin_snapshot();
        let borrowed = match (request.snapshot.as_str(), request.before_call.as_str()) {
            (name, "") => {
                self.snapshots
                    .borrow(principal, name, sandbox.team())
                    .await?
            }
            ("", call) => self.snapshots.borrow_checkpoint(sandbox, call).await?,
            _ => {
                return Err(Reason::InvalidInput
                    .because("the request names both a snapshot and a call")
                    .hint("name one of them"));
            }
        };
        let snapshot = &borrowed.snapshot;
        sandbox.require_snapshots()?;
        check_fit(sandbox, snapshot)?;
        let name = &snapshot.facts.name;
        let (summary, target) = if request.before_call.is_empty() {
            (name.clone(), format!("the snapshot {name}"))
        } else {
            let call = self.store.describe_call(name)?;
            (
                format!("before {name}"),
                format!("just before the call {name} ({call:.200})"),
            )
        };
        let arguments = json!({"snapshot": snapshot.facts.id});
        let entry = sandbox
            .recorder
            .command(principal, "rollback", &summary, &arguments)?;
        self.store.begin(&entry);
        // The rollback can then be undone too. It must also work when no checkpoint can be taken, as on a full disk.
        if sandbox.spec.checkpoints > 0
            && let Err(failure) = self
                .snapshots
                .take_checkpoint(sandbox, entry.id.clone())
                .await
        {
            tracing::warn!(
                "the rollback {} has no checkpoint: {}",
                entry.id,
                failure.message
            );
        }
        let outcome = Box::pin(sandbox.roll_back(snapshot, &target)).await;
        self.store
            .conclude(entry, outcome.as_ref().map(|()| "rolled back"));
        outcome
    }
}

impl Sandbox {
    /// Fails `work` if a rollback begins before it ends, and reports that as the cause.
    pub async fn unless_rolled_back<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut rollbacks = self.rollbacks.subscribe();
        tokio::select! {
            biased;
            _ = rollbacks.changed() => {}
            outcome = work => return outcome,
        }
        let message = format!(
            "a rollback of the sandbox {} to {} ended this call",
            self.name,
            *rollbacks.borrow()
        );
        Err(Reason::Cancelled
            .because(message)
            .hint("look at the files again before you repeat it"))
    }

    /// `target` names the snapshot in messages.
    async fn roll_back(self: &Arc<Self>, snapshot: &Snapshot, target: &str) -> Result<()> {
        let _no_calls = self.locks.pause.write().await;
        let _no_removal = self.locks.removal.lock().await;
        if self.is_being_removed() {
            return Err(self.removed_error());
        }
        self.refuse_if_lease_ended()?;
        {
            let _stopping = self.locks.daemon.lock().await;
            let saved = &snapshot.spec.machine.backend;
            match self.backend().replacement_settings(saved)? {
                Some(settings) => self.replace_machine(snapshot, target, settings).await?,
                None => self.replace_files(snapshot, target).await?,
            }
        }
        match self.connect().await {
            Ok(_) if snapshot.has_marks() => Ok(()),
            Ok(daemon) => mark_repositories(&daemon, Some(snapshot)).await,
            // The sandbox has the snapshot's files all the same, and its next use tries again.
            Err(failure) => {
                tracing::warn!("sandbox {} was not restarted: {}", self.id, failure.message);
                Ok(())
            }
        }
    }

    async fn replace_files(&self, snapshot: &Snapshot, target: &str) -> Result<()> {
        // The files and the spec do not change in one step, so in between `diff` must work with either set of files.
        self.change_spec(|spec| self.accept_marks_of(snapshot, spec))?;
        self.interrupt(target).await?;
        self.backend()
            .replace_files(&self.context, &snapshot.directory)
            .await?;
        self.leave_notice(target);
        self.change_spec(|spec| take_original(snapshot, spec))
    }

    async fn replace_machine(
        self: &Arc<Self>,
        snapshot: &Snapshot,
        target: &str,
        settings: BackendSpec,
    ) -> Result<()> {
        self.remove_spare_machine().await?;
        let replacement = self.host.backends.load(&settings)?;
        self.change_spec(|spec| spec.spare_machine = Some(settings.clone()))?;
        let swapped = async {
            let daemon = self
                .build_replacement(&*replacement, snapshot, target)
                .await?;
            self.change_spec(|spec| {
                spec.spare_machine = Some(std::mem::replace(&mut spec.machine.backend, settings));
                take_original(snapshot, spec);
            })?;
            *lock(&self.backend) = replacement;
            self.leave_notice(target);
            Ok(daemon)
        };
        let swapped: Result<Daemon> = swapped.await;
        self.remove_spare_machine_or_warn().await;
        if let Err(failure) = self.adopt(swapped?).await {
            tracing::warn!("sandbox {} was not connected: {}", self.id, failure.message);
        }
        Ok(())
    }

    async fn build_replacement(
        &self,
        replacement: &dyn Backend,
        snapshot: &Snapshot,
        target: &str,
    ) -> Result<Daemon> {
        let source = MachineSource::Snapshot(&snapshot.directory);
        replacement.create(&self.context, source).await?;
        // Both daemons would connect to the same socket, so they never run at once.
        self.interrupt(target).await?;
        let timed_out = || {
            Reason::TimedOut
                .because(format!("the new daemon of {} did not connect", self.name))
                .hint("try again, or run `sandboxctl doctor`")
        };
        let limit = replacement.capabilities().start_timeout;
        let connect = replacement.connect(&self.context);
        let daemon = with_timeout(Clock::Real, limit, connect, timed_out).await?;
        replacement
            .restore_files(&self.context, &snapshot.directory.path)
            .await?;
        Ok(daemon)
    }

    /// Ends the sandbox's calls and processes. A call that begins later finds no connection, and waits for the rollback.
    async fn interrupt(&self, target: &str) -> Result<()> {
        // An ephemeral sandbox's daemon exits with its connection, which a call must not notice before it is told why.
        let _connection = self.connected();
        self.connection.clear();
        self.rollbacks.send_replace(target.into());
        self.backend().ensure_stopped(&self.context).await
    }

    fn leave_notice(&self, target: &str) {
        self.forget_disk_stop();
        self.context.set_notice(format!(
            "the sandbox was rolled back to {target}. Its files are as they were then, and its processes have ended"
        ));
    }

    fn accept_marks_of(&self, snapshot: &Snapshot, spec: &mut Spec) {
        let own = &mut spec.original;
        let saved = &snapshot.spec.original;
        for ancestor in &saved.ancestors {
            if !own.ancestors.contains(ancestor) {
                own.ancestors.push(ancestor.clone());
            }
        }
        if let Some(saved_ms) = saved.patches_since_ms {
            let own_ms = own.patches_since_ms.unwrap_or(self.created_ms);
            own.patches_since_ms = Some(own_ms.min(saved_ms));
        }
    }

    pub(crate) fn spare_machine(&self) -> Result<Option<Arc<dyn Backend>>> {
        match &lock(&self.settings).spec.spare_machine {
            Some(settings) => self.host.backends.load(settings).map(Some),
            None => Ok(None),
        }
    }

    /// The caller holds `locks.daemon`.
    pub(super) async fn remove_spare_machine(&self) -> Result<()> {
        let Some(spare) = self.spare_machine()? else {
            return Ok(());
        };
        // A power cut must not bring back a spec in which the spare is the sandbox's machine.
        self.host.store.sync()?;
        spare.remove(&self.context).await?;
        self.change_spec(|spec| spec.spare_machine = None)
    }

    async fn remove_spare_machine_or_warn(&self) {
        if let Err(failure) = self.remove_spare_machine().await {
            tracing::warn!(
                "the spare machine of {} stays until its next start: {}",
                self.id,
                failure.message
            );
        }
    }

    /// Removes the spare machine of a rollback during which an earlier controller died.
    pub(crate) async fn clean_up_rollback(self: Arc<Self>, spare: Arc<dyn Backend>) {
        {
            let _stopping = self.locks.daemon.lock().await;
            self.remove_spare_machine_or_warn().await;
        }
        spare.remove_leftovers(&self.context).await;
    }
}

fn take_original(snapshot: &Snapshot, spec: &mut Spec) {
    // An upload that has announced its marks may begin only after the rollback.
    let had_no_own_marks = spec.original.has_no_own_marks;
    spec.original = snapshot.spec.original.clone();
    spec.copied_from = snapshot.spec.copied_from.clone();
    spec.original.has_no_own_marks &= had_no_own_marks;
}

/// Refuses a snapshot whose files would not work in the sandbox's machine, and names each difference.
fn check_fit(sandbox: &Sandbox, snapshot: &Snapshot) -> Result<()> {
    let name = &snapshot.facts.name;
    let hint = format!("`sandboxctl create --from {name}` creates a sandbox with its files");
    if let Some(mount) = &sandbox.spec.machine.mount {
        return Err(Reason::InvalidInput
            .because(format!(
                "the sandbox {} mounts {}, and a rollback never changes a directory of the host",
                sandbox.name,
                mount.path.display()
            ))
            .hint(hint));
    }
    let differences = differences(sandbox, snapshot);
    if differences.is_empty() {
        return Ok(());
    }
    Err(Reason::InvalidInput
        .because(format!(
            "the snapshot {name} does not fit the sandbox {}: {}",
            sandbox.name,
            differences.join("; ")
        ))
        .hint(hint))
}

fn differences(sandbox: &Sandbox, snapshot: &Snapshot) -> Vec<String> {
    let differs = |what: &str, saved: &str, own: &str| {
        format!("its {what} is {saved}, and the sandbox's is {own}")
    };
    let saved_machine = &snapshot.spec.machine;
    let own_machine = &sandbox.spec.machine;
    if saved_machine.backend.name() != own_machine.backend.name() {
        let own = own_machine.backend.name();
        return vec![differs("backend", saved_machine.backend.name(), own)];
    }

    let mut differences = Vec::new();
    let backend = sandbox.backend();
    let saved = snapshot.backend.stored_settings();
    let own = backend.stored_settings();
    if snapshot.backend.image_key() != backend.image_key() {
        let saved_image = saved.image.unwrap_or("none");
        if saved.image == own.image {
            differences.push(format!("it has another version of the image {saved_image}"));
        } else {
            differences.push(differs("image", saved_image, own.image.unwrap_or("none")));
        }
    }
    if saved_machine.workspace != own_machine.workspace {
        differences.push(differs(
            "workspace",
            &saved_machine.workspace.to_string_lossy(),
            &own_machine.workspace.to_string_lossy(),
        ));
    }
    if saved.read_only_root != own.read_only_root {
        let access = |is_read_only| {
            if is_read_only {
                "read-only"
            } else {
                "writable"
            }
        };
        differences.push(differs(
            "root",
            access(saved.read_only_root),
            access(own.read_only_root),
        ));
    }
    differences
}
