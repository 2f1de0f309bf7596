//! Direct access to a sandbox's processes, files, repositories and ports.

use futures_util::StreamExt;
use sandboxd_proto::controller::{
    exec_service_server::ExecService, file_service_server::FileService,
    forward_service_server::ForwardService, repository_service_server::RepositoryService,
    transfer_service_server::TransferService, *,
};
use tonic::{Request, Response, Streaming};

use super::{Api, GrpcResult, GrpcStream, split, split_first, streaming, unary};

#[tonic::async_trait]
impl ExecService for Api {
    type ExecStream = GrpcStream<ExecResponse>;

    async fn exec(&self, request: Request<ExecRequest>) -> GrpcResult<Self::ExecStream> {
        let (principal, request) = split(request);
        streaming(self.service.exec(&principal, request))
    }

    async fn control(&self, request: Request<ControlRequest>) -> GrpcResult<ControlResponse> {
        let (principal, request) = split(request);
        unary(self.service.control(&principal, request).await)
    }

    async fn read_process(
        &self,
        request: Request<ReadProcessRequest>,
    ) -> GrpcResult<ReadProcessResponse> {
        let (principal, request) = split(request);
        unary(self.service.read_process(&principal, request).await)
    }

    async fn list_processes(
        &self,
        request: Request<ListProcessesRequest>,
    ) -> GrpcResult<ListProcessesResponse> {
        let (principal, request) = split(request);
        unary(self.service.list_processes(&principal, request).await)
    }
}

#[tonic::async_trait]
impl FileService for Api {
    type ReadFileStream = GrpcStream<ReadFileResponse>;
    type ReadFilesStream = GrpcStream<ReadFilesResponse>;
    type ReadLinesStream = GrpcStream<ReadLinesResponse>;
    type FindFilesStream = GrpcStream<FindFilesResponse>;
    type SearchFilesStream = GrpcStream<SearchFilesResponse>;
    type ListFilesStream = GrpcStream<ListFilesResponse>;

    async fn read_file(
        &self,
        request: Request<ReadFileRequest>,
    ) -> GrpcResult<Self::ReadFileStream> {
        let (principal, request) = split(request);
        streaming(self.service.read_file(&principal, request))
    }

    async fn write_file(
        &self,
        request: Request<Streaming<WriteFileRequest>>,
    ) -> GrpcResult<WriteFileResponse> {
        let (principal, messages) = split(request);
        let (first, rest) = split_first(messages).await?;
        unary(self.service.write_file(&principal, first, rest).await)
    }

    async fn read_files(
        &self,
        request: Request<ReadFilesRequest>,
    ) -> GrpcResult<Self::ReadFilesStream> {
        let (principal, request) = split(request);
        streaming(self.service.read_files(&principal, request))
    }

    async fn read_lines(
        &self,
        request: Request<ReadLinesRequest>,
    ) -> GrpcResult<Self::ReadLinesStream> {
        let (principal, request) = split(request);
        streaming(self.service.read_lines(&principal, request))
    }

    async fn find_files(
        &self,
        request: Request<FindFilesRequest>,
    ) -> GrpcResult<Self::FindFilesStream> {
        let (principal, request) = split(request);
        streaming(self.service.find_files(&principal, request))
    }

    async fn search_files(
        &self,
        request: Request<SearchFilesRequest>,
    ) -> GrpcResult<Self::SearchFilesStream> {
        let (principal, request) = split(request);
        streaming(self.service.search_files(&principal, request))
    }

    async fn write_files(
        &self,
        request: Request<WriteFilesRequest>,
    ) -> GrpcResult<WriteFilesResponse> {
        let (principal, request) = split(request);
        unary(self.service.write_files(&principal, request).await)
    }

    async fn edit_file(&self, request: Request<EditFileRequest>) -> GrpcResult<EditFileResponse> {
        let (principal, request) = split(request);
        unary(self.service.edit_file(&principal, request).await)
    }

    async fn list_files(
        &self,
        request: Request<ListFilesRequest>,
    ) -> GrpcResult<Self::ListFilesStream> {
        let (principal, request) = split(request);
        streaming(self.service.list_files(&principal, request))
    }
}

#[tonic::async_trait]
impl TransferService for Api {
    type DownloadStream = GrpcStream<DownloadResponse>;

    async fn upload(
        &self,
        request: Request<Streaming<UploadRequest>>,
    ) -> GrpcResult<UploadResponse> {
        let (principal, messages) = split(request);
        let (first, rest) = split_first(messages).await?;
        unary(self.service.upload(&principal, first, rest).await)
    }

    async fn download(
        &self,
        request: Request<DownloadRequest>,
    ) -> GrpcResult<Self::DownloadStream> {
        let (principal, request) = split(request);
        streaming(self.service.download(&principal, request))
    }
}

#[tonic::async_trait]
impl RepositoryService for Api {
    type ExportStream = GrpcStream<ExportResponse>;

    async fn list_unpushed(
        &self,
        request: Request<ListUnpushedRequest>,
    ) -> GrpcResult<ListUnpushedResponse> {
        let (principal, request) = split(request);
        unary(self.service.list_unpushed(&principal, request).await)
    }

    async fn survey(&self, request: Request<SurveyRequest>) -> GrpcResult<SurveyResponse> {
        let (principal, request) = split(request);
        unary(self.service.survey(&principal, request).await)
    }

    async fn export(&self, request: Request<ExportRequest>) -> GrpcResult<Self::ExportStream> {
        let (principal, request) = split(request);
        streaming(self.service.export(&principal, request))
    }
}

#[tonic::async_trait]
impl ForwardService for Api {
    type ForwardStream = GrpcStream<ForwardResponse>;

    async fn forward(
        &self,
        request: Request<Streaming<ForwardRequest>>,
    ) -> GrpcResult<Self::ForwardStream> {
        let (principal, messages) = split(request);
        let (first, rest) = split_first(messages).await?;
        let responses = self.service.forward(&principal, first, rest).await?;
        Ok(Response::new(responses.map(Ok).boxed()))
    }
}
