//! Reads and changes Jupyter notebooks.
//!
//! A [`document`] knows where each cell is in the file, so that an [`edit`] replaces one cell and rewrites nothing
//! else. [`layout`] formats new JSON to match the rest of the file. [`non_finite`] lets the parser accept `NaN`.

mod document;
mod edit;
mod layout;
mod non_finite;
mod read;

use sandboxd_proto::daemon::{notebook_service_server::NotebookService, *};
use tonic::{Request, Response, Status};

use crate::{
    blocking::{self, Stream},
    files::Files,
};

#[tonic::async_trait]
impl NotebookService for Files {
    type ReadNotebookStream = Stream<ReadNotebookResponse>;

    async fn read_notebook(
        &self,
        request: Request<ReadNotebookRequest>,
    ) -> Result<Response<Self::ReadNotebookStream>, Status> {
        let path = self.context.absolute(&request.get_ref().path);
        Ok(Response::new(blocking::stream(move |replies| {
            read::send(&path, replies)
        })))
    }

    async fn edit_notebook(
        &self,
        request: Request<EditNotebookRequest>,
    ) -> Result<Response<EditNotebookResponse>, Status> {
        let context = self.context.clone();
        Ok(Response::new(
            blocking::run(move || edit::edit(request.get_ref(), &context)).await?,
        ))
    }
}
