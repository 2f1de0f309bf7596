//! Creating, inspecting, changing and removing sandboxes.

use std::{future::pending, sync::Arc};

use futures_util::StreamExt;
use sandboxctl_config::parse_choice;
use sandboxctl_host::principal::{Principal, Role};
use sandboxctl_sandbox::{CreateOutcome, HostChanges, Sandbox};
use sandboxd_proto::{
    Result,
    controller::{create_response::Event, *},
    daemon::{MarkRequest, SetDefaultAuthorRequest},
};
use serde_json::json;
use tracing::debug_span;

use super::{
    Operation, ResponseStream, Service,
    relay::with_stall_timeout,
    rules::RuleChanges,
    stream::{Responder, spawn_stream},
};
use crate::controller::{Controller, run_to_completion};

/// How many sandboxes' backends are asked for their state at once.
const MAX_CONCURRENT_DESCRIBES: usize = 32;

impl Service {
    /// Streams progress, and then the sandbox. An ephemeral sandbox lasts as long as the stream, and so does a provisional
    /// one until it is [kept](Self::keep).
    pub fn create(
        &self,
        principal: &Principal,
        request: CreateRequest,
    ) -> Result<ResponseStream<CreateResponse>> {
        let _span = debug_span!("service.create", team = principal.own_team()).entered();
        let controller = self.authorize(principal, Operation::Create)?.clone();
        let principal = principal.clone();
        Ok(spawn_stream(|responder| {
            create_and_hold(controller, principal, request, responder)
        }))
    }

    /// Makes a provisional sandbox outlast the stream that created it.
    pub async fn keep(&self, principal: &Principal, request: KeepRequest) -> Result<KeepResponse> {
        let controller = self.authorize(principal, Operation::Keep)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        if sandbox.spec.machine.ephemeral || !sandbox.is_committed() {
            let git = sandbox.spec.tools.git.as_ref();
            let author = git.map(|git| git.author.clone()).unwrap_or_default();
            let default_author = SetDefaultAuthorRequest {
                name: author.name,
                email: author.email,
            };
            let mut repos = sandbox.daemon().await?.repos();
            // If this fails, git in the sandbox says how to set an identity.
            let _ = with_stall_timeout(repos.set_default_author(default_author)).await;
        }
        if !sandbox.spec.machine.ephemeral && !sandbox.is_committed() {
            // `diff` starts from here. If that fails, `diff` reports it.
            let mark = MarkRequest {
                path: sandbox
                    .spec
                    .machine
                    .workspace
                    .to_string_lossy()
                    .into_owned(),
                ignore_rules: request.ignore_rules,
            };
            sandbox.expect_marks()?;
            let mut repos = sandbox.daemon().await?.repos();
            let _ = with_stall_timeout(repos.mark(mark)).await;
            // `apply` writes to this directory, so nobody else may choose it.
            if let Some(directory) = request.copied_from
                && principal.owns_host
            {
                sandbox.set_copied_from(directory)?;
            }
            let sandbox = Arc::clone(&sandbox);
            run_to_completion(async move { sandbox.prepare_for_checkpoints().await }).await?;
        }
        controller.sandboxes.commit(&sandbox)?;
        Ok(KeepResponse {})
    }

    pub async fn list_sandboxes(
        &self,
        principal: &Principal,
        request: ListSandboxesRequest,
    ) -> Result<ListSandboxesResponse> {
        let controller = self.authorize(principal, Operation::ListSandboxes)?;
        let mut matching = controller.sandboxes.list(principal);
        matching.retain(|sandbox| request.labels.iter().all(|label| sandbox.has_label(label)));
        let descriptions: Vec<_> = matching.iter().map(|sandbox| sandbox.describe()).collect();
        let sandboxes = futures_util::stream::iter(descriptions)
            .buffered(MAX_CONCURRENT_DESCRIBES)
            .collect()
            .await;
        Ok(ListSandboxesResponse { sandboxes })
    }

    pub async fn inspect(
        &self,
        principal: &Principal,
        request: InspectRequest,
    ) -> Result<InspectResponse> {
        let controller = self.authorize(principal, Operation::Inspect)?;
        let sandbox = controller.sandboxes.find(principal, &request.sandbox)?;
        let description = if request.usage {
            sandbox.describe_with_usage().await
        } else {
            sandbox.describe().await
        };
        Ok(InspectResponse {
            sandbox: Some(description),
        })
    }

    pub async fn update(
        &self,
        principal: &Principal,
        request: UpdateRequest,
    ) -> Result<UpdateResponse> {
        let controller = self.authorize(principal, Operation::Update)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let hosts = HostChanges::requested(principal, &request)?;
        if request.mode.is_some() {
            principal.require_role(Role::Operator, "set the mode")?;
        }
        let mode = match &request.mode {
            Some(mode) => Some(parse_choice("mode", mode)?),
            None => None,
        };
        let lifetimes = request.lifetimes.unwrap_or_default();
        let rules = RuleChanges::requested(principal, &request, &sandbox.current_spec())?;

        let mut reloaded = None;
        if request.reload {
            principal.require_role(Role::Operator, "reload a profile")?;
            let controller = controller.clone();
            let principal = principal.clone();
            let sandbox = Arc::clone(&sandbox);
            let reload = async move { controller.reload(&principal, &sandbox, None).await };
            reloaded = Some(run_to_completion(reload).await?);
        }
        let sandboxes = &controller.sandboxes;
        if lifetimes.lease_ms.is_some() {
            // A sandbox whose lease has ended must count toward the limits again before it gets a new lease.
            sandboxes.renew(&sandbox)?;
        }
        // This can still be refused, and the mode must then stay as it is.
        if !hosts.is_empty() {
            sandboxes.change_hosts(principal, &sandbox, &hosts).await?;
        }
        if let Some(mode) = mode {
            let summary = format!("mode {mode}");
            sandboxes.update(principal, &sandbox, &summary, |spec| {
                spec.override_mode(mode)
            })?;
        }
        if !rules.is_empty() {
            sandboxes.update(principal, &sandbox, &rules.summary(), |spec| {
                rules.apply(spec)
            })?;
        }
        if lifetimes != Lifetimes::default() {
            sandbox.set_lifetimes(principal, lifetimes).await?;
        }
        Ok(UpdateResponse { reloaded })
    }

