//! The file calls.

use sandboxd_archive::channel::{self, Piece, Reader};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{file_service_server::FileService, write_request::Step, *},
};
use tonic::{Request, Response, Status, Streaming};

use super::{Files, edit, io_failure, list, open, replace, text};
use crate::blocking::{self, Stream};

#[tonic::async_trait]
impl FileService for Files {
    type ListStream = Stream<ListResponse>;
    type ReadStream = Stream<ReadResponse>;
    type ReadTextStream = Stream<ReadTextResponse>;

    async fn stat(&self, request: Request<StatRequest>) -> Result<Response<StatResponse>, Status> {
        let path = self.context.absolute(&request.get_ref().path);
        Ok(Response::new(
            blocking::run(move || list::stat(&path)).await?,
        ))
    }

    async fn list(
        &self,
        request: Request<ListRequest>,
    ) -> Result<Response<Self::ListStream>, Status> {
        let path = self.context.absolute(&request.get_ref().path);
        Ok(Response::new(blocking::stream(move |replies| {
            list::list(&path, replies)
        })))
    }

    async fn read(
        &self,
        request: Request<ReadRequest>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        let path = self.context.absolute(&request.get_ref().path);
        Ok(Response::new(blocking::stream(move |replies| {
            let mut file = open(&path)?;
            loop {
                match text::next_chunk(&mut file).map_err(io_failure("read", &path))? {
                    data if data.is_empty() => return Ok(()),
                    data => replies.send(ReadResponse { data: data.into() })?,
                }
            }
        })))
    }

    async fn read_text(
        &self,
        request: Request<ReadTextRequest>,
    ) -> Result<Response<Self::ReadTextStream>, Status> {
        let path = self.context.absolute(&request.get_ref().path);
        Ok(Response::new(blocking::stream(move |replies| {
            text::read(&path, request.get_ref(), replies)
        })))
    }

    async fn write(
        &self,
        request: Request<Streaming<WriteRequest>>,
    ) -> Result<Response<WriteResponse>, Status> {
        let mut steps = request.into_inner();
        let context = self.context.clone();
        let Some(WriteRequest {
            step: Some(Step::Target(target)),
        }) = steps.message().await?
        else {
            return Err(out_of_order().into());
        };
        let to_piece = |request: WriteRequest| match request.step? {
            Step::Data(data) => Some(Piece::Data(data)),
            Step::Commit(true) => Some(Piece::End),
            _ => None,
        };
        let write = move |content| replace::write(&target, content, &context);
        Ok(Response::new(receive(steps, to_piece, write).await?))
    }

    async fn edit(&self, request: Request<EditRequest>) -> Result<Response<EditResponse>, Status> {
        let context = self.context.clone();
        let outcome = blocking::run(move || edit::edit(request.get_ref(), &context)).await?;
        Ok(Response::new(EditResponse {
            outcome: Some(outcome),
        }))
    }
}

/// Feeds an upload to a blocking job. The job sees the end of its input only after a commit.
pub(super) async fn receive<Message, T: Send + 'static>(
    mut steps: Streaming<Message>,
    to_piece: fn(Message) -> Option<Piece>,
    job: impl FnOnce(Reader) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (pieces, reader) = channel::reader();
    let outcome = blocking::run(move || job(reader));
    while let Some(step) = steps.message().await? {
        let piece = to_piece(step).ok_or_else(out_of_order)?;
        let last = matches!(piece, Piece::End);
        if pieces.send(piece).await.is_err() || last {
            break;
        }
    }
    drop(pieces);
    outcome.await
}

pub(super) fn out_of_order() -> Failure {
    Reason::InvalidInput.because("an upload is its destination, then data, then a commit")
}
