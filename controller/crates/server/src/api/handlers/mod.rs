//! The gRPC handlers. Each takes the principal and the message out of a request, calls one method of the [`Service`], and
//! wraps the response.

mod admin;
mod build;
mod calls;
mod images;
mod sandboxes;
mod workspace;

use futures_util::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use sandboxctl_core::service::{ResponseStream, Service};
use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    DESCRIPTORS, Failure, Reason, Result,
    controller::{
        agent_service_server::AgentServiceServer, approval_service_server::ApprovalServiceServer,
        artifact_service_server::ArtifactServiceServer, build_service_server::BuildServiceServer,
        controller_service_server::ControllerServiceServer, exec_service_server::ExecServiceServer,
        file_service_server::FileServiceServer, forward_service_server::ForwardServiceServer,
        history_service_server::HistoryServiceServer, image_service_server::ImageServiceServer,
        repository_service_server::RepositoryServiceServer,
        sandbox_service_server::SandboxServiceServer, secret_service_server::SecretServiceServer,
        snapshot_service_server::SnapshotServiceServer, token_service_server::TokenServiceServer,
        tool_service_server::ToolServiceServer, transfer_service_server::TransferServiceServer,
    },
    transport::MAX_REQUEST,
};
use tonic::{Request, Response, Status, Streaming, service::Routes};

#[derive(Clone)]
pub(super) struct Api {
    pub service: Service,
    /// Where the server listens on TCP.
    pub url: Option<String>,
}

type GrpcResult<T> = Result<Response<T>, Status>;
type GrpcStream<T> = BoxStream<'static, Result<T, Status>>;

/// A request that no connection has authenticated gets the default principal, which can do nothing.
fn split<T>(mut request: Request<T>) -> (Principal, T) {
    let principal = request.extensions_mut().remove().unwrap_or_default();
    (principal, request.into_inner())
}

/// Reads the first message of a client's stream, which says what the rest is for.
async fn split_first<T: Default>(
    mut messages: Streaming<T>,
) -> Result<(T, impl Stream<Item = Result<T>>), Status> {
    let first = messages.message().await?.unwrap_or_default();
    Ok((first, messages.map_err(Failure::from)))
}

fn unary<T>(response: Result<T>) -> GrpcResult<T> {
    Ok(Response::new(response?))
}

fn streaming<T: Send + 'static>(responses: Result<ResponseStream<T>>) -> GrpcResult<GrpcStream<T>> {
    Ok(Response::new(responses?.map_err(Status::from).boxed()))
}

pub(super) fn routes(api: Api) -> Result<Routes> {
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(DESCRIPTORS)
        .register_encoded_file_descriptor_set(sandboxd_proto::ERROR_DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        .build_v1()
        .map_err(|error| Reason::Internal.because(error.to_string()))?;
    let (_, health) = tonic_health::server::health_reporter();
    Ok(Routes::new(ControllerServiceServer::new(api.clone()))
        .add_service(SandboxServiceServer::new(api.clone()))
        .add_service(ToolServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST))
        .add_service(AgentServiceServer::new(api.clone()))
        .add_service(ApprovalServiceServer::new(api.clone()))
        .add_service(ArtifactServiceServer::new(api.clone()))
        .add_service(BuildServiceServer::new(api.clone()))
        .add_service(HistoryServiceServer::new(api.clone()))
        .add_service(ExecServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST))
        .add_service(SecretServiceServer::new(api.clone()))
        .add_service(
            RepositoryServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST),
        )
        .add_service(ForwardServiceServer::new(api.clone()))
        .add_service(FileServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST))
        .add_service(ImageServiceServer::new(api.clone()))
        .add_service(SnapshotServiceServer::new(api.clone()))
        .add_service(TokenServiceServer::new(api.clone()))
        .add_service(TransferServiceServer::new(api))
        .add_service(health.max_decoding_message_size(1024))
        .add_service(reflection)
        .prepare())
}
