//! Sandboxes: making them, finding them, reaching their daemons, and deleting them.
//!
//! A request and a profile become a [`Spec`], which is stored and is enough to start the sandbox again. A backend only
//! starts a daemon and hands back a byte stream. From there on, all is the same code: a [`Daemon`].

mod arrival;
mod attached;
mod binary;
mod checks;
mod checks_of_tools;
mod create;
mod daemon;
mod delegation;
mod desktop;
mod docker;
mod facts;
mod fixed_settings;
mod gateway;
mod kubernetes;
mod lease;
mod leftovers;
mod lifecycle;
mod lifetimes;
mod local;
mod mounted;
mod pool;
mod program;
mod provenance;
mod reload;
mod requirements;
mod reuse;
mod rights;
mod shared;
mod snapshots;
mod spec;
mod wanted;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use sandboxctl_config::HostPattern;
use sandboxctl_host::{
    home::Home,
    lock,
    principal::{Principal, Role},
    secrets::Vault,
    store::{Phase, Store},
};
use sandboxctl_policy::Policy;
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::json;

use self::{binary::Binary, pool::Pool, snapshots::Snapshots};
pub use self::{
    binary::content as daemon_program,
    create::{CreateOutcome, Recipe},
    daemon::Daemon,
    docker::{Images, probe as probe_docker},
    lifecycle::Sandbox,
    lifetimes::InUse,
    local::{apparmor_advice, restricted_by_apparmor},
    mounted::HostFile,
    program::{Ran, Running, describe_exit, own_program},
    spec::{Backend, Spec},
    wanted::{host_env, parse_hosts},
};

/// What the backends need of the host.
pub struct Host {
    home: Home,
    /// What no sandbox may see.
    private: Vec<(PathBuf, &'static str)>,
    binary: Binary,
    engines: docker::Engines,
    clusters: kubernetes::Clusters,
    vault: Arc<Vault>,
    store: Arc<Store>,
    /// A folder that is emptied at each start.
    scratch: PathBuf,
}

pub struct Sandboxes {
    pub snapshots: Arc<Snapshots>,
    host: Arc<Host>,
    store: Arc<Store>,
    /// By ID. Those still being made are here too, to hold their names.
    all: Mutex<BTreeMap<String, Arc<Sandbox>>>,
    pool: Pool,
}

impl Sandboxes {
    /// Takes over the stored sandboxes, and removes those that an earlier controller would have.
    pub fn open(home: Home, store: Arc<Store>, vault: Arc<Vault>) -> Result<Arc<Self>> {
        let (binary, scratch) = (Binary::install(&home.state)?, home.scratch());
        sandboxd_archive::remove_tree(&scratch)
            .and_then(|()| std::fs::create_dir(&scratch))
            .map_err(lifecycle::unwritable)?;
        let (private, engines, clusters) = (
            home.private(),
            docker::Engines::default(),
            kubernetes::Clusters::new(&home.state),
        );
        let host = Arc::new(Host {
            private,
            home,
            binary,
            engines,
            clusters,
            vault,
            store: store.clone(),
            scratch,
        });
        let (all, pool) = Default::default();
        let sandboxes = Arc::new(Self {
            snapshots: Snapshots::open(host.clone())?,
            host,
            store,
            all,
            pool,
        });
        for row in sandboxes.store.sandboxes()? {
            let (sandbox, sandboxes) = (
                Arc::new(Sandbox::new(sandboxes.host.clone(), &row)?),
                sandboxes.clone(),
            );
            // A secret from the environment must be known to the redactor before any result is.
            sandbox
                .spec
                .secrets()
                .into_iter()
                .for_each(|(_, name)| drop(sandbox.recorder.secrets.get(name)));
            lock(&sandboxes.all)
                .extend(Some((row.id, sandbox.clone())).filter(|_| row.team != pool::NO_TEAM));
            if row.phase == Phase::Ready
                && !sandbox.spec.ephemeral
                && !sandbox.life.borrow().is_over()
            {
                sandbox.mark_ready();
                sandbox.kept.cancel();
                tokio::spawn(sandbox.clone().adopt());
                tokio::spawn(sandboxes.tend(sandbox));
            } else {
                tokio::spawn(async move {
                    sandboxes.discard(&sandbox).await;
                    if row.phase == Phase::Creating {
                        leftovers::remove_late_container(&sandbox).await;
                    }
                });
            }
        }
        Ok(sandboxes)
    }

