//! `serve`, `status` and `stop`.

use std::{fs::File, sync::Arc, time::Duration};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sandboxctl_core::{
    controller,
    controller::Controller,
    telemetry::{Collector, Telemetry},
};
use sandboxctl_host::home::Home;
use sandboxctl_server::{
    api,
    api::Port,
    client::{Client, Target},
};
use sandboxd_proto::{Failure, Reason, Result, controller::StopRequest};
use serde_json::json;
use tokio::time::{self, Instant};
use tracing_subscriber::{layer::SubscriberExt, util::SubscriberInitExt};

use super::{
    args::{Listing, Serve},
    display,
};

/// How long a controller that is ending may keep its state locked.
const HANDOVER: Duration = Duration::from_secs(35);
const POLL: Duration = Duration::from_millis(5);

pub(super) async fn serve(home: &Home, options: Serve) -> Result<()> {
    let Serve {
        listen,
        tls_cert,
        tls_key,
        log_format,
        otlp,
        replace,
        auto,
    } = options;
    let level = if auto {
        tracing::Level::WARN
    } else {
        tracing::Level::INFO
    };
    // Libraries log what clients send them.
    let own = tracing_subscriber::filter::Targets::new().with_target("sandboxctl", level);
    // It would complain of a full disk with `eprintln!`, which panics on one.
    let log = tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_max_level(level);
    if log_format == "json" {
        log.json().flatten_event(true).finish().with(own).init()
    } else {
        log.finish().with(own).init()
    }
    let port = match listen {
        Some(address) => Some(Port::new(&address, tls_cert.zip(tls_key)).await?),
        None => None,
    };
    let telemetry = Arc::new(Telemetry::new(Collector::find(otlp)?));
    // Each sandbox takes a few descriptors, and its daemon three for each command.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most.min(65_536), most);
    }
    let controller = take_state(home, (auto, replace), telemetry).await?;
    let Some(controller) = controller else {
        return Ok(());
    };
    if !auto {
        controller.fill_pools()?;
    }
    api::serve(controller, port, auto).await
}

/// `None` for one that started by itself and is not needed.
async fn take_state(
    home: &Home,
    (auto, replace): (bool, bool),
    telemetry: Arc<Telemetry>,
) -> Result<Option<Arc<Controller>>> {
    // While an operator's own waits for the state, one that a client has started must not slip in.
    let turn = File::create(home.prepare()?.state.join("turn.lock"))
        .map_err(|error| Failure::io("lock the state", error))?;
    let _ = (!auto).then(|| turn.lock_shared());
    let give_up = Instant::now() + HANDOVER;
    loop {
        let is_turn = !auto
            || turn.try_lock().is_ok_and(|()| turn.unlock().is_ok())
            || Instant::now() > give_up;
        let taken = match is_turn
            .then(|| Controller::open(home, !auto, telemetry.clone(), Default::default()))
        {
            Some(Err(failure)) if failure.reason == Reason::AlreadyExists => Some(failure),
            Some(opened) => return opened.map(Some),
            None => None,
        };
        match (Client::connect_if_running(home).await?, taken) {
            // Two commands started one each, and the other won.
            (Some(_), _) if auto => return Ok(None),
            (Some(client), _) if replace => {
                drop(client.controller().stop(StopRequest::default()).await)
            }
            (running, Some(failure)) if running.is_some() || Instant::now() > give_up => {
                return Err(failure);
            }
            _ => time::sleep(POLL).await,
        }
    }
}

/// Starts none.
async fn running(target: &Target, home: &Home) -> Result<Option<Client>> {
    if target.remote.is_some() {
        target.connect().await.map(Some)
    } else {
        Client::connect_if_running(home).await
    }
}

pub(super) async fn status(target: &Target, listing: Listing) -> Result<u8> {
    let home = &Home::from_env()?;
    let Some(Client {
        status, is_local, ..
    }) = running(target, home).await?
    else {
        if listing.json {
            display::json(&json!({"running": false, "pid": null}));
        } else {
            display::line("No controller is running. Any other command starts one.");
        }
        return Ok(1);
    };
    let facts = json!({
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
        "socket": is_local.then(|| home.socket().0.to_string_lossy().into_owned()),
        "config": is_local.then(|| home.config.to_string_lossy()),
    });
    display::facts(&facts, listing);
    Ok(0)
}

/// Returns once the controller has let go of its state.
pub(super) async fn stop(target: &Target, now: bool) -> Result<()> {
    let home = &Home::from_env()?;
    let Some(client) = running(target, home).await? else {
        return Ok(());
    };
    let answer = client.controller().stop(StopRequest { now }).await;
    if !client.is_local {
        return Ok(answer.map(drop)?);
    }
    let give_up = Instant::now() + HANDOVER;
    while controller::take_lock(home).is_err() {
        if Client::connect_if_running(home)
            .await?
            .is_some_and(|next| next.status.pid != client.status.pid)
        {
            break;
        }
        if Instant::now() > give_up {
            return Err(Reason::TimedOut
                .because("the controller has not ended")
                .hint(format!("kill process {}", client.status.pid)));
        }
        time::sleep(POLL).await;
    }
    Ok(())
}
