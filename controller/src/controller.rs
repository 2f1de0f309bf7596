//! The core that the front ends share: one for each state folder.

use std::{
    collections::BTreeSet,
    fs::{File, TryLockError},
    sync::Arc,
};

use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{CreateRequest, ListToolsRequest},
};
use tokio_util::sync::CancellationToken;

use crate::{
    approvals::Approvals,
    catalog,
    git::{
        Forge, GitStore,
        deliver::{Delivery, Order},
        origin::Origin,
    },
    home::Home,
    policy::Answer,
    progress::Reporter,
    sandbox::{Sandbox, Sandboxes, Spec},
    secrets::Secrets,
    store::{self, Store},
    tool::Context,
};

pub(crate) struct Controller {
    pub home: Home,
    pub store: Arc<Store>,
    pub secrets: Arc<Secrets>,
    pub git: Arc<GitStore>,
    pub sandboxes: Sandboxes,
    pub approvals: Approvals,
    pub started_ms: i64,
    /// Cancelled to make the controller end.
    pub stopping: CancellationToken,
    _sole: File,
}

impl Controller {
    /// Fails with `AlreadyExists` while another controller has the state. It tidies up after one that was killed.
    pub(crate) fn open(home: &Home, secrets_from_environment: bool) -> Result<Arc<Self>> {
        let home = home.prepare()?;
        let sole = take_lock(&home)?;
        let secrets = Arc::new(Secrets::open(&home.state, secrets_from_environment)?);
        let store = Arc::new(Store::open(&home.state, secrets.clone())?);
        // On a full disk this fails, and the controller must still start so that `rm` can make room.
        if let Err(failure) = store.end_open_calls(catalog::cut_off) {
            tracing::error!("{}", failure.message);
        }
        let (sandboxes, abandoned) = Sandboxes::open(home.clone(), store.clone(), secrets.clone())?;
        let git = Arc::new(GitStore::open(&home.state)?);
        let (approvals, stopping) = Default::default();
        let controller = Arc::new(Self {
            home,
            store,
            secrets,
            git,
            sandboxes,
            approvals,
            started_ms: store::now_ms(),
            stopping,
            _sole: sole,
        });
        for sandbox in abandoned {
            let controller = controller.clone();
            tokio::spawn(async move { controller.sandboxes.discard(&sandbox).await });
        }
        // Their background processes may be waiting for the network.
        controller.sandboxes.list().into_iter().for_each(|sandbox| drop(tokio::spawn(sandbox.resume_network())));
        Ok(controller)
    }

    /// What the calls of a sandbox may use.
    pub(crate) fn context(&self, sandbox: Arc<Sandbox>, progress: Reporter) -> Context {
        Context { sandbox, store: self.store.clone(), secrets: self.secrets.clone(), git: self.git.clone(), progress }
    }

    /// Makes a sandbox, with its repository if it is to have one.
    pub(crate) async fn create<F: Future<Output = ()>>(
        &self,
        mut request: CreateRequest,
        progress: &Reporter,
        cancelled: impl Fn() -> F,
    ) -> Result<Arc<Sandbox>> {
        let Some(repo) = request.repo.clone() else {
            return self.sandboxes.create(request, progress, cancelled()).await;
        };
        let forge = Spec::of_profile(request.profile.clone(), &self.home)?.git.as_ref().map(Forge::new).transpose()?;
        let origin =
            Origin::of_operator(&repo, forge).map_err(|failure| Failure { reason: Reason::Setup, ..failure })?;
        request.provisional = true;
        let sandbox = self.sandboxes.create(request, progress, cancelled()).await?;
        let entry = self.store.operator_entry(&sandbox.id, "clone", &repo, &serde_json::json!({"repo": repo}))?;
        let cloned = tokio::select! {
            cloned = self.clone_into(&sandbox, origin, progress) => cloned.map_err(|failure| self.secrets.redactor().failure(failure)),
            () = cancelled() => Err(Reason::Cancelled.because("the caller has gone")),
        };
        self.store.conclude(entry, cloned.as_ref().map(|()| "cloned"));
        if cloned.is_err() {
            self.sandboxes.discard(&sandbox).await;
        }
        cloned.map(|()| sandbox)
    }

    async fn clone_into(&self, sandbox: &Arc<Sandbox>, origin: Origin, progress: &Reporter) -> Result<()> {
        let (daemon, spec) = (sandbox.daemon().await?, &sandbox.spec);
        let host = self.context(sandbox.clone(), progress.clone()).git()?;
        let order = Order { path: spec.workspace.to_string_lossy().into_owned(), ..Default::default() };
        let author = spec.git.as_ref().map(|git| git.author.clone()).unwrap_or_default();
        let arrived = Delivery { host: &host, daemon: &daemon, progress }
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
            let lines: Vec<_> =
                arrived.missing.iter().take(50).map(|(what, why)| format!("Not fetched: {what}: {why}")).collect();
            progress.announce(&self.secrets.redactor().text(&lines.join("\n")));
        }
        self.sandboxes.keep(sandbox)
    }

    /// A sandbox's settings as they are now, or a profile's as far as they are known without making a sandbox.
    pub(crate) fn spec_of(&self, ListToolsRequest { sandbox, profile }: ListToolsRequest) -> Result<Spec> {
        let Some(sandbox) = sandbox else { return Spec::of_profile(profile, &self.home) };
        let sandbox = self.sandboxes.find(&sandbox)?;
        Ok(sandbox.current_spec())
    }

    /// Approves a call, and adds the narrowest rules that allow it from now on. The inner error says why there are none.
    pub(crate) fn approve_always(&self, call_id: &str) -> Result<Result<Vec<String>, String>> {
        let (approval, rules) = self.approvals.get(call_id)?;
        if let Ok(rules) = &rules {
            let (sandbox, summary) =
                (self.sandboxes.find(&approval.sandbox)?, format!("always allow {}", rules.join(", ")));
            self.sandboxes.update(&sandbox, &summary, |Spec { permissions, .. }| {
                let new: BTreeSet<_> = rules.iter().filter(|rule| !permissions.allow.contains(rule)).cloned().collect();
                permissions.allow.extend(new);
            })?;
        }
        self.approvals.answer(&approval.call_id, Answer::Approved).map(|()| rules)
    }

    /// Removes the throwaway sandboxes. The others keep running, for the next controller.
    pub(crate) async fn close(&self) {
        let sandboxes = self.sandboxes.list();
        let throwaway = sandboxes.iter().filter(|sandbox| sandbox.spec.ephemeral);
        futures_util::future::join_all(throwaway.map(|sandbox| self.sandboxes.discard(sandbox))).await;
    }
}

/// The lock ends with the process, however that ends.
pub(crate) fn take_lock(home: &Home) -> Result<File> {
    let path = home.state.join("controller.lock");
    let cannot = |error| Failure::io(format_args!("lock {}", path.display()), error);
    let file = File::create(&path).map_err(cannot)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(cannot(error)),
        Err(TryLockError::WouldBlock) => Err(Reason::AlreadyExists
            .because(format!("a controller is already running on {}", home.state.display()))
            .hint("run `sandboxctl stop` first; sandboxes keep running")),
    }
}
