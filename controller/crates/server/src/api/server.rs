//! Accepts connections on the private socket, and perhaps on a TCP port.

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

use sandboxctl_core::{controller::FrontEnd, service::Service};
use sandboxctl_host::{home::Socket, principal::Principal};
use sandboxd_proto::{Failure, Result, unauthenticated::UnauthenticatedConnections};
use tokio::{
    net::{TcpStream, UnixListener, UnixStream},
    time::{self, Instant},
};
use tokio_rustls::TlsAcceptor;

use super::{
    connection::{Peer, Server},
    handlers::Api,
    tcp::{BoundPort, Port},
};

/// Accepting fails when the process is out of file descriptors, which passes.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// The gRPC server, as the front end of a controller.
pub struct Listener {
    server: Arc<Server>,
    socket: Socket,
    /// `None` once the server has stopped listening.
    bound: Option<BoundSockets>,
    unauthenticated: UnauthenticatedConnections,
    last_accepted: Instant,
}

struct BoundSockets {
    private: UnixListener,
    port: Option<BoundPort>,
}

impl Listener {
    pub async fn bind(service: Service, socket: Socket, port: Option<Port>) -> Result<Self> {
        let port = match port {
            Some(port) => Some(port.bind().await?),
            None => None,
        };
        let url = port.as_ref().map(|port| port.url.clone());
        let server = Server::new(Api {
            service,
            url: url.clone(),
        })?;
        let private = socket.listen().map_err(|error| {
            Failure::io(format_args!("listen on {}", socket.0.display()), error)
        })?;
        tracing::info!(url, "listening on {}", socket.0.display());
        let _ = notify_systemd("READY=1");
        Ok(Self {
            server,
            socket,
            bound: Some(BoundSockets { private, port }),
            unauthenticated: UnauthenticatedConnections::default(),
            last_accepted: Instant::now(),
        })
    }
}

impl FrontEnd for Listener {
    async fn accept(&mut self) {
        let Some(bound) = &self.bound else {
            return pending().await;
        };
        let server = self.server.clone();
        tokio::select! {
            accepted = bound.private.accept() => match accepted {
                Ok((stream, _)) if is_own_user_or_root(&stream) => {
                    self.last_accepted = Instant::now();
                    tokio::spawn(server.serve(stream, Peer::Known(Principal::owner())));
                }
                Ok(_) => {}
                Err(_) => time::sleep(ACCEPT_RETRY_DELAY).await,
            },
            accepted = accept_tcp(bound.port.as_ref()) => match accepted {
                Ok((stream, tls)) => self.unauthenticated.admit(|standing| {
                    serve_tcp(server, stream, tls, Peer::Remote(standing))
                }),
                Err(_) => time::sleep(ACCEPT_RETRY_DELAY).await,
            },
        }
    }

    fn last_client_seen(&self) -> Instant {
        if self.server.connections.is_empty() {
            self.last_accepted
        } else {
            Instant::now()
        }
    }

    fn is_reachable(&self) -> bool {
        self.socket.0.exists()
    }

    fn stop_listening(&mut self) {
        let _ = fs::remove_file(&self.socket.0);
        let _ = notify_systemd("STOPPING=1");
        self.bound = None;
    }

    async fn close_connections(self) {
        self.server.closing.cancel();
        self.server.connections.close();
        self.server.connections.wait().await;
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