    pub async fn remove(
        &self,
        principal: &Principal,
        request: RemoveRequest,
    ) -> Result<RemoveResponse> {
        let controller = self.authorize(principal, Operation::Remove)?;
        let sandboxes = controller.sandboxes.clone();
        let sandbox = sandboxes.find(principal, &request.sandbox)?;
        if request.force {
            principal.require_role(Role::Operator, "force a removal")?;
            sandbox.force_removal();
        }
        let principal = principal.clone();
        run_to_completion(async move { sandboxes.remove(&principal, &sandbox).await }).await?;
        Ok(RemoveResponse {})
    }

    /// Renews the leases of several sandboxes and snapshots. The response lists those that are missing or were refused.
    pub fn renew(&self, principal: &Principal, request: RenewRequest) -> Result<RenewResponse> {
        let controller = self.authorize(principal, Operation::Renew)?;
        let mut response = RenewResponse::default();
        for name in request.sandboxes {
            match controller.sandboxes.find(principal, &name) {
                Ok(sandbox) if !sandbox.removed.is_cancelled() => {
                    if let Err(failure) = renew_lease(controller, principal, &sandbox) {
                        response.refused.insert(name, failure.message);
                    }
                }
                _ => response.missing.push(name),
            }
        }
        for name in request.snapshots {
            if controller
                .sandboxes
                .snapshots
                .renew(principal, &name)
                .is_err()
            {
                response.missing_snapshots.push(name);
            }
        }
        Ok(response)
    }

    pub async fn pause(
        &self,
        principal: &Principal,
        request: PauseRequest,
    ) -> Result<PauseResponse> {
        let controller = self.authorize(principal, Operation::Pause)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let principal = principal.clone();
        run_to_completion(async move { sandbox.set_paused(&principal, true).await }).await?;
        Ok(PauseResponse {})
    }

    pub async fn resume(
        &self,
        principal: &Principal,
        request: ResumeRequest,
    ) -> Result<ResumeResponse> {
        let controller = self.authorize(principal, Operation::Resume)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let principal = principal.clone();
        run_to_completion(async move { sandbox.set_paused(&principal, false).await }).await?;
        Ok(ResumeResponse {})
    }
}

/// Records only a renewal that revives the sandbox. The others are heartbeats, which would flood the history.
fn renew_lease(
    controller: &Controller,
    principal: &Principal,
    sandbox: &Arc<Sandbox>,
) -> Result<()> {
    if !sandbox.lease_has_ended() {
        return controller.sandboxes.renew(sandbox);
    }
    let entry = sandbox
        .recorder
        .command(principal, "renew", &sandbox.name, &json!({}))?;
    controller.sandboxes.renew(sandbox)?;
    controller.store.conclude(entry, Ok("revived"));
    Ok(())
}

/// Creates or finds the sandbox and tells the client. A new sandbox is then removed if the client goes without keeping it.
async fn create_and_hold(
    controller: Arc<Controller>,
    principal: Principal,
    request: CreateRequest,
    responder: Responder<CreateResponse>,
) -> Result<()> {
    let progress = responder.progress_reporter(|progress| CreateResponse {
        event: Some(Event::Progress(progress)),
        ..Default::default()
    });
    let key = request.idempotency_key.clone();
    let has_key = key.is_some();
    let can_be_found_again = has_key || request.if_absent;
    let reload_request = request.reload.then(|| request.clone());
    let cancelled = async || {
        // A client with an idempotency key may be about to retry, so its departure cancels nothing.
        if has_key {
            pending().await
        } else {
            responder.closed().await
        }
    };
    let CreateOutcome { sandbox, existed } = controller
        .create(&principal, request, None, &progress, cancelled)
        .await?;

    let mut reloaded = None;
    if existed && let Some(request) = reload_request {
        reloaded = Some(
            controller
                .reload(&principal, &sandbox, Some(&request))
                .await?,
        );
    }
    let response = CreateResponse {
        event: Some(Event::Ready(sandbox.describe().await)),
        existed,
        found_by_name: existed && !sandbox.has_key(key.as_deref()),
        reloaded,
        image_config_json: sandbox.spec.machine.image_config.clone(),
    };
    let sent = responder.send(response).await;
    if existed {
        return sent;
    }

    // Hold the stream open until the sandbox is kept or removed, or the client goes. The two tokens are cancelled to
    // signal those events.
    tokio::select! {
        biased;
        () = sandbox.committed.cancelled(), if !sandbox.spec.machine.ephemeral => {}
        () = sandbox.removed.cancelled() => {}
        () = responder.closed() => {}
    }
    // If the sandbox can be found by its key or name, a retry may already be using it.
    let is_orphaned = sent.is_err() && !can_be_found_again;
    if sandbox.spec.machine.ephemeral || is_orphaned || !sandbox.is_committed() {
        controller.sandboxes.discard(&sandbox).await;
    }
    Ok(())
}
