//! `forward`.

mod peer;

use std::{
    collections::HashSet,
    io,
    net::Ipv4Addr,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::StreamExt;
use sandboxctl_host::lock;
use sandboxctl_server::client::{Client, Target};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{ForwardRequest, InspectRequest},
    pipe::{self, Pipe},
};
use tokio::{
    net::{TcpListener, TcpStream},
    task::{JoinSet, spawn_blocking},
};

use super::display;

/// How long to wait after `accept` has failed, as it does when no file descriptor is left.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Prints the address, and serves it until the sandbox is gone. Without `any_user`, only this user may connect.
pub(super) async fn forward(
    target: &Target,
    sandbox: String,
    port: u16,
    local_port: Option<u16>,
    any_user: bool,
) -> Result<()> {
    if !any_user {
        peer::check_support().map_err(cannot_identify)?;
    }
    let client = target.connect().await?;
    let sandbox = client
        .sandboxes()
        .inspect(InspectRequest { sandbox })
        .await?
        .into_inner()
        .sandbox
        .unwrap_or_default()
        .id;
    let local_port = local_port.unwrap_or(port);
    let cannot = |error| {
        Failure::io(format_args!("listen on port {local_port}"), error)
            .hint("choose another with --local-port, or 0 for any")
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local_port))
        .await
        .map_err(cannot)?;
    display::line(&listener.local_addr().map_err(cannot)?.to_string());
    let forwarder = Arc::new(Forwarder {
        target: target.clone(),
        client,
        sandbox,
        port,
        any_user,
        refused: Mutex::default(),
    });
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Ok((stream, _)) = listener.accept() => drop(connections.spawn(forwarder.clone().serve(stream))),
            Some(Ok(carried)) = connections.join_next() => match carried {
                Err(failure) if failure.reason == Reason::NotFound => return Err(failure),
                Err(failure) => display::complain(&failure),
                Ok(()) => {}
            },
            else => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

/// What the connections to one forwarded port share.
struct Forwarder {
    target: Target,
    client: Client,
    sandbox: String,
    port: u16,
    any_user: bool,
    /// The users who have been refused. Each is reported once, so that none can flood the terminal.
    refused: Mutex<HashSet<Option<u32>>>,
}

impl Forwarder {
    async fn serve(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        if !self.any_user && !self.is_from_this_user(&stream).await? {
            return Ok(());
        }
        let client = if self.client.is_closed() {
            self.target.connect().await?
        } else {
            self.client.clone()
        };
        let (sender, outgoing) = pipe::outgoing();
        let first = ForwardRequest {
            sandbox: self.sandbox.clone(),
            port: self.port.into(),
            ..Default::default()
        };
        let rest = outgoing.map(|data| ForwardRequest {
            data,
            ..Default::default()
        });
        let replies = client
            .forwards()
            .forward(futures_util::stream::iter([first]).chain(rest))
            .await?
            .into_inner();
        Pipe::of_client(sender, replies.map(|reply| Some(reply.ok()?.data)))
            .join(stream)
            .await;
        Ok(())
    }

    /// Tells the operator about a connection that is not.
    async fn is_from_this_user(&self, stream: &TcpStream) -> Result<bool> {
        // A connection that was reset has no peer, and nothing to forward.
        let (Ok(client), Ok(server)) = (stream.peer_addr(), stream.local_addr()) else {
            return Ok(false);
        };
        let lookup = spawn_blocking(move || peer::socket_owner(client, server));
        let owner = lookup
            .await
            .map_err(io::Error::other)
            .flatten()
            .map_err(cannot_identify)?;
        if owner == Some(nix::unistd::geteuid().as_raw()) {
            return Ok(true);
        }
        if lock(&self.refused).insert(owner) {
            let connection = match owner {
                Some(uid) => format!("a connection from another user (uid {uid})"),
                None => "a connection that closed before its user could be checked".to_owned(),
            };
            display::tell(&format!(
                "note: refused {connection}. --any-user accepts every user of this machine"
            ));
        }
        Ok(false)
    }
}

fn cannot_identify(error: io::Error) -> Failure {
    Reason::Setup
        .because(Failure::io("read /proc/net/tcp to check which user connects", error).message)
        .hint("pass --any-user to accept every user of this machine")
}
