//! Commands that the daemon runs for itself. No call can list or name them.

use std::sync::Arc;

use sandboxd_proto::{
    Result,
    daemon::{StartRequest, StartResponse, start_response::Event},
};
use tokio::sync::mpsc;
use tonic::Status;

use super::running::{Driver, Process};
use crate::setup::DaemonContext;

/// A command's output, and then its exit. Dropping this ends all that is left of the command.
pub(crate) struct Events(mpsc::Receiver<Result<StartResponse, Status>>, Arc<Process>);

impl Events {
    pub(crate) async fn next(&mut self) -> Option<Event> {
        self.0.recv().await?.ok()?.event
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.1.ask_to_end();
    }
}

pub(crate) async fn spawn(
    request: &StartRequest,
    context: &DaemonContext,
) -> Result<(Arc<Process>, Events)> {
    let (driver, (sender, receiver)) = (Driver::start(request, context).await?, mpsc::channel(4));
    let process = driver.process.clone();
    tokio::spawn(driver.run(Some(sender)));
    Ok((process.clone(), Events(receiver, process)))
}
