//! The `mcp` command: runs an MCP server on standard input and output.
//!
//! `identity` derives the sandbox's name from the options, and `source` finds or creates that sandbox for the server.

mod client_config;
mod identity;
mod source;

use std::{fs::File, io, os::fd::AsFd, sync::Arc, time::Duration};

use rmcp::ServiceExt;
use sandboxctl_sandbox::Backends;
use sandboxctl_server::{
    client::Target,
    mcp::{Server, StdioTransport},
};
use sandboxd_proto::{Failure, Reason, Result};
use tokio::{
    signal::unix::{SignalKind, signal},
    time,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub(crate) use self::client_config::print_client_config;
use self::{identity::SandboxIdentity, source::SessionSandbox};
use crate::args::Mcp;

/// How long running calls may still take after the client has closed standard input.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long to wait at exit for the remaining calls to be cancelled.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) async fn serve(target: Target, backends: Backends, args: Mcp) -> Result<()> {
    let identity = SandboxIdentity::resolve(args.id, args.options, args.new)?;
    let (input, output) = take_standard_streams()
        .map_err(|error| Failure::io("take over standard input and output", error))?;
    let shutdown = CancellationToken::new();
    cancel_on_signal(&shutdown)?;

    let source = Arc::new(SessionSandbox::new(target, backends, identity));
    tokio::spawn(source.clone().keep_lease_alive());
    tokio::spawn(source.clone().keep_active());
    let calls = TaskTracker::new();
    let server = Server {
        source,
        response_timeout: args.response_timeout,
        calls: calls.clone(),
    };
    let input_closed = CancellationToken::new();
    let transport = StdioTransport::new(input, output, input_closed.clone());
    let service = server
        .serve_with_ct(transport, shutdown.clone())
        .await
        .map_err(|error| {
            Reason::InvalidInput
                .because(format!("no MCP client completed the handshake: {error}"))
                .hint(
                    "add this command to an MCP client's configuration, and let the client run it",
                )
        })?;
    tokio::spawn(async move {
        input_closed.cancelled().await;
        time::sleep(GRACE_PERIOD).await;
        shutdown.cancel();
    });
    let _ = service.waiting().await;
    calls.close();
    let _ = time::timeout(CANCEL_TIMEOUT, calls.wait()).await;
    Ok(())
}

/// Reserves standard input and output for the protocol. From here on, anything else that this process or a child prints
/// goes to standard error, and anything else that reads gets no input.
fn take_standard_streams() -> io::Result<(File, File)> {
    let input = io::stdin().as_fd().try_clone_to_owned()?;
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    nix::unistd::dup2_stdout(io::stderr())?;
    Ok((input.into(), output.into()))
}

fn cancel_on_signal(shutdown: &CancellationToken) -> Result<()> {
    for kind in [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ] {
        let mut listener =
            signal(kind).map_err(|error| Failure::io("install signal handlers", error))?;
        let shutdown = shutdown.clone();
        tokio::spawn(async move {
            if listener.recv().await.is_some() {
                shutdown.cancel();
            }
        });
    }
    Ok(())
}
