//! The life of sandboxes.

use futures_util::StreamExt;
use sandboxctl_config::parse_choice;
use sandboxctl_host::principal::Role;
use sandboxctl_sandbox::{CreateOutcome, parse_hosts};
use sandboxd_proto::{
    controller::{create_response::Event, sandbox_service_server::SandboxService, *},
    daemon::MarkRequest,
};
use tonic::{Request, Response, Status};

use super::{Api, Stream, open, respond, to_the_end, transfer::unstalled};

/// How many sandboxes' engines are asked about them at once.
const AT_ONCE: usize = 32;

#[tonic::async_trait]
impl SandboxService for Api {
    type CreateStream = Stream<CreateResponse>;

    async fn create(
        &self,
        request: Request<CreateRequest>,
    ) -> Result<Response<Self::CreateStream>, Status> {
        let (controller, (principal, request)) = (self.controller.clone(), open(request));
        respond(|replies| async move {
            let progress = replies.reporter(|progress| CreateResponse {
                event: Some(Event::Progress(progress)),
                ..Default::default()
            });
            // A caller that has given a key may be about to come back.
            let (key, if_absent) = (request.idempotency_key.clone(), request.if_absent);
            let has_key = key.is_some();
            let gone = async || {
                if has_key {
                    std::future::pending().await
                } else {
                    replies.0.closed().await
                }
            };
            let reloading = request.reload.then(|| request.clone());
            let CreateOutcome { sandbox, existed } = controller
                .create(&principal, (request, None), &progress, gone)
                .await?;
            let reloaded = match reloading {
                Some(request) if existed => Some(
                    controller
                        .reload(&principal, &sandbox, Some(&request))
                        .await?,
                ),
                _ => None,
            };
            let (event, found_by_name) = (
                Some(Event::Ready(sandbox.describe().await)),
                existed && !sandbox.has_key(key.as_deref()),
            );
            let told = replies
                .send(CreateResponse {
                    event,
                    existed,
                    found_by_name,
                    reloaded,
                })
                .await;
            if existed {
                return told;
            }
            tokio::select! {
                biased;
                () = sandbox.kept.cancelled(), if !sandbox.spec.ephemeral => {}
                () = sandbox.removed.cancelled() => {}
                () = replies.0.closed() => {}
            }
            // One that can be found again may already have been.
            if sandbox.spec.ephemeral
                || told.is_err() && !has_key && !if_absent
                || !sandbox.kept.is_cancelled()
            {
                controller.sandboxes.discard(&sandbox).await;
            }
            Ok(())
        })
    }

    async fn keep(&self, request: Request<KeepRequest>) -> Result<Response<KeepResponse>, Status> {
        let (principal, request) = open(request);
        let sandbox = self.using(&principal, &request.sandbox)?;
        if !sandbox.spec.ephemeral && !sandbox.kept.is_cancelled() {
            // `diff` starts from here. Most failures mean that the workspace is no repository, and `diff` reports the rest.
            let mark = MarkRequest {
                path: sandbox.spec.workspace.to_string_lossy().into_owned(),
            };
            let _ = unstalled(sandbox.daemon().await?.repos().mark(mark)).await;
        }
        self.controller.sandboxes.keep(&sandbox)?;
        Ok(Response::new(KeepResponse {}))
    }

    async fn list_sandboxes(
        &self,
        request: Request<ListSandboxesRequest>,
    ) -> Result<Response<ListSandboxesResponse>, Status> {
        let (principal, ListSandboxesRequest { labels }) = open(request);
        let mut all = self.controller.sandboxes.list(&principal);
        all.retain(|sandbox| labels.iter().all(|label| sandbox.has_label(label)));
        let described = Vec::from_iter(all.iter().map(|sandbox| sandbox.describe()));
        Ok(Response::new(ListSandboxesResponse {
            sandboxes: futures_util::stream::iter(described)
                .buffered(AT_ONCE)
                .collect()
                .await,
        }))
    }

