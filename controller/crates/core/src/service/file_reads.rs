//! Reading, listing and searching the files of a sandbox.

use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    Result,
    controller::*,
    daemon::{GrepResponse, ListRequest, ReadRequest, ReadTextResponse, read_text_response::Event},
};
use serde_json::json;

use super::{
    Operation, ResponseStream, Service,
    file_call::{FileRequest, summarize_paths},
    relay::{MessageSize, relay_to_client, with_stall_timeout},
};

impl Service {
    pub fn read_file(
        &self,
        principal: &Principal,
        request: ReadFileRequest,
    ) -> Result<ResponseStream<ReadFileResponse>> {
        let ReadFileRequest {
            sandbox,
            path,
            user,
            offset,
            length,
        } = request;
        let mut call = self.file_call(
            principal,
            FileRequest {
                operation: Operation::ReadFile,
                sandbox: &sandbox,
                user: &user,
                command: "read_file",
                summary: &path,
                arguments: json!({"path": path}),
            },
        )?;
        if offset > 0 || length.is_some() {
            call.require_file_options();
        }
        let read = ReadRequest {
            path,
            user,
            offset,
            length,
        };
        Ok(call.read("read", |_, daemon, responder| async move {
            let chunks = with_stall_timeout(daemon.files().read(read)).await??;
            relay_to_client(
                chunks,
                &responder,
                |chunk| MessageSize::of_data(&chunk.data),
                |chunk| ReadFileResponse { data: chunk.data },
            )
            .await
        }))
    }

    pub fn read_files(
        &self,
        principal: &Principal,
        request: ReadFilesRequest,
    ) -> Result<ResponseStream<ReadFilesResponse>> {
        let read = request.read.unwrap_or_default();
        let paths: Vec<&str> = read.paths.iter().map(String::as_str).collect();
        let mut call = self.file_call(
            principal,
            FileRequest {
                operation: Operation::ReadFiles,
                sandbox: &request.sandbox,
                user: &read.user,
                command: "read_files",
                summary: &summarize_paths(&paths)?,
                arguments: json!({"paths": paths}),
            },
        )?;
        call.require_file_options();
        Ok(call.read("read", |_, daemon, responder| async move {
            let pieces =
                with_stall_timeout(daemon.files_with_small_messages().read_many(read)).await??;
            relay_to_client(
                pieces,
                &responder,
                |piece| MessageSize::of_items(piece.chunks.len() + piece.failures.len()),
                |piece| ReadFilesResponse { piece: Some(piece) },
            )
            .await
        }))
    }

    pub fn read_lines(
        &self,
        principal: &Principal,
        request: ReadLinesRequest,
    ) -> Result<ResponseStream<ReadLinesResponse>> {
        let read = request.read.unwrap_or_default();
        let call = self.file_call(principal, FileRequest {
            operation: Operation::ReadLines,
            sandbox: &request.sandbox,
            user: &read.user,
            command: "read_lines",
            summary: &read.path,
            arguments: json!({"path": read.path, "skip_lines": read.skip_lines, "max_lines": read.max_lines}),
        })?;
        Ok(call.read("read", |_, daemon, responder| async move {
            let pieces = with_stall_timeout(daemon.files().read_text(read)).await??;
            relay_to_client(pieces, &responder, size_of_text, |piece| {
                ReadLinesResponse { piece: Some(piece) }
            })
            .await
        }))
    }

    pub fn list_files(
        &self,
        principal: &Principal,
        request: ListFilesRequest,
    ) -> Result<ResponseStream<ListFilesResponse>> {
        let ListFilesRequest {
            sandbox,
            path,
            user,
        } = request;
        let call = self.file_call(
            principal,
            FileRequest {
                operation: Operation::ListFiles,
                sandbox: &sandbox,
                user: &user,
                command: "list_files",
                summary: &path,
                arguments: json!({"path": path}),
            },
        )?;
        let list = ListRequest { path, user };
        Ok(call.read("listed", |_, daemon, responder| async move {
            let pages = with_stall_timeout(daemon.files_with_small_messages().list(list)).await??;
            relay_to_client(
                pages,
                &responder,
                |page| MessageSize::of_items(page.entries.len()),
                |page| ListFilesResponse {
                    entries: page.entries,
                },
            )
            .await
        }))
    }

    pub fn find_files(
        &self,
        principal: &Principal,
        request: FindFilesRequest,
    ) -> Result<ResponseStream<FindFilesResponse>> {
        let glob = request.glob.unwrap_or_default();
        let scope = glob.scope.clone().unwrap_or_default();
        let call = self.file_call(
            principal,
            FileRequest {
                operation: Operation::FindFiles,
                sandbox: &request.sandbox,
                user: "",
                command: "find_files",
                summary: &scope.glob,
                arguments: json!({"path": scope.path, "glob": scope.glob}),
            },
        )?;
        Ok(call.read("searched", |_, daemon, responder| async move {
            let pieces = with_stall_timeout(daemon.search().glob(glob)).await??;
            relay_to_client(
                pieces,
                &responder,
                |piece| MessageSize::of_items(piece.paths.len()),
                |piece| FindFilesResponse { piece: Some(piece) },
            )
            .await
        }))
    }

    pub fn search_files(
        &self,
        principal: &Principal,
        request: SearchFilesRequest,
    ) -> Result<ResponseStream<SearchFilesResponse>> {
        let grep = request.grep.unwrap_or_default();
        let scope = grep.scope.clone().unwrap_or_default();
        let call = self.file_call(
            principal,
            FileRequest {
                operation: Operation::SearchFiles,
                sandbox: &request.sandbox,
                user: "",
                command: "search_files",
                summary: &grep.pattern,
                arguments: json!({"path": scope.path, "glob": scope.glob, "pattern": grep.pattern}),
            },
        )?;
        Ok(call.read("searched", |_, daemon, responder| async move {
            let pieces = with_stall_timeout(daemon.search().grep(grep)).await??;
            relay_to_client(pieces, &responder, size_of_matches, |piece| {
                SearchFilesResponse { piece: Some(piece) }
            })
            .await
        }))
    }
}

fn size_of_text(piece: &ReadTextResponse) -> MessageSize {
    match &piece.event {
        Some(Event::Text(text)) => MessageSize::of_data(text.as_bytes()),
        _ => MessageSize::of_items(0),
    }
}

fn size_of_matches(piece: &GrepResponse) -> MessageSize {
    let lines: usize = piece.files.iter().map(|file| file.lines.len()).sum();
    MessageSize::of_items(piece.files.len() + lines)
}
