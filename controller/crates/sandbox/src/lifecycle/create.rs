//! Creates a sandbox from a profile, a pool or a snapshot. A retry finds the same sandbox, and a failure rolls it back.

use std::{collections::BTreeMap, pin::pin, sync::Arc};

use prost::Message;
use sandboxctl_config as config;
use sandboxctl_config::{Origins, Profile};
use sandboxctl_host::{
    id::new_id,
    lock, principal,
    principal::Principal,
    progress::ProgressReporter,
    store::{Key, SandboxRow},
    time::now_ms,
};
use sandboxd_proto::{Failure, Reason, Result, controller::CreateRequest};
use serde_json::json;

use super::{Event, Life, Origin, lease::count_active};
use crate::{
    Sandbox, Sandboxes, SetupError, Spec,
    allowed_hosts::{check_reachable, parse_hosts},
    backend::MachineSource,
    group, labels,
    request::{DEFAULT_PROFILE, SandboxRequest},
    sandboxes::SandboxMap,
    snapshots::Snapshot,
    spec,
};

/// How many sandboxes with an ended lease are kept for each slot under `max_sandboxes`.
const MAX_RETAINED_PER_SLOT: usize = 10;

pub struct CreateOutcome {
    pub sandbox: Arc<Sandbox>,
    /// An earlier request created the sandbox.
    pub existed: bool,
}

/// What a sandbox is created from, besides the request.
pub struct CreateOptions<'a> {
    /// Replaces the profile that the request names.
    pub profile: Option<Profile>,
    /// Refuses a spec whose tools cannot work, before anything is pulled or started.
    pub validate_tools: &'a (dyn Fn(Spec, &Origins) -> Result<()> + Sync),
}

/// What a new sandbox will be known by.
pub(crate) struct Identity {
    pub team: String,
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub idempotency_key: Option<Key>,
}

impl Identity {
    fn of_request(principal: &Principal, request: &CreateRequest) -> Result<Self> {
        let mut idempotency_key = None;
        if let Some(key) = &request.idempotency_key {
            // A retry may come from a shell with other variables.
            let without_env = CreateRequest {
                host_env: BTreeMap::new(),
                ..request.clone()
            };
            idempotency_key = Some(Key::new(key.clone(), &without_env.encode_to_vec())?);
        }
        let identity = Self {
            team: principal.own_team().into(),
            name: request.name.clone(),
            labels: request.labels.clone(),
            idempotency_key,
        };
        identity.validate()?;
        if request.if_absent && request.name.is_none() {
            return Err(Reason::InvalidInput
                .because("--if-absent goes by the name, and there is none")
                .hint("add --name"));
        }
        Ok(identity)
    }

    pub(super) fn validate(&self) -> Result<()> {
        if let Some(name) = &self.name {
            principal::validate_name("sandbox", name)?;
        }
        labels::validate(&self.labels)
    }

    pub(crate) fn row(&self, id: &str, spec: &Spec, life: Life) -> Result<SandboxRow> {
        Ok(SandboxRow {
            id: id.into(),
            name: self.name.clone().unwrap_or_else(|| id.into()),
            team: self.team.clone(),
            spec: spec::encode(spec)?,
            labels: spec::encode(&self.labels)?,
            life: spec::encode(&life)?,
            key: self.idempotency_key.clone(),
            created_ms: now_ms(),
            ..Default::default()
        })
    }

    pub(crate) fn has_key_of(&self, other: &Sandbox) -> bool {
        let Some(key) = &self.idempotency_key else {
            return false;
        };
        other.team() == self.team && other.has_key(Some(&key.text))
    }

    pub(crate) fn has_name_of(&self, other: &Sandbox) -> bool {
        let Some(name) = &self.name else {
            return false;
        };
        other.team() == self.team && (*name == other.name || *name == other.id)
    }
}

/// A sandbox that holds its name and has yet to be built.
struct Reserved {
    sandbox: Arc<Sandbox>,
    /// The pooled sandbox whose machine it takes.
    warm: Option<Arc<Sandbox>>,
}

