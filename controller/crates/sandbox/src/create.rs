//! Makes a sandbox once, whole or not at all: from a profile, a pool, a snapshot or another sandbox.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use sandboxctl_config as config;
use sandboxctl_config::{Origins, Profile};
use sandboxctl_host::{
    lock, principal,
    principal::Principal,
    progress::ProgressReporter,
    stamp,
    store::{Key, SandboxRow},
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{CreateRequest, ForkRequest, Lifetimes},
};
use serde_json::json;

use super::{
    Backend, Sandbox, Sandboxes, Spec, lease::count_active, lifecycle::Origin, lifetimes::Life,
    local, reuse, spec, wanted::SandboxRequest,
};

const MAX_LABELS: usize = 64;
const MAX_LABEL: usize = 256;
/// How many sandboxes with an ended lease are kept for each place under `max_sandboxes`.
const MAX_RETAINED_PER_PLACE: usize = 10;

pub struct CreateOutcome {
    pub sandbox: Arc<Sandbox>,
    /// An earlier request made it.
    pub existed: bool,
}

/// What a sandbox is made from, besides the request.
pub struct Recipe<'a> {
    /// Takes the place of the one that the request names.
    pub profile: Option<Profile>,
    /// Refuses a spec whose tools cannot work, before anything is pulled or started.
    pub vet: &'a (dyn Fn(Spec, &Origins) -> Result<()> + Sync),
}

/// What a new sandbox is to be known by.
#[derive(Clone)]
pub(super) struct Identity {
    pub team: String,
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub key: Option<Key>,
}

impl Identity {
    fn check(&self) -> Result<()> {
        self.name
            .iter()
            .try_for_each(|name| principal::check_name("sandbox", name))?;
        let is_fit = |(name, value): (&String, &String)| {
            !name.is_empty() && !name.contains('=') && name.len().max(value.len()) <= MAX_LABEL
        };
        if self.labels.len() <= MAX_LABELS && self.labels.iter().all(is_fit) {
            return Ok(());
        }
        Err(Reason::InvalidInput
            .because("a label has no name, has `=` in its name, or is past a limit")
            .hint(format!(
                "give up to {MAX_LABELS}, with names and values of up to {MAX_LABEL} bytes"
            )))
    }

    pub(super) fn row(&self, id: &str, spec: &Spec, life: Life) -> Result<SandboxRow> {
        Ok(SandboxRow {
            id: id.into(),
            name: self.name.clone().unwrap_or_else(|| id.into()),
            team: self.team.clone(),
            spec: spec::encode(spec)?,
            labels: spec::encode(&self.labels)?,
            life: spec::encode(&life)?,
            key: self.key.clone(),
            created_ms: stamp::now_ms(),
            ..Default::default()
        })
    }

    fn has_key_of(&self, other: &Sandbox) -> bool {
        other.team() == self.team
            && self
                .key
                .as_ref()
                .zip(other.key.as_ref())
                .is_some_and(|(own, its)| own.text == its.text)
    }

    fn has_name_of(&self, other: &Sandbox) -> bool {
        other.team() == self.team
            && self
                .name
                .as_ref()
                .is_some_and(|name| *name == other.name || *name == other.id)
    }
}

