//! The controller's gRPC services, on its private socket. A handler decodes, calls and encodes.

mod approvals;
mod exec;
mod forward;
mod history;
mod repositories;
mod sandboxes;
mod secrets;
mod tools;
mod transfer;

use std::{sync::Arc, time::Duration};

use sandboxd_proto::{
    DESCRIPTORS, Failure, Reason, Result,
    controller::{
        approval_service_server::ApprovalServiceServer,
        controller_service_server::{ControllerService, ControllerServiceServer},
        exec_service_server::ExecServiceServer,
        forward_service_server::ForwardServiceServer,
        history_service_server::HistoryServiceServer,
        repository_service_server::RepositoryServiceServer,
        sandbox_service_server::SandboxServiceServer,
        secret_service_server::SecretServiceServer,
        tool_service_server::ToolServiceServer,
        transfer_service_server::TransferServiceServer,
        *,
    },
    transport::{self, MAX_REQUEST},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::JoinSet,
    time::{self, Instant},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, service::Routes};

use crate::{controller::Controller, progress::Reporter, store};

/// How long a controller that started by itself stays with no sandbox and no client.
const IDLE: Duration = Duration::from_secs(60);
const PRUNE_EVERY: Duration = Duration::from_secs(3600);

#[derive(Clone)]
struct Api(Arc<Controller>);

type Stream<T> = ReceiverStream<Result<T, Status>>;

/// The sending end of a response stream.
struct Replies<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Replies<T> {
    async fn send(&self, reply: T) -> Result<()> {
        self.0.send(Ok(reply)).await.map_err(|_| caller_gone())
    }

    /// Progress is skipped while the caller is behind, so that there is always room for what must be said.
    fn reporter(&self, wrap: fn(Progress) -> T) -> Reporter
    where
        T: Send + 'static,
    {
        let sender = self.0.downgrade();
        Reporter::new(move |progress| {
            if let Some(sender) = sender.upgrade().filter(|sender| progress.announcement || sender.capacity() > 2) {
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
    let (sender, receiver) = mpsc::channel(4);
    let filled = fill(Replies(sender.clone()));
    tokio::spawn(async move {
        if let Err(failure) = filled.await {
            let _ = sender.send(Err(failure.into())).await;
        }
    });
    Ok(Response::new(receiver.into()))
}

/// Serves until the controller is stopped or signalled, or with `leave_when_idle` until it has had nothing to do.
pub(crate) async fn serve(controller: Arc<Controller>, leave_when_idle: bool) -> Result<()> {
    let socket = controller.home.socket();
    let cannot = |error| Failure::io(format_args!("listen on {}", socket.0.display()), error);
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate()).map_err(cannot)?, signal(SignalKind::interrupt()).map_err(cannot)?);
    let (routes, listener) = (routes(Api(controller.clone()))?, socket.listen().map_err(cannot)?);
    tracing::info!("listening on {}", socket.0.display());
    let (mut clients, mut busy) = (JoinSet::new(), Instant::now());
    let (mut check, mut prune) = (time::interval(Duration::from_secs(5)), time::interval(PRUNE_EVERY));
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) if is_operator(&stream) => drop(clients.spawn(transport::serve(stream, routes.clone()))),
                Ok(_) => {}
                // Out of descriptors, for now.
                Err(_) => time::sleep(Duration::from_millis(50)).await,
            },
            Some(_) = clients.join_next() => busy = Instant::now(),
            _ = check.tick() => {
                if !clients.is_empty() || !controller.sandboxes.list().is_empty() {
                    busy = Instant::now();
                }
                if !socket.0.exists() || (leave_when_idle && busy.elapsed() >= IDLE) {
                    break;
                }
            }
            _ = prune.tick() => {
                let (store, git) = (controller.store.clone(), controller.git.clone());
                tokio::task::spawn_blocking(move || git.prune());
                tokio::task::spawn_blocking(move || store.prune(store::now_ms()).map_err(|failure| tracing::error!("{failure}")));
            }
            () = controller.stopping.cancelled() => break,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    let _ = std::fs::remove_file(&socket.0);
    drop(listener);
    controller.close().await;
    Ok(())
}

fn is_operator(stream: &tokio::net::UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw() || peer.uid() == 0)
}

fn routes(api: Api) -> Result<Routes> {
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        .build_v1()
        .map_err(|error| Reason::Internal.because(error.to_string()))?;
    Ok(Routes::new(ControllerServiceServer::new(api.clone()))
        .add_service(SandboxServiceServer::new(api.clone()))
        .add_service(ToolServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST))
        .add_service(ApprovalServiceServer::new(api.clone()))
        .add_service(HistoryServiceServer::new(api.clone()))
        .add_service(ExecServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST))
        .add_service(SecretServiceServer::new(api.clone()))
        .add_service(RepositoryServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST))
        .add_service(ForwardServiceServer::new(api.clone()))
        .add_service(TransferServiceServer::new(api))
        .add_service(tonic_health::server::health_reporter().1)
        .add_service(reflection)
        .prepare())
}

#[tonic::async_trait]
impl ControllerService for Api {
    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        Ok(Response::new(StatusResponse {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_ms: self.0.started_ms,
            sandboxes: self.0.sandboxes.list().len() as u64,
            pending_approvals: self.0.approvals.list().len() as u64,
        }))
    }

    async fn stop(&self, _: Request<StopRequest>) -> Result<Response<StopResponse>, Status> {
        self.0.stopping.cancel();
        Ok(Response::new(StopResponse {}))
    }
}