impl Sandboxes {
    /// Creates a sandbox, or returns the one that an earlier request with the same key or name created.
    ///
    /// `cancelled` interrupts an image pull or the wait for that earlier request. It interrupts the machine's start only
    /// if the backend has `cancellable_start`.
    #[tracing::instrument(level = "debug", skip_all, fields(team = principal.own_team()))]
    pub async fn create(
        self: &Arc<Self>,
        principal: &Principal,
        request: CreateRequest,
        options: CreateOptions<'_>,
        progress: &ProgressReporter,
        cancelled: impl Future<Output = ()>,
    ) -> Result<CreateOutcome> {
        let mut cancelled = pin!(cancelled);
        let identity = Identity::of_request(principal, &request)?;
        let lookup = self.find_existing(principal, &identity, &request);
        if let Some(sandbox) = unless_cancelled(lookup, &mut cancelled).await? {
            return Ok(CreateOutcome {
                sandbox,
                existed: true,
            });
        }

        let borrowed = match &request.snapshot {
            Some(name) => Some(
                self.snapshots
                    .borrow(principal, name, principal.own_team())
                    .await?,
            ),
            None => None,
        };
        let snapshot = borrowed.as_ref().map(|borrowed| &*borrowed.snapshot);
        let merged = self.merge_request(principal, request.clone(), options, snapshot)?;
        if !request.if_absent && identity.idempotency_key.is_none() {
            // This fails early, before an image is pulled. `reserve` makes the check that counts.
            check_name_and_limits(&lock(&self.all), &identity, merged.max_sandboxes)?;
        }
        let id = new_id(6)?;
        let resolve = Box::pin(merged.resolve_spec(&id, &self.host, progress));
        let mut spec = unless_cancelled(resolve, &mut cancelled).await?;
        spec.name_in_group(&id, identity.name.as_deref());

        let Reserved { sandbox, warm } = loop {
            let failure = match self.reserve_from_pool_or_new(&id, &spec, &identity, &merged) {
                Ok(reserved) => break reserved,
                Err(failure) => failure,
            };
            // Another request for the same sandbox may have won the race since the lookup above.
            let may_reuse = failure.reason == Reason::AlreadyExists
                && (request.if_absent || self.is_key_taken(&identity));
            if !may_reuse {
                return Err(failure);
            }
            if let Some(sandbox) = self.find_existing(principal, &identity, &request).await? {
                return Ok(CreateOutcome {
                    sandbox,
                    existed: true,
                });
            }
        };
        self.refill(
            &spec.profile,
            merged.machine.settings.pool,
            merged.machine.host_env.clone(),
        );

        let origin = match warm {
            Some(warm) => Origin::Pool(warm),
            None => Origin::New(machine_source(&merged, snapshot)),
        };
        let build = async {
            Box::pin(sandbox.build(origin)).await?;
            sandbox.record_repositories(snapshot).await?;
            if !merged.trial {
                self.host
                    .tool_validator
                    .check_requirements(&sandbox)
                    .await?;
            }
            if !request.provisional {
                self.commit(&sandbox)?;
            }
            Ok(())
        };
        // With `if_absent`, other requests may be waiting for this sandbox.
        let may_abandon = sandbox.capabilities().cancellable_start && !request.if_absent;
        let build_or_abandon = async {
            let mut build = pin!(build);
            tokio::select! {
                built = &mut build => return built,
                () = cancelled, if may_abandon => sandbox.transition(Event::RemovalStarted),
            }
            // Starting the removal interrupts the build. Wait for it to end before rolling back.
            build.await
        };
        self.build_or_discard(principal, &sandbox, "create", build_or_abandon)
            .await
            .map_err(|error| merged.locate_start_error(error))?;
        Ok(CreateOutcome {
            sandbox,
            existed: false,
        })
    }

    /// Merges the request with its profile and its snapshot, and validates the result.
    fn merge_request(
        &self,
        principal: &Principal,
        mut request: CreateRequest,
        options: CreateOptions<'_>,
        snapshot: Option<&Snapshot>,
    ) -> Result<SandboxRequest> {
        if let Some(snapshot) = snapshot {
            snapshot.fill_request(&mut request)?;
        }
        let mut profile = match options.profile {
            Some(profile) => profile,
            None => config::load(
                &self.host.home.config,
                request.profile.as_deref().unwrap_or(DEFAULT_PROFILE),
            )?,
        };
        self.host.look_for_engine(principal, &request, &mut profile);
        let allow = parse_hosts(&request.allow_hosts)?;
        let allow_private = parse_hosts(&request.allow_private)?;
        let mut merged =
            SandboxRequest::new(principal, request, profile, &*self.host.tool_validator)?;
        check_reachable(&merged.spec.network, &allow, &allow_private)?;
        merged.complete_host_env(&self.host);
        (options.validate_tools)(merged.unresolved_spec(), &merged.machine.origins)?;
        if let Some(snapshot) = snapshot {
            merged.start_from(&snapshot.spec);
        }
        Ok(merged)
    }

    /// Reserves a sandbox with the ID and the machine of a pooled one, or else with `id`.
    fn reserve_from_pool_or_new(
        &self,
        id: &str,
        spec: &Spec,
        identity: &Identity,
        request: &SandboxRequest,
    ) -> Result<Reserved> {
        let warm = match request.machine.snapshot {
            Some(_) => None,
            None => self.take_from_pool(spec)?,
        };
        let life = Life::default().with(request.machine.lifetimes);
        let Some(warm) = warm else {
            let sandbox = self.reserve(id, spec, life, identity, request.max_sandboxes)?;
            return Ok(Reserved {
                sandbox,
                warm: None,
            });
        };
        let mut spec = spec.clone();
        spec.machine.backend = warm.sandbox.spec.machine.backend.clone();
        match self.reserve(
            &warm.sandbox.id,
            &spec,
            life,
            identity,
            request.max_sandboxes,
        ) {
            Ok(sandbox) => Ok(Reserved {
                sandbox,
                warm: Some(warm.sandbox),
            }),
            Err(failure) => {
                self.pool.put(warm);
                Err(failure)
            }
        }
    }

