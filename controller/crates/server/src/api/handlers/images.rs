//! The images that `local` sandboxes run.

use sandboxd_proto::controller::{image_service_server::ImageService, *};
use tonic::{Request, Streaming};

use super::{Api, GrpcResult, GrpcStream, split, split_first, streaming, unary};

#[tonic::async_trait]
impl ImageService for Api {
    type PullImageStream = GrpcStream<PullImageResponse>;
    type ExportImageStream = GrpcStream<ExportImageResponse>;

    async fn pull_image(
        &self,
        request: Request<PullImageRequest>,
    ) -> GrpcResult<Self::PullImageStream> {
        let (principal, request) = split(request);
        streaming(self.service.pull_image(&principal, request))
    }

    async fn import_images(
        &self,
        request: Request<Streaming<ImportImagesRequest>>,
    ) -> GrpcResult<ImportImagesResponse> {
        let (principal, messages) = split(request);
        let (first, rest) = split_first(messages).await?;
        unary(self.service.import_images(&principal, first, rest).await)
    }

    async fn export_image(
        &self,
        request: Request<ExportImageRequest>,
    ) -> GrpcResult<Self::ExportImageStream> {
        let (principal, request) = split(request);
        streaming(self.service.export_image(&principal, request))
    }

    async fn list_images(
        &self,
        request: Request<ListImagesRequest>,
    ) -> GrpcResult<ListImagesResponse> {
        let (principal, _) = split(request);
        unary(self.service.list_images(&principal).await)
    }

    async fn remove_image(
        &self,
        request: Request<RemoveImageRequest>,
    ) -> GrpcResult<RemoveImageResponse> {
        let (principal, request) = split(request);
        unary(self.service.remove_image(&principal, request).await)
    }

    async fn prune_images(
        &self,
        request: Request<PruneImagesRequest>,
    ) -> GrpcResult<PruneImagesResponse> {
        let (principal, request) = split(request);
        unary(self.service.prune_images(&principal, request).await)
    }
}
