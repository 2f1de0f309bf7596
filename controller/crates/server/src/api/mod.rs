//! The controller's gRPC services. A handler decodes, calls and encodes.
//!
//! [`server`] takes connections, [`connection`] finds out who each request is from, and [`access`] says which role each
//! call takes. Handlers then find only what that [`Principal`] can see.

mod access;
mod agent;
mod approvals;
mod artifacts;
mod connection;
mod exec;
mod files;
mod forward;
mod history;
mod itself;
mod repositories;
mod sandboxes;
mod secrets;
mod server;
mod snapshots;
mod tokens;
mod tools;
mod transfer;

use std::sync::Arc;

use sandboxctl_core::controller::Controller;
use sandboxctl_host::{principal::Principal, progress::ProgressReporter};
use sandboxctl_sandbox::InUse;
use sandboxd_proto::{
    DESCRIPTORS, Failure, Reason, Result,
    controller::{
        agent_service_server::AgentServiceServer, approval_service_server::ApprovalServiceServer,
        artifact_service_server::ArtifactServiceServer,
        controller_service_server::ControllerServiceServer, exec_service_server::ExecServiceServer,
        file_service_server::FileServiceServer, forward_service_server::ForwardServiceServer,
        history_service_server::HistoryServiceServer,
        repository_service_server::RepositoryServiceServer,
        sandbox_service_server::SandboxServiceServer, secret_service_server::SecretServiceServer,
        snapshot_service_server::SnapshotServiceServer, token_service_server::TokenServiceServer,
        tool_service_server::ToolServiceServer, transfer_service_server::TransferServiceServer, *,
    },
    transport::MAX_REQUEST,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, service::Routes};

pub use self::server::{Port, serve};

#[derive(Clone)]
struct Api {
    controller: Arc<Controller>,
    /// Where it serves TCP.
    url: Option<String>,
}

impl Api {
    /// A caller need not name its own.
    fn using(&self, principal: &Principal, sandbox: &str) -> Result<InUse> {
        let own = principal.sandbox.as_deref().filter(|_| sandbox.is_empty());
        self.controller
            .sandboxes
            .find(principal, own.unwrap_or(sandbox))
            .map(InUse::new)
    }
}

fn open<T>(mut request: Request<T>) -> (Principal, T) {
    (
        request.extensions_mut().remove().unwrap_or_default(),
        request.into_inner(),
    )
}

/// Goes on to its end, whether or not the caller waits.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work)
        .await
        .map_err(|error| Reason::Internal.because(error.to_string()))?
}

type Stream<T> = ReceiverStream<Result<T, Status>>;

/// The sending end of a response stream.
struct Replies<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Replies<T> {
    async fn send(&self, reply: T) -> Result<()> {
        self.0.send(Ok(reply)).await.map_err(|_| caller_gone())
    }

    /// Progress is skipped while the caller is behind, so that there is always room for what must be said.
    fn reporter(&self, wrap: fn(Progress) -> T) -> ProgressReporter
    where
        T: Send + 'static,
    {
        let sender = self.0.downgrade();
        ProgressReporter::new(move |progress| {
            if let Some(sender) = sender
                .upgrade()
                .filter(|sender| progress.announcement || sender.capacity() > 3)
            {
                let _ = sender.try_send(Ok(wrap(progress)));
            }
        })
    }

    /// Runs `work` until it ends or the caller goes.
    async fn while_wanted<R>(&self, work: impl Future<Output = Result<R>>) -> Result<R> {
        tokio::select! { biased; outcome = work => outcome, () = self.0.closed() => Err(caller_gone()) }
    }
}

fn caller_gone() -> Failure {
    Reason::Cancelled.because("the caller has gone")
}

/// Answers with a stream that a task of its own fills. The task outlives a caller that goes, and so can tidy up.
fn respond<T: Send + 'static, F: Future<Output = Result<()>> + Send + 'static>(
    fill: impl FnOnce(Replies<T>) -> F,
) -> Result<Response<Stream<T>>, Status> {
    let (sender, receiver) = mpsc::channel(6);
    let filled = fill(Replies(sender.clone()));
    tokio::spawn(async move {
        if let Err(failure) = filled.await {
            let _ = sender.send(Err(failure.into())).await;
        }
    });
    Ok(Response::new(receiver.into()))
}

fn routes(api: Api) -> Result<Routes> {
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(DESCRIPTORS)
        .register_encoded_file_descriptor_set(sandboxd_proto::ERROR_DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        .build_v1()
        .map_err(|error| Reason::Internal.because(error.to_string()))?;
    Ok(Routes::new(ControllerServiceServer::new(api.clone()))
        .add_service(SandboxServiceServer::new(api.clone()))
        .add_service(ToolServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST))
        .add_service(AgentServiceServer::new(api.clone()))
        .add_service(ApprovalServiceServer::new(api.clone()))
        .add_service(ArtifactServiceServer::new(api.clone()))
        .add_service(HistoryServiceServer::new(api.clone()))
        .add_service(ExecServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST))
        .add_service(SecretServiceServer::new(api.clone()))
        .add_service(
            RepositoryServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST),
        )
        .add_service(ForwardServiceServer::new(api.clone()))
        .add_service(FileServiceServer::new(api.clone()))
        .add_service(SnapshotServiceServer::new(api.clone()))
        .add_service(TokenServiceServer::new(api.clone()))
        .add_service(TransferServiceServer::new(api))
        .add_service(
            tonic_health::server::health_reporter()
                .1
                .max_decoding_message_size(1024),
        )
        .add_service(reflection)
        .prepare())
}
