//! The `serve`, `status` and `stop` commands.

use std::{fs::File, sync::Arc, time::Duration};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sandboxctl_core::{
    catalog::CatalogBuilder,
    controller,
    controller::Controller,
    service::Service,
    telemetry::{Collector, Telemetry},
};
use sandboxctl_host::home::Home;
use sandboxctl_sandbox::Backends;
use sandboxctl_server::{
    api::{Listener, Port},
    client::{Client, Target},
};
use sandboxd_proto::{Failure, Reason, Result, controller::StopRequest};
use serde_json::json;
use tokio::time::{self, Instant};

use crate::{
    args::{OutputOptions, Serve},
    display, logging,
};

/// How long a controller that is shutting down may keep the state directory locked.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(35);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_OPEN_FILES: u64 = 65_536;

pub(crate) async fn serve(
    home: &Home,
    options: Serve,
    catalog: CatalogBuilder,
    backends: &Backends,
) -> Result<()> {
    logging::init(&options)?;
    let tls = options.tls_cert.clone().zip(options.tls_key.clone());
    let port = match &options.listen {
        Some(address) => Some(Port::new(address, tls).await?),
        None => None,
    };
    let telemetry = Arc::new(Telemetry::new(Collector::from_environment(
        options.otlp.clone(),
    )?));
    raise_open_file_limit();
    let Some(controller) = open_controller(home, &options, telemetry, catalog, backends).await?
    else {
        return Ok(());
    };
    if !options.auto {
        controller.fill_pools()?;
    }
    let service = Service::new(controller.clone());
    let listen = Listener::bind(service, controller.home.socket(), port);
    controller.serve(listen, options.auto).await
}

/// Each sandbox takes a few file descriptors, and its daemon three for each command.
fn raise_open_file_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(MAX_OPEN_FILES), hard);
    }
}

/// Opens the controller, once the previous one has released the state directory.
///
/// Returns `None` if this process was started automatically and another controller is already serving.
async fn open_controller(
    home: &Home,
    options: &Serve,
    telemetry: Arc<Telemetry>,
    catalog: CatalogBuilder,
    backends: &Backends,
) -> Result<Option<Arc<Controller>>> {
    let auto = options.auto;
    // An operator's `serve` holds this lock while it waits, so that an auto-started controller cannot get in first.
    let priority_lock = File::create(home.prepare()?.state.join("turn.lock"))
        .map_err(|error| Failure::io("lock the state directory", error))?;
    if !auto {
        let _ = priority_lock.lock_shared();
    }
    let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
    loop {
        let mut state_locked = None;
        if !auto || is_unlocked(&priority_lock) || Instant::now() > deadline {
            match Controller::open(
                home,
                !auto,
                telemetry.clone(),
                catalog.clone(),
                backends.clone(),
            ) {
                Ok(controller) => return Ok(Some(controller)),
                Err(failure) if failure.reason == Reason::AlreadyExists => {
                    state_locked = Some(failure);
                }
                Err(failure) => return Err(failure),
            }
        }
        let running = Client::connect_if_running(home).await?;
        if let Some(client) = &running {
            if auto {
                // Two commands each started a controller, and the other one won.
                return Ok(None);
            }
            if options.replace {
                let _ = client.controller().stop(StopRequest::default()).await;
                continue;
            }
        }
        if let Some(failure) = state_locked
            && (running.is_some() || Instant::now() > deadline)
        {
            return Err(failure);
        }
        time::sleep(POLL_INTERVAL).await;
    }
}

fn is_unlocked(file: &File) -> bool {
    file.try_lock().is_ok() && file.unlock().is_ok()
}

/// Connects to the target, but never starts a local controller.
async fn connect_if_running(target: &Target, home: &Home) -> Result<Option<Client>> {
    if target.remote.is_some() {
        target.connect().await.map(Some)
    } else {
        Client::connect_if_running(home).await
    }
}

pub(crate) async fn status(target: &Target, listing: OutputOptions) -> Result<u8> {
    let home = Home::from_env()?;
    let Some(client) = connect_if_running(target, &home).await? else {
        if listing.json {
            display::json(&json!({"running": false, "pid": null}));
        } else {
            display::line("No controller is running. Other commands start one automatically.");
        }
        return Ok(1);
    };
    let status = &client.status;
    let object = json!({
        "running": true,
        "pid": status.pid,
        "version": status.version,
        "started": display::time(status.started_ms),
        "sandboxes": status.sandboxes,
        "pending_approvals": status.pending_approvals,
        "warm": status.warm,
        "url": status.url,
        "role": status.role,
        "team": status.team,
        "socket": client.is_local.then(|| home.socket().0.to_string_lossy().into_owned()),
        "config": client.is_local.then(|| home.config.to_string_lossy()),
    });
    display::object(&object, listing);
    Ok(0)
}

/// Stops the controller. For a local one, waits until it has released the state directory.
pub(crate) async fn stop(target: &Target, now: bool) -> Result<()> {
    let home = Home::from_env()?;
    let Some(client) = connect_if_running(target, &home).await? else {
        return Ok(());
    };
    let response = client.controller().stop(StopRequest { now }).await;
    if !client.is_local {
        response?;
        return Ok(());
    }
    let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
    while controller::take_lock(&home).is_err() {
        let current = Client::connect_if_running(&home).await?;
        let was_replaced = current.is_some_and(|current| current.status.pid != client.status.pid);
        if was_replaced {
            break;
        }
        if Instant::now() > deadline {
            return Err(Reason::TimedOut
                .because("the controller did not stop in time")
                .hint(format!("kill process {}", client.status.pid)));
        }
        time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
