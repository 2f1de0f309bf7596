//! `serve`, `status` and `stop`.

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sandboxd_proto::{Reason, Result, controller::StopRequest};
use serde_json::json;
use tokio::time::{self, Instant};

use super::{args::Listing, client::Client, display};
use crate::{
    api,
    controller::{self, Controller},
    home::Home,
};

/// How long a controller that is ending may keep its state locked.
const HANDOVER: Duration = Duration::from_secs(25);
const POLL: Duration = Duration::from_millis(5);

pub(super) async fn serve(home: &Home, auto: bool) -> Result<()> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_max_level(if auto { tracing::Level::WARN } else { tracing::Level::INFO })
        .init();
    // Each sandbox takes a few descriptors, and its daemon three for each command.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most.min(65_536), most);
    }
    let give_up = Instant::now() + HANDOVER;
    loop {
        let taken = match Controller::open(home, !auto) {
            Err(failure) if failure.reason == Reason::AlreadyExists => failure,
            opened => return api::serve(opened?, auto).await,
        };
        match home.socket().connect().await {
            // Two commands started one each, and the other won.
            Ok(_) if auto => return Ok(()),
            Err(_) if Instant::now() < give_up => time::sleep(POLL).await,
            _ => return Err(taken),
        }
    }
}

pub(super) async fn status(home: &Home, listing: Listing) -> Result<u8> {
    let Some(Client { status, .. }) = Client::connect_if_running(home).await? else {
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
        "socket": home.socket().0.to_string_lossy(),
        "config": home.config.to_string_lossy(),
    });
    display::facts(&facts, listing);
    Ok(0)
}

/// Returns once the controller has let go of its state.
pub(super) async fn stop(home: &Home) -> Result<()> {
    let Some(client) = Client::connect_if_running(home).await? else { return Ok(()) };
    // It may end before it has answered.
    let _ = client.controller().stop(StopRequest {}).await;
    let give_up = Instant::now() + HANDOVER;
    while controller::take_lock(home).is_err() {
        if Client::connect_if_running(home).await?.is_some_and(|next| next.status.pid != client.status.pid) {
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
