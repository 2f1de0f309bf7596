//! The archive calls.

use std::path::Path;

use sandboxd_archive::{
    Packer, Staged,
    channel::{Piece, Writer},
    item_name,
};
use sandboxd_proto::{
    daemon::{archive_service_server::ArchiveService, unpack_request::Step, *},
    host_files::PLACEHOLDER,
    transport::CHUNK,
};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Files,
    acting_user::ActingUser,
    file_failure,
    service::{out_of_order, receive},
};
use crate::{blocking::Stream, repo::Upload};

#[tonic::async_trait]
impl ArchiveService for Files {
    type PackStream = Stream<PackResponse>;

    async fn pack(
        &self,
        request: Request<PackRequest>,
    ) -> Result<Response<Self::PackStream>, Status> {
        let PackRequest {
            path: requested,
            user,
        } = request.into_inner();
        Ok(self.stream_as(user, move |user, replies| {
            let path = user.absolute(&requested);
            let writer = Writer::new(CHUNK, |data| {
                replies.send(PackResponse { data, skipped: 0 }).is_ok()
            });
            let mut packer = Packer::new(writer).without_placeholders(PLACEHOLDER.as_bytes());
            let pack_error = |error| file_failure("copy from the sandbox", error);
            packer
                .tree(&path, Path::new(item_name(&requested)))
                .map_err(pack_error)?;
            let skipped = packer.finish().map_err(pack_error)?;
            replies.send(PackResponse {
                skipped,
                ..PackResponse::default()
            })
        }))
    }

    async fn unpack(
        &self,
        request: Request<Streaming<UnpackRequest>>,
    ) -> Result<Response<UnpackResponse>, Status> {
        let mut steps = request.into_inner();
        let Some(UnpackRequest {
            step: Some(Step::Destination(destination)),
        }) = steps.message().await?
        else {
            return Err(out_of_order().into());
        };
        let context = self.context.clone();
        let to_piece = |request: UnpackRequest| match request.step? {
            Step::Data(data) => Some(Piece::Data(data)),
            Step::Commit(true) => Some(Piece::End),
            _ => None,
        };
        let unpack = move |archive| {
            let user = ActingUser::find(&destination.user, &context)?;
            let path = user.absolute(&destination.path);
            let upload = Upload::begin(&destination.name, &path, &context);
            let unpack_error = |error| file_failure("copy into the sandbox", error);
            let staged = user.run(|| {
                Staged::unpack(archive, &destination.name, &path, u64::MAX).map_err(unpack_error)
            })?;
            upload.finish(|| user.run(|| staged.commit().map_err(unpack_error)))
        };
        let split_links = receive(steps, to_piece, unpack).await?;
        Ok(Response::new(UnpackResponse {
            split_count: split_links.count,
            split_paths: split_links.paths,
        }))
    }
}
