//! The `forward` command.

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
    controller::ForwardRequest,
    pipe::{self, Pipe},
};
use tokio::{
    net::{TcpListener, TcpStream},
    task::{JoinSet, spawn_blocking},
};

use crate::{args::Forward, display, sandboxes};

/// How long to wait after `accept` has failed, as it does when no file descriptor is left.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Prints the local address, and forwards connections to it until the sandbox is gone.
pub(crate) async fn run(target: &Target, args: Forward) -> Result<()> {
    let Forward {
        id,
        port,
        local_port,
        any_user,
    } = args;
    if !any_user {
        peer::check_support().map_err(peer_lookup_failure)?;
    }
    let client = target.connect().await?;
    let sandbox = sandboxes::get(&client, id).await?.id;
    let local_port = local_port.unwrap_or(port);
    let listen_failure = |error| {
        Failure::io(format_args!("listen on port {local_port}"), error)
            .hint("choose another port with --local-port, or use --local-port 0 for any free port")
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local_port))
        .await
        .map_err(listen_failure)?;
    display::line(&listener.local_addr().map_err(listen_failure)?.to_string());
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
            Ok((stream, _)) = listener.accept() => {
                connections.spawn(forwarder.clone().serve(stream));
            }
            Some(Ok(outcome)) = connections.join_next() => match outcome {
                Err(failure) if failure.reason == Reason::NotFound => return Err(failure),
                Err(failure) => display::error(&failure),
                Ok(()) => {}
            },
            else => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}

/// The state that all connections to the forwarded port share.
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
        let requests = futures_util::stream::iter([first]).chain(rest);
        let responses = client.forwards().forward(requests).await?.into_inner();
        let incoming = responses.map(|response| Some(response.ok()?.data));
        Pipe::for_client(sender, incoming).join(stream).await;
        Ok(())
    }

    /// Checks which user opened the connection, and reports one that is refused.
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
            .map_err(peer_lookup_failure)?;
        if owner == Some(nix::unistd::geteuid().as_raw()) {
            return Ok(true);
        }
        if lock(&self.refused).insert(owner) {
            let connection = match owner {
                Some(uid) => format!("a connection from another user (uid {uid})"),
                None => "a connection that closed before its user could be checked".to_owned(),
            };
            display::notice(&format!(
                "note: refused {connection}. To accept all users of this machine, pass --any-user"
            ));
        }
        Ok(false)
    }
}

fn peer_lookup_failure(error: io::Error) -> Failure {
    Reason::Setup
        .because(Failure::io("read /proc/net/tcp to check which user connects", error).message)
        .hint("to accept all users of this machine, pass --any-user")
}
