//! The set of a controller's sandboxes: loading, finding and updating them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use sandboxctl_host::{
    home::Home,
    lock,
    principal::{Principal, Role},
    secrets::Vault,
    store::{Phase, SandboxRow, Store},
};
use sandboxctl_images::Images;
use sandboxctl_policy::Policy;
use sandboxd_proto::{Detail, Failure, Reason, Result};
use serde_json::json;

use crate::{
    Backends, ConnectionApprover, Sandbox, Spec, ToolValidator,
    backend::HostEnv,
    disk,
    host::Host,
    lifecycle::{Event, Life},
    pool::{POOL_TEAM, Pool},
    request::caller_env,
    sandbox::CurrentSettings,
    snapshots::Snapshots,
    spec,
};

/// A shorter name that is mistyped or gone, such as a task's number, must not find another sandbox by its ID.
const MIN_ID_PREFIX: usize = 6;

/// Sandboxes by ID.
pub(crate) type SandboxMap = BTreeMap<String, Arc<Sandbox>>;

pub struct Sandboxes {
    pub snapshots: Arc<Snapshots>,
    pub(crate) host: Arc<Host>,
    pub(crate) store: Arc<Store>,
    /// Includes the sandboxes that are still being built, to reserve their names.
    pub(crate) all: Mutex<SandboxMap>,
    pub(crate) pool: Pool,
    /// Held while [`Self::refresh_disk_usage`] runs.
    pub(crate) disk_refresh: Arc<tokio::sync::Mutex<()>>,
}

impl Sandboxes {
    /// Takes over the stored sandboxes, and removes those that an earlier controller would have removed.
    pub fn open(
        home: Home,
        store: Arc<Store>,
        vault: Arc<Vault>,
        backends: Backends,
        tool_validator: Arc<dyn ToolValidator>,
        connection_approver: Arc<dyn ConnectionApprover>,
    ) -> Result<Arc<Self>> {
        let host = Arc::new(Host::open(
            home,
            store.clone(),
            vault,
            backends,
            tool_validator,
            connection_approver,
        )?);
        let rows = store.sandboxes()?;
        let ids = rows.iter().map(|row| row.id.clone()).collect();
        let sandboxes = Arc::new(Self {
            snapshots: Snapshots::open(host.clone(), &ids)?,
            host,
            store,
            all: Mutex::default(),
            pool: Pool::default(),
            disk_refresh: Arc::default(),
        });
        sandboxes
            .host
            .sandboxes
            .get_or_init(|| Arc::downgrade(&sandboxes));
        for row in rows {
            sandboxes.take_over(&row)?;
        }
        tokio::spawn(disk::watch_state_disk(Arc::downgrade(&sandboxes)));
        Ok(sandboxes)
    }

    fn take_over(self: &Arc<Self>, row: &SandboxRow) -> Result<()> {
        let sandbox = Arc::new(Sandbox::load(self.host.clone(), row)?);
        // Reading a secret registers it with the redactor, which must know one from the environment before any result.
        for (_, name) in sandbox.spec.secrets() {
            let _ = sandbox.recorder.secrets.get(name);
        }
        if row.team != POOL_TEAM {
            lock(&self.all).insert(row.id.clone(), sandbox.clone());
        }
        if let Some(spare) = sandbox.spare_machine()? {
            tokio::spawn(sandbox.clone().clean_up_rollback(spare));
        }
        let sandboxes = self.clone();
        if row.phase == Phase::Ready
            && !sandbox.spec.machine.ephemeral
            && !sandbox.life().is_expired()
        {
            sandbox.transition(Event::Committed);
            tokio::spawn(sandbox.clone().connect_after_restart());
            tokio::spawn(sandboxes.enforce_lifetimes(sandbox));
            return Ok(());
        }
        let was_being_created = row.phase == Phase::Creating;
        tokio::spawn(async move {
            sandboxes.discard(&sandbox).await;
            if was_being_created {
                sandbox.backend().remove_leftovers(&sandbox.context).await;
            }
        });
        Ok(())
    }

    /// Finds a sandbox by ID, by name, or by a unique prefix of its ID. A prefix of a name does not count: `rm web` must not
    /// find `web-2`.
    ///
    /// A sandbox that the principal cannot see is not found. A name counts only in the principal's own team, so that no other
    /// team can capture it.
    pub fn find(&self, principal: &Principal, query: &str) -> Result<Arc<Sandbox>> {
        let all = lock(&self.all);
        if let Some(sandbox) = all.get(query)
            && sandbox.is_visible_to(principal)
        {
            return Ok(sandbox.clone());
        }
        let visible = || {
            all.values()
                .filter(|sandbox| sandbox.is_visible_to(principal))
        };
        let named = || visible().filter(|sandbox| sandbox.name == query);
        if let Some(sandbox) = named().find(|sandbox| sandbox.team() == principal.own_team()) {
            return Ok(sandbox.clone());
        }
        if let Some(other) = named().next() {
            let hint = format!("a team has one of that name; add --team {}", other.team());
            return Err(no_such_sandbox(query).hint(hint));
        }
        if query.len() < MIN_ID_PREFIX || self.store.name_was_used(query, principal.own_team())? {
            return Err(self.not_found(principal, query));
        }
        let matches: Vec<_> = visible()
            .filter(|sandbox| sandbox.id.starts_with(query))
            .collect();
        match matches[..] {
            [] => Err(self.not_found(principal, query)),
            [sandbox] => Ok(sandbox.clone()),
            [first, second, ..] => Err(Reason::AmbiguousMatch
                .because(format!("{query:?} could be {} or {}", first.id, second.id))
                .hint("give more of the ID")),
        }
    }

