//! Sandboxes that are started ahead of time. Nothing has run in one, it has no rights yet, and it is handed out once.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_config as config;
use sandboxctl_config::NetworkSettings;
use sandboxctl_host::{lock, principal::Principal, progress::ProgressReporter, stamp};
use sandboxd_proto::{Result, controller::CreateRequest};
use tokio_util::sync::CancellationToken;

use super::{
    Sandbox, Sandboxes, Spec, create::Identity, lifecycle::Origin, lifetimes::Life,
    wanted::SandboxRequest,
};

/// The team of a warm sandbox. No real one can have this name.
pub(super) const NO_TEAM: &str = "(pool)";
/// A refill leaves the cores to the sandbox that was just handed out for this long.
const COURTESY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Pool {
    /// Oldest first.
    warm: Mutex<Vec<Warm>>,
    /// The profiles that are being filled, and whether each has been asked for again since.
    filling: Mutex<BTreeMap<String, bool>>,
    closed: CancellationToken,
}

pub(super) struct Warm {
    pub sandbox: Arc<Sandbox>,
    machine: String,
}

impl Pool {
    /// One that is just what a fresh start would give.
    pub(super) fn take(&self, spec: &Spec) -> Result<Option<Warm>> {
        let mut warm = lock(&self.warm);
        if warm.is_empty() {
            return Ok(None);
        }
        let machine = spec.machine()?;
        Ok(warm
            .iter()
            .position(|one| {
                one.sandbox.spec.profile == spec.profile
                    && one.machine == machine
                    && one.sandbox.connected().is_some()
            })
            .map(|index| warm.remove(index)))
    }

    pub(super) fn put(&self, warm: Warm) {
        lock(&self.warm).push(warm);
    }

    fn count(&self, profile: &str) -> usize {
        lock(&self.warm)
            .iter()
            .filter(|warm| warm.sandbox.spec.profile == profile)
            .count()
    }
}

impl Sandboxes {
    pub fn count_warm(&self) -> usize {
        lock(&self.pool.warm).len()
    }

    /// For a controller that is to serve for long.
    pub fn fill_pools(self: &Arc<Self>) -> Result<()> {
        config::names(&self.host.home.config, |sandbox| sandbox.pool > 0)?
            .iter()
            .for_each(|profile| self.refill(profile, 1, BTreeMap::new()));
        Ok(())
    }

    /// Brings a profile's pool in line with the configuration, in the background. `size` is what that said last.
    pub(super) fn refill(
        self: &Arc<Self>,
        profile: &str,
        size: u16,
        host_env: BTreeMap<String, String>,
    ) {
        if size == 0 && self.pool.count(profile) == 0
            || lock(&self.pool.filling)
                .insert(profile.into(), true)
                .is_some()
        {
            return;
        }
        let (sandboxes, profile) = (self.clone(), profile.to_owned());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(COURTESY).await;
                lock(&sandboxes.pool.filling).insert(profile.clone(), false);
                if let Err(failure) = sandboxes.fill(&profile, host_env.clone()).await {
                    tracing::warn!("the pool of {profile} is not full: {}", failure.message);
                }
                let mut filling = lock(&sandboxes.pool.filling);
                if !filling[&profile] {
                    break filling.remove(&profile);
                }
            }
        });
    }

    async fn fill(&self, profile: &str, host_env: BTreeMap<String, String>) -> Result<()> {
        let request = CreateRequest {
            profile: Some(profile.into()),
            host_env,
            ..Default::default()
        };
        let mut wanted = SandboxRequest::new(&Principal::controller(), request, &self.host.home)?;
        let network = NetworkSettings {
            cluster: wanted.spec.network.cluster,
            ..Default::default()
        };
        wanted.spec = Spec {
            git: None,
            web: None,
            lsp: None,
            network,
            ..wanted.spec
        };
        let (size, unheard) = (
            usize::from(wanted.settings.pool),
            ProgressReporter::new(|_| {}),
        );
        while !self.pool.closed.is_cancelled() {
            let id = stamp::new_id(6)?;
            let settled = self
                .pool
                .closed
                .run_until_cancelled(wanted.settle(&id, &self.host, &unheard))
                .await;
            let Some(spec) = settled.transpose()? else {
                break;
            };
            let (machine, mut good) = (spec.machine()?, 0);
            self.drain_pool(|warm| {
                let (is_own, is_good) = (
                    warm.sandbox.spec.profile == profile,
                    warm.machine == machine && warm.sandbox.connected().is_some(),
                );
                good += usize::from(is_own && is_good);
                is_own && (!is_good || good > size)
            })
            .await;
            if self.pool.count(profile) >= size {
                break;
            }
            let identity = Identity {
                team: NO_TEAM.into(),
                name: None,
                labels: BTreeMap::new(),
                key: None,
            };
            // Its daemon ends with this controller.
            let row = identity.row(
                &id,
                &spec,
                Life {
                    ttl_ends: Some(0),
                    has_had_deadline: true,
                    ..Life::default()
                },
            )?;
            let sandbox = Arc::new(Sandbox::new(self.host.clone(), &row)?);
            self.store.put_sandbox(&row)?;
            match sandbox.build(Origin::Empty).await {
                Ok(()) => self.pool.put(Warm { sandbox, machine }),
                Err(failure) => return self.forget(&sandbox).await.and(Err(failure)),
            }
        }
        Ok(())
    }

    pub async fn close_pools(&self) {
        self.pool.closed.cancel();
        while !lock(&self.pool.filling).is_empty() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        self.drain_pool(|_| true).await;
        self.host.clusters.close().await;
    }

    async fn drain_pool(&self, picks: impl FnMut(&mut Warm) -> bool) {
        let picked = Vec::from_iter(lock(&self.pool.warm).extract_if(.., picks));
        futures_util::future::join_all(picked.iter().map(|warm| self.discard(&warm.sandbox))).await;
    }

    /// For a warm one, which leaves no history.
    pub(super) async fn forget(&self, sandbox: &Sandbox) -> Result<()> {
        sandbox
            .destroy()
            .await
            .and_then(|()| self.store.forget_sandbox(&sandbox.id))
    }
}
