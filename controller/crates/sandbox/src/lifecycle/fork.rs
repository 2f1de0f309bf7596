//! Copies a sandbox into new ones, through a snapshot that is deleted afterwards.

use std::sync::Arc;

use futures_util::future::join_all;
use sandboxctl_host::{
    id::new_id,
    lock,
    principal::{Principal, Role},
};
use sandboxd_proto::{
    Result,
    controller::{ForkRequest, Lifetimes},
};

use super::{Identity, Life, Origin, create::too_many_sandboxes, lease::count_active};
use crate::{Sandbox, Sandboxes, backend::MachineSource, rights, snapshots::Snapshot};

impl Sandboxes {
    /// Creates all the forks or none. Each has the original's current files and settings, but not its lease or its host
    /// name. A mounted directory is copied.
    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = original.id))]
    pub async fn fork(
        self: &Arc<Self>,
        principal: &Principal,
        original: &Arc<Sandbox>,
        request: ForkRequest,
    ) -> Result<Vec<Arc<Sandbox>>> {
        let _snapshotting = original.begin_snapshot();
        if original.spec.group.is_some() && principal.role < Role::Operator {
            let profile = sandboxctl_config::load(&self.host.home.config, &original.spec.profile)?;
            rights::check_may_join_group(principal, &profile)?;
        }
        let count = request.count.max(1);
        let max_sandboxes = self.max_sandboxes()?;
        // The last fork has the longest name.
        fork_identity(original, &request, count).validate()?;
        if count_active(&lock(&self.all)) + count as usize > max_sandboxes {
            return Err(too_many_sandboxes(max_sandboxes));
        }
        let snapshot = self.snapshots.take(principal, original, None).await?;
        let no_lease = Lifetimes {
            lease_ms: Some(0),
            ..Default::default()
        };
        let inherited_life = Life {
            paused: false,
            ..original.life()
        }
        .with(no_lease);

        let mut builds = Vec::new();
        for number in 1..=count {
            let identity = fork_identity(original, &request, number);
            let life = inherited_life.with(request.lifetimes.unwrap_or_default());
            builds.push(self.build_fork(principal, &snapshot, identity, life, max_sandboxes));
        }
        let results = join_all(builds).await;
        self.snapshots.discard(&snapshot).await;

        let forks: Vec<_> = results.iter().flatten().cloned().collect();
        if let Err(failure) = self.commit_forks(results) {
            self.discard_all(&forks).await;
            return Err(failure);
        }
        Ok(forks)
    }

    async fn build_fork(
        &self,
        principal: &Principal,
        snapshot: &Snapshot,
        identity: Identity,
        life: Life,
        max_sandboxes: usize,
    ) -> Result<Arc<Sandbox>> {
        let id = new_id(6)?;
        let mut spec = snapshot.spec.clone();
        spec.name_in_group(&id, identity.name.as_deref());
        if let Some(settings) = snapshot.backend.fork_settings(&id)? {
            spec.machine.backend = settings;
        }
        let fork = self.reserve(&id, &spec, life, &identity, max_sandboxes)?;
        let build = async {
            fork.build(Origin::New(MachineSource::Snapshot(&snapshot.directory)))
                .await?;
            fork.record_repositories(Some(snapshot)).await?;
            Ok(())
        };
        self.build_or_discard(principal, &fork, "fork", build)
            .await
            .map_err(|error| error.failure)?;
        Ok(fork)
    }

    /// Commits the forks only if all of them were built.
    fn commit_forks(self: &Arc<Self>, results: Vec<Result<Arc<Sandbox>>>) -> Result<()> {
        let forks = results.into_iter().collect::<Result<Vec<_>>>()?;
        for fork in &forks {
            self.commit(fork)?;
        }
        Ok(())
    }
}

fn fork_identity(original: &Sandbox, request: &ForkRequest, number: u32) -> Identity {
    let name = match &request.name {
        Some(name) if request.count > 1 => Some(format!("{name}-{number}")),
        name => name.clone(),
    };
    let mut labels = original.labels.clone();
    labels.extend(request.labels.clone());
    Identity {
        team: original.team().into(),
        name,
        labels,
        idempotency_key: None,
    }
}
