//! Single files in and out of sandboxes.

use futures_util::Stream;
use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    Reason, Result,
    controller::{
        ListFilesRequest, ListFilesResponse, ReadFileRequest, ReadFileResponse, WriteFileRequest,
        WriteFileResponse,
    },
    daemon::{ReadRequest, WriteRequest, write_request::Step},
};
use serde_json::json;

use super::{
    Operation, ResponseStream, Service,
    relay::{
        MessageSize, relay_to_client, relay_to_daemon, spawn_recorded_read, with_stall_timeout,
    },
};
use crate::controller::run_to_completion;

impl Service {
    pub fn read_file(
        &self,
        principal: &Principal,
        request: ReadFileRequest,
    ) -> Result<ResponseStream<ReadFileResponse>> {
        let controller = self.authorize(principal, Operation::ReadFile)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let path = request.path;
        let entry =
            sandbox
                .recorder
                .command(principal, "read_file", &path, &json!({"path": path}))?;
        let responses = spawn_recorded_read(
            &controller.store,
            sandbox,
            entry,
            "read",
            |sandbox, responder| async move {
                let mut files = sandbox.daemon_even_if_paused().await?.files();
                let chunks = with_stall_timeout(files.read(ReadRequest { path })).await??;
                relay_to_client(
                    chunks,
                    &responder,
                    |chunk| MessageSize::of_data(&chunk.data),
                    |chunk| ReadFileResponse { data: chunk.data },
                )
                .await
            },
        );
        Ok(responses)
    }

    /// `first` names the sandbox and the file, and `rest` has the content.
    pub async fn write_file(
        &self,
        principal: &Principal,
        first: WriteFileRequest,
        rest: impl Stream<Item = Result<WriteFileRequest>> + Unpin + Send + 'static,
    ) -> Result<WriteFileResponse> {
        let controller = self.authorize(principal, Operation::WriteFile)?;
        let sandbox = controller.use_sandbox(principal, &first.sandbox)?;
        let Some(WriteRequest {
            step: Some(Step::Target(target)),
        }) = &first.step
        else {
            return Err(Reason::InvalidInput.because("a write starts with its target"));
        };
        let arguments = json!({"path": target.path});
        let entry = sandbox
            .recorder
            .command(principal, "write_file", &target.path, &arguments)?;
        let store = controller.store.clone();
        store.save(&entry)?;
        run_to_completion(async move {
            let _writing = sandbox.writing().await;
            let write = async |steps| {
                let daemon = sandbox.daemon().await?;
                Ok(daemon.files().write(steps).await?.into_inner())
            };
            let relay = relay_to_daemon(first, rest, |request| request.step, write);
            let written = sandbox.unless_rolled_back(relay).await;
            store.conclude(entry, written.as_ref().map(|_| "written"));
            Ok(WriteFileResponse {
                written: Some(written?),
            })
        })
        .await
    }

    pub fn list_files(
        &self,
        principal: &Principal,
        request: ListFilesRequest,
    ) -> Result<ResponseStream<ListFilesResponse>> {
        let controller = self.authorize(principal, Operation::ListFiles)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let path = request.path;
        let entry =
            sandbox
                .recorder
                .command(principal, "list_files", &path, &json!({"path": path}))?;
        let responses = spawn_recorded_read(
            &controller.store,
            sandbox,
            entry,
            "listed",
            |sandbox, responder| async move {
                let daemon = sandbox.daemon_even_if_paused().await?;
                let pages = with_stall_timeout(daemon.list(path)).await??;
                relay_to_client(
                    pages,
                    &responder,
                    |page| MessageSize {
                        bytes: 0,
                        items: page.entries.len(),
                    },
                    |page| ListFilesResponse {
                        entries: page.entries,
                    },
                )
                .await
            },
        );
        Ok(responses)
    }
}
