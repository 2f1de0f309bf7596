//! Building images.

use sandboxd_proto::controller::{BuildRequest, BuildResponse, build_service_server::BuildService};
use tonic::{Request, Streaming};

use super::{Api, GrpcResult, GrpcStream, split, split_first, streaming};

#[tonic::async_trait]
impl BuildService for Api {
    type BuildStream = GrpcStream<BuildResponse>;

    async fn build(
        &self,
        request: Request<Streaming<BuildRequest>>,
    ) -> GrpcResult<Self::BuildStream> {
        let (principal, messages) = split(request);
        let (first, rest) = split_first(messages).await?;
        streaming(self.service.build(&principal, first, rest))
    }
}
