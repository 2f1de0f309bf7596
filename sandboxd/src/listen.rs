//! `--listen`: accepts clients on a socket, for users who start sandboxes without a controller.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::FileTypeExt,
    path::Path,
    time::Duration,
};

use nix::sys::stat::{Mode, umask};
use sandboxd_proto::{
    DESCRIPTORS, Failure, Reason, Result,
    address::{self, Address},
    transport::{self, Channel},
    unauthenticated::{AuthState, UnauthenticatedConnections},
};
use sha2::{Digest, Sha256};
use tokio::{
    net::{TcpListener, UnixListener},
    signal::unix::{SignalKind, signal},
    time,
};
use tonic::service::Routes;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{options::Options, process};

const HEALTH_CHECK_PATH: &str = "/grpc.health.v1.Health/Check";

/// A bound socket. It is created before the daemon switches user, so the sandbox's user cannot connect to it.
pub(crate) struct DaemonListener {
    address: Address,
    socket: Socket,
    /// Only the token's hash is kept and compared, so that timing reveals nothing about the token.
    token_hash: Option<TokenHash>,
}

type TokenHash = [u8; 32];

/// A socket that is bound before the runtime exists.
enum Socket {
    Unix(std::os::unix::net::UnixListener),
    Tcp(std::net::TcpListener),
}

/// A [`Socket`] that is registered with the runtime.
enum AsyncSocket {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Socket {
    fn into_async(self) -> io::Result<AsyncSocket> {
        match self {
            Self::Unix(socket) => {
                socket.set_nonblocking(true)?;
                UnixListener::from_std(socket).map(AsyncSocket::Unix)
            }
            Self::Tcp(socket) => {
                socket.set_nonblocking(true)?;
                TcpListener::from_std(socket).map(AsyncSocket::Tcp)
            }
        }
    }
}

impl AsyncSocket {
    /// Accepts one connection, and serves it in a new task.
    async fn accept(
        &self,
        routes: &Routes,
        token_hash: Option<TokenHash>,
        unauthenticated: &mut UnauthenticatedConnections,
    ) -> io::Result<()> {
        let authorizer = |standing: AuthState| {
            move |request: &http::request::Parts| {
                let has_token = has_token(request, token_hash);
                standing.record_request(has_token)
                    && (has_token || request.uri.path() == HEALTH_CHECK_PATH)
            }
        };
        match self {
            Self::Unix(listener) => {
                let (stream, _) = listener.accept().await?;
                let authorize = authorizer(AuthState::default());
                tokio::spawn(transport::serve_guarded(stream, routes.clone(), authorize));
            }
            Self::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                unauthenticated.admit(|standing| {
                    transport::serve_guarded(stream, routes.clone(), authorizer(standing))
                });
            }
        }
        Ok(())
    }
}

impl DaemonListener {
    pub(crate) fn bind(address: Address, options: &Options) -> Result<Self> {
        let token_hash = match &options.token_file {
            Some(file) => Some(read_token_hash(file, &options.workspace)?),
            None => None,
        };
        let socket = match &address {
            Address::Tcp(_) if token_hash.is_none() => {
                return Err(Reason::InvalidInput
                    .because("TCP needs a token")
                    .hint("give --token-file, or listen on a Unix socket"));
            }
            Address::Tcp(host) => {
                let Ok(socket_address) = host.parse::<std::net::SocketAddr>() else {
                    return Err(Reason::InvalidInput
                        .because("the daemon does not resolve host names")
                        .hint("give an address, as in 127.0.0.1:7070"));
                };
                std::net::TcpListener::bind(socket_address).map(Socket::Tcp)
            }
            Address::Unix(path) => bind_private(path).map(Socket::Unix),
        };
        let socket =
            socket.map_err(|error| Failure::io(format_args!("listen on {address}"), error))?;
        Ok(Self {
            address,
            socket,
            token_hash,
        })
    }

