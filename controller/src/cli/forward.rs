//! `forward`.

use std::net::Ipv4Addr;

use futures_util::StreamExt;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{ForwardRequest, InspectRequest},
    pipe::{self, Pipe},
};
use tokio::net::{TcpListener, TcpStream};

use super::display;
use crate::client::{Client, Target};

/// Prints the address, and serves it until the sandbox is gone.
pub(super) async fn forward(
    target: &Target,
    sandbox: String,
    port: u16,
    local_port: Option<u16>,
    _any_user: bool,
) -> Result<()> {
    let client = target.connect().await?;
    let sandbox =
        client.sandboxes().inspect(InspectRequest { sandbox }).await?.into_inner().sandbox.unwrap_or_default().id;
    let local_port = local_port.unwrap_or(port);
    let cannot = |error| {
        Failure::io(format_args!("listen on port {local_port}"), error)
            .hint("choose another with --local-port, or 0 for any")
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local_port)).await.map_err(cannot)?;
    display::line(&listener.local_addr().map_err(cannot)?.to_string());
    let mut connections = tokio::task::JoinSet::new();
    loop {
        tokio::select! {
            Ok((stream, _)) = listener.accept() => drop(connections.spawn(carry(target.clone(), client.clone(), sandbox.clone(), port, stream))),
            Some(Ok(carried)) = connections.join_next() => match carried {
                Err(failure) if failure.reason == Reason::NotFound  => return Err(failure),
                Err(failure) => display::complain(&failure),
                Ok(()) => {}
            },
            else => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
        }
    }
}

async fn carry(target: Target, client: Client, sandbox: String, port: u16, stream: TcpStream) -> Result<()> {
    let client = if client.is_closed() { target.connect().await? } else { client };
    let ((sender, outgoing), first) =
        (pipe::outgoing(), ForwardRequest { sandbox, port: port.into(), ..Default::default() });
    let requests =
        futures_util::stream::iter([first]).chain(outgoing.map(|data| ForwardRequest { data, ..Default::default() }));
    let replies = client.forwards().forward(requests).await?.into_inner();
    Pipe::of_client(sender, replies.map(|reply| Some(reply.ok()?.data))).join(stream).await;
    Ok(())
}
