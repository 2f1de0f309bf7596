//! Sandboxes: making them, finding them, reaching their daemons, and deleting them.
//!
//! A request and a profile become a [`Spec`], which is stored and is enough to start the sandbox again. A backend only
//! starts a daemon and hands back a byte stream. From there on, all is the same code: a [`Daemon`].

mod attached;
mod binary;
mod checks;
mod daemon;
mod docker;
mod gateway;
mod lifecycle;
mod local;
mod shared;
mod spec;
mod wanted;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use sandboxd_proto::{Failure, Reason, Result, controller::CreateRequest};
use serde_json::json;

use self::{binary::Binary, wanted::Wanted};
pub(crate) use self::{
    binary::content as daemon_program,
    daemon::Daemon,
    docker::Images,
    docker::probe as probe_docker,
    lifecycle::Sandbox,
    local::{apparmor_advice, restricted_by_apparmor},
    spec::{Backend, Spec},
    wanted::parse_hosts,
};
use crate::{
    config::{HostPattern, Origins},
    home::Home,
    lock,
    policy::Policy,
    progress::Reporter,
    secrets::Secrets,
    store::{self, Phase, SandboxRow, Store},
};

/// What the backends need of the host.
pub(crate) struct Host {
    home: Home,
    /// What no sandbox may see.
    private: Vec<(PathBuf, &'static str)>,
    binary: Binary,
    engines: docker::Engines,
    secrets: Arc<Secrets>,
    store: Arc<Store>,
    /// A folder that is emptied at each start.
    scratch: PathBuf,
}

pub(crate) struct Sandboxes {
    host: Arc<Host>,
    store: Arc<Store>,
    /// By ID. Those still being made are here too, to hold their names.
    all: Mutex<BTreeMap<String, Arc<Sandbox>>>,
}

impl Sandboxes {
    /// Takes over the stored sandboxes. Also returns those that an earlier controller would have removed.
    pub(crate) fn open(home: Home, store: Arc<Store>, secrets: Arc<Secrets>) -> Result<(Self, Vec<Arc<Sandbox>>)> {
        let (binary, scratch) = (Binary::install(&home.state)?, home.state.join("scratch"));
        sandboxd_archive::remove_tree(&scratch)
            .and_then(|()| std::fs::create_dir(&scratch))
            .map_err(lifecycle::unwritable)?;
        let host = Arc::new(Host {
            private: home.private(),
            home,
            binary,
            engines: docker::Engines::default(),
            secrets,
            store: store.clone(),
            scratch,
        });
        let (mut all, mut abandoned) = (BTreeMap::new(), Vec::new());
        for row in store.sandboxes()? {
            let sandbox = Arc::new(Sandbox::new(host.clone(), &row)?);
            // A secret from the environment must be known to the redactor before any result is.
            sandbox.spec.secrets().into_iter().for_each(|(_, name)| drop(host.secrets.get(name)));
            if row.phase == Phase::Ready && !sandbox.spec.ephemeral {
                sandbox.mark_ready();
            } else {
                abandoned.push(sandbox.clone());
            }
            all.insert(row.id, sandbox);
        }
        Ok((Self { host, store, all: Mutex::new(all) }, abandoned))
    }

    /// `cancelled` ends a pull. Once the sandbox is being made, it is made whole or not at all.
    pub(crate) async fn create(
        &self,
        request: CreateRequest,
        progress: &Reporter,
        cancelled: impl Future<Output = ()>,
    ) -> Result<Arc<Sandbox>> {
        let id = store::new_id(6)?;
        let (name, provisional) = (request.name.clone().unwrap_or_else(|| id.clone()), request.provisional);
        check_name(&lock(&self.all), &name)?;
        let wanted = Wanted::new(request, &self.host.home)?;
        let spec = tokio::select! {
            spec = wanted.settle(&id, &self.host, progress) => spec?,
            () = cancelled => return Err(Reason::Cancelled.because("the caller has gone")),
        };
        let row = SandboxRow { id, name, phase: Phase::Creating, spec: spec.encode()?, created_ms: store::now_ms() };
        let sandbox = Arc::new(Sandbox::new(self.host.clone(), &row)?);
        let summary = format!("{} ({})", row.name, spec.image().unwrap_or(spec.backend.name()));
        let arguments = json!({"profile": spec.profile, "mode": spec.permissions.mode, "mount": spec.mount.as_ref().map(|mount| &mount.path)});
        let entry = self.store.operator_entry(&row.id, "create", &summary, &arguments)?;
        {
            let mut all = lock(&self.all);
            check_name(&all, &row.name)?;
            self.store.add_sandbox(&row)?;
            all.insert(row.id.clone(), sandbox.clone());
        }
        let made = sandbox.build(&wanted).await.and_then(|()| if provisional { Ok(()) } else { self.keep(&sandbox) });
        self.store.conclude(entry, made.as_ref().map(|()| "ready"));
        if let Err(failure) = made {
            self.discard(&sandbox).await;
            return Err(wanted.blame_start(failure));
        }
        sandbox.mark_ready();
        Ok(sandbox)
    }

