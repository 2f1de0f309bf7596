//! The life of sandboxes.

use sandboxd_proto::{
    Reason,
    controller::{create_response::Event, sandbox_service_server::SandboxService, *},
    daemon::MarkRequest,
};
use tonic::{Request, Response, Status};

use super::{Api, Stream, respond, transfer::unstalled};
use crate::{config::parse_choice, sandbox::parse_hosts};

#[tonic::async_trait]
impl SandboxService for Api {
    type CreateStream = Stream<CreateResponse>;

    async fn create(&self, request: Request<CreateRequest>) -> Result<Response<Self::CreateStream>, Status> {
        let controller = self.0.clone();
        respond(|replies| async move {
            let progress = replies.reporter(|progress| CreateResponse { event: Some(Event::Progress(progress)) });
            let sandbox = controller.create(request.into_inner(), &progress, || replies.0.closed()).await?;
            let told = replies.send(CreateResponse { event: Some(Event::Ready(sandbox.describe().await)) }).await;
            tokio::select! {
                biased;
                () = sandbox.kept.cancelled(), if !sandbox.spec.ephemeral => {}
                () = sandbox.removed.cancelled() => {}
                () = replies.0.closed() => {}
            }
            if sandbox.spec.ephemeral || told.is_err() || !sandbox.kept.is_cancelled() {
                controller.sandboxes.discard(&sandbox).await;
            }
            Ok(())
        })
    }

    async fn keep(&self, request: Request<KeepRequest>) -> Result<Response<KeepResponse>, Status> {
        let sandbox = self.0.sandboxes.find(&request.get_ref().sandbox)?;
        if !sandbox.spec.ephemeral && !sandbox.kept.is_cancelled() {
            // `diff` starts from here. Most failures mean that the workspace is no repository, and `diff` reports the rest.
            let mark = MarkRequest { path: sandbox.spec.workspace.to_string_lossy().into_owned() };
            let _ = unstalled(sandbox.daemon().await?.repos().mark(mark)).await;
        }
        self.0.sandboxes.keep(&sandbox)?;
        Ok(Response::new(KeepResponse {}))
    }

    async fn list_sandboxes(
        &self,
        _: Request<ListSandboxesRequest>,
    ) -> Result<Response<ListSandboxesResponse>, Status> {
        let all = self.0.sandboxes.list();
        let sandboxes = futures_util::future::join_all(all.iter().map(|sandbox| sandbox.describe())).await;
        Ok(Response::new(ListSandboxesResponse { sandboxes }))
    }

    async fn inspect(&self, request: Request<InspectRequest>) -> Result<Response<InspectResponse>, Status> {
        let sandbox = self.0.sandboxes.find(&request.get_ref().sandbox)?;
        Ok(Response::new(InspectResponse { sandbox: Some(sandbox.describe().await) }))
    }

    async fn update(&self, request: Request<UpdateRequest>) -> Result<Response<UpdateResponse>, Status> {
        let sandbox = self.0.sandboxes.find(&request.get_ref().sandbox)?;
        let hosts = parse_hosts(&request.get_ref().allow_hosts)?;
        if let Some(mode) = &request.get_ref().mode {
            let mode = parse_choice("mode", mode)?;
            self.0.sandboxes.update(&sandbox, &format!("mode {mode}"), |spec| spec.permissions.mode = mode)?;
        }
        if !hosts.is_empty() {
            self.0.sandboxes.allow_hosts(&sandbox, hosts).await?;
        }
        Ok(Response::new(UpdateResponse {}))
    }

    async fn remove(&self, request: Request<RemoveRequest>) -> Result<Response<RemoveResponse>, Status> {
        let (controller, sandbox) = (self.0.clone(), self.0.sandboxes.find(&request.get_ref().sandbox)?);
        // A removal goes on to its end, whether or not the caller waits.
        let removal = tokio::spawn(async move { controller.sandboxes.remove(&sandbox).await });
        removal.await.map_err(|error| Reason::Internal.because(error.to_string()))??;
        Ok(Response::new(RemoveResponse {}))
    }
}
