//! Single files in and out of sandboxes.

use sandboxd_proto::{
    Reason,
    controller::{file_service_server::FileService, *},
    daemon::{ReadRequest, WriteRequest, write_request::Step},
};
use serde_json::json;
use tonic::{Request, Response, Status, Streaming};

use super::{
    Api, Stream, open, respond, to_the_end,
    transfer::{pass_back, pass_on, unstalled},
};

#[tonic::async_trait]
impl FileService for Api {
    type ReadFileStream = Stream<ReadFileResponse>;
    type ListFilesStream = Stream<ListFilesResponse>;

    async fn read_file(
        &self,
        request: Request<ReadFileRequest>,
    ) -> Result<Response<Self::ReadFileStream>, Status> {
        let (store, (principal, ReadFileRequest { sandbox, path })) =
            (self.controller.store.clone(), open(request));
        let sandbox = self.using(&principal, &sandbox)?;
        let entry =
            sandbox
                .recorder
                .command(&principal, "read_file", &path, &json!({"path": path}))?;
        store.begin(&entry);
        respond(|replies| async move {
            let forward = async {
                let mut files = sandbox.daemon_even_if_paused().await?.files();
                let pieces = unstalled(files.read(ReadRequest { path })).await??;
                pass_back(
                    pieces,
                    &replies,
                    |piece| (piece.data.len(), 0),
                    |piece| ReadFileResponse { data: piece.data },
                )
                .await
            };
            let sent = replies.while_wanted(forward).await;
            store.conclude(entry, sent.as_ref().map(|()| "read"));
            sent
        })
    }

    async fn write_file(
        &self,
        request: Request<Streaming<WriteFileRequest>>,
    ) -> Result<Response<WriteFileResponse>, Status> {
        let (store, (principal, mut steps)) = (self.controller.store.clone(), open(request));
        let first = steps.message().await?.unwrap_or_default();
        let sandbox = self.using(&principal, &first.sandbox)?;
        let Some(WriteRequest {
            step: Some(Step::Target(target)),
        }) = &first.step
        else {
            return Err(Reason::InvalidInput
                .because("a write starts with its target")
                .into());
        };
        let entry = sandbox.recorder.command(
            &principal,
            "write_file",
            &target.path,
            &json!({"path": target.path}),
        )?;
        store.save(&entry)?;
        let written = to_the_end(async move {
            let _writing = sandbox.writing().await;
            let write = async |steps| {
                Ok(sandbox
                    .daemon()
                    .await?
                    .files()
                    .write(steps)
                    .await?
                    .into_inner())
            };
            let written = pass_on(first, steps, |request| request.step, write).await;
            store.conclude(entry, written.as_ref().map(|_| "written"));
            written
        });
        Ok(Response::new(WriteFileResponse {
            written: Some(written.await?),
        }))
    }

    async fn list_files(
        &self,
        request: Request<ListFilesRequest>,
    ) -> Result<Response<Self::ListFilesStream>, Status> {
        let (store, (principal, ListFilesRequest { sandbox, path })) =
            (self.controller.store.clone(), open(request));
        let sandbox = self.using(&principal, &sandbox)?;
        let entry =
            sandbox
                .recorder
                .command(&principal, "list_files", &path, &json!({"path": path}))?;
        store.begin(&entry);
        respond(|replies| async move {
            let forward = async {
                let pages = unstalled(sandbox.daemon_even_if_paused().await?.list(path)).await??;
                pass_back(
                    pages,
                    &replies,
                    |page| (0, page.entries.len()),
                    |page| ListFilesResponse {
                        entries: page.entries,
                    },
                )
                .await
            };
            let sent = replies.while_wanted(forward).await;
            store.conclude(entry, sent.as_ref().map(|()| "listed"));
            sent
        })
    }
}
