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

/// A command's output, followed by its exit. Dropping this kills the command's process tree.
pub(crate) struct Events {
    receiver: mpsc::Receiver<Result<StartResponse, Status>>,
    process: Arc<Process>,
}

impl Events {
    pub(crate) async fn next(&mut self) -> Option<Event> {
        self.receiver.recv().await?.ok()?.event
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.process.request_kill();
    }
}

pub(crate) async fn spawn(
    request: &StartRequest,
    context: &DaemonContext,
) -> Result<(Arc<Process>, Events)> {
    let driver = Driver::start(request, context).await?;
    let (sender, receiver) = mpsc::channel(4);
    let process = driver.process.clone();
    tokio::spawn(driver.run(Some(sender)));
    Ok((process.clone(), Events { receiver, process }))
}