    /// By ID, by name, or by a unique start of an ID. The start of a name will not do: `rm web` must not find `web-2`.
    ///
    /// What they cannot see is not there. A name counts only in their own team, so that no other can capture it.
    pub fn find(&self, principal: &Principal, wanted: &str) -> Result<Arc<Sandbox>> {
        let all = lock(&self.all);
        let is_seen = |sandbox: &&Arc<Sandbox>| sandbox.is_seen_by(principal);
        if let Some(sandbox) = all.get(wanted).filter(is_seen) {
            return Ok(sandbox.clone());
        }
        let seen = || all.values().filter(is_seen);
        if let Some(own) =
            seen().find(|sandbox| sandbox.name == wanted && sandbox.team() == principal.own_team())
        {
            return Ok(own.clone());
        }
        if let Some(other) = seen().find(|sandbox| sandbox.name == wanted) {
            return Err(unknown(wanted).hint(format!(
                "a team has one of that name; add --team {}",
                other.team()
            )));
        }
        // A short name that is mistyped or gone, such as a task's number, must not find another sandbox.
        let is_prefix =
            wanted.len() >= 6 && !self.store.was_a_name(wanted, principal.own_team())?;
        let found =
            Vec::from_iter(seen().filter(|sandbox| is_prefix && sandbox.id.starts_with(wanted)));
        match found[..] {
            [] => Err(self.not_found(principal, wanted)),
            [sandbox] => Ok(sandbox.clone()),
            [one, other, ..] => Err(Reason::AmbiguousMatch
                .because(format!("{wanted:?} could be {} or {}", one.id, other.id))
                .hint("give more of the ID")),
        }
    }

    /// Changes its permissions or its hosts, at once and for good, and records that as `summary`.
    pub fn update(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        summary: &str,
        change: impl FnOnce(&mut Spec),
    ) -> Result<()> {
        let (_sole, mut spec) = (lock(&sandbox.updating), sandbox.current_spec());
        change(&mut spec);
        self.apply_spec(principal, sandbox, summary, spec)
    }

    /// Stores `spec` and puts it into force. The caller holds `sandbox.updating`.
    fn apply_spec(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        summary: &str,
        spec: Spec,
    ) -> Result<()> {
        let policy = Policy::new(spec.permissions.clone())?;
        let arguments = json!({"permissions": spec.permissions, "allow_hosts": spec.network.allow});
        let entry = sandbox
            .recorder
            .command(principal, "update", summary, &arguments)?;
        self.store.set_spec(&sandbox.id, &spec::encode(&spec)?)?;
        self.store.conclude(entry, Ok("changed"));
        *lock(&sandbox.policy) = Arc::new(policy);
        sandbox.gateway.set_settings(spec.network.clone());
        *lock(&sandbox.updated_spec) = spec;
        Ok(())
    }

    /// The first host also turns the sandbox's proxy on.
    pub async fn allow_hosts(
        &self,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
        hosts: Vec<HostPattern>,
    ) -> Result<()> {
        let daemon = sandbox.daemon_even_if_paused().await?;
        let (summary, had_proxy) = (
            Vec::from_iter(hosts.iter().map(ToString::to_string)).join(", "),
            sandbox.gateway.has_proxy(),
        );
        self.update(principal, sandbox, &format!("allow {summary}"), |spec| {
            spec.add_allowed_hosts(&hosts)
        })?;
        if had_proxy {
            Ok(())
        } else {
            sandbox.gateway.open(&daemon).await
        }
    }

