//! The daemon's main loop. With `--connect` it dials the controller, serves it, and redials after a disconnect.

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
        FreezeRequest, FreezeResponse, GetUsageRequest, GetUsageResponse, HelloRequest,
        HelloResponse, MeasureDiskRequest, MeasureDiskResponse, SetDeadlineRequest,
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
    listen::DaemonListener,
    lock,
    lsp::Languages,
    network::{Tunnels, redirect},
    options::Options,
    process::{self, Processes},
    renames,
    repo::{self, Repos},
    search::Search,
    seccomp,
    setup::DaemonContext,
    shutdown, usage,
};

/// How long a daemon that must end with its controller waits for the first connection.
const FIRST_CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// A daemon that has no controller exits once this deadline has passed.
static DEADLINE: Mutex<Option<Instant>> = Mutex::new(None);

pub(crate) fn run(options: Options) -> Result<()> {
    let redirect = options.redirect.as_deref().map(redirect::take_inherited);
    let redirect = redirect
        .transpose()
        .map_err(|error| Failure::io("take over the redirect", error))?;
    if let Some(id) = &options.sandbox_id {
        repo::SANDBOX_ID.get_or_init(|| id.clone());
    }
    process::become_init()?;
    if options.confine {
        seccomp::confine()?;
    }
    let listener = match &options.listen {
        Some(address) => Some(DaemonListener::bind(address.clone(), &options)?),
        None => None,
    };
    // A standalone daemon ends on any SIGTERM, which its listener handles.
    let signals = match listener {
        Some(_) => None,
        None => shutdown::watch(),
    };
    let mut context = DaemonContext::prepare(&options).map(Arc::new);
    // Changing user resets the dumpable flag, so this must follow `prepare`.
    nix::sys::prctl::set_dumpable(false)
        .map_err(|error| Failure::io("protect the daemon", error))?;
    let mut guard = None;
    if let Ok(prepared) = &context
        && options.shared_workspace
        && listener.is_none()
    {
        match Guard::start(&prepared.workspace, options.main_git_dir.as_deref()) {
            Ok(started) => guard = Some(started),
            Err(failure) => context = Err(failure),
        }
    }
    if options.broker_renames {
        let has_other_users = context.as_ref().is_ok_and(|context| context.privileged);
        if let Err(failure) = renames::start(has_other_users) {
            context = Err(failure);
        }
    }
    // This filter would also fake the call that drops the broker's capabilities, so it comes last.
    if options.emulate_root
        && let Err(failure) = seccomp::emulate_root()
    {
        context = Err(failure);
    }
    blocking::start();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Failure::io("start the daemon", error))?;
    match listener {
        Some(listener) => runtime.block_on(serve_clients(listener, context?)),
        // Calls are served during a shutdown, so that the output of commands that clean up is still read.
        None => runtime.block_on(async {
            tokio::select! {
                () = serve_controller(&options, context, guard, redirect) => Ok(()),
                failure = shutdown::on_sigterm(signals) => Err(failure),
            }
        }),
    }
}

async fn serve_clients(listener: DaemonListener, context: Arc<DaemonContext>) -> Result<()> {
    if let Some(failure) = &context.setup_error {
        return Err(failure.clone());
    }
    listener.serve(routes(Ok(context), None, None)).await
}

async fn serve_controller(
    options: &Options,
    context: Result<Arc<DaemonContext>>,
    guard: Option<Arc<Guard>>,
    redirect: Option<redirect::Sockets>,
) {
    // A daemon whose setup failed exits once it has reported that, so that the next daemon tries again.
    let serve_once = options.exit_on_disconnect || context.is_err();
    let routes = routes(context, guard, redirect);
    if serve_once {
        if let Ok(Some(stream)) =
            time::timeout(FIRST_CONNECTION_TIMEOUT, dial(&options.connect)).await
        {
            transport::serve(stream, routes).await;
        }
        return;
    }
    while let Some(stream) = dial(&options.connect).await {
        // The sleep prevents a tight loop if the controller rejects connections.
        tokio::join!(
            transport::serve(stream, routes.clone()),
            time::sleep(Duration::from_millis(50))
        );
        process::thaw_if_brief();
    }
}

