//! The state of one controller, and the work that several operations share.
//!
//! What is public here starts and stops a controller. A front end does all else through a [`Service`](crate::service::Service).

mod agent;
mod audit;
mod call_origin;
mod calls;
mod catalogs;
mod create;
mod recovery;
mod reload;
mod serving;

use std::{
    collections::HashMap,
    fs::{File, TryLockError},
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_host::{
    home::Home,
    principal::Principal,
    secrets::{EphemeralSecret, Vault},
    store::Store,
    time::now_ms,
};
use sandboxctl_sandbox::{Backends, InUse, Sandboxes};
use sandboxctl_tools::{
    corpus::Corpora, declared::DeclaredToolRegistry, git::GitStore, settings::ToolChecks,
};
use sandboxd_proto::{Failure, Reason, Result};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use self::agent::Teams;
pub use self::serving::FrontEnd;
pub(crate) use self::{audit::Change, call_origin::CallOrigin};
use crate::{
    approvals::Approvals,
    catalog::{CatalogBuilder, ToolSession},
    telemetry::Telemetry,
    tokens::Tokens,
};

pub struct Controller {
    pub home: Home,
    /// Cancelled to make the controller stop.
    pub(crate) stopping: CancellationToken,
    /// Cancelled to make the controller stop without waiting for the calls that run.
    skip_drain: CancellationToken,
    pub(crate) store: Arc<Store>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) tokens: Tokens,
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) approvals: Arc<Approvals>,
    pub(crate) started_ms: i64,
    git: Arc<GitStore>,
    /// What cancels each open call, by the call's ID.
    open_calls: Mutex<HashMap<String, CancellationToken>>,
    /// Has a token for each call of an earlier controller that has yet to ask for approval again.
    recovering_calls: TaskTracker,
    teams: Teams,
    /// What every catalog starts from.
    builder: CatalogBuilder,
    declared_tools: Arc<DeclaredToolRegistry>,
    corpora: Arc<Corpora>,
    /// By sandbox ID.
    tool_sessions: Mutex<HashMap<String, Arc<ToolSession>>>,
    _state_lock: File,
}

impl Controller {
    /// Opens the state, and cleans up after a controller that was killed.
    ///
    /// Fails with `AlreadyExists` while another controller has the state.
    pub fn open(
        home: &Home,
        secrets_from_environment: bool,
        telemetry: Arc<Telemetry>,
        builder: CatalogBuilder,
        backends: Backends,
    ) -> Result<Arc<Self>> {
        let home = home.prepare()?;
        let state_lock = take_lock(&home)?;
        sandboxctl_sandbox::release_reserve_if_full(&home.state);
        let vault = Arc::new(Vault::new(&home.state, secrets_from_environment));
        let observer = telemetry.clone();
        let store = Arc::new(Store::open(&home.state, move |entry| {
            observer.record(entry)
        })?);
        let left_open = store.open_calls()?;
        let approvals = Arc::new(Approvals::default());
        let controller = Arc::new(Self {
            tokens: Tokens::open(store.clone())?,
            git: Arc::new(GitStore::open(&home.state)?),
            sandboxes: Sandboxes::open(
                home.clone(),
                store.clone(),
                vault.clone(),
                backends,
                Arc::new(ToolChecks),
                approvals.clone(),
            )?,
            declared_tools: DeclaredToolRegistry::of_file(home.config.clone()),
            corpora: Arc::new(Corpora::new(&home)),
            builder,
            tool_sessions: Mutex::default(),
            home,
            store,
            vault,
            telemetry,
            approvals,
            started_ms: now_ms(),
            stopping: CancellationToken::new(),
            skip_drain: CancellationToken::new(),
            open_calls: Mutex::default(),
            recovering_calls: TaskTracker::new(),
            teams: Teams::default(),
            _state_lock: state_lock,
        });
        for (entry, preview_hash) in left_open {
            controller.recover_call(entry, preview_hash);
        }
        Ok(controller)
    }

    /// Starts filling the pools of warm sandboxes, in the background.
    pub fn fill_pools(&self) -> Result<()> {
        self.sandboxes.fill_pools()
    }

    /// Finds a sandbox that the principal can see, and marks it as in use. For a caller, an empty name means its own.
    pub(crate) fn use_sandbox(&self, principal: &Principal, id_or_name: &str) -> Result<InUse> {
        let id_or_name = match &principal.sandbox {
            Some(own) if id_or_name.is_empty() => own,
            _ => id_or_name,
        };
        let sandbox = self.sandboxes.find(principal, id_or_name)?;
        Ok(InUse::new(sandbox))
    }

    /// Deletes dead tokens, unused mirrors, and the history of the sandboxes that were removed `older_than` ago.
    /// Returns the number of those sandboxes.
    pub(crate) async fn prune_records(
        self: &Arc<Self>,
        principal: &Principal,
        older_than: Duration,
    ) -> Result<usize> {
        let controller = self.clone();
        let team = principal.team.clone();
        sandboxctl_host::blocking(move || {
            controller.git.prune();
            let sandbox_exists = |id: &str| {
                controller
                    .sandboxes
                    .find(&Principal::controller(), id)
                    .is_ok()
            };
            controller.tokens.prune(sandbox_exists)?;
            let age_ms = older_than.as_millis().try_into().unwrap_or(i64::MAX);
            let cutoff_ms = now_ms().saturating_sub(age_ms);
            controller.store.prune(cutoff_ms, team.as_deref())
        })
        .await
    }
}

/// Takes the lock that makes a controller the only one on its state. The lock ends with the process, however that ends.
pub fn take_lock(home: &Home) -> Result<File> {
    let path = home.state.join("controller.lock");
    let lock_failure = |error| Failure::io(format_args!("lock {}", path.display()), error);
    let file = File::create(&path).map_err(lock_failure)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(lock_failure(error)),
        Err(TryLockError::WouldBlock) => Err(Reason::AlreadyExists
            .because(format!(
                "a controller is already running on {}",
                home.state.display()
            ))
            .hint("add --replace, or run `sandboxctl stop` first; sandboxes keep running")),
    }
}

pub(crate) fn parse_user_token(token: Option<&str>) -> Result<Option<Arc<EphemeralSecret>>> {
    token.map(EphemeralSecret::new).transpose()
}

/// Runs `work` to its end, even if the returned future is dropped.
pub(crate) async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work.in_current_span())
        .await
        .map_err(|error| Reason::Internal.because(error.to_string()))?
}
