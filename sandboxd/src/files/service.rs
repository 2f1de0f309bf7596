//! The file calls.

use std::io::{Read, Seek, SeekFrom};

use sandboxd_archive::channel::{self, Piece, Reader};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{file_service_server::FileService, write_request::Step, *},
};
use tonic::{Request, Response, Status, Streaming};

use super::{Files, acting_user::ActingUser, edit, io_failure, list, many, open, replace, text};
use crate::blocking::{self, Replies, Stream};

#[tonic::async_trait]
impl FileService for Files {
    type ListStream = Stream<ListResponse>;
    type ReadStream = Stream<ReadResponse>;
    type ReadManyStream = Stream<ReadManyResponse>;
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
        let ListRequest { path, user } = request.into_inner();
        Ok(self.stream_as(user, move |user, replies| {
            list::list(&user.absolute(&path), replies)
        }))
    }

    async fn read(
        &self,
        request: Request<ReadRequest>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        let request = request.into_inner();
        Ok(self.stream_as(request.user.clone(), move |user, replies| {
            read_range(&request, user, replies)
        }))
    }

    async fn read_many(
        &self,
        request: Request<ReadManyRequest>,
    ) -> Result<Response<Self::ReadManyStream>, Status> {
        let ReadManyRequest { paths, user } = request.into_inner();
        Ok(self.stream_as(user, move |user, replies| many::read(&paths, user, replies)))
    }

    async fn read_text(
        &self,
        request: Request<ReadTextRequest>,
    ) -> Result<Response<Self::ReadTextStream>, Status> {
        let request = request.into_inner();
        Ok(self.stream_as(request.user.clone(), move |user, replies| {
            text::read(&user.absolute(&request.path), &request, replies)
        }))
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
        let write = move |content| {
            let user = ActingUser::find(&target.user, &context)?;
            user.run(|| replace::write(&target, content, &user))
        };
        Ok(Response::new(receive(steps, to_piece, write).await?))
    }

    async fn write_many(
        &self,
        request: Request<WriteManyRequest>,
    ) -> Result<Response<WriteManyResponse>, Status> {
        let WriteManyRequest { files, user } = request.into_inner();
        self.run_as(user, |user| Ok(many::write(files, user))).await
    }

    async fn edit(&self, request: Request<EditRequest>) -> Result<Response<EditResponse>, Status> {
        let request = request.into_inner();
        let user = request.target.clone().unwrap_or_default().user;
        self.run_as(user, move |user| {
            Ok(EditResponse {
                outcome: Some(edit::edit(&request, user)?),
            })
        })
        .await
    }
}

impl Files {
    /// Runs a blocking job with the permissions of the user that a request names.
    async fn run_as<T: Send + 'static>(
        &self,
        user: String,
        job: impl FnOnce(&ActingUser<'_>) -> Result<T> + Send + 'static,
    ) -> Result<Response<T>, Status> {
        let context = self.context.clone();
        let response = blocking::run(move || {
            let user = ActingUser::find(&user, &context)?;
            user.run(|| job(&user))
        });
        Ok(Response::new(response.await?))
    }

    /// Like `run_as`, for a job that streams its replies.
    pub(super) fn stream_as<T: Send + 'static>(
        &self,
        user: String,
        job: impl FnOnce(&ActingUser<'_>, &Replies<T>) -> Result<()> + Send + 'static,
    ) -> Response<Stream<T>> {
        let context = self.context.clone();
        Response::new(blocking::stream(move |replies| {
            let user = ActingUser::find(&user, &context)?;
            user.run(|| job(&user, replies))
        }))
    }
}

fn read_range(
    request: &ReadRequest,
    user: &ActingUser<'_>,
    replies: &Replies<ReadResponse>,
) -> Result<()> {
    let path = user.absolute(&request.path);
    let mut file = open(&path)?;
    if request.offset > 0 {
        file.seek(SeekFrom::Start(request.offset))
            .map_err(io_failure("read", &path))?;
    }
    let mut range = file.take(request.length.unwrap_or(u64::MAX));
    loop {
        match text::next_chunk(&mut range).map_err(io_failure("read", &path))? {
            data if data.is_empty() => return Ok(()),
            data => replies.send(ReadResponse { data: data.into() })?,
        }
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
