//! Accepts connections on the private socket, and perhaps on a TCP port, until the controller stops.

use std::{
    env, fs,
    future::pending,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    sync::Arc,
    time::Duration,
};

use sandboxctl_core::{controller::Controller, service::Service};
use sandboxctl_host::principal::Principal;
use sandboxd_proto::{Failure, Result, unauthenticated::UnauthenticatedConnections};
use tokio::{
    net::{TcpStream, UnixStream},
    signal::unix::{Signal, SignalKind, signal},
    time::{self, Instant},
};
use tokio_rustls::TlsAcceptor;

use super::{
    connection::{Peer, Server},
    handlers::Api,
    tcp::{BoundPort, Port},
};

/// How long a controller that started by itself stays with no sandbox and no client.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
/// Accepting fails when the process is out of file descriptors, which passes.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Serves until the controller is stopped or signalled, or with `exit_when_idle` until it has had nothing to do.
pub async fn serve(
    controller: Arc<Controller>,
    port: Option<Port>,
    exit_when_idle: bool,
) -> Result<()> {
    let socket = controller.home.socket();
    let listen_failure =
        |error| Failure::io(format_args!("listen on {}", socket.0.display()), error);
    let mut signals = StopSignals::register().map_err(listen_failure)?;
    let port = match port {
        Some(port) => Some(port.bind().await?),
        None => None,
    };
    let url = port.as_ref().map(|port| port.url.clone());
    let server = Server::new(Api {
        service: Service::new(controller.clone()),
        url: url.clone(),
    })?;
    let listener = socket.listen().map_err(listen_failure)?;
    tracing::info!(url, "listening on {}", socket.0.display());
    let _ = notify_systemd("READY=1");

    let mut unauthenticated = UnauthenticatedConnections::default();
    let mut last_busy = Instant::now();
    let mut idle_check = time::interval(IDLE_CHECK_INTERVAL);
    let mut prune = time::interval(PRUNE_INTERVAL);
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) if is_own_user_or_root(&stream) => {
                    last_busy = Instant::now();
                    tokio::spawn(server.clone().serve(stream, Peer::Known(Principal::owner())));
                }
                Ok(_) => {}
                Err(_) => time::sleep(ACCEPT_RETRY_DELAY).await,
            },
            accepted = accept_tcp(port.as_ref()) => match accepted {
                Ok((stream, tls)) => unauthenticated.admit(|standing| {
                    serve_tcp(server.clone(), stream, tls, Peer::Remote(standing))
                }),
                Err(_) => time::sleep(ACCEPT_RETRY_DELAY).await,
            },
            _ = idle_check.tick() => {
                if !server.connections.is_empty() || controller.has_sandboxes() {
                    last_busy = Instant::now();
                }
                let is_idle = last_busy.elapsed() >= IDLE_TIMEOUT;
                if !socket.0.exists() || (exit_when_idle && is_idle) {
                    break;
                }
            }
            _ = prune.tick() => {
                tokio::spawn(prune_in_background(controller.clone()));
            }
            () = controller.stopping.cancelled() => break,
            () = signals.next() => break,
        }
    }

    let _ = fs::remove_file(&socket.0);
    let _ = notify_systemd("STOPPING=1");
    drop(listener);
    drop(port);
    shut_down(&controller, &server, &mut signals).await;
    Ok(())
}

/// Lets the calls that run finish, unless another signal comes, and then closes the connections.
async fn shut_down(controller: &Controller, server: &Server, signals: &mut StopSignals) {
    controller.stopping.cancel();
    tracing::info!("stopping");
    let skip_drain_on_signal = async {
        signals.next().await;
        controller.skip_drain.cancel();
        pending().await
    };
    tokio::select! {
        () = controller.close() => {}
        never = skip_drain_on_signal => never,
    }
    server.closing.cancel();
    server.connections.close();
    server.connections.wait().await;
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn register() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Never completes if there is no port.
async fn accept_tcp(port: Option<&BoundPort>) -> io::Result<(TcpStream, Option<TlsAcceptor>)> {
    let Some(port) = port else {
        return pending().await;
    };
    let (stream, _) = port.listener.accept().await?;
    Ok((stream, port.tls.clone()))
}

async fn serve_tcp(server: Arc<Server>, stream: TcpStream, tls: Option<TlsAcceptor>, peer: Peer) {
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else {
        return server.serve(stream, peer).await;
    };
    if let Ok(stream) = tls.accept(stream).await {
        server.serve(stream, peer).await;
    }
}

async fn prune_in_background(controller: Arc<Controller>) {
    if let Err(failure) = controller.prune_expired_records().await {
        tracing::error!("{failure}");
    }
}

fn is_own_user_or_root(stream: &UnixStream) -> bool {
    stream
        .peer_cred()
        .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw() || peer.uid() == 0)
}

fn notify_systemd(state: &str) -> io::Result<()> {
    let Ok(name) = env::var("NOTIFY_SOCKET") else {
        return Ok(());
    };
    let address = match name.strip_prefix('@') {
        Some(abstract_name) => SocketAddr::from_abstract_name(abstract_name)?,
        None => SocketAddr::from_pathname(&name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address)?;
    Ok(())
}
