//! Sandboxes that are started ahead of time. Nothing has run in a pooled sandbox, it has no rights yet, and it is handed out
//! only once.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_config as config;
use sandboxctl_config::NetworkSettings;
use sandboxctl_host::{id::new_id, lock, principal::Principal, progress::ProgressReporter};
use sandboxd_proto::{Result, controller::CreateRequest};
use tokio_util::sync::CancellationToken;

use crate::{
    MachineSpec, Sandbox, Sandboxes, Spec,
    backend::{HostEnv, MachineSource},
    lifecycle::{Identity, Life, Origin},
    request::SandboxRequest,
    spec,
};

/// The team of a pooled sandbox. No real team can have this name.
pub(crate) const POOL_TEAM: &str = "(pool)";
/// A refill waits this long, to leave the cores to the sandbox that was just handed out.
const REFILL_DELAY: Duration = Duration::from_millis(50);
const CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Pool {
    /// Oldest first.
    warm: Mutex<Vec<Warm>>,
    /// The profiles that are being filled, and whether each has been asked for again since its fill began.
    filling: Mutex<BTreeMap<String, bool>>,
    closed: CancellationToken,
}

pub(crate) struct Warm {
    pub sandbox: Arc<Sandbox>,
    /// See [`Sandboxes::pool_key`].
    key: String,
}

impl Warm {
    fn is_of(&self, profile: &str) -> bool {
        self.sandbox.spec.profile == profile
    }

    fn can_serve(&self, key: &str) -> bool {
        self.key == key && self.sandbox.connected().is_some()
    }
}

impl Pool {
    pub(crate) fn put(&self, warm: Warm) {
        lock(&self.warm).push(warm);
    }

    fn count(&self, profile: &str) -> usize {
        lock(&self.warm)
            .iter()
            .filter(|warm| warm.is_of(profile))
            .count()
    }

    fn take_where(&self, mut predicate: impl FnMut(&Warm) -> bool) -> Vec<Arc<Sandbox>> {
        lock(&self.warm)
            .extract_if(.., |warm| predicate(warm))
            .map(|warm| warm.sandbox)
            .collect()
    }

    /// Takes out the profile's sandboxes that are outdated or disconnected, and those beyond `size`.
    fn take_surplus(&self, profile: &str, key: &str, size: usize) -> Vec<Arc<Sandbox>> {
        let mut usable = 0;
        self.take_where(|warm| {
            if !warm.is_of(profile) {
                return false;
            }
            if !warm.can_serve(key) {
                return true;
            }
            usable += 1;
            usable > size
        })
    }
}

impl Sandboxes {
    pub fn count_warm(&self) -> usize {
        lock(&self.pool.warm).len()
    }

    /// Starts to fill the pool of every profile that has one. Meant for a controller that will serve for long.
    pub fn fill_pools(self: &Arc<Self>) -> Result<()> {
        for profile in config::profile_names(&self.host.home.config, |sandbox| sandbox.pool > 0)? {
            self.refill(&profile, 1, HostEnv::new());
        }
        Ok(())
    }

    /// Removes every pooled sandbox, as the controller ends.
    pub async fn close_pools(&self) {
        self.pool.closed.cancel();
        while !lock(&self.pool.filling).is_empty() {
            tokio::time::sleep(CLOSE_POLL_INTERVAL).await;
        }
        self.discard_all(&self.pool.take_where(|_| true)).await;
    }

    /// Takes a pooled sandbox that is exactly what a fresh start of `spec` would give.
    pub(crate) fn take_from_pool(&self, spec: &Spec) -> Result<Option<Warm>> {
        let mut pooled = lock(&self.pool.warm);
        if pooled.is_empty() {
            return Ok(None);
        }
        let key = self.pool_key(&spec.machine)?;
        let index = pooled
            .iter()
            .position(|warm| warm.is_of(&spec.profile) && warm.can_serve(&key));
        Ok(index.map(|index| pooled.remove(index)))
    }

