//! Writing and editing the files of a sandbox.

use futures_util::Stream;
use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    Reason, Result,
    controller::*,
    daemon::{
        EditResponse, WriteManyResponse, WriteRequest, edit_response::Outcome, write_request::Step,
    },
};
use serde_json::json;

use super::{
    Operation, Service,
    file_call::{FileRequest, summarize_paths},
    relay::{relay_to_daemon, with_stall_timeout},
};

impl Service {
    /// `first` names the sandbox and the file, and `rest` has the content.
    pub async fn write_file(
        &self,
        principal: &Principal,
        first: WriteFileRequest,
        rest: impl Stream<Item = Result<WriteFileRequest>> + Unpin + Send + 'static,
    ) -> Result<WriteFileResponse> {
        self.authorize(principal, Operation::WriteFile)?;
        let Some(WriteRequest {
            step: Some(Step::Target(target)),
        }) = &first.step
        else {
            return Err(Reason::InvalidInput.because("a write starts with its target"));
        };
        let call = self.file_call(
            principal,
            FileRequest {
                operation: Operation::WriteFile,
                sandbox: &first.sandbox,
                user: &target.user,
                command: "write_file",
                summary: &target.path,
                arguments: json!({"path": target.path}),
            },
        )?;
        let written = call.write(
            |_| "written".into(),
            |_, daemon| async move {
                let write = async |steps| Ok(daemon.files().write(steps).await?.into_inner());
                relay_to_daemon(first, rest, |request| request.step, write).await
            },
        );
        Ok(WriteFileResponse {
            written: Some(written.await?),
        })
    }

    pub async fn write_files(
        &self,
        principal: &Principal,
        request: WriteFilesRequest,
    ) -> Result<WriteFilesResponse> {
        let write = request.write.unwrap_or_default();
        let paths: Vec<&str> = write.files.iter().map(|file| file.path.as_str()).collect();
        let mut call = self.file_call(
            principal,
            FileRequest {
                operation: Operation::WriteFiles,
                sandbox: &request.sandbox,
                user: &write.user,
                command: "write_files",
                summary: &summarize_paths(&paths)?,
                arguments: json!({"paths": paths}),
            },
        )?;
        call.require_file_options();
        let written = call.write(describe_writes, |_, daemon| async move {
            let response =
                with_stall_timeout(daemon.files_with_small_messages().write_many(write)).await??;
            Ok(response.into_inner())
        });
        Ok(WriteFilesResponse {
            written: Some(written.await?),
        })
    }

    pub async fn edit_file(
        &self,
        principal: &Principal,
        request: EditFileRequest,
    ) -> Result<EditFileResponse> {
        let edit = request.edit.unwrap_or_default();
        let target = edit.target.clone().unwrap_or_default();
        let call = self.file_call(
            principal,
            FileRequest {
                operation: Operation::EditFile,
                sandbox: &request.sandbox,
                user: &target.user,
                command: "edit_file",
                summary: &target.path,
                arguments: json!({"path": target.path, "dry_run": edit.dry_run}),
            },
        )?;
        let edited = call.write(describe_edit, |_, daemon| async move {
            Ok(with_stall_timeout(daemon.files().edit(edit))
                .await??
                .into_inner())
        });
        Ok(EditFileResponse {
            edited: Some(edited.await?),
        })
    }
}

fn describe_writes(response: &WriteManyResponse) -> String {
    match response.failures.len() {
        0 => "written".into(),
        count => format!("{count} not written"),
    }
}

fn describe_edit(response: &EditResponse) -> String {
    let outcome = match response.outcome {
        Some(Outcome::Edited(_)) => "edited",
        Some(Outcome::SeveralMatches(_)) => "several matches",
        Some(Outcome::NoMatch(_)) | None => "no match",
    };
    outcome.into()
}