impl Sandboxes {
    /// `cancelled` ends a pull, or the wait for another request.
    pub async fn create(
        self: &Arc<Self>,
        principal: &Principal,
        (mut request, recipe): (CreateRequest, Recipe<'_>),
        progress: &ProgressReporter,
        cancelled: impl Future<Output = ()>,
    ) -> Result<CreateOutcome> {
        let asked = CreateRequest {
            host_env: BTreeMap::new(),
            ..request.clone()
        };
        let key = request
            .idempotency_key
            .clone()
            .map(|key| Key::new(key, &asked.encode_to_vec()))
            .transpose()?;
        let identity = Identity {
            team: principal.own_team().into(),
            name: asked.name.clone(),
            labels: asked.labels.clone(),
            key,
        };
        identity.check()?;
        if asked.if_absent && asked.name.is_none() {
            return Err(Reason::InvalidInput
                .because("--if-absent goes by the name, and there is none")
                .hint("add --name"));
        }
        let mut cancelled = std::pin::pin!(async {
            cancelled.await;
            Reason::Cancelled.because("the caller has gone")
        });
        let mut existing = async || tokio::select! { found = self.existing(principal, &identity, &asked) => found, gone = &mut cancelled => Err(gone) };
        if let Some(sandbox) = existing().await? {
            return Ok(CreateOutcome {
                sandbox,
                existed: true,
            });
        }

        let saved = match &asked.snapshot {
            Some(name) => Some(self.snapshots.borrow(principal, name).await?),
            None => None,
        };
        saved
            .iter()
            .try_for_each(|(snapshot, _)| snapshot.shape(&mut request))?;
        let mut wanted = match recipe.profile {
            Some(profile) => SandboxRequest::of(principal, request, profile)?,
            None => SandboxRequest::new(principal, request, &self.host.home)?,
        };
        (recipe.vet)(wanted.unsettled(), &wanted.origins)?;
        saved
            .iter()
            .for_each(|(snapshot, _)| wanted.start_from(&snapshot.spec));
        if !asked.if_absent && identity.key.is_none() {
            has_room(&lock(&self.all), &identity, wanted.max_sandboxes)?;
        }
        let id = stamp::new_id(6)?;
        let spec = tokio::select! { spec = Box::pin(wanted.settle(&id, &self.host, progress)) => spec?, gone = &mut cancelled => return Err(gone) };
        let (sandbox, warm) = loop {
            let (warm, life) = (
                if saved.is_none() {
                    self.pool.take(&spec)?
                } else {
                    None
                },
                Life::default().with(wanted.lifetimes),
            );
            let row = match &warm {
                Some(warm) => identity.row(
                    &warm.sandbox.id,
                    &Spec {
                        backend: warm.sandbox.spec.backend.clone(),
                        ..spec.clone()
                    },
                    life,
                ),
                None => identity.row(&id, &spec, life),
            };
            let failure =
                match row.and_then(|row| self.admit(&row, &identity, wanted.max_sandboxes)) {
                    Ok(sandbox) => break (sandbox, warm),
                    Err(failure) => failure,
                };
            warm.into_iter().for_each(|warm| self.pool.put(warm));
            if failure.reason != Reason::AlreadyExists
                || !asked.if_absent
                    && !lock(&self.all)
                        .values()
                        .any(|other| identity.has_key_of(other))
            {
                return Err(failure);
            }
            if let Some(sandbox) = self.existing(principal, &identity, &asked).await? {
                return Ok(CreateOutcome {
                    sandbox,
                    existed: true,
                });
            }
        };
        self.refill(&spec.profile, wanted.settings.pool, wanted.host_env.clone());
        let origin = match (warm, &saved, &wanted.attachment) {
            (Some(warm), ..) => Origin::Warm(warm.sandbox),
            (_, Some((snapshot, _)), _) => Origin::Snapshot(snapshot),
            (.., Some(attachment)) => Origin::Attached(attachment.token.as_deref()),
            _ => Origin::Empty,
        };
        let built = async {
            Box::pin(sandbox.build(origin)).await?;
            sandbox
                .mark_repositories(saved.as_ref().map(|(snapshot, _)| &**snapshot))
                .await?;
            if !wanted.trial {
                sandbox.check_requirements().await?;
            }
            if asked.provisional {
                Ok(())
            } else {
                self.keep(&sandbox)
            }
        };
        // A pod can wait for a node or an image for minutes.
        let abandon = async {
            if matches!(spec.backend, Backend::Kubernetes(_)) && !asked.if_absent {
                cancelled.await;
                sandbox.removed.cancel();
            }
            std::future::pending().await
        };
        let built = async {
            tokio::select! { built = built => built, never = abandon => never }
        };
        self.finish(principal, &sandbox, "create", built)
            .await
            .map_err(|failure| wanted.blame_start(failure))?;
        Ok(CreateOutcome {
            sandbox,
            existed: false,
        })
    }

    /// Each has the files and the settings that the original has now, but for its lease. A mounted folder is copied.
    pub async fn fork(
        self: &Arc<Self>,
        principal: &Principal,
        original: &Arc<Sandbox>,
        request: ForkRequest,
    ) -> Result<Vec<Arc<Sandbox>>> {
        let (count, most) = (
            request.count.max(1),
            config::load(&self.host.home.config, config::BUILT_IN)?.max_sandboxes,
        );
        let identity = |number: u32| Identity {
            team: original.team().into(),
            name: request.name.clone().map(|name| {
                if count == 1 {
                    name
                } else {
                    format!("{name}-{number}")
                }
            }),
            labels: original
                .labels
                .clone()
                .into_iter()
                .chain(request.labels.clone())
                .collect(),
            key: None,
        };
        identity(count).check()?;
        if count_active(&lock(&self.all)) + count as usize > most {
            return Err(full(most));
        }
        let snapshot = self.snapshots.take(principal, original, None).await?;
        let life = Life {
            paused: false,
            ..*original.life.borrow()
        }
        .with(Lifetimes {
            lease_ms: Some(0),
            ..Default::default()
        });
        let make = async |number| {
            let (id, identity, mut spec) =
                (stamp::new_id(6)?, identity(number), snapshot.spec.clone());
            if let Backend::Local(settings) = &mut spec.backend {
                settings.host_user = local::host_user(None, &id)?;
            }
            let fork = self.admit(
                &identity.row(&id, &spec, life.with(request.lifetimes.unwrap_or_default()))?,
                &identity,
                most,
            )?;
            let built = async {
                fork.build(Origin::Snapshot(&snapshot)).await?;
                fork.mark_repositories(Some(&snapshot)).await
            };
            self.finish(principal, &fork, "fork", built)
                .await
                .map(|()| fork)
        };
        let made = futures_util::future::join_all((1..=count).map(make)).await;
        self.snapshots.discard(&snapshot).await;
        let whole = made
            .iter()
            .try_for_each(|fork| fork.as_ref().map(drop).map_err(Failure::clone));
        let forks = Vec::from_iter(made.into_iter().flatten());
        if let Err(failure) = whole.and_then(|()| forks.iter().try_for_each(|fork| self.keep(fork)))
        {
            futures_util::future::join_all(forks.iter().map(|fork| self.discard(fork))).await;
            return Err(failure);
        }
        Ok(forks)
    }

    /// Until this, a sandbox counts as half made, and goes if its maker or the controller does.
    pub fn keep(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        if !sandbox.kept.is_cancelled() {
            // Its maker could not renew it before.
            sandbox.renew();
            self.store.keep_sandbox(&sandbox.id, sandbox.key.as_ref())?;
            sandbox.kept.cancel();
            tokio::spawn(self.clone().tend(sandbox.clone()));
        }
        Ok(())
    }

    /// The sandbox that an earlier request with this key, or with `if_absent` this name, has made or is making.
    async fn existing(
        &self,
        principal: &Principal,
        identity: &Identity,
        asked: &CreateRequest,
    ) -> Result<Option<Arc<Sandbox>>> {
        let is_same = |other: &&Arc<Sandbox>| {
            identity.has_key_of(other) || asked.if_absent && identity.has_name_of(other)
        };
        loop {
            let Some(other) = lock(&self.all).values().find(is_same).cloned() else {
                break;
            };
            tokio::select! { () = other.kept.cancelled() => {}, () = other.removed.cancelled() => {} }
            if other.removed.is_cancelled() {
                self.remove(&Principal::controller(), &other).await?;
                continue;
            }
            if let Some((own, its)) = identity
                .key
                .as_ref()
                .zip(other.key.as_ref())
                .filter(|_| identity.has_key_of(&other))
            {
                own.check(&its.digest)?;
                self.renew(&other)?;
                return Ok(Some(other));
            }
            let differs = |asked: Option<&str>, its| asked.is_some() && asked != its;
            other.mark_ready();
            if !other.is_seen_by(principal)
                || differs(asked.profile.as_deref(), Some(&other.spec.profile))
                || differs(asked.image.as_deref(), other.spec.image())
                || asked.memory_scope != other.spec.options.memory_scope && asked.snapshot.is_none()
                || differs(
                    asked.memory_scope.as_deref(),
                    other.spec.options.memory_scope.as_deref(),
                )
            {
                return Err(Reason::AlreadyExists
                    .because(format!(
                        "the sandbox {} is there, but of another profile, image or memory scope",
                        other.name
                    ))
                    .hint(format!(
                        "choose another name, or run `sandboxctl rm {}`",
                        other.name
                    )));
            }
            if other.observe().await.lost {
                return Err(Reason::AlreadyExists
                    .because(format!(
                        "the sandbox {} is there, but it has lost its files",
                        other.name
                    ))
                    .hint(format!("run `sandboxctl rm {}`", other.name)));
            }
            let mut compared = asked.clone();
            if asked.reload {
                // Such a request takes the sandbox with whatever `update` has changed since.
                compared.mode = None;
                compared.allow_hosts.clear();
                compared.languages.clear();
            }
            reuse::check_options(&other, &compared)?;
            self.renew(&other)?;
            return Ok(Some(other));
        }
        match identity
            .key
            .as_ref()
            .map(|key| self.store.made_by(&identity.team, key))
            .transpose()?
            .flatten()
        {
            Some(id) if lock(&self.all).contains_key(&id) => {
                Box::pin(self.existing(principal, identity, asked)).await
            }
            Some(id) => Err(Reason::NotFound
                .because(format!(
                    "this idempotency key made the sandbox {id}, which has since been removed"
                ))
                .hint("use a new key")),
            None => Ok(None),
        }
    }

    /// Takes its name, its key and its place among the others.
    fn admit(&self, row: &SandboxRow, identity: &Identity, most: usize) -> Result<Arc<Sandbox>> {
        let (sandbox, mut all) = (
            Arc::new(Sandbox::new(self.host.clone(), row)?),
            lock(&self.all),
        );
        has_room(&all, identity, most)?;
        self.store.put_sandbox(row)?;
        all.insert(row.id.clone(), sandbox.clone());
        Ok(sandbox)
    }

    /// Records how `built` went. Nothing is left of a sandbox that it fails for.
    async fn finish(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        command: &str,
        built: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (spec, name) = (&sandbox.spec, &sandbox.name);
        let summary = format!("{name} ({})", spec.image().unwrap_or(spec.backend.name()));
        let arguments = json!({"profile": spec.profile, "mode": spec.permissions.mode, "mount": spec.mount.as_ref().map(|mount| &mount.path)});
        let made = async {
            let (entry, made) = (
                sandbox
                    .recorder
                    .command(principal, command, &summary, &arguments)?,
                built.await,
            );
            self.store.conclude(entry, made.as_ref().map(|()| "ready"));
            made
        };
        let made = made.await;
        if made.is_ok() {
            sandbox.mark_ready()
        } else {
            self.discard(sandbox).await
        }
        made
    }
}

fn has_room(all: &BTreeMap<String, Arc<Sandbox>>, identity: &Identity, most: usize) -> Result<()> {
    match all.values().find(|other| identity.has_name_of(other) || identity.has_key_of(other)) {
        Some(other) if other.lease_has_ended() => Err(Reason::AlreadyExists
            .because(format!("the name {} is taken by a sandbox whose lease has ended", other.name))
            .hint(format!(
                "`sandboxctl renew {0}` revives it with its files, and `sandboxctl rm {0}` frees the name",
                other.name
            ))),
        Some(other) => Err(Reason::AlreadyExists
            .because(format!("there is already a sandbox named {}", other.name))
            .hint(format!("choose another name, or run `sandboxctl rm {}`", other.name))),
        None if count_active(all) >= most => Err(full(most)),
        None if all.len() - count_active(all) >= most.saturating_mul(MAX_RETAINED_PER_PLACE) => {
            Err(Reason::LimitExceeded
                .because(format!("{} sandboxes are kept after their leases ended", all.len() - count_active(all)))
                .hint("remove some of those that `sandboxctl ls` shows, or raise `max_sandboxes`"))
        }
        None => Ok(()),
    }
}

fn full(most: usize) -> Failure {
    Reason::LimitExceeded
        .because(format!("the controller may have only {most} sandboxes"))
        .hint("remove some, or raise `max_sandboxes` in its configuration")
}