    /// Encodes all that is fixed once a daemon has started. Two sandboxes with equal keys can stand in for each other.
    fn pool_key(&self, machine: &MachineSpec) -> Result<String> {
        // No `..`, so that a new setting cannot be ignored silently.
        let MachineSpec {
            backend,
            workspace,
            working_directory,
            hostname,
            user,
            shell,
            env,
            mount,
            memory,
            cpus,
            pids,
            disk,
            bare,
            // The daemon is sent its deadline when it is handed out, and `init` with each command.
            ephemeral: _,
            init: _,
            // This follows from the image.
            image_config: _,
            // Only a mount or a snapshot brings an alias, and neither comes from a pool.
            workspace_alias: _,
        } = machine;
        let backend = match self.host.backends.load(backend)?.pool_key()? {
            Some(key) => key,
            None => spec::encode(backend)?,
        };
        spec::encode(&(
            backend,
            workspace,
            working_directory,
            hostname,
            user,
            shell,
            env,
            mount,
            memory,
            cpus,
            pids,
            disk,
            bare,
        ))
    }

    /// Brings a profile's pool in line with the configuration, in the background. `size` is the size that was last read.
    pub(crate) fn refill(self: &Arc<Self>, profile: &str, size: u16, host_env: HostEnv) {
        if size == 0 && self.pool.count(profile) == 0 {
            return;
        }
        let is_already_filling = lock(&self.pool.filling)
            .insert(profile.into(), true)
            .is_some();
        if !is_already_filling {
            tokio::spawn(
                self.clone()
                    .fill_while_requested(profile.to_owned(), host_env),
            );
        }
    }

    async fn fill_while_requested(self: Arc<Self>, profile: String, host_env: HostEnv) {
        loop {
            tokio::time::sleep(REFILL_DELAY).await;
            lock(&self.pool.filling).insert(profile.clone(), false);
            if let Err(failure) = self.fill(&profile, host_env.clone()).await {
                tracing::warn!("the pool of {profile} is not full: {}", failure.message);
            }
            let mut filling = lock(&self.pool.filling);
            let is_requested_again = filling[&profile];
            if !is_requested_again {
                filling.remove(&profile);
                return;
            }
        }
    }

    async fn fill(&self, profile: &str, host_env: HostEnv) -> Result<()> {
        let request = self.pool_request(profile, host_env)?;
        let size = usize::from(request.machine.settings.pool);
        let no_progress = ProgressReporter::new(|_| {});
        while !self.pool.closed.is_cancelled() {
            let id = new_id(6)?;
            let resolve = request.resolve_spec(&id, &self.host, &no_progress);
            let Some(resolved) = self.pool.closed.run_until_cancelled(resolve).await else {
                break;
            };
            let spec = resolved?;
            let key = self.pool_key(&spec.machine)?;
            self.discard_all(&self.pool.take_surplus(profile, &key, size))
                .await;
            if self.pool.count(profile) >= size {
                break;
            }
            let sandbox = self.start_pooled(&id, &spec).await?;
            self.pool.put(Warm { sandbox, key });
        }
        Ok(())
    }

    /// The request for a profile's machine, without its egress and its credentials for git and the web.
    fn pool_request(&self, profile_name: &str, host_env: HostEnv) -> Result<SandboxRequest> {
        let mut profile = config::load(&self.host.home.config, profile_name)?;
        let request = CreateRequest {
            profile: Some(profile_name.into()),
            host_env,
            ..Default::default()
        };
        self.host
            .look_for_engine(&Principal::controller(), &request, &mut profile);
        let mut request = SandboxRequest::new(
            &Principal::controller(),
            request,
            profile,
            &*self.host.tool_validator,
        )?;
        request.complete_host_env(&self.host);
        let spec = &mut request.spec;
        spec.tools.git = None;
        spec.tools.web = None;
        spec.tools.lsp = None;
        spec.network = NetworkSettings {
            cluster: spec.network.cluster,
            ..Default::default()
        };
        Ok(request)
    }

    async fn start_pooled(&self, id: &str, spec: &Spec) -> Result<Arc<Sandbox>> {
        let identity = Identity {
            team: POOL_TEAM.into(),
            name: None,
            labels: BTreeMap::new(),
            idempotency_key: None,
        };
        // With a deadline in the past, the daemon ends with this controller.
        let life = Life {
            ttl_ends: Some(0),
            has_had_deadline: true,
            ..Life::default()
        };
        let row = identity.row(id, spec, life)?;
        let sandbox = Arc::new(Sandbox::load(self.host.clone(), &row)?);
        self.store.put_sandbox(&row)?;
        if let Err(failure) = sandbox.build(Origin::New(MachineSource::Empty)).await {
            self.discard(&sandbox).await;
            return Err(failure);
        }
        Ok(sandbox)
    }
}
