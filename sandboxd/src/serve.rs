//! The daemon's life. Unless it listens, it dials the controller, serves it, and dials again when it goes away.

use std::{
    fs,
    io::ErrorKind,
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use sandboxd_proto::{
    Failure, PROTOCOL_VERSION, Result,
    daemon::{
        FreezeRequest, FreezeResponse, HelloRequest, HelloResponse, SetDeadlineRequest,
        SetDeadlineResponse,
        archive_service_server::ArchiveServiceServer,
        daemon_service_server::{DaemonService, DaemonServiceServer},
        file_service_server::FileServiceServer,
        guard_service_server::GuardServiceServer,
        language_service_server::LanguageServiceServer,
        notebook_service_server::NotebookServiceServer,
        process_service_server::ProcessServiceServer,
        repo_service_server::RepoServiceServer,
        search_service_server::SearchServiceServer,
        tunnel_service_server::TunnelServiceServer,
    },
    transport::{self, MAX_REQUEST},
};
use tokio::{net::UnixStream, time};
use tonic::{Request, Response, Status, service::Routes};

use crate::{
    blocking,
    files::Files,
    guard::Guard,
    listen::Door,
    lock,
    lsp::Languages,
    options::Options,
    process::{self, Processes},
    repo::Repos,
    search::Search,
    setup::DaemonContext,
    tunnel::Tunnels,
};

/// How long a daemon that must end with its controller waits for the first connection.
const FIRST_CONNECTION: Duration = Duration::from_secs(60);

/// Once this has passed, a daemon with no controller ends.
static DEADLINE: Mutex<Option<Instant>> = Mutex::new(None);

pub(crate) fn run(options: Options) -> Result<()> {
    process::become_init()?;
    let door = options
        .listen
        .clone()
        .map(|address| Door::bind(address, &options))
        .transpose()?;
    let mut surroundings = DaemonContext::prepare(&options).map(Arc::new);
    // Changing user resets this, so it comes after.
    nix::sys::prctl::set_dumpable(false)
        .map_err(|error| Failure::io("protect the daemon", error))?;
    let mut guard = None;
    if let Ok(prepared) = &surroundings
        && options.shared_workspace
        && door.is_none()
    {
        match Guard::start(&prepared.workspace) {
            Ok(started) => guard = Some(started),
            Err(failure) => surroundings = Err(failure),
        }
    }
    blocking::start();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime
        .map_err(|error| Failure::io("start the daemon", error))?
        .block_on(async {
            if let Some(door) = door {
                let flaw = surroundings.clone()?.flaw.clone();
                return if let Some(flaw) = flaw {
                    Err(flaw)
                } else {
                    door.serve(routes(surroundings, None)).await
                };
            }
            // One that could not set itself up ends once it has said so, and the next one tries afresh.
            let once = options.exit_on_disconnect || surroundings.is_err();
            let routes = routes(surroundings, guard);
            if once {
                if let Ok(Some(stream)) =
                    time::timeout(FIRST_CONNECTION, dial(&options.connect)).await
                {
                    transport::serve(stream, routes).await;
                }
                return Ok(());
            }
            while let Some(stream) = dial(&options.connect).await {
                // A controller that turns connections away is not dialled in a tight loop.
                tokio::join!(
                    transport::serve(stream, routes.clone()),
                    time::sleep(Duration::from_millis(50))
                );
                process::thaw_if_brief();
            }
            Ok(())
        })
}

/// Gives up at the deadline, or once the socket's folder is empty or closed. That holds the daemon's own file until the
/// state is deleted.
async fn dial(socket: &Path) -> Option<UnixStream> {
    let mut pause = Duration::from_millis(1);
    loop {
        if let Ok(stream) = UnixStream::connect(socket).await {
            return Some(stream);
        }
        match fs::read_dir(socket.parent()?).map(|mut entries| entries.next()) {
            _ if lock(&DEADLINE).is_some_and(|deadline| deadline <= Instant::now()) => return None,
            Ok(None) => return None,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return None,
            _ => {}
        }
        time::sleep(pause).await;
        pause = (pause * 5 / 4).min(Duration::from_millis(200));
    }
}

fn routes(surroundings: Result<Arc<DaemonContext>>, guard: Option<Arc<Guard>>) -> Routes {
    let greeter = Greeter {
        surroundings: surroundings.clone(),
        guards_workspace: guard.is_some(),
    };
    let mut routes = Routes::new(DaemonServiceServer::new(greeter));
    let Ok(context) = surroundings else {
        return routes.prepare();
    };
    if let Some(guard) = guard {
        routes = routes.add_service(
            GuardServiceServer::from_arc(guard).max_decoding_message_size(MAX_REQUEST),
        );
    }
    routes
        .add_service(
            ProcessServiceServer::new(Processes::new(context.clone()))
                .max_decoding_message_size(MAX_REQUEST),
        )
        .add_service(
            FileServiceServer::new(Files(context.clone())).max_decoding_message_size(MAX_REQUEST),
        )
        .add_service(ArchiveServiceServer::new(Files(context.clone())))
        .add_service(
            RepoServiceServer::new(Repos(context.clone())).max_decoding_message_size(MAX_REQUEST),
        )
        .add_service(
            NotebookServiceServer::new(Files(context.clone()))
                .max_decoding_message_size(MAX_REQUEST),
        )
        .add_service(LanguageServiceServer::new(Languages::new(context.clone())))
        .add_service(TunnelServiceServer::new(Tunnels::new(context.clone())))
        .add_service(SearchServiceServer::new(Search(context)))
        .prepare()
}

/// A daemon that could not set itself up still connects, so that the controller can say why.
struct Greeter {
    surroundings: Result<Arc<DaemonContext>>,
    guards_workspace: bool,
}

#[tonic::async_trait]
impl DaemonService for Greeter {
    async fn hello(
        &self,
        request: Request<HelloRequest>,
    ) -> Result<Response<HelloResponse>, Status> {
        let context = self.surroundings.clone()?;
        if let Some(flaw) = context.flaw.clone().filter(|_| request.get_ref().strict) {
            return Err(flaw.into());
        }
        Ok(Response::new(HelloResponse {
            protocol_version: PROTOCOL_VERSION,
            guards_workspace: self.guards_workspace,
            user: context.user.label(),
            workdir: context.workdir.to_string_lossy().into_owned(),
            home: context.absolute("~").to_string_lossy().into_owned(),
            workspace: context.workspace.to_string_lossy().into_owned(),
            shell: context
                .shell
                .as_ref()
                .map(|shell| shell.to_string_lossy().into_owned())
                .unwrap_or_default(),
        }))
    }

    async fn set_deadline(
        &self,
        request: Request<SetDeadlineRequest>,
    ) -> Result<Response<SetDeadlineResponse>, Status> {
        let after = request.get_ref().after_ms.map(Duration::from_millis);
        *lock(&DEADLINE) = after.and_then(|after| Instant::now().checked_add(after));
        Ok(Response::new(SetDeadlineResponse {}))
    }

    async fn freeze(
        &self,
        request: Request<FreezeRequest>,
    ) -> Result<Response<FreezeResponse>, Status> {
        if request.get_ref().frozen {
            process::freeze(request.get_ref().brief).await
        } else {
            process::thaw()
        }
        Ok(Response::new(FreezeResponse {}))
    }
}
