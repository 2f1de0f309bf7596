//! A backend for tests, whose operations can be counted, held up and made to fail.

use std::sync::{Arc, Mutex};

use sandboxctl_host::{lock, progress::ProgressReporter};
use sandboxd_proto::{
    PROTOCOL_VERSION, Reason, Result,
    daemon::{
        AnswerRequest, AnswerResponse, CarryRequest, CarryResponse, FreezeRequest, FreezeResponse,
        GetUsageRequest, GetUsageResponse, HelloRequest, HelloResponse, ListPortsRequest,
        ListPortsResponse, ListenRequest, ListenResponse, MeasureDiskRequest, MeasureDiskResponse,
        SetDeadlineRequest, SetDeadlineResponse,
        daemon_service_server::{DaemonService, DaemonServiceServer},
        tunnel_service_server::{TunnelService, TunnelServiceServer},
    },
    transport,
};
use tokio::sync::oneshot;
use tonic::{Request, Response, Status, service::Routes};

use super::{
    Backend, BackendFactory, BackendSpec, Capabilities, Host, MachineRequest, MachineSource,
    MachineStatus, SandboxContext, SavedFiles, SnapshotDirectory, async_trait,
};
use crate::{Daemon, MachineSpec};

/// Acts as the factory, the backend and the daemon. Clones share their state.
#[derive(Clone, Default)]
pub(crate) struct Fake(Arc<Mutex<FakeState>>);

#[derive(Default)]
struct FakeState {
    calls: Vec<&'static str>,
    gate: Option<(&'static str, oneshot::Sender<Gate>)>,
}

/// Holds one operation up until it is given its outcome.
pub(crate) struct Gate(oneshot::Sender<Result<()>>);

impl Gate {
    pub(crate) fn succeed(self) {
        let _ = self.0.send(Ok(()));
    }

    pub(crate) fn fail(self) {
        let _ = self.0.send(Err(
            Reason::Unavailable.because("the test failed this operation")
        ));
    }
}

impl Fake {
    /// Holds up the next call of `operation`. The future resolves when that call has begun.
    pub(crate) fn hold(&self, operation: &'static str) -> impl Future<Output = Gate> + use<> {
        let (sender, entered) = oneshot::channel();
        lock(&self.0).gate = Some((operation, sender));
        async { entered.await.expect("the operation is called") }
    }

    /// The operations that have begun since the last look.
    pub(crate) fn take_calls(&self) -> Vec<&'static str> {
        std::mem::take(&mut lock(&self.0).calls)
    }

    async fn run(&self, operation: &'static str) -> Result<()> {
        let gate = {
            let mut state = lock(&self.0);
            state.calls.push(operation);
            state.gate.take_if(|(held, _)| *held == operation)
        };
        let Some((_, entered)) = gate else {
            return Ok(());
        };
        let (sender, outcome) = oneshot::channel();
        let _ = entered.send(Gate(sender));
        outcome.await.expect("the test opens the gate")
    }
}

#[async_trait]
impl BackendFactory for Fake {
    fn name(&self) -> &'static str {
        sandboxctl_config::BackendName::DEFAULT.as_str()
    }

    async fn resolve(
        &self,
        _: &MachineRequest,
        spec: MachineSpec,
        _: &str,
        _: &Host,
        _: &ProgressReporter,
    ) -> Result<MachineSpec> {
        Ok(spec)
    }

    fn load(&self, _: &BackendSpec) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Backend for Fake {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            snapshots: true,
            ..Capabilities::default()
        }
    }

    async fn create(&self, _: &SandboxContext, _: MachineSource<'_>) -> Result<()> {
        self.run("create").await
    }

    async fn connect(&self, _: &SandboxContext) -> Result<Daemon> {
        self.run("connect").await?;
        let (client, server) = tokio::io::duplex(transport::CHUNK);
        tokio::spawn(transport::serve(
            server,
            Routes::new(DaemonServiceServer::new(self.clone()))
                .add_service(TunnelServiceServer::new(self.clone())),
        ));
        Daemon::handshake(client).await
    }

    async fn observe(&self, _: &SandboxContext) -> MachineStatus {
        MachineStatus {
            running: Some(true),
            ..MachineStatus::default()
        }
    }

    async fn stop(&self, _: &SandboxContext) -> Result<()> {
        self.run("stop").await
    }

    async fn remove(&self, _: &SandboxContext) -> Result<()> {
        self.run("remove").await
    }

    async fn save_files(&self, _: &SandboxContext, _: &SnapshotDirectory) -> Result<SavedFiles> {
        self.run("save").await?;
        Ok(SavedFiles::default())
    }
}

#[async_trait]
impl DaemonService for Fake {
    async fn hello(&self, _: Request<HelloRequest>) -> Result<Response<HelloResponse>, Status> {
        Ok(Response::new(HelloResponse {
            protocol_version: PROTOCOL_VERSION,
            ..Default::default()
        }))
    }

    async fn set_deadline(
        &self,
        _: Request<SetDeadlineRequest>,
    ) -> Result<Response<SetDeadlineResponse>, Status> {
        Ok(Response::new(SetDeadlineResponse::default()))
    }

    async fn freeze(
        &self,
        request: Request<FreezeRequest>,
    ) -> Result<Response<FreezeResponse>, Status> {
        let operation = if request.get_ref().frozen {
            "freeze"
        } else {
            "thaw"
        };
        self.run(operation).await?;
        Ok(Response::new(FreezeResponse::default()))
    }

    async fn get_usage(
        &self,
        _: Request<GetUsageRequest>,
    ) -> Result<Response<GetUsageResponse>, Status> {
        self.run("get_usage").await?;
        Err(Status::unimplemented("as in an earlier release"))
    }

    async fn measure_disk(
        &self,
        _: Request<MeasureDiskRequest>,
    ) -> Result<Response<MeasureDiskResponse>, Status> {
        Err(Status::unimplemented("as in an earlier release"))
    }
}

/// No program runs, so nothing is ever announced.
#[async_trait]
impl TunnelService for Fake {
    type ListenStream = tokio_stream::Empty<Result<ListenResponse, Status>>;
    type CarryStream = tokio_stream::Empty<Result<CarryResponse, Status>>;

    async fn listen(
        &self,
        _: Request<ListenRequest>,
    ) -> Result<Response<Self::ListenStream>, Status> {
        Ok(Response::new(tokio_stream::empty()))
    }

    async fn answer(&self, _: Request<AnswerRequest>) -> Result<Response<AnswerResponse>, Status> {
        Err(Status::not_found("no request waits"))
    }

    async fn carry(
        &self,
        _: Request<tonic::Streaming<CarryRequest>>,
    ) -> Result<Response<Self::CarryStream>, Status> {
        Err(Status::not_found("no request waits"))
    }

    async fn list_ports(
        &self,
        _: Request<ListPortsRequest>,
    ) -> Result<Response<ListPortsResponse>, Status> {
        Ok(Response::new(ListPortsResponse::default()))
    }
}
