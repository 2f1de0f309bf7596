//! Serves whoever connects, for people who start sandboxes themselves.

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
    strangers::{Standing, UnauthenticatedConnections},
    transport::{self, Channel},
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

const HEALTH: &str = "/grpc.health.v1.Health/Check";

/// An address that is bound. It is made before the daemon takes on the user's rights, so the user has no way in.
pub(crate) struct Door {
    address: Address,
    socket: Socket,
    /// Only its hash is kept and compared, so the time of a comparison tells nothing.
    token: Option<[u8; 32]>,
}

enum Socket {
    Unix(std::os::unix::net::UnixListener),
    Tcp(std::net::TcpListener),
}

impl Door {
    pub(crate) fn bind(
        address: Address,
        Options {
            token_file,
            workspace,
            ..
        }: &Options,
    ) -> Result<Self> {
        if let (Some(Ok(file)), Ok(workspace)) = (
            token_file.as_ref().map(fs::canonicalize),
            fs::canonicalize(workspace),
        ) && file.starts_with(&workspace)
        {
            return Err(Reason::InvalidInput
                .because(format!(
                    "the token file lies in the workspace, {}, where any search would show it",
                    workspace.display()
                ))
                .hint("move it out, or name another folder with --workspace"));
        }
        let token = token_file
            .as_deref()
            .map(address::read_token)
            .transpose()?
            .map(|token| Sha256::digest(format!("Bearer {token}")).into());
        let socket = match &address {
            Address::Tcp(_) if token.is_none() => {
                return Err(Reason::InvalidInput
                    .because("TCP needs a token")
                    .hint("give --token-file, or listen on a Unix socket"));
            }
            Address::Tcp(host) => {
                let named = |_| {
                    Reason::InvalidInput
                        .because("the daemon looks up no names")
                        .hint("give an address, as in 127.0.0.1:7070")
                };
                std::net::TcpListener::bind(host.parse::<std::net::SocketAddr>().map_err(named)?)
                    .map(Socket::Tcp)
            }
            Address::Unix(path) => bind_private(path).map(Socket::Unix),
        };
        Ok(Self {
            socket: socket
                .map_err(|error| Failure::io(format_args!("listen on {address}"), error))?,
            address,
            token,
        })
    }

    /// Serves until SIGTERM or SIGINT, and then ends every command.
    pub(crate) async fn serve(self, routes: Routes) -> Result<()> {
        let Self {
            address,
            socket,
            token,
        } = self;
        let cannot = |error| Failure::io(format_args!("listen on {address}"), error);
        let (mut terminate, mut interrupt) = (
            signal(SignalKind::terminate()).map_err(cannot)?,
            signal(SignalKind::interrupt()).map_err(cannot)?,
        );
        let routes = described(routes)?;
        let guard = |standing: Standing| {
            move |request: &http::request::Parts| {
                let given = request.headers.get(http::header::AUTHORIZATION);
                let has_token = token.is_none()
                    || given.map(|value| Sha256::digest(value.as_bytes()).into()) == token;
                standing.note(has_token) && (has_token || request.uri.path() == HEALTH)
            }
        };
        let mut strangers = UnauthenticatedConnections::default();
        let (unix, tcp) = match socket {
            Socket::Unix(socket) => (
                Some(
                    socket
                        .set_nonblocking(true)
                        .and_then(|()| UnixListener::from_std(socket))
                        .map_err(cannot)?,
                ),
                None,
            ),
            Socket::Tcp(socket) => (
                None,
                Some(
                    socket
                        .set_nonblocking(true)
                        .and_then(|()| TcpListener::from_std(socket))
                        .map_err(cannot)?,
                ),
            ),
        };
        let bound = tcp
            .as_ref()
            .and_then(|tcp| tcp.local_addr().ok())
            .map_or(address.to_string(), |bound| bound.to_string());
        eprintln!("sandboxd is listening on {bound}");
        loop {
            let accepted = tokio::select! {
                Some(accepted) = async { Some(unix.as_ref()?.accept().await) } => {
                    accepted.map(|(stream, _)| drop(tokio::spawn(transport::serve_guarded(stream, routes.clone(), guard(Standing::default())))))
                }
                Some(accepted) = async { Some(tcp.as_ref()?.accept().await) } => accepted.and_then(|(stream, _)| {
                    stream.set_nodelay(true).map(|()| strangers.admit(|standing| transport::serve_guarded(stream, routes.clone(), guard(standing))))
                }),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            };
            if accepted.is_err() {
                // Out of descriptors, for now.
                time::sleep(Duration::from_millis(50)).await;
            }
        }
        drop((unix, tcp));
        process::end_all().await;
        if let Address::Unix(path) = address {
            nix::unistd::setfsuid(nix::unistd::geteuid());
            let _ = fs::remove_file(path);
        }
        Ok(())
    }
}

/// Takes the place of a socket that a killed daemon left, and of nothing else.
fn bind_private(path: &Path) -> io::Result<std::os::unix::net::UnixListener> {
    let is_dead = || {
        std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    if path
        .symlink_metadata()
        .is_ok_and(|old| old.file_type().is_socket())
        && is_dead()
    {
        fs::remove_file(path)?;
    }
    let usual = umask(Mode::from_bits_truncate(0o177));
    let bound = std::os::unix::net::UnixListener::bind(path);
    umask(usual);
    bound
}

/// Adds health and reflection.
fn described(routes: Routes) -> Result<Routes> {
    let served = [
        "Archive", "Daemon", "File", "Language", "Notebook", "Process", "Repo", "Search", "Tunnel",
    ];
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(sandboxd_proto::ERROR_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name("grpc.health.v1.Health");
        served.iter().fold(builder, |builder, name| {
            builder.with_service_name(format!("sandboxd.v1.{name}Service"))
        })
    };
    let broken =
        |error: tonic_reflection::server::Error| Reason::Internal.because(error.to_string());
    let (_, health) = tonic_health::server::health_reporter();
    Ok(routes
        .add_service(health.max_decoding_message_size(1024))
        .add_service(reflection().build_v1().map_err(broken)?)
        .add_service(reflection().build_v1alpha().map_err(broken)?)
        .prepare())
}

/// `sandboxd health`.
pub(crate) fn check_health(address: Address) -> Result<()> {
    let ask = async {
        let answer = HealthClient::new(Channel::dial(&address, false).await?)
            .check(HealthCheckRequest::default())
            .await?;
        (answer.get_ref().status() == ServingStatus::Serving)
            .then(|| println!("serving"))
            .ok_or_else(|| Reason::Unavailable.because("the daemon is not serving"))
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Failure::io("start", error))?;
    let answer = runtime.block_on(async { time::timeout(Duration::from_secs(5), ask).await });
    answer.map_err(|_| Reason::TimedOut.because(format!("{address} does not answer")))?
}