    /// The failure for a query that finds nothing. It says so if the last sandbox of that name has expired.
    fn not_found(&self, principal: &Principal, query: &str) -> Failure {
        let mut failure = no_such_sandbox(query);
        if principal.role > Role::Caller
            && let Ok(Some(id)) = self.find_removed(principal, query)
            && let Ok((life, Some(removed_ms))) = self.store.life_and_removal_time(&id)
            && let Ok(life) = spec::decode::<Life>(&life)
            && let Some(cause) = life.expiry_cause(removed_ms)
        {
            failure.message += &format!(": it was removed {cause}");
        }
        failure
    }

    fn find_removed(&self, principal: &Principal, query: &str) -> Result<Option<String>> {
        self.store
            .removed_sandbox(query, principal.own_team(), principal.team.is_none())
    }

    /// Like [`Self::find`], but returns only the ID, and also finds removed sandboxes for any role above caller.
    pub fn find_in_history(&self, principal: &Principal, query: &str) -> Result<String> {
        match self.find(principal, query) {
            Ok(sandbox) => Ok(sandbox.id.clone()),
            Err(failure) if failure.reason == Reason::NotFound && principal.role > Role::Caller => {
                self.find_removed(principal, query)?.ok_or(failure)
            }
            Err(failure) => Err(failure),
        }
    }

    /// The sandboxes that the principal can see, oldest first.
    pub fn list(&self, principal: &Principal) -> Vec<Arc<Sandbox>> {
        let mut visible = Vec::new();
        for sandbox in lock(&self.all).values() {
            if sandbox.is_visible_to(principal) {
                visible.push(sandbox.clone());
            }
        }
        visible.sort_by_key(|sandbox| sandbox.created_ms);
        visible
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.all).is_empty()
    }

    /// Counts the uses that are under way, and the sandboxes that are being built, copied or removed.
    pub fn count_work(&self) -> usize {
        let mut count = 0;
        for sandbox in lock(&self.all).values() {
            count += sandbox.usage.borrow().users;
            if !sandbox.state().is_listed() || sandbox.locks.removal.try_lock().is_err() {
                count += 1;
            }
        }
        count
    }

    /// Changes a sandbox's permissions, at once and for good, and records that as `summary`.
    pub fn update(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        summary: &str,
        change: impl FnOnce(&mut Spec),
    ) -> Result<()> {
        let _updating = lock(&sandbox.locks.update);
        let mut spec = sandbox.current_spec();
        change(&mut spec);
        self.apply_spec(principal, sandbox, summary, spec)
    }

    /// Stores `spec` and puts it into force. The caller holds `sandbox.locks.update`.
    pub(crate) fn apply_spec(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        summary: &str,
        spec: Spec,
    ) -> Result<()> {
        let policy = Arc::new(Policy::new(spec.permissions.clone())?);
        let arguments = json!({"permissions": spec.permissions, "allow_hosts": spec.network.allow, "allow_private": spec.network.allow_private, "only_hosts": spec.only_hosts});
        let entry = sandbox
            .recorder
            .command(principal, "update", summary, &arguments)?;
        self.store.set_spec(&sandbox.id, &spec::encode(&spec)?)?;
        self.store.conclude(entry, Ok("changed"));
        let mut settings = lock(&sandbox.settings);
        sandbox.gateway.set_settings(spec.restricted_network());
        *settings = CurrentSettings { spec, policy };
        Ok(())
    }

    /// The state that the backends share.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Releases what the backends hold, as the controller ends.
    pub async fn close_backends(&self) {
        self.host.backends.close().await;
    }

    /// The images that `local` sandboxes run.
    pub fn images(&self) -> &Arc<Images> {
        &self.host.images
    }

    /// The variables that apply to a request, given those that its principal sent.
    pub fn host_env_for(&self, principal: &Principal, sent: HostEnv) -> HostEnv {
        self.host
            .backends
            .complete_host_env(caller_env(principal, sent))
    }
}

fn no_such_sandbox(query: &str) -> Failure {
    Reason::NotFound
        .because(format!("there is no sandbox {query:?}"))
        .hint("`sandboxctl ls` lists them")
        .detail(Detail::NoSandbox)
}