    /// Serves until SIGTERM or SIGINT, and then terminates every command.
    pub(crate) async fn serve(self, routes: Routes) -> Result<()> {
        let Self {
            address,
            socket,
            token_hash,
        } = self;
        let listen_error = |error| Failure::io(format_args!("listen on {address}"), error);
        let mut terminate = signal(SignalKind::terminate()).map_err(listen_error)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(listen_error)?;
        let routes = add_health_and_reflection(routes)?;
        let mut unauthenticated = UnauthenticatedConnections::default();
        let socket = socket.into_async().map_err(listen_error)?;
        if let AsyncSocket::Tcp(listener) = &socket
            && let Ok(bound) = listener.local_addr()
        {
            eprintln!("sandboxd is listening on {bound}");
        } else {
            eprintln!("sandboxd is listening on {address}");
        }
        loop {
            let accepted = tokio::select! {
                accepted = socket.accept(&routes, token_hash, &mut unauthenticated) => accepted,
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            };
            if accepted.is_err() {
                // The process is temporarily out of file descriptors.
                time::sleep(Duration::from_millis(50)).await;
            }
        }
        drop(socket);
        process::terminate_all(process::GRACE_PERIOD).await;
        if let Address::Unix(path) = address {
            nix::unistd::setfsuid(nix::unistd::geteuid());
            let _ = fs::remove_file(path);
        }
        Ok(())
    }
}

/// Returns the hash of the `Authorization` header that clients must send.
fn read_token_hash(token_file: &Path, workspace: &Path) -> Result<TokenHash> {
    if let Ok(file) = fs::canonicalize(token_file)
        && let Ok(workspace) = fs::canonicalize(workspace)
        && file.starts_with(&workspace)
    {
        return Err(Reason::InvalidInput
            .because(format!(
                "the token file lies in the workspace, {}, where any search would show it",
                workspace.display()
            ))
            .hint("move it out, or name another directory with --workspace"));
    }
    let token = address::read_token(token_file)?;
    Ok(Sha256::digest(format!("Bearer {token}")).into())
}

/// Whether `request` carries the expected token. Always true if no token is configured.
fn has_token(request: &http::request::Parts, expected: Option<TokenHash>) -> bool {
    let Some(expected) = expected else {
        return true;
    };
    let Some(header) = request.headers.get(http::header::AUTHORIZATION) else {
        return false;
    };
    TokenHash::from(Sha256::digest(header.as_bytes())) == expected
}

/// Binds a socket that only its owner can use. Replaces a stale socket that a killed daemon left, but no other file.
fn bind_private(path: &Path) -> io::Result<std::os::unix::net::UnixListener> {
    let is_stale = || {
        std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    if path
        .symlink_metadata()
        .is_ok_and(|old| old.file_type().is_socket())
        && is_stale()
    {
        fs::remove_file(path)?;
    }
    let previous_umask = umask(Mode::from_bits_truncate(0o177));
    let bound = std::os::unix::net::UnixListener::bind(path);
    umask(previous_umask);
    bound
}

fn add_health_and_reflection(routes: Routes) -> Result<Routes> {
    let services = [
        "Archive", "Daemon", "File", "Language", "Notebook", "Process", "Repo", "Search", "Tunnel",
    ];
    let reflection = || {
        let mut builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(sandboxd_proto::ERROR_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name("grpc.health.v1.Health");
        for name in services {
            builder = builder.with_service_name(format!("sandboxd.v1.{name}Service"));
        }
        builder
    };
    let internal_error =
        |error: tonic_reflection::server::Error| Reason::Internal.because(error.to_string());
    let (_, health) = tonic_health::server::health_reporter();
    Ok(routes
        .add_service(health.max_decoding_message_size(1024))
        .add_service(reflection().build_v1().map_err(internal_error)?)
        .add_service(reflection().build_v1alpha().map_err(internal_error)?)
        .prepare())
}

/// `sandboxd health`.
pub(crate) fn check_health(address: Address) -> Result<()> {
    let check = async {
        let channel = Channel::dial(&address, false).await?;
        let response = HealthClient::new(channel)
            .check(HealthCheckRequest::default())
            .await?;
        if response.get_ref().status() != ServingStatus::Serving {
            return Err(Reason::Unavailable.because("the daemon is not serving"));
        }
        println!("serving");
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Failure::io("start", error))?;
    let answer = runtime.block_on(async { time::timeout(Duration::from_secs(5), check).await });
    answer.map_err(|_| Reason::TimedOut.because(format!("{address} does not answer")))?
}