    /// Stores a new sandbox, which takes its name, its idempotency key and a slot under `max_sandboxes`.
    pub(super) fn reserve(
        &self,
        id: &str,
        spec: &Spec,
        life: Life,
        identity: &Identity,
        max_sandboxes: usize,
    ) -> Result<Arc<Sandbox>> {
        let row = identity.row(id, spec, life)?;
        let sandbox = Arc::new(Sandbox::load(self.host.clone(), &row)?);
        let mut all = lock(&self.all);
        check_name_and_limits(&all, identity, max_sandboxes)?;
        group::check_hostnames(&all, &identity.team, spec)?;
        self.store.put_sandbox(&row)?;
        all.insert(row.id, sandbox.clone());
        Ok(sandbox)
    }

    fn is_key_taken(&self, identity: &Identity) -> bool {
        lock(&self.all)
            .values()
            .any(|other| identity.has_key_of(other))
    }

    /// Runs `build` for a reserved sandbox, and records it as `command`. If anything fails, nothing is left of the sandbox.
    ///
    /// This is the only rollback: a backend's `create` need not clean up, because its `remove` runs next.
    pub(super) async fn build_or_discard(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        command: &str,
        build: impl Future<Output = Result<(), SetupError>>,
    ) -> Result<(), SetupError> {
        let spec = &sandbox.spec;
        let summary = format!(
            "{} ({})",
            sandbox.name,
            sandbox
                .image()
                .as_deref()
                .unwrap_or(spec.machine.backend.name())
        );
        let mount = spec.machine.mount.as_ref().map(|mount| &mount.path);
        let arguments =
            json!({"profile": spec.profile, "mode": spec.permissions.mode, "mount": mount});
        let entry = sandbox
            .recorder
            .command(principal, command, &summary, &arguments);
        let built = match entry {
            Ok(entry) => {
                let built = build.await;
                let outcome = built
                    .as_ref()
                    .map(|()| "ready")
                    .map_err(|error| &error.failure);
                self.store.conclude(entry, outcome);
                built
            }
            Err(failure) => Err(failure.into()),
        };
        if built.is_ok() {
            sandbox.transition(Event::Built);
        } else {
            self.discard(sandbox).await;
        }
        built
    }

    /// Commits a sandbox. Until then it is provisional, and is removed if its creator or the controller goes away.
    pub fn commit(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        if sandbox.is_committed() {
            return Ok(());
        }
        // The creator could not renew the lease before now.
        sandbox.renew();
        self.store
            .commit_sandbox(&sandbox.id, sandbox.idempotency_key.as_ref())?;
        sandbox.transition(Event::Committed);
        tokio::spawn(self.clone().enforce_lifetimes(sandbox.clone()));
        Ok(())
    }
}

fn machine_source<'a>(
    request: &'a SandboxRequest,
    snapshot: Option<&'a Snapshot>,
) -> MachineSource<'a> {
    if let Some(snapshot) = snapshot {
        return MachineSource::Snapshot(&snapshot.directory);
    }
    match &request.machine.attachment {
        Some(attachment) => MachineSource::Attachment {
            token: attachment.token.as_deref(),
        },
        None => MachineSource::Empty,
    }
}

async fn unless_cancelled<T>(
    work: impl Future<Output = Result<T>>,
    cancelled: impl Future<Output = ()>,
) -> Result<T> {
    tokio::select! {
        outcome = work => outcome,
        () = cancelled => Err(Failure::caller_gone()),
    }
}

/// Refuses a sandbox whose name or key is taken, or that would exceed a limit on the number of sandboxes.
fn check_name_and_limits(
    all: &SandboxMap,
    identity: &Identity,
    max_sandboxes: usize,
) -> Result<()> {
    if let Some(other) = all
        .values()
        .find(|other| identity.has_name_of(other) || identity.has_key_of(other))
    {
        return Err(name_taken(other));
    }
    let active = count_active(all);
    if active >= max_sandboxes {
        return Err(too_many_sandboxes(max_sandboxes));
    }
    let retained = all.len() - active;
    if retained >= max_sandboxes.saturating_mul(MAX_RETAINED_PER_SLOT) {
        return Err(Reason::LimitExceeded
            .because(format!(
                "{retained} sandboxes are kept after their leases ended"
            ))
            .hint("remove some of those that `sandboxctl ls` shows, or raise `max_sandboxes`"));
    }
    Ok(())
}

fn name_taken(other: &Sandbox) -> Failure {
    let name = &other.name;
    if other.lease_has_ended() {
        return Reason::AlreadyExists
            .because(format!("the name {name} is taken by a sandbox whose lease has ended"))
            .hint(format!("`sandboxctl renew {name}` revives it with its files, and `sandboxctl rm {name}` frees the name"));
    }
    Reason::AlreadyExists
        .because(format!("there is already a sandbox named {name}"))
        .hint(format!(
            "choose another name, or run `sandboxctl rm {name}`"
        ))
}

pub(super) fn too_many_sandboxes(max: usize) -> Failure {
    Reason::LimitExceeded
        .because(format!("the controller may have only {max} sandboxes"))
        .hint("remove some, or raise `max_sandboxes` in its configuration")
}