    /// By ID, by name, or by a unique start of an ID. The start of a name will not do: `rm web` must not find `web-2`.
    pub(crate) fn find(&self, wanted: &str) -> Result<Arc<Sandbox>> {
        let all = lock(&self.all);
        let ready = || all.values().filter(|sandbox| sandbox.is_ready());
        if let Some(sandbox) = all.get(wanted).or_else(|| ready().find(|sandbox| sandbox.name == wanted)) {
            return Some(sandbox).filter(|sandbox| sandbox.is_ready()).cloned().ok_or_else(|| unknown(wanted));
        }
        let mut found = ready().filter(|sandbox| sandbox.id.starts_with(wanted));
        match (found.next().filter(|_| !wanted.is_empty()), found.next()) {
            (None, _) => Err(unknown(wanted)),
            _ if self.store.was_a_name(wanted)? => Err(unknown(wanted)),
            (Some(sandbox), None) => Ok(sandbox.clone()),
            (Some(one), Some(other)) => Err(Reason::AmbiguousMatch
                .because(format!("{wanted:?} could be {} or {}", one.id, other.id))
                .hint("give more of the ID")),
        }
    }

    /// Until this, a sandbox counts as half made, and goes if its maker or the controller does.
    pub(crate) fn keep(&self, sandbox: &Sandbox) -> Result<()> {
        self.store.set_phase(&sandbox.id, Phase::Ready).map(|()| sandbox.kept.cancel())
    }

    /// Changes its permissions or its hosts, at once and for good, and records that as `summary`.
    pub(crate) fn update(&self, sandbox: &Sandbox, summary: &str, change: impl FnOnce(&mut Spec)) -> Result<()> {
        let (_sole, mut spec) = (lock(&sandbox.updating), sandbox.current_spec());
        change(&mut spec);
        let policy = Policy::new(spec.permissions.clone(), &Origins::default())?;
        let arguments = json!({"permissions": spec.permissions, "allow_hosts": spec.network.allow});
        let entry = self.store.operator_entry(&sandbox.id, "update", summary, &arguments)?;
        self.store.set_spec(&sandbox.id, &spec.encode()?)?;
        self.store.conclude(entry, Ok("changed"));
        (*lock(&sandbox.policy), *lock(&sandbox.gateway.allowed)) = (Arc::new(policy), spec.network.allow);
        Ok(())
    }

    /// The first host also turns the sandbox's proxy on.
    pub(crate) async fn allow_hosts(&self, sandbox: &Arc<Sandbox>, hosts: Vec<HostPattern>) -> Result<()> {
        let (daemon, summary) =
            (sandbox.daemon().await?, Vec::from_iter(hosts.iter().map(ToString::to_string)).join(", "));
        let had_proxy = sandbox.gateway.has_proxy();
        self.update(sandbox, &format!("allow {summary}"), |Spec { network, .. }| {
            network.allow.retain(|host| !hosts.contains(host));
            network.allow.extend(hosts);
        })?;
        if had_proxy { Ok(()) } else { sandbox.gateway.open(&daemon).await }
    }

    /// Like `find`, but it also knows removed sandboxes, and gives only the ID.
    pub(crate) fn find_in_history(&self, wanted: &str) -> Result<String> {
        match self.find(wanted) {
            Err(failure) if failure.reason == Reason::NotFound => self.store.removed_sandbox(wanted)?.ok_or(failure),
            found => found.map(|sandbox| sandbox.id.clone()),
        }
    }

    /// Oldest first.
    pub(crate) fn list(&self) -> Vec<Arc<Sandbox>> {
        let mut ready: Vec<_> = lock(&self.all).values().filter(|sandbox| sandbox.is_ready()).cloned().collect();
        ready.sort_by_key(|sandbox| sandbox.created_ms);
        ready
    }

    /// If this fails, the sandbox is still listed and can be removed again.
    pub(crate) async fn remove(&self, sandbox: &Sandbox) -> Result<()> {
        let _sole = sandbox.removal.lock().await;
        if !lock(&self.all).contains_key(&sandbox.id) {
            return Ok(());
        }
        // On a full disk nothing can be recorded until the files are gone, and that must not keep them there.
        let _ = self.store.set_phase(&sandbox.id, Phase::Removing);
        let entry = self.store.operator_entry(&sandbox.id, "rm", &sandbox.name, &json!({}))?;
        let removed = sandbox.destroy().await.and_then(|()| self.store.set_phase(&sandbox.id, Phase::Removed));
        self.store.conclude(entry, removed.as_ref().map(|()| "removed"));
        match &removed {
            Ok(()) => drop(lock(&self.all).remove(&sandbox.id)),
            Err(_) => sandbox.mark_ready(),
        }
        removed
    }

    /// Removes a sandbox where there is nobody to tell of a failure.
    pub(crate) async fn discard(&self, sandbox: &Sandbox) {
        if let Err(failure) = self.remove(sandbox).await {
            tracing::error!("sandbox {} was not removed: {}", sandbox.id, failure.message);
        }
    }
}

fn unknown(wanted: &str) -> Failure {
    Reason::NotFound.because(format!("there is no sandbox {wanted:?}")).hint("`sandboxctl ls` lists them")
}

fn check_name(all: &BTreeMap<String, Arc<Sandbox>>, name: &str) -> Result<()> {
    let well_formed = name.len() <= 63
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character));
    if !well_formed {
        return Err(Reason::InvalidInput
            .because(format!("{name:?} cannot be the name of a sandbox"))
            .hint("use up to 63 ASCII letters, digits, `_`, `.` and `-`, and start with a letter or digit"));
    }
    if all.values().any(|sandbox| sandbox.name == name || sandbox.id == name) {
        return Err(Reason::AlreadyExists
            .because(format!("there is already a sandbox named {name}"))
            .hint(format!("choose another name, or run `sandboxctl rm {name}`")));
    }
    Ok(())
}
