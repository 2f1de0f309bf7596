//! Creating a sandbox, and cloning its repository into it.

use std::sync::Arc;

use sandboxctl_config::{Origins, Profile};
use sandboxctl_host::{principal::Principal, progress::ProgressReporter};
use sandboxctl_sandbox::{CreateOptions, CreateOutcome, InUse, Sandbox, Spec};
use sandboxctl_tools::{
    git::{
        Forge,
        deliver::{Delivery, DeliveryRequest},
        origin::Origin,
    },
    settings::ProfileSpec,
};
use sandboxd_proto::{Failure, Reason, Result, controller::CreateRequest};
use serde_json::json;
use tracing::{Instrument, debug_span, field};

use super::Controller;

/// How many of the things that a clone could not fetch are reported.
const MAX_MISSING_REPORTED: usize = 50;

impl Controller {
    /// Creates a sandbox, with its repository if the request names one. `profile` replaces the one that the request names.
    pub(crate) async fn create<F: Future<Output = ()>>(
        self: &Arc<Self>,
        principal: &Principal,
        mut request: CreateRequest,
        profile: Option<Profile>,
        progress: &ProgressReporter,
        cancelled: impl Fn() -> F,
    ) -> Result<CreateOutcome> {
        let mut repository = None;
        if let Some(repo) = request.repo.clone() {
            let origin = self.resolve_origin(principal, request.profile.clone(), &repo)?;
            repository = Some((repo, origin));
            // The sandbox is kept only once the clone has succeeded.
            request.provisional = true;
        }

        let options = CreateOptions {
            profile,
            validate_tools: &|spec: Spec, origins: &Origins| {
                self.validate_tools(&spec, principal, origins)
            },
        };
        let span = debug_span!("create", sandbox = field::Empty);
        let outcome = self
            .sandboxes
            .create(principal, request, options, progress, cancelled())
            .instrument(span.clone())
            .await?;
        let sandbox = &outcome.sandbox;
        span.record("sandbox", sandbox.id.as_str());
        let Some((repo, origin)) = repository else {
            return Ok(outcome);
        };
        if outcome.existed {
            return Ok(outcome);
        }

        let entry = sandbox
            .recorder
            .command(principal, "clone", &repo, &json!({"repo": repo}))?;
        let span = debug_span!("clone", sandbox = sandbox.id, call_id = entry.id);
        let cloned = tokio::select! {
            cloned = self.clone_repository(sandbox, origin, progress).instrument(span) => {
                cloned.map_err(|failure| sandbox.recorder.secrets.redactor().failure(failure))
            }
            () = cancelled() => Err(Failure::caller_gone()),
        };
        self.store
            .conclude(entry, cloned.as_ref().map(|()| "cloned"));
        if let Err(failure) = cloned {
            self.sandboxes.discard(sandbox).await;
            return Err(failure);
        }
        Ok(outcome)
    }

    /// Refuses a spec whose tools, sub-agents or handoffs cannot work for the principal's team.
    pub(super) fn validate_tools(
        &self,
        spec: &Spec,
        principal: &Principal,
        origins: &Origins,
    ) -> Result<()> {
        self.validate_tools_for_team(spec, principal.own_team(), origins)?;
        self.validate_peers(spec, principal, origins)
    }

    fn resolve_origin(
        &self,
        principal: &Principal,
        profile: Option<String>,
        repo: &str,
    ) -> Result<Origin> {
        let spec = Spec::of_profile(principal, profile, &self.home)?;
        let forge = spec.tools.git.as_ref().map(Forge::new).transpose()?;
        Origin::from_repo_option(repo, forge).map_err(|failure| Failure {
            reason: Reason::Setup,
            ..failure
        })
    }

    /// Clones into the workspace, and then keeps the sandbox.
    async fn clone_repository(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        origin: Origin,
        progress: &ProgressReporter,
    ) -> Result<()> {
        let daemon = sandbox.daemon().await?;
        let spec = &sandbox.spec;
        let call_origin = self.call_origin(&Principal::controller(), sandbox)?;
        let host = self.context(&call_origin, "").git()?;
        let request = DeliveryRequest {
            path: spec.machine.workspace.to_string_lossy().into_owned(),
            ..Default::default()
        };
        let author = spec
            .tools
            .git
            .as_ref()
            .map(|git| git.author.clone())
            .unwrap_or_default();
        let delivery = Delivery {
            host: &host,
            daemon: &daemon,
            progress,
        };
        let result = delivery
            .clone_recursive(origin, request, &author, &|_| Ok(()))
            .await;
        let cloned = match result {
            Ok(cloned) => cloned,
            Err(failure) if failure.reason == Reason::AlreadyExists => {
                return Err(failure.hint("choose an empty workspace with an absolute --workdir"));
            }
            Err(failure) => return Err(failure),
        };
        if !cloned.missing.is_empty() {
            let mut lines = Vec::new();
            for (what, why) in cloned.missing.iter().take(MAX_MISSING_REPORTED) {
                lines.push(format!("Not fetched: {what}: {why}"));
            }
            let redactor = sandbox.recorder.secrets.redactor();
            progress.announce(&redactor.text(&lines.join("\n")));
        }
        InUse::new(sandbox.clone())
            .prepare_for_checkpoints()
            .await?;
        self.sandboxes.commit(sandbox)
    }
}
