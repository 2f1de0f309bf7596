//! The gRPC process service, and its table of processes.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use nix::unistd::Pid;
use sandboxd_proto::{
    Reason, Result,
    daemon::{process_service_server::ProcessService, start_response::Event, *},
};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

use super::{
    pool,
    running::{Driver, Process},
    tree,
};
use crate::{blocking::Stream, lock, setup::DaemonContext};

/// How many ended processes keep their output.
const MAX_FINISHED: usize = 64;

/// Oldest first.
static TABLE: Mutex<Vec<Arc<Process>>> = Mutex::new(Vec::new());

pub(crate) struct Processes {
    context: Arc<DaemonContext>,
}

/// Whether no command or descendant of one is left, and every background command's end has been read.
pub(crate) fn is_idle() -> bool {
    let supervisors = pool::supervisors();
    let descendants = tree::descendants(Pid::this(), &Default::default());
    descendants
        .iter()
        .all(|process| supervisors.contains(process))
        && !lock(&TABLE)
            .iter()
            .any(|process| process.has_unread_result())
}

impl Processes {
    pub(crate) fn new(context: Arc<DaemonContext>) -> Self {
        pool::prewarm();
        Self { context }
    }

    fn find(&self, id: &str) -> Result<Arc<Process>> {
        lock(&TABLE)
            .iter()
            .find(|process| process.id == id)
            .cloned()
            .ok_or_else(|| {
                Reason::NotFound
                    .because(format!("there is no process {id:?}"))
                    .hint("list the processes; none outlives a restart of the sandbox")
            })
    }
}

fn prune_finished(table: &mut Vec<Arc<Process>>) {
    table.retain(|process| process.is_spooled() || !process.is_finished());
    let mut surplus = table
        .iter()
        .filter(|process| process.is_finished())
        .count()
        .saturating_sub(MAX_FINISHED);
    table.retain(|process| {
        if surplus > 0 && process.is_finished() {
            surplus -= 1;
            return false;
        }
        true
    });
}

#[tonic::async_trait]
impl ProcessService for Processes {
    type StartStream = Stream<StartResponse>;

    async fn start(
        &self,
        request: Request<StartRequest>,
    ) -> Result<Response<Self::StartStream>, Status> {
        let request = request.into_inner();
        let context = self.context.clone();
        let (events, stream) = mpsc::channel(4);
        // The command runs in its own task, so that it is still cleaned up if this call is cancelled.
        tokio::spawn(async move {
            let driver = match Driver::start(&request, &context).await {
                Ok(driver) => driver,
                Err(failure) => {
                    let _ = events.send(Err(failure.into())).await;
                    return;
                }
            };
            lock(&TABLE).push(driver.process.clone());
            let _ = events.try_send(Ok(StartResponse {
                event: Some(Event::Started(driver.process.id.clone())),
            }));
            let caller = if request.background {
                // Closing the stream ends the call, while the command keeps running.
                drop(events);
                None
            } else {
                Some(events)
            };
            // The script may be large, so free it before the command runs.
            drop(request);
            driver.run(caller).await;
            prune_finished(&mut lock(&TABLE));
        });
        Ok(Response::new(stream.into()))
    }

    async fn write_input(
        &self,
        request: Request<WriteInputRequest>,
    ) -> Result<Response<WriteInputResponse>, Status> {
        let request = request.into_inner();
        self.find(&request.process_id)?
            .write(&request.data, request.close)
            .await?;
        Ok(Response::new(WriteInputResponse {}))
    }

    async fn read_output(
        &self,
        request: Request<ReadOutputRequest>,
    ) -> Result<Response<ReadOutputResponse>, Status> {
        let request = request.into_inner();
        let process = self.find(&request.process_id)?;
        let wait = Duration::from_millis(request.wait_ms);
        Ok(Response::new(process.read(request.cursor, wait).await))
    }

    async fn signal(
        &self,
        request: Request<SignalRequest>,
    ) -> Result<Response<SignalResponse>, Status> {
        self.find(&request.get_ref().process_id)?
            .signal(request.get_ref().signal)?;
        Ok(Response::new(SignalResponse {}))
    }

    async fn resize(
        &self,
        request: Request<ResizeRequest>,
    ) -> Result<Response<ResizeResponse>, Status> {
        self.find(&request.get_ref().process_id)?
            .resize(request.get_ref().size.unwrap_or_default())?;
        Ok(Response::new(ResizeResponse {}))
    }

    async fn kill(&self, request: Request<KillRequest>) -> Result<Response<KillResponse>, Status> {
        self.find(&request.get_ref().process_id)?.kill().await?;
        Ok(Response::new(KillResponse {}))
    }

    async fn list_processes(
        &self,
        _: Request<ListProcessesRequest>,
    ) -> Result<Response<ListProcessesResponse>, Status> {
        let processes = lock(&TABLE)
            .iter()
            .filter(|process| process.is_spooled())
            .map(|process| process.summary())
            .collect();
        Ok(Response::new(ListProcessesResponse { processes }))
    }
}