    async fn inspect(
        &self,
        request: Request<InspectRequest>,
    ) -> Result<Response<InspectResponse>, Status> {
        let (principal, request) = open(request);
        let sandbox = self
            .controller
            .sandboxes
            .find(&principal, &request.sandbox)?;
        Ok(Response::new(InspectResponse {
            sandbox: Some(sandbox.describe().await),
        }))
    }

    async fn update(
        &self,
        request: Request<UpdateRequest>,
    ) -> Result<Response<UpdateResponse>, Status> {
        let (sandboxes, (principal, request)) = (&self.controller.sandboxes, open(request));
        let (sandbox, hosts) = (
            self.using(&principal, &request.sandbox)?,
            parse_hosts(&request.allow_hosts)?,
        );
        if request.mode.is_some() || !hosts.is_empty() {
            principal.must_be(Role::Operator, "set the mode or allow hosts")?;
        }
        let mode = request
            .mode
            .as_deref()
            .map(|mode| parse_choice("mode", mode))
            .transpose()?;
        let mut reloaded = None;
        if request.reload {
            principal.must_be(Role::Operator, "reload a profile")?;
            let controller = self.controller.clone();
            let operator = principal.clone();
            let sandbox = sandbox.clone();
            reloaded = Some(
                to_the_end(async move { controller.reload(&operator, &sandbox, None).await })
                    .await?,
            );
        }
        if request
            .lifetimes
            .is_some_and(|lifetimes| lifetimes.lease_ms.is_some())
        {
            // A sandbox whose lease has ended needs its place back before it is given another.
            sandboxes.renew(&sandbox)?;
        }
        if let Some(mode) = mode {
            sandboxes.update(&principal, &sandbox, &format!("mode {mode}"), |spec| {
                spec.override_mode(mode)
            })?;
        }
        if !hosts.is_empty() {
            sandboxes.allow_hosts(&principal, &sandbox, hosts).await?;
        }
        if let Some(lifetimes) = request
            .lifetimes
            .filter(|lifetimes| *lifetimes != Lifetimes::default())
        {
            sandbox.set_lifetimes(&principal, lifetimes).await?;
        }
        Ok(Response::new(UpdateResponse { reloaded }))
    }

    async fn remove(
        &self,
        request: Request<RemoveRequest>,
    ) -> Result<Response<RemoveResponse>, Status> {
        let (sandboxes, (principal, request)) = (self.controller.sandboxes.clone(), open(request));
        let sandbox = sandboxes.find(&principal, &request.sandbox)?;
        if request.force {
            principal.must_be(Role::Operator, "force a removal")?;
            sandbox.give_up_on();
        }
        to_the_end(async move { sandboxes.remove(&principal, &sandbox).await }).await?;
        Ok(Response::new(RemoveResponse {}))
    }

    async fn renew(
        &self,
        request: Request<RenewRequest>,
    ) -> Result<Response<RenewResponse>, Status> {
        let (principal, request) = open(request);
        let mut response = RenewResponse::default();
        for name in request.sandboxes {
            match self.controller.sandboxes.find(&principal, &name) {
                Ok(sandbox) if !sandbox.removed.is_cancelled() => {
                    if let Err(failure) = self.controller.sandboxes.renew(&sandbox) {
                        response.refused.insert(name, failure.message);
                    }
                }
                _ => response.missing.push(name),
            }
        }
        Ok(Response::new(response))
    }

    async fn pause(
        &self,
        request: Request<PauseRequest>,
    ) -> Result<Response<PauseResponse>, Status> {
        let (principal, request) = open(request);
        let sandbox = self.using(&principal, &request.sandbox)?;
        to_the_end(async move { sandbox.set_paused(&principal, true).await }).await?;
        Ok(Response::new(PauseResponse {}))
    }

    async fn resume(
        &self,
        request: Request<ResumeRequest>,
    ) -> Result<Response<ResumeResponse>, Status> {
        let (principal, request) = open(request);
        let sandbox = self.using(&principal, &request.sandbox)?;
        to_the_end(async move { sandbox.set_paused(&principal, false).await }).await?;
        Ok(Response::new(ResumeResponse {}))
    }
}
