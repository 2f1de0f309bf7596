//! The core that the front ends share: one for each state folder.

mod agent;
mod call_origin;
mod calls;
mod catalogs;
mod decide;
mod reload;

use std::{
    collections::HashMap,
    fs::{File, TryLockError},
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_config::{Origins, Profile};
use sandboxctl_host::{
    home::Home, principal::Principal, progress::ProgressReporter, secrets::Vault, stamp,
    store::Store,
};
use sandboxctl_sandbox::{CreateOutcome, Recipe, Sandbox, Sandboxes, Spec};
use sandboxctl_tools::{
    corpus::Corpora,
    declared::DeclaredToolRegistry,
    git::{
        Forge, GitStore,
        deliver::{Delivery, Order},
        origin::Origin,
    },
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{CreateRequest, PruneResponse},
};
use tokio_util::sync::CancellationToken;

use self::{agent::Teams, calls::OpenCalls};
pub use self::{call_origin::CallOrigin, catalogs::CatalogView, decide::client_may_decide};
use crate::{
    approvals::Approvals,
    catalog::{CatalogBuilder, ToolSession},
    telemetry::Telemetry,
    tokens::Tokens,
};

/// How long a controller that is ending waits for the calls that run.
const DRAIN: Duration = Duration::from_secs(20);

pub struct Controller {
    pub home: Home,
    pub store: Arc<Store>,
    pub vault: Arc<Vault>,
    pub tokens: Tokens,
    pub telemetry: Arc<Telemetry>,
    pub sandboxes: Arc<Sandboxes>,
    pub approvals: Approvals,
    pub started_ms: i64,
    /// Cancelled to make the controller end.
    pub stopping: CancellationToken,
    /// Cancelled to make it wait for no call as it does.
    pub hurried: CancellationToken,
    git: Arc<GitStore>,
    calls: OpenCalls,
    teams: Teams,
    /// What every catalog starts from.
    builder: CatalogBuilder,
    shelf: Arc<DeclaredToolRegistry>,
    corpora: Arc<Corpora>,
    /// By the IDs of their sandboxes.
    tool_sessions: Mutex<HashMap<String, Arc<ToolSession>>>,
    _sole: File,
}

impl Controller {
    /// Fails with `AlreadyExists` while another controller has the state. It tidies up after one that was killed.
    pub fn open(
        home: &Home,
        secrets_from_environment: bool,
        telemetry: Arc<Telemetry>,
        builder: CatalogBuilder,
    ) -> Result<Arc<Self>> {
        let home = home.prepare()?;
        let sole = take_lock(&home)?;
        let (vault, observer) = (
            Arc::new(Vault::new(&home.state, secrets_from_environment)),
            telemetry.clone(),
        );
        let store = Arc::new(Store::open(&home.state, move |entry| {
            observer.record(entry)
        })?);
        let left_open = store.open_calls()?;
        let controller = Arc::new(Self {
            tokens: Tokens::open(store.clone())?,
            git: Arc::new(GitStore::open(&home.state)?),
            sandboxes: Sandboxes::open(home.clone(), store.clone(), vault.clone())?,
            shelf: DeclaredToolRegistry::of_file(home.config.clone()),
            corpora: Arc::new(Corpora::new(&home)),
            builder,
            tool_sessions: Mutex::default(),
            home,
            store,
            vault,
            telemetry,
            approvals: Approvals::default(),
            started_ms: stamp::now_ms(),
            stopping: CancellationToken::new(),
            hurried: CancellationToken::new(),
            calls: OpenCalls::default(),
            teams: Teams::default(),
            _sole: sole,
        });
        left_open
            .into_iter()
            .for_each(|(entry, shown)| controller.take_over(entry, shown));
        Ok(controller)
    }

    /// Makes a sandbox, with its repository if it is to have one.
    pub async fn create<F: Future<Output = ()>>(
        self: &Arc<Self>,
        principal: &Principal,
        (mut request, profile): (CreateRequest, Option<Profile>),
        progress: &ProgressReporter,
        cancelled: impl Fn() -> F,
    ) -> Result<CreateOutcome> {
        let recipe = Recipe {
            profile,
            vet: &|spec: Spec, origins: &Origins| {
                self.vet(&spec, principal.own_team(), origins)
                    .and_then(|()| self.vet_peers(&spec, principal, origins))
            },
        };
        let Some(repo) = request.repo.clone() else {
            return self
                .sandboxes
                .create(principal, (request, recipe), progress, cancelled())
                .await;
        };
        let forge = Spec::of_profile(principal, request.profile.clone(), &self.home)?
            .git
            .as_ref()
            .map(Forge::new)
            .transpose()?;
        let origin = Origin::of_operator(&repo, forge).map_err(|failure| Failure {
            reason: Reason::Setup,
            ..failure
        })?;
        request.provisional = true;
        let made = self
            .sandboxes
            .create(principal, (request, recipe), progress, cancelled())
            .await?;
        let CreateOutcome {
            sandbox,
            existed: false,
        } = &made
        else {
            return Ok(made);
        };
        let entry = sandbox.recorder.command(
            principal,
            "clone",
            &repo,
            &serde_json::json!({"repo": repo}),
        )?;
        let cloned = tokio::select! {
            cloned = self.clone_into(sandbox, origin, progress) => cloned.map_err(|failure| sandbox.recorder.secrets.redactor().failure(failure)),
            () = cancelled() => Err(Reason::Cancelled.because("the caller has gone")),
        };
        self.store
            .conclude(entry, cloned.as_ref().map(|()| "cloned"));
        if cloned.is_err() {
            self.sandboxes.discard(sandbox).await;
        }
        cloned.map(|()| made)
    }

    async fn clone_into(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        origin: Origin,
        progress: &ProgressReporter,
    ) -> Result<()> {
        let (daemon, spec) = (sandbox.daemon().await?, &sandbox.spec);
        let host = self
            .context(&self.call_origin(&Principal::controller(), sandbox)?, "")
            .git()?;
        let order = Order {
            path: spec.workspace.to_string_lossy().into_owned(),
            ..Default::default()
        };
        let author = spec
            .git
            .as_ref()
            .map(|git| git.author.clone())
            .unwrap_or_default();
        let arrived = Delivery {
            host: &host,
            daemon: &daemon,
            progress,
        }
        .clone_all(origin, order, &author, &|_| Ok(()))
        .await
        .map_err(|failure| {
            if failure.reason == Reason::AlreadyExists {
                failure.hint("choose an empty workspace with an absolute --workdir")
            } else {
                failure
            }
        })?;
        if !arrived.missing.is_empty() {
            let lines: Vec<_> = arrived
                .missing
                .iter()
                .take(50)
                .map(|(what, why)| format!("Not fetched: {what}: {why}"))
                .collect();
            progress.announce(&sandbox.recorder.secrets.redactor().text(&lines.join("\n")));
        }
        self.sandboxes.keep(sandbox)
    }

    /// Deletes the sandboxes that are over, and with [`Self::forget`] old history.
    pub async fn prune(
        self: &Arc<Self>,
        principal: &Principal,
        older_than: Duration,
    ) -> Result<PruneResponse> {
        let sandboxes = self.sandboxes.prune(principal).await?;
        Ok(PruneResponse {
            sandboxes,
            histories: self.forget(principal, older_than).await? as u64,
        })
    }

    /// Forgets the sandboxes that were removed `older_than` ago, dead tokens and unused mirrors. Returns how many sandboxes.
    pub async fn forget(
        self: &Arc<Self>,
        principal: &Principal,
        older_than: Duration,
    ) -> Result<usize> {
        let (controller, team) = (self.clone(), principal.team.clone());
        let forget = move || {
            controller.git.prune();
            controller.tokens.prune(|id| {
                controller
                    .sandboxes
                    .find(&Principal::controller(), id)
                    .is_ok()
            })?;
            let until = stamp::now_ms()
                .saturating_sub(older_than.as_millis().try_into().unwrap_or(i64::MAX));
            controller.store.prune(until, team.as_deref())
        };
        sandboxctl_host::blocking(forget).await
    }

    /// Waits for what runs, but not for what waits for approval. Then it removes the throwaway sandboxes and the pools.
    /// The others keep running, for the next controller.
    pub async fn close(&self) {
        let drained = async {
            while self.sandboxes.count_work() > self.approvals.list(&Principal::controller()).len()
            {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        let tidy = async {
            let _ = tokio::time::timeout(DRAIN, self.hurried.run_until_cancelled(drained)).await;
            let sandboxes = self.sandboxes.list(&Principal::controller());
            let throwaway = sandboxes.iter().filter(|sandbox| sandbox.spec.ephemeral);
            futures_util::future::join_all(
                throwaway.map(|sandbox| self.sandboxes.discard(sandbox)),
            )
            .await;
        };
        let _ = tokio::join!(
            tidy,
            tokio::time::timeout(DRAIN, self.sandboxes.close_pools())
        );
        self.telemetry.flush().await;
    }
}

/// The lock ends with the process, however that ends.
pub fn take_lock(home: &Home) -> Result<File> {
    let path = home.state.join("controller.lock");
    let cannot = |error| Failure::io(format_args!("lock {}", path.display()), error);
    let file = File::create(&path).map_err(cannot)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(cannot(error)),
        Err(TryLockError::WouldBlock) => Err(Reason::AlreadyExists
            .because(format!(
                "a controller is already running on {}",
                home.state.display()
            ))
            .hint("add --replace, or run `sandboxctl stop` first; sandboxes keep running")),
    }
}