    /// Like `find`, but it also knows removed sandboxes, and gives only the ID. It is not for callers.
    pub fn find_in_history(&self, principal: &Principal, wanted: &str) -> Result<String> {
        match self.find(principal, wanted) {
            Err(failure) if failure.reason == Reason::NotFound && principal.role > Role::Caller => {
                self.store
                    .removed_sandbox(wanted, principal.own_team(), principal.team.is_none())?
                    .ok_or(failure)
            }
            found => found.map(|sandbox| sandbox.id.clone()),
        }
    }

    /// Oldest first.
    pub fn list(&self, principal: &Principal) -> Vec<Arc<Sandbox>> {
        let is_seen = |sandbox: &&Arc<Sandbox>| sandbox.is_seen_by(principal);
        let mut ready: Vec<_> = lock(&self.all).values().filter(is_seen).cloned().collect();
        ready.sort_by_key(|sandbox| sandbox.created_ms);
        ready
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.all).is_empty()
    }

    /// How many uses are under way, with each sandbox that is being made or removed.
    pub fn count_work(&self) -> usize {
        let is_changing =
            |sandbox: &Sandbox| !sandbox.is_ready() || sandbox.removal.try_lock().is_err();
        lock(&self.all)
            .values()
            .map(|sandbox| sandbox.usage.borrow().users + usize::from(is_changing(sandbox)))
            .sum()
    }

    /// Removes those that are due for deletion, that an earlier removal failed for, or whose container or pod is lost. Returns their IDs.
    pub async fn prune(&self, principal: &Principal) -> Result<Vec<String>> {
        let (mut pruned, mut outcome) = (Vec::new(), Ok(()));
        for sandbox in self.list(principal) {
            let is_over = sandbox.kept.is_cancelled() && sandbox.life.borrow().is_over();
            if is_over || sandbox.removed.is_cancelled() || sandbox.observe().await.lost {
                // One that cannot be removed does not keep the others.
                outcome = outcome.and(self.remove(principal, &sandbox).await);
                pruned.push(sandbox.id.clone());
            }
        }
        outcome.map(|()| pruned)
    }

    /// If this fails, the sandbox is still listed and can be removed again.
    pub async fn remove(&self, principal: &Principal, sandbox: &Sandbox) -> Result<()> {
        self.remove_if(principal, sandbox, || true).await
    }

    async fn remove_if(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        is_due: impl Fn() -> bool,
    ) -> Result<()> {
        if sandbox.team() == pool::NO_TEAM {
            return self.forget(sandbox).await;
        }
        let _sole = sandbox.removal.lock().await;
        if !lock(&self.all).contains_key(&sandbox.id) || !is_due() {
            return Ok(());
        }
        // On a full disk nothing can be recorded until the files are gone, and that must not keep them there.
        let _ = self.store.set_phase(&sandbox.id, Phase::Removing);
        let outcome = if sandbox.life.borrow().is_over() {
            "expired"
        } else {
            "removed"
        };
        let entry = sandbox
            .recorder
            .command(principal, "rm", &sandbox.name, &json!({}))?;
        let removed = Box::pin(sandbox.destroy())
            .await
            .and_then(|()| self.store.set_phase(&sandbox.id, Phase::Removed));
        self.store
            .conclude(entry, removed.as_ref().map(|()| outcome));
        match &removed {
            Ok(()) => drop(lock(&self.all).remove(&sandbox.id)),
            Err(_) => sandbox.mark_ready(),
        }
        removed
    }

    /// Removes a sandbox where there is nobody to tell of a failure.
    pub async fn discard(&self, sandbox: &Sandbox) {
        if let Err(failure) = self.remove(&Principal::controller(), sandbox).await {
            tracing::error!(
                "sandbox {} was not removed: {}",
                sandbox.id,
                failure.message
            );
        }
    }
}

fn unknown(wanted: &str) -> Failure {
    Reason::NotFound
        .because(format!("there is no sandbox {wanted:?}"))
        .hint("`sandboxctl ls` lists them")
}