/// Retries until the controller accepts. Gives up at the deadline, or once the socket's directory is empty or unreadable.
/// That directory also holds the daemon's binary, so it is empty only after the state has been deleted.
async fn dial(socket: &Path) -> Option<UnixStream> {
    let mut backoff = Duration::from_millis(1);
    loop {
        if let Ok(stream) = UnixStream::connect(socket).await {
            return Some(stream);
        }
        let first_entry = fs::read_dir(socket.parent()?).map(|mut entries| entries.next());
        if lock(&DEADLINE).is_some_and(|deadline| deadline <= Instant::now()) {
            return None;
        }
        match first_entry {
            Ok(None) => return None,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return None,
            _ => {}
        }
        time::sleep(backoff).await;
        backoff = (backoff * 5 / 4).min(Duration::from_millis(200));
    }
}

fn routes(
    context: Result<Arc<DaemonContext>>,
    guard: Option<Arc<Guard>>,
    redirect: Option<redirect::Sockets>,
) -> Routes {
    let control = DaemonControl {
        context: context.clone(),
        guards_workspace: guard.is_some(),
    };
    let mut routes = Routes::new(DaemonServiceServer::new(control));
    let Ok(context) = context else {
        return routes.prepare();
    };
    if let Some(guard) = guard {
        routes = routes.add_service(
            GuardServiceServer::from_arc(guard).max_decoding_message_size(MAX_REQUEST),
        );
    }
    let processes = Processes::new(context.clone());
    let files = Files {
        context: context.clone(),
    };
    let repos = Repos {
        context: context.clone(),
    };
    routes
        .add_service(ProcessServiceServer::new(processes).max_decoding_message_size(MAX_REQUEST))
        .add_service(FileServiceServer::new(files.clone()).max_decoding_message_size(MAX_REQUEST))
        .add_service(ArchiveServiceServer::new(files.clone()))
        .add_service(RepoServiceServer::new(repos).max_decoding_message_size(MAX_REQUEST))
        .add_service(NotebookServiceServer::new(files).max_decoding_message_size(MAX_REQUEST))
        .add_service(LanguageServiceServer::new(Languages::new(context.clone())))
        .add_service(TunnelServiceServer::new(Tunnels::new(
            context.clone(),
            redirect,
        )))
        .add_service(SearchServiceServer::new(Search { context }))
        .prepare()
}

/// Whether the sandbox has POSIX shared memory or System V IPC objects, which outlive their processes.
fn has_shared_memory() -> bool {
    let has_files = fs::read_dir("/dev/shm").is_ok_and(|mut entries| entries.next().is_some());
    // Each table has a line of headings.
    let has_objects = |kind: &&str| {
        let table = fs::read_to_string(format!("/proc/sysvipc/{kind}")).unwrap_or_default();
        table.lines().count() > 1
    };
    has_files || ["msg", "sem", "shm"].iter().any(has_objects)
}

/// The calls about the daemon itself. They are served even if setup failed, so that the controller can report why.
struct DaemonControl {
    context: Result<Arc<DaemonContext>>,
    guards_workspace: bool,
}

#[tonic::async_trait]
impl DaemonService for DaemonControl {
    async fn hello(
        &self,
        request: Request<HelloRequest>,
    ) -> Result<Response<HelloResponse>, Status> {
        let context = self.context.clone()?;
        if request.get_ref().strict
            && let Some(failure) = &context.setup_error
        {
            return Err(failure.clone().into());
        }
        Ok(Response::new(HelloResponse {
            protocol_version: PROTOCOL_VERSION,
            has_file_options: true,
            has_edit_changes: true,
            has_system_path: context.has_system_path(),
            has_startup_script: context.env.contains_key(std::ffi::OsStr::new("BASH_ENV")),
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
        if !request.get_ref().frozen {
            process::thaw();
            return Ok(Response::new(FreezeResponse::default()));
        }
        process::freeze(request.get_ref().brief).await;
        renames::wait_until_settled().await;
        let idle = process::is_idle() && !has_shared_memory();
        Ok(Response::new(FreezeResponse { idle }))
    }

    async fn get_usage(
        &self,
        _: Request<GetUsageRequest>,
    ) -> Result<Response<GetUsageResponse>, Status> {
        let shared_cgroup = self.context.clone()?.shared_cgroup;
        let usage = blocking::run(move || Ok(usage::resources(shared_cgroup))).await?;
        Ok(Response::new(usage))
    }

    async fn measure_disk(
        &self,
        request: Request<MeasureDiskRequest>,
    ) -> Result<Response<MeasureDiskResponse>, Status> {
        let context = self.context.clone()?;
        let paths = request.get_ref().directories.iter();
        let directories = paths.map(|path| context.workspace.join(path)).collect();
        let bytes = blocking::run(|| usage::disk(directories)).await?;
        Ok(Response::new(MeasureDiskResponse { bytes }))
    }
}
