//! Reads and changes Jupyter notebooks.
//!
//! A [`document`] knows where each cell lies in the file, so that a [`change`] splices one cell and rewrites nothing else.
//! [`layout`] writes new JSON as the file has its own.

mod change;
mod document;
mod layout;
mod outline;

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
        let path = self.0.absolute(&request.get_ref().path);
        Ok(Response::new(blocking::stream(move |replies| {
            outline::send(&path, replies)
        })))
    }

    async fn edit_notebook(
        &self,
        request: Request<EditNotebookRequest>,
    ) -> Result<Response<EditNotebookResponse>, Status> {
        let context = self.0.clone();
        Ok(Response::new(
            blocking::run(move || change::edit(request.get_ref(), &context)).await?,
        ))
    }
}
